"""A real MLflow store after changes by users and by MLflow upgrades."""

import logging
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from alembic import command
from mlflow import MlflowClient
from mlflow.store.db.utils import _get_alembic_config

from ectsearch.errors import UserError
from ectsearch.runs.run import Run
from ectsearch.tracking.tracker import Tracker, connect_to_store, get_default_store_uri
from support.commands import get_environment
from tests.helpers.stored_runs import copy_stored_run

pytestmark = pytest.mark.slow


def update_store(directory):
    run = Run.open(directory / "run")
    tracker = Tracker(run)
    tracker.log_trials(*run.read_trials())
    return tracker


def execute_sql(database, statement):
    with closing(sqlite3.connect(database)) as connection, connection:
        return connection.execute(statement).fetchall()


@pytest.fixture(autouse=True)
def use_default_store(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("template")
    run = copy_stored_run(directory / "run")
    tracker = Tracker(run, get_default_store_uri(directory))
    tracker.log_trials(*run.read_trials())
    tracker.client.log_text(tracker.main_run_id, "first", "first.txt")
    return directory


@pytest.fixture
def runs_directory(template_directory, tmp_path):
    return shutil.copytree(template_directory, tmp_path / "runs")


def test_deleted_experiment_is_restored(runs_directory):
    client, experiment_id = connect_to_store(get_default_store_uri(runs_directory))
    client.delete_experiment(experiment_id)
    tracker = update_store(runs_directory)
    assert [run.info.run_id for run in client.search_runs([experiment_id])] == [tracker.main_run_id]


def test_deleted_run_is_reported_with_its_fix(runs_directory, caplog):
    tracker = update_store(runs_directory)
    tracker.client.delete_run(run_id := tracker.main_run_id)
    tracker = update_store(runs_directory)
    assert not tracker.try_write(lambda: tracker.main_run_id)
    assert f"mlflow runs restore --run-id {run_id}" in caplog.text


@pytest.mark.parametrize("change", ["move", "copy", "copy without artifacts"])
def test_artifacts_are_relocated_with_the_store(runs_directory, tmp_path, change):
    tracker = update_store(runs_directory)
    run_id, destination = tracker.main_run_id, tmp_path / "100% moved"
    tracker.client.create_registered_model("tagger")
    tracker.client.create_model_version("tagger", tracker.client.get_run(run_id).info.artifact_uri, run_id)
    shutil.copytree(runs_directory, destination)
    if change == "move":
        shutil.rmtree(runs_directory)
    elif change == "copy without artifacts":
        shutil.rmtree(destination / "mlartifacts")

    client = update_store(destination).client
    new_id = client.create_run(tracker.experiment_id).info.run_id
    client.log_text(new_id, "second", "second.txt")
    assert [artifact.path for artifact in client.list_artifacts(run_id)] == ["first.txt"]
    assert sorted(path.name for path in destination.rglob("*.txt")) == ["first.txt", "second.txt"]
    assert [path.name for path in runs_directory.rglob("*.txt")] == ([] if change == "move" else ["first.txt"])
    assert client.get_model_version_download_uri("tagger", "1").startswith(destination.as_uri())


def test_older_schema_is_migrated_only_in_a_default_store(runs_directory, monkeypatch):
    database, uri = runs_directory / "mlflow.db", get_default_store_uri(runs_directory)
    [(run_id,)] = execute_sql(database, "SELECT run_uuid FROM runs")
    command.downgrade(_get_alembic_config(uri), "-2")
    [(revision,)] = execute_sql(database, "SELECT version_num FROM alembic_version")
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", uri)
        with pytest.raises(UserError, match=f"revision {revision}.*mlflow db upgrade"):
            connect_to_store(uri)
    assert update_store(runs_directory).main_run_id == run_id
    assert "auc" in MlflowClient(uri).get_run(run_id).data.metrics
    assert execute_sql(runs_directory / f"mlflow.db.{revision}.backup", "SELECT * FROM alembic_version") == [
        (revision,)
    ]


@pytest.mark.parametrize(("change", "message"), [("newer", "Upgrade MLflow"), ("corrupt", "It is corrupt")])
def test_unusable_store_is_reported_once_and_left_unchanged(runs_directory, caplog, change, message):
    database = runs_directory / "mlflow.db"
    if change == "newer":
        execute_sql(database, "UPDATE alembic_version SET version_num = 'ffffffffffff'")
    else:
        database.write_bytes(b"not a database" * 100)
    content = database.read_bytes()
    assert not update_store(runs_directory).try_write(lambda: None)
    assert caplog.text.count(message) == caplog.text.count("rename the file") == 1
    assert database.read_bytes() == content


def test_failed_write_is_one_warning_without_a_traceback(runs_directory, caplog, monkeypatch):
    tracker = update_store(runs_directory)
    monkeypatch.setattr(logging.getLogger("mlflow"), "propagate", True)
    execute_sql(
        runs_directory / "mlflow.db", "CREATE TRIGGER reject BEFORE INSERT ON tags BEGIN SELECT missing_function(); END"
    )
    caplog.clear()
    assert not tracker.try_write(lambda: tracker.client.set_tag(tracker.main_run_id, "key", "value"))
    assert [(record.name, record.exc_info) for record in caplog.records] == [("ectsearch.tracking.tracker", None)]


@pytest.mark.parametrize(
    ("name", "expected"), [("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0"), ("MLFLOW_DISABLE_TELEMETRY", "true")]
)
def test_client_settings_apply_only_during_the_call(runs_directory, monkeypatch, name, expected):
    monkeypatch.delenv(name, raising=False)
    values = []
    update_store(runs_directory).try_write(lambda: values.append(os.environ[name]))
    assert values == [expected]
    assert name not in os.environ


def test_model_loader_changes_no_mlflow_setting():
    code = "import os, mlflow; old = set(os.environ); import ectsearch.search.pyfunc; print(*set(os.environ) - old)"
    variables = {name: value for name, value in get_environment().items() if not name.startswith("MLFLOW_")}
    assert "MLFLOW" not in subprocess.check_output([sys.executable, "-c", code], env=variables, text=True)
