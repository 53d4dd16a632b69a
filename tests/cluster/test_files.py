"""The files of `ectsearch cluster`, validated with each system's linter or schema if it is installed."""

import json
import shutil
import subprocess
import sys
from importlib.resources import files

import jsonschema
import pytest

from ectsearch.cluster.files import JobResources, write_cluster_files
from ectsearch.errors import UserError
from ectsearch.yaml_files import parse_yaml
from support.commands import run_ectsearch

ARGUMENTS_WITH_METACHARACTERS = [
    "tune",
    "ect",
    "--out",
    'it\'s a "run" $(touch ran) `touch ran` {{ 1 }} *\n#SBATCH --nodes=9',
    "--set",
    "",
]
IMAGE = "registry.example.org/group/ectsearch:1"


@pytest.mark.slow
@pytest.mark.parametrize("system", ["slurm", "htcondor"])
def test_script_passes_arguments_without_shell_expansion(system, tmp_path, monkeypatch):
    directory = tmp_path / "my $HOME's directory"
    directory.mkdir()
    fake_python = directory / "python"
    fake_python.write_text('#!/bin/sh\nprintf \'%s\\0\' "$PWD" "$@"\n')
    fake_python.chmod(0o700)
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "executable", str(fake_python))
    script = write_cluster_files(system, tmp_path, ARGUMENTS_WITH_METACHARACTERS, JobResources())[0]
    output = subprocess.check_output([script], cwd="/", env={"SLURM_JOB_NUM_NODES": "1"}, text=True)
    assert output.split("\0")[:-1] == [str(directory), "-m", "ectsearch", *ARGUMENTS_WITH_METACHARACTERS]
    assert list(directory.iterdir()) == [fake_python]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tool", "system", "arguments"),
    [("shellcheck", "slurm", ["tune", "ect"]), ("shellcheck", "htcondor", ["tune", "ect"]), ("hadolint", "docker", [])],
)
def test_file_passes_linter(tool, system, arguments, tmp_path, monkeypatch):
    monkeypatch.setattr("ectsearch.cluster.files.version", lambda package: "1.0")
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")
    subprocess.run([tool, write_cluster_files(system, tmp_path, arguments, JobResources(gpu_count=1))[0]], check=True)


def test_htcondor_parses_submit_file(tmp_path, monkeypatch):
    monkeypatch.setattr("ectsearch.cluster.files.version", lambda package: "1.0")
    monkeypatch.setenv("CONDOR_CONFIG", "/dev/null")
    htcondor = pytest.importorskip("htcondor2")
    _, file = write_cluster_files("htcondor", tmp_path, ["tune", "ect"], JobResources(cpu_count=4, gpu_count=2))
    job = htcondor.Submit(file.read_text())
    assert (job["executable"], job["request_cpus"], job["request_gpus"]) == ("ectsearch.sh", "4", "2")


@pytest.mark.slow
@pytest.mark.parametrize("gpu_count", [0, 2])
def test_kuberay_pods_match_kubernetes_schema(gpu_count, tmp_path):
    validator = pytest.importorskip("kubernetes_validate")
    (file,) = write_cluster_files("kuberay", tmp_path, [], JobResources(node_count=3, gpu_count=gpu_count), image=IMAGE)
    spec = parse_yaml(file, "cluster file")["spec"]
    (workers,) = spec["workerGroupSpecs"]
    for group in (spec["headGroupSpec"], workers):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]}
        validator.validate(pod, "1.33", strict=True)
    limits = workers["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert (workers["replicas"], int(limits.get("nvidia.com/gpu", 0))) == (3, gpu_count)
    assert spec["authOptions"] == {"mode": "token"}


@pytest.mark.slow
def test_cloud_file_matches_ray_schema(tmp_path):
    run_ectsearch("cluster", "cloud", "--image", IMAGE, "--nodes", 3, "--name", "no", "--out", tmp_path)
    content = parse_yaml(tmp_path / "no-aws.yaml", "cluster file")
    jsonschema.validate(content, json.loads((files("ray") / "autoscaler/ray-schema.json").read_text()))
    assert (content["docker"]["image"], content["max_workers"]) == (IMAGE, 3)


@pytest.mark.parametrize(
    ("system", "arguments", "options", "message"),
    [
        ("slurm", ["tune", "ect"], {"name": "a\n#SBATCH --nodes=9"}, "--name must be"),
        ("cloud", [], {"image": "x; true"}, "--image must be"),
        ("kuberay", [], {}, "kuberay requires --image"),
        ("slurm", [], {}, "slurm requires a command"),
        ("docker", ["tune", "ect"], {}, "docker does not accept a command"),
    ],
)
def test_invalid_option_raises_and_writes_no_file(system, arguments, options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        write_cluster_files(system, tmp_path, arguments, JobResources(), **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_unknown_option_is_rejected_before_submission(tmp_path):
    result = run_ectsearch("cluster", "slurm", "--out", tmp_path, "--", "tune", "ect", "--trails", 3, exit_code=2)
    assert "--trails" in result.stderr


def test_existing_file_is_not_overwritten(tmp_path):
    (tmp_path / "Dockerfile").write_text("existing content")
    with pytest.raises(UserError, match="--overwrite"):
        write_cluster_files("docker", tmp_path, [], JobResources())
    assert (tmp_path / "Dockerfile").read_text() == "existing content"


def test_gpu_job_is_rejected_with_cpu_build_of_torch(tmp_path, monkeypatch):
    monkeypatch.setattr("ectsearch.cluster.files.version", lambda package: "2.16.0+cpu")
    with pytest.raises(UserError, match=r"--gpus 2 needs a CUDA build.*UV_TORCH_BACKEND"):
        write_cluster_files("slurm", tmp_path, ["tune", "ect"], JobResources(gpu_count=2))
