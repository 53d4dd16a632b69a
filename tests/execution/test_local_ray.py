"""Starting a local Ray on a shared or overloaded machine."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from ectsearch.device.process import SPIN_COUNT, limit_spin_waiting
from ectsearch.errors import UserError
from ectsearch.execution.ray import local, train_backend
from ectsearch.execution.resources import Allocation
from support.commands import ROOT, get_environment

HUNG_AGENT_SCRIPT = """
import sys, time
if any(argument.endswith("dashboard/agent.py") for argument in sys.orig_argv[:4]):
    time.sleep(3600)
"""

RETRY_SCRIPT = """
import json, os, pathlib, sys
import psutil, ray
from ray._private.node import Node
from ectsearch.execution.ray import local
from ectsearch.execution.ray.runtime import start_ray
from ectsearch.options import ResourceRequest

def list_processes():
    processes = psutil.Process().children(recursive=True)
    return [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]

start_ray_processes, failed_processes = Node.start_ray_processes, []

def fail_once(node):
    Node.start_ray_processes = start_ray_processes
    start_ray_processes(node)
    failed_processes.extend(process for process in list_processes() if "ECTSEARCH_SCRATCH" in process.environ())
    raise Exception("The current node timed out during startup.")

Node.start_ray_processes, local.RETRY_DELAYS_SECONDS = fail_once, [0]
with start_ray(ResourceRequest(), 1, pathlib.Path(sys.argv[1])) as (_, scratch_directory):
    dashboard = next(child for child in list_processes() if "dashboard/dashboard.py" in " ".join(child.cmdline()))
    print(json.dumps({
        "scratch_directory": str(scratch_directory),
        "scratch_mode": scratch_directory.stat().st_mode & 0o777,
        "dashboard_home": dashboard.environ()["HOME"],
        "worker_environment": ray.get(ray.remote(lambda: dict(os.environ)).remote()),
        "failed_process_count": len(failed_processes),
        "leaked_process_count": len(set(failed_processes) & set(list_processes())),
    }))
"""


@pytest.fixture(scope="module")
def startup_result(tmp_path_factory):
    """Start Ray once for all tests. The first attempt fails, and the dashboard agent never responds."""
    home = tmp_path_factory.mktemp("home")
    (home / "sitecustomize.py").write_text(HUNG_AGENT_SCRIPT)
    variables = get_environment(HOME=str(home), PYTHONPATH=os.pathsep.join(map(str, [ROOT, home])))
    variables = {name: value for name, value in variables.items() if name not in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")}
    command = [sys.executable, "-c", RETRY_SCRIPT, home / "ray.log"]
    result = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout) | {"home": home, "stderr": result.stderr}


@pytest.mark.slow
def test_failed_start_is_cleaned_up_and_retried(startup_result):
    assert startup_result["stderr"].count("Retrying") == 1
    assert "Traceback" not in startup_result["stderr"]
    assert "timed out during startup" in (startup_result["home"] / "ray.log").read_text()
    assert startup_result["failed_process_count"] >= 3
    assert startup_result["leaked_process_count"] == 0


@pytest.mark.slow
def test_scratch_directory_is_private_and_removed(startup_result):
    assert startup_result["scratch_mode"] == 0o700
    assert not Path(startup_result["scratch_directory"]).exists()


@pytest.mark.slow
def test_home_is_replaced_only_for_the_dashboard(startup_result):
    assert startup_result["worker_environment"]["HOME"] == str(startup_result["home"])
    assert startup_result["dashboard_home"] == startup_result["scratch_directory"]


@pytest.mark.slow
def test_workers_limit_spin_waiting(startup_result):
    assert startup_result["worker_environment"]["GOMP_SPINCOUNT"] == str(SPIN_COUNT)


def test_backend_limits_spin_waiting_in_workers_that_inherit_no_environment(monkeypatch):
    class InProcessWorkerGroup(list):
        def execute(self, function):
            function()

    monkeypatch.setattr(os, "environ", {})
    train_backend._TorchBackend().on_start(InProcessWorkerGroup(["worker"]), backend_config=None)
    assert os.environ == {"GOMP_SPINCOUNT": str(SPIN_COUNT)}


@pytest.mark.parametrize("variables", [{"OMP_WAIT_POLICY": "ACTIVE"}, {"GOMP_SPINCOUNT": "7"}])
def test_user_wait_policy_takes_precedence(monkeypatch, variables):
    monkeypatch.setattr(os, "environ", dict(variables))
    limit_spin_waiting()
    assert os.environ == variables


@pytest.mark.slow
def test_repeated_failures_raise_one_user_error(tmp_path, monkeypatch):
    attempts = []

    def fail_init(**options):
        attempts.append((options["num_gpus"], os.environ["CUDA_VISIBLE_DEVICES"]))
        raise Exception("The current node timed out during startup.")

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    monkeypatch.setattr(local.ray, "init", fail_init)
    monkeypatch.setattr(local, "RETRY_DELAYS_SECONDS", (0, 0))
    with pytest.raises(UserError, match=r"3 attempts \(.*timed out during startup.*\)\. See .*ray\.log"):
        local.start_local_ray(ExitStack(), Allocation(1, 1, 1, 1, True), [1], False, tmp_path / "ray.log")
    assert attempts == [(1, "6")] * 3
    assert (tmp_path / "ray.log").read_text().count("timed out") == 3
