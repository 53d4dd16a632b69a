"""Rendering of the job and cluster files for batch systems, Kubernetes, clouds and Docker."""

import json
import os
import re
import shlex
import stat
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import jinja2

from ectsearch.errors import UserError
from ectsearch.storage.atomic import write_bytes

type System = Literal["slurm", "htcondor", "kuberay", "cloud", "docker"]

# A wheel contains the templates inside the package. A source checkout has them in the top-level `cluster/`.
_WHEEL_TEMPLATES = Path(__file__).with_name("templates")
TEMPLATES_DIRECTORY = _WHEEL_TEMPLATES if _WHEEL_TEMPLATES.is_dir() else Path(__file__).parents[2] / "cluster"
BATCH_SYSTEMS = ("slurm", "htcondor")

# These values appear where quoting is impossible: in #SBATCH lines and in shell commands built by Ray's launcher.
_OPTION_PATTERNS = {
    "name": (
        r"[a-z]([a-z0-9-]{0,28}[a-z0-9])?",
        "up to 30 lower-case letters, digits and dashes, starting with a letter",
    ),
    "image": (r"[A-Za-z0-9][A-Za-z0-9._/:@-]*", "an image name such as registry.example.org/group/ectsearch:1"),
}


@dataclass(frozen=True)
class JobResources:
    """The resources to request for a job or cluster.

    Attributes:
        node_count: The number of training nodes.
        cpu_count: CPUs per node.
        gpu_count: GPUs per node.
        memory_gb: Memory per node, in GB.
        time_limit_hours: The time limit of a Slurm job.
    """

    node_count: int = 1
    cpu_count: int = 8
    gpu_count: int = 0
    memory_gb: int = 32
    time_limit_hours: int = 24

    def __post_init__(self) -> None:
        for option, value, minimum in (
            ("--nodes", self.node_count, 1),
            ("--cpus", self.cpu_count, 1),
            ("--gpus", self.gpu_count, 0),
            ("--memory-gb", self.memory_gb, 1),
            ("--hours", self.time_limit_hours, 1),
        ):
            if value < minimum:
                raise UserError(f"{option} must be at least {minimum}, not {value}.")


def _validate_options(
    system: System, arguments: Sequence[str], resources: JobResources, name: str, image: str | None
) -> None:
    for option, value in (("name", name), ("image", image)):
        pattern, description = _OPTION_PATTERNS[option]
        if value is not None and not re.fullmatch(pattern, value):
            raise UserError(f"--{option} must be {description}, not {value!r}.")
    if system in BATCH_SYSTEMS and not arguments:
        raise UserError(f"{system} requires a command to run, as in `ectsearch cluster {system} -- tune ect`.")
    if system not in BATCH_SYSTEMS and arguments:
        raise UserError(f"{system} does not accept a command. Start the cluster, then use `ectsearch submit`.")
    if system in ("kuberay", "cloud") and not image:
        raise UserError(f"{system} requires --image. `ectsearch cluster docker` writes a Dockerfile to build one.")
    if system in BATCH_SYSTEMS and resources.gpu_count and (torch_version := version("torch")).endswith("+cpu"):
        raise UserError(
            f"--gpus {resources.gpu_count} needs a CUDA build of torch, but this environment has {torch_version}. "
            "Delete .venv and run `UV_TORCH_BACKEND=cu130 make install`, with the nodes' CUDA version."
        )
    if system == "htcondor" and resources.node_count > 1:
        raise UserError(
            f"htcondor supports only one node, not --nodes {resources.node_count}. "
            "Omit --nodes, and increase --cpus or --gpus."
        )


def write_cluster_files(
    system: System,
    output_directory: Path,
    arguments: Sequence[str],
    resources: JobResources,
    *,
    name: str = "ectsearch",
    image: str | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Render the templates of `system`, and return the paths of the written files.

    Args:
        system: The batch system or platform.
        output_directory: The directory to write to.
        arguments: The command that a batch job runs, in the current directory and with the current interpreter. Must
            be empty for other systems.
        resources: The resources to request.
        name: The name of the job or cluster, and the prefix of the file names.
        image: The container image. Required for `kuberay` and `cloud`.
        overwrite: Whether to replace existing files.

    Raises:
        UserError: If an option is invalid for `system`, or a file exists. No file is written in that case.
    """
    _validate_options(system, arguments, resources, name, image)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES_DIRECTORY / system),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"shell": shlex.quote, "shell_words": shlex.join, "yaml": json.dumps}
    context = vars(resources) | {
        "name": name,
        "image": image,
        "arguments": arguments,
        "ray_version": version("ray"),
        "python": sys.executable,
        "working_directory": str(Path.cwd()),
    }
    contents = {
        output_directory / template_name.replace("NAME", name): templates.get_template(template_name).render(context)
        for template_name in templates.list_templates()
    }
    if not overwrite and (existing_path := next((path for path in contents if path.exists()), None)):
        raise UserError(f"{existing_path} exists. Choose another --out or --name, or add --overwrite.")
    for path, text in contents.items():
        write_bytes(path, os.fsencode(text))
        if text.startswith("#!"):
            path.chmod(path.stat().st_mode | stat.S_IXUSR)
    return list(contents)
