"""Killed processes, and two searches on one MLflow store."""

import subprocess

import pytest

from ectsearch.runs.run import Run
from ectsearch.tracking.tracker import get_default_store_uri
from support.commands import COMMAND, get_environment
from support.fault_injection import FaultInjector, sample_faults
from support.tiny_search import build_tiny_search_command, check_search_record

pytestmark = pytest.mark.slow


def test_search_recovers_from_killed_worker_raylet_and_driver(tmp_path):
    with FaultInjector(tmp_path) as injector:
        for fault in sample_faults(0, kinds=["worker", "raylet", "driver"]):
            injector.inject_fault(fault)
        run = injector.finish_search()
        assert injector.list_processes() == []
    assert not list(run.path.rglob("state.pt"))


def test_two_concurrent_searches_create_and_share_one_store(tmp_path):
    directories = [tmp_path / "runs" / name for name in ("first", "second")]
    commands = [
        [*COMMAND, *build_tiny_search_command(tmp_path, out=directory), "--trials", "3", "--concurrent", "1"]
        for directory in directories
    ]
    drivers = [
        subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=get_environment()) for command in commands
    ]
    logs = [driver.communicate()[1] for driver in drivers]
    assert [driver.returncode for driver in drivers] == [0, 0], logs
    assert not any("MLflow" in log for log in logs)
    for directory in directories:
        check_search_record(Run.open(directory), 3, get_default_store_uri(tmp_path / "runs"))
