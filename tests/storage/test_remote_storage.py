"""Runs and data sets on an S3 server and on a simulated network file system, without Ray."""

import select
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from ectsearch.data.dataset import DataSet
from ectsearch.errors import UserError
from ectsearch.ingest.prepare import prepare
from ectsearch.runs.directory import acquire_run, locate_run
from ectsearch.runs.run import Run
from ectsearch.search import journal_segments
from ectsearch.search.controller import SearchController
from ectsearch.search.executor import StepResult
from ectsearch.search.journal import Journal
from ectsearch.search.samplers import SearchSampler
from ectsearch.storage import lease
from ectsearch.storage.atomic import write_bytes
from ectsearch.storage.network import is_on_network_storage
from ectsearch.storage.paths import resolve_path
from support.commands import get_environment, run_ectsearch
from tests.helpers.search import build_config
from tests.helpers.stored_runs import STORED_DIRECTORY

DATASET = DataSet.open(STORED_DIRECTORY / "2/data")


@pytest.fixture
def config(tmp_path):
    return build_config(tmp_path, dataset=DATASET)


@pytest.fixture
def nfs_directory(tmp_path, monkeypatch):
    """Return a local directory that the mount table lists as NFS."""
    mount_types = {"/": "ext4", tmp_path / "nfs": "nfs4", tmp_path / "nfs/scratch": "tmpfs"}
    mounts = [SimpleNamespace(mountpoint=str(path), fstype=mount_type) for path, mount_type in mount_types.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    return tmp_path / "nfs"


@pytest.fixture(params=[pytest.param("bucket", marks=pytest.mark.slow), "nfs_directory"])
def remote_run_path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 2.0)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    return resolve_path(request.getfixturevalue(request.param) / tmp_path.name / "run")


def record_trials(out, config, trial_count):
    """Extend the run at `out` to `trial_count` trials with synthetic metrics, and return them."""
    with acquire_run(out, config, DATASET) as run:
        journal, sampler = Journal(run, "trials"), SearchSampler(config, trial_count)
        while trial := sampler(journal):
            journal.record_epoch(trial, {"auc": 0.5 + trial.id / 100})
            journal.record_cost(trial, {"latency_us": 1.0})
            journal.finish_trial(trial, "complete")
            run.write_trial(trial)
    return journal.trials


def test_innermost_mount_determines_storage_type(nfs_directory):
    paths = (nfs_directory / "runs/a", nfs_directory / "scratch/a", nfs_directory.parent)
    assert [is_on_network_storage(path) for path in paths] == [True, False, False]


@pytest.mark.slow
def test_remote_journal_resumes_and_mlflow_store_is_local(remote_run_path, config, tmp_path, monkeypatch):
    from ectsearch.tracking.tracker import get_default_store_uri, get_tracking_uri

    monkeypatch.setattr(journal_segments, "MAX_SEGMENT_BYTES", 1500)
    initial_trials = record_trials(remote_run_path, config, 2)
    extended_trials = record_trials(remote_run_path, config, 3)
    assert extended_trials[:2] == initial_trials
    run = Run.open(Path(str(remote_run_path)))
    assert run.read_trials() == extended_trials
    (store_directory,) = tmp_path.glob("ectsearch-stores-*/*")
    assert get_tracking_uri(run) == get_default_store_uri(store_directory)


