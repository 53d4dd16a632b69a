"""Jobs on a real single-node cluster that listens on loopback and requires a token."""

import secrets
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from ectsearch.runs.run import Run
from support.commands import run_ectsearch
from support.servers import find_free_ports, run_ray_node
from support.tiny_search import wait_until

pytestmark = pytest.mark.slow

TOKEN = secrets.token_hex(32)
# The cluster cannot import this model unless the job uploads it.
MODEL = "deep_sets:DeepSets"


@dataclass
class LocalCluster:
    dashboard_port: int
    home_directory: Path

    def run_submit(self, *arguments, exit_code=0, token=TOKEN):
        options = ["--address", f"http://127.0.0.1:{self.dashboard_port}", "--python", sys.executable]
        return run_ectsearch("submit", *options, *arguments, exit_code=exit_code, RAY_AUTH_TOKEN=token)


@pytest.fixture(scope="module")
def cluster():
    port, dashboard_port = find_free_ports(2)
    options = ["--head", f"--port={port}", f"--dashboard-port={dashboard_port}", "--num-cpus=1", "--num-gpus=0"]
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as home_directory,
        run_ray_node(Path(home_directory), TOKEN, *options, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
    ):
        yield LocalCluster(dashboard_port, Path(home_directory))


def test_job_trains_uploaded_model_and_can_be_stopped(cluster, small_dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("space.yaml").write_text("width: 8\nlr: {low: 1e-3, high: 1e-2}\n")
    out = Path("runs/it's $(a) run")
    command = ["tune", MODEL, "--data", small_dataset.path, "--out", out, "--space", "space.yaml", "--max-epochs", 2]
    job_id = cluster.run_submit("--detach", "--", *command, "--trials", 1000).stdout.strip()
    wait_until((out / "trials/0001/trial.json").exists, "the second trial")
    assert cluster.run_submit("--stop", job_id).stdout.split()[:2] == [job_id, "stopped"]

    log = cluster.run_submit("--attach", job_id, exit_code=1).stdout
    assert "trial 0 complete" in log
    assert "Repeat the command to resume" in log
    assert list(Run.open(out).config.space) == ["lr"]
    for file in [*cluster.home_directory.glob("session_latest/logs/**/*.*"), tmp_path / "runs/mlflow.db"]:
        assert TOKEN.encode() not in file.read_bytes(), file


def test_request_exceeding_cluster_resources_fails(cluster, tmp_path):
    command = ["train", "ect", "--out", tmp_path / "run", "--workers", 2]
    result = cluster.run_submit("--dry-run", "--", *command, exit_code=1)
    assert "need 2 CPUs, and the cluster has 1" in result.stdout
    job_rows = [line.split()[1:4] for line in cluster.run_submit("--list").stdout.splitlines()]
    assert ["failed", "train", "ect"] in job_rows


def test_invalid_token_is_rejected(cluster):
    assert "requires a valid token" in cluster.run_submit("--list", exit_code=1, token="0" * 64).stderr
