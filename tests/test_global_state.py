"""Importing ectsearch or calling `api` leaves the process-wide state of the caller unchanged."""

import json
import os
import subprocess
import sys

import pytest

from ectsearch.environment import set_default_environment, set_environment
from support.commands import get_environment


@pytest.fixture(scope="module")
def steps(tmp_path_factory):
    # An inherited variable would hide that ectsearch sets it.
    prefixes = ("MLFLOW_", "RAY_", "TUNE_", "GOMP_", "OMP_")
    variables = {name: value for name, value in get_environment().items() if not name.startswith(prefixes)}
    command = [sys.executable, "-m", "tests.helpers.global_state", tmp_path_factory.mktemp("state")]
    result = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["import", "prepare", "tune", "evaluate", "predict", "report", "export", "train"])
def test_step_changes_no_global_state(steps, name):
    assert steps[name]["changes"] == {}


@pytest.mark.slow
def test_local_search_listens_on_loopback_only(steps):
    assert {host.removeprefix("::ffff:") for host in steps["tune"]["result"]} == {"127.0.0.1"}


@pytest.mark.slow
def test_killed_raylet_raises_user_error(steps):
    assert "raylet was killed" in steps["train"]["result"]


def test_set_environment_restores_variables_after_an_error(monkeypatch):
    monkeypatch.setattr(os, "environ", {"CHANGED": "old", "REMOVED": "old"})
    with pytest.raises(KeyError), set_environment({"CHANGED": "new", "ADDED": "new", "REMOVED": None}):
        assert os.environ == {"CHANGED": "new", "ADDED": "new"}
        raise KeyError
    assert os.environ == {"CHANGED": "old", "REMOVED": "old"}


def test_set_default_environment_keeps_existing_values(monkeypatch):
    monkeypatch.setattr(os, "environ", {"EXISTING": "old"})
    with set_default_environment({"EXISTING": "new", "ADDED": "new"}):
        assert os.environ == {"EXISTING": "old", "ADDED": "new"}
    assert os.environ == {"EXISTING": "old"}
