"""Job submission without a running cluster."""

import logging
import os
from pathlib import Path

import pytest

from ectsearch.cluster import jobs
from ectsearch.cluster.command import Command
from ectsearch.cluster.jobs import JobClient, build_entrypoint, build_job_environment
from ectsearch.errors import UserError
from support.commands import run_ectsearch
from support.servers import find_free_ports


@pytest.mark.slow
def test_unreachable_dashboard_is_reported():
    (port,) = find_free_ports(1)
    address = f"http://127.0.0.1:{port}"
    result = run_ectsearch("submit", "--address", address, "--list", exit_code=1, RAY_AUTH_TOKEN="0" * 64)
    assert "Cannot connect to a Ray dashboard" in result.stderr


def test_client_overrides_address_variable_and_restores_global_state(monkeypatch):
    observed_addresses = []
    monkeypatch.setattr(
        jobs, "JobSubmissionClient", lambda address: observed_addresses.append(os.environ["RAY_API_SERVER_ADDRESS"])
    )
    monkeypatch.setenv("RAY_API_SERVER_ADDRESS", "http://127.0.0.1:1")
    logging.disable(logging.DEBUG)
    try:
        JobClient("http://127.0.0.1:2")
        assert logging.root.manager.disable == logging.DEBUG
    finally:
        logging.disable(logging.NOTSET)
    assert observed_addresses == ["http://127.0.0.1:2"]
    assert os.environ["RAY_API_SERVER_ADDRESS"] == "http://127.0.0.1:1"


def test_job_environment_rejects_tracking_uri_with_password(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:5000")
    assert build_job_environment()["MLFLOW_TRACKING_URI"] == "http://127.0.0.1:5000"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://me:hunter2@127.0.0.1/mlflow")
    with pytest.raises(UserError, match="may contain a password") as exception_info:
        build_job_environment()
    assert "hunter2" not in str(exception_info.value)


def test_entrypoint_uses_absolute_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = Command(["tune", "ect"], "ect", data=Path("s3://jets/data"), out=Path("runs/a"))
    assert build_entrypoint(command, "python").endswith(f"--data s3://jets/data --out {tmp_path}/runs/a")
