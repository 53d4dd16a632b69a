"""Starting a local Ray's workers through the fork server."""

import json
import subprocess
import sys

import pytest

from ectsearch.execution.ray.runtime import CAN_FORK
from support.commands import get_environment

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CAN_FORK, reason="Workers are forked on Linux only.")]

THREE_WORKERS_SCRIPT = """
import json, os, pathlib, sys
import numpy, psutil, ray
from ectsearch.execution.ray.runtime import start_ray
from ectsearch.options import ResourceRequest

@ray.remote(num_cpus=0)
class ProcessInspector:
    def get_state(self):
        return {
            "parent_pid": os.getppid(),
            "is_group_leader": os.getpgid(0) == os.getpid(),
            "has_preloaded_modules": "ray.tune" in sys.modules,
            "variable": os.environ.get("VARIABLE"),
            "random_value": numpy.random.random(),
        }

with start_ray(ResourceRequest(), 1, pathlib.Path(os.devnull)):
    runtime_env = {"env_vars": {"VARIABLE": "a 'b' $c"}}
    actors = [ProcessInspector.remote(), ProcessInspector.options(runtime_env=runtime_env).remote()]
    states = ray.get([actor.get_state.remote() for actor in actors])
    (server,) = [child for child in psutil.Process().children() if "serve" in child.cmdline()]
    server.kill()
    actors.append(ProcessInspector.remote())
    states += ray.get([actor.get_state.remote() for actor in actors[::2]], timeout=120)
print(json.dumps([server.pid, *states]))
"""


def test_workers_are_forked_with_separate_state_and_start_after_the_server_is_killed():
    command = [sys.executable, "-c", THREE_WORKERS_SCRIPT]
    result = subprocess.run(command, capture_output=True, text=True, env=get_environment())
    assert result.returncode == 0, result.stderr
    server_pid, default, configured, default_after_kill, unforked = json.loads(result.stdout)
    assert default["parent_pid"] == configured["parent_pid"] == server_pid
    for state in (default, configured, default_after_kill):
        assert state["has_preloaded_modules"] and state["is_group_leader"]
    assert (default["variable"], configured["variable"]) == (None, "a 'b' $c")
    assert default["random_value"] != configured["random_value"]
    assert not unforked["has_preloaded_modules"]
