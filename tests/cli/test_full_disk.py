"""A write to a full disk gives a single error message and preserves the stored content."""

import sqlite3
import subprocess
from pathlib import Path

import pytest

from ectsearch.storage.atomic import write_atomically
from ectsearch.storage.disk_space import describe_full_disk, is_disk_full
from support.commands import COMMAND, get_environment
from tests.helpers.stored_runs import copy_stored_run

FULL_DEVICE = Path("/dev/full")
pytestmark = pytest.mark.skipif(not FULL_DEVICE.exists(), reason="needs /dev/full")


def test_failed_write_names_file_and_keeps_previous_content(tmp_path):
    path = tmp_path / "trial.json"
    path.write_text("previous")
    with pytest.raises(OSError) as error_info, write_atomically(path) as temporary_path:
        temporary_path.symlink_to(FULL_DEVICE)
        temporary_path.write_text("next")
    assert describe_full_disk(error_info.value).startswith(f"Cannot write to {path}: No space left on device.")
    assert [(entry, entry.read_text()) for entry in tmp_path.iterdir()] == [(path, "previous")]


@pytest.mark.slow
def test_wrapped_error_gives_single_message(tmp_path):
    code = "try:\n    open('/dev/full', 'wb', 0).write(b'x')\nexcept OSError:\n    raise RuntimeError('wrapped')"
    (tmp_path / "writer.py").write_text(code)
    command = [*COMMAND, "--import", "writer", "trials", "run"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=get_environment())
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "No space left on device. Free some space" in result.stderr


@pytest.mark.slow
def test_mlflow_store_is_created_after_space_is_freed(tmp_path, monkeypatch, caplog):
    from ectsearch.tracking.tracker import Tracker

    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    run, connect = copy_stored_run(tmp_path / "run"), sqlite3.connect

    def connect_with_size_limit(database, **options):
        connection = connect(database, **options)
        if database != ":memory:":
            connection.execute("PRAGMA max_page_count = 20")
        return connection

    with monkeypatch.context() as patch, pytest.raises(sqlite3.Error) as error_info:
        patch.setattr(sqlite3, "connect", connect_with_size_limit)
        Tracker(run).log_trials(*run.read_trials())
    assert is_disk_full(error_info.value)

    tracker = Tracker(run)
    tracker.log_trials(*run.read_trials())
    assert "auc" in tracker.client.get_run(tracker.main_run_id).data.metrics
    assert "MLflow" not in caplog.text