@pytest.mark.slow
def test_run_copied_from_s3_resumes_locally(bucket, config, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    remote_path = resolve_path(bucket / "copied")
    trials = record_trials(remote_path, config, 2)
    for path in [remote_path / "run.json", *remote_path.glob("journal.*")]:
        write_bytes(tmp_path / "copy" / path.name, path.read_bytes())
    assert record_trials(tmp_path / "copy", config, 3)[:2] == trials


def test_remote_default_directory_is_found_by_content(remote_run_path, config):
    path = remote_run_path / "tune-ect-0123abcd"
    record_trials(path, config, 0)
    assert locate_run(config, DATASET, parent=remote_run_path).path == path


def test_renewed_lease_excludes_second_driver(remote_run_path, config):
    with lease.hold_lease(remote_run_path), pytest.raises(UserError, match="is locked by another ectsearch process"):
        record_trials(remote_run_path, config, 1)


def test_lease_of_killed_driver_expires(remote_run_path, config, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.1)
    write_bytes(remote_run_path / lease.LEASE_FILE_NAME, b"killed-driver 7")
    assert len(record_trials(remote_run_path, config, 1)) == 1
    assert not (remote_run_path / lease.LEASE_FILE_NAME).exists()


def test_replaced_driver_cannot_write_journal(remote_run_path, config, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 60)
    with acquire_run(remote_run_path, config, DATASET) as run:
        write_bytes(remote_run_path / lease.LEASE_FILE_NAME, b"new-driver")
        with pytest.raises(UserError, match="has taken over"):
            Journal(run, "trials")
    assert (remote_run_path / lease.LEASE_FILE_NAME).read_bytes() == b"new-driver"


def test_replaced_driver_cannot_write_model(remote_run_path, config, monkeypatch):
    monkeypatch.setattr(lease, "RENEWAL_SECONDS", 60)
    with acquire_run(remote_run_path, config, DATASET) as run:
        controller = SearchController(run, Journal(run, "trials"), SearchSampler(config, 1), lambda trial: None)
        assert controller.has_pending_trial()
        trial, _ = controller.start_trial()
        write_bytes(remote_run_path / lease.LEASE_FILE_NAME, b"new-driver")
        with pytest.raises(UserError, match="has taken over"):
            controller.process_result(trial, StepResult([{"auc": 0.9}], model=b"stale"))
        assert not run.get_model_path(trial).exists()


@pytest.mark.slow
def test_dataset_round_trips_through_s3(bucket, small_dataset):
    train, valid, test = ([small_dataset.path.parent / f"{split}.parquet"] for split in ("train", "valid", "test"))
    prepare(train, bucket / "data", valid=valid, test=test)
    remote_dataset = DataSet.open(bucket / "data")
    assert (str(remote_dataset.path), remote_dataset.fingerprint) == ("s3://jets/data", small_dataset.fingerprint)
    assert remote_dataset.read_sample("valid", 50).to_arrow() == small_dataset.read_sample("valid", 50).to_arrow()
    with pytest.raises(UserError, match="nothing on S3 is overwritten"):
        prepare(train, bucket / "data")


@pytest.mark.slow
def test_wrong_credentials_are_not_reported_as_missing_run(bucket):
    assert "is not a run" in run_ectsearch("trials", "s3://jets/none", exit_code=1).stderr
    result = run_ectsearch("trials", "s3://jets/none", exit_code=1, AWS_SECRET_ACCESS_KEY="wrong")
    assert "Cannot reach s3://jets/none" in result.stderr


@pytest.mark.slow
def test_custom_endpoint_skips_metadata_service_and_restores_environment(bucket):
    script = (
        "import os, pathlib; from ectsearch.storage.paths import resolve_path\n"
        "path = resolve_path(pathlib.Path('s3://jets/environment')); path.write_bytes(b'content')\n"
        "print(path.read_bytes().decode(), 'AWS_EC2_METADATA_DISABLED' in os.environ)"
    )
    with socket.create_server(("127.0.0.1", 0)) as fake_service:
        service_url = f"http://127.0.0.1:{fake_service.getsockname()[1]}"
        environment = get_environment(AWS_EC2_METADATA_SERVICE_ENDPOINT=service_url)
        del environment["AWS_EC2_METADATA_DISABLED"]
        result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
        pending_connections, _, _ = select.select([fake_service], [], [], 0)
    assert (result.stdout, pending_connections) == ("content False\n", []), result.stderr


def test_url_with_credentials_is_rejected_without_echoing_them():
    with pytest.raises(UserError, match="AWS_SECRET_ACCESS_KEY") as error_info:
        resolve_path(Path("s3://key:hun/ter2@jets/run"))
    assert "ter2" not in str(error_info.value)


def test_unsupported_s3_output_creates_no_local_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match="a local path"):
        write_bytes(Path("s3://jets/report.html"), b"")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("new_content", [b"", b"a much longer replacement"])
def test_object_replaced_between_open_and_read_is_read_again(bucket, monkeypatch, new_content):
    path = resolve_path(bucket / "replaced")
    path.write_bytes(b"old content")
    open_object = type(path).open

    def open_and_replace(self):
        monkeypatch.setattr(type(path), "open", open_object)
        file = open_object(self)
        self.write_bytes(new_content)
        return file

    monkeypatch.setattr(type(path), "open", open_and_replace)
    assert path.read_bytes() == new_content
