# From a clone:  docker build --file Dockerfile --tag IMAGE PATH_TO_A_CLONE
# From a wheel in the build context, or from git:  --build-arg SOURCE=/context/NAME.whl  or  SOURCE=git+https://...
# Without CUDA, for nodes with no GPU:  --build-arg PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu
FROM python:3.14-slim-trixie

# git is for pip's git URLs, wget for KubeRay's probes, and ssh and rsync for Ray's cloud launcher.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends git openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

ARG SOURCE=/context
ARG PIP_EXTRA_INDEX_URL
# PyPI's torch includes the CUDA libraries. The autoscaler on AWS needs boto3.
# hadolint ignore=DL3013
RUN --mount=type=bind,target=/context pip install --no-cache-dir "$SOURCE" "ray=={{ ray_version }}" boto3

ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
CMD ["ectsearch", "--help"]
