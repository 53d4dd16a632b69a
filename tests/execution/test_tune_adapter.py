"""One search through `api.tune` with failing trials, Tune callbacks and an unreachable tracking server."""

import csv
import json
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from ectsearch.runs.run import Run
from ectsearch.tracking.tracker import connect_to_store, get_default_store_uri
from support.commands import get_environment, read_trials, run_ectsearch

pytestmark = pytest.mark.slow

MODEL = "tests.helpers.networks:FailingNetwork"
SEARCH_SCRIPT = """
import json, logging, sys, threading
from ray.tune import Callback
from ray.tune.logger import CSVLoggerCallback
from ectsearch import api

class RecordingCallback(Callback):
    def __init__(self):
        self.events, self.unpicklable = [], threading.Lock()

    def on_trial_result(self, iteration, trials, trial, result, **info):
        self.events.append(["result", trial.config, result])

    def on_trial_complete(self, iteration, trials, trial, **info):
        self.events.append(["complete", trial.config, str(trial)])

    def on_trial_error(self, iteration, trials, trial, **info):
        self.events.append(["error", trial.config, open(trial.error_file).read()])

logging.basicConfig(level=logging.WARNING)
model, data, out, space = sys.argv[1:]
callback = RecordingCallback()
api.tune(model, data, out, space=space, max_epochs=2, concurrent=2, callbacks=[callback, CSVLoggerCallback()])
print(json.dumps(callback.events, default=str))
"""


@pytest.fixture(scope="module")
def search(tmp_path_factory, small_dataset):
    directory = tmp_path_factory.mktemp("runs")
    space_path, run_directory = directory / "space.yaml", directory / "search"
    space_path.write_text("width: [8, 9, 11]\n")
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        result = subprocess.run(
            [sys.executable, "-c", SEARCH_SCRIPT, MODEL, small_dataset.path, run_directory, space_path],
            capture_output=True,
            text=True,
            env=get_environment(MLFLOW_TRACKING_URI=f"http://127.0.0.1:{closed_socket.getsockname()[1]}"),
        )
    assert result.returncode == 0, result.stderr
    arguments = ["--data", small_dataset.path, "--out", run_directory, "--space", space_path, "--max-epochs", 2]
    run_ectsearch("tune", MODEL, *arguments)
    return SimpleNamespace(run=Run.open(run_directory), events=json.loads(result.stdout), log=result.stderr)


def get_events(search, kind):
    return [(config, content) for event_kind, config, content in search.events if event_kind == kind]


def test_failing_trials_do_not_affect_other_trials(search):
    trials = {trial.params["width"]: trial for trial in search.run.read_trials()}
    assert {width: trial.state for width, trial in trials.items()} == {8: "complete", 9: "failed", 11: "failed"}
    assert trials[9].reason == "MemoryError: injected allocation failure"
    assert trials[11].reason.startswith("Diverged")
    assert search.run.winner().params == {"width": 8}


def test_mlflow_is_updated_by_next_command_after_outage(search):
    assert "MLflow" in search.log
    client, _ = connect_to_store(get_default_store_uri(search.run.path.parent))
    trials = read_trials(search.run.path)
    statuses = {trial["params"]["width"]: client.get_run(trial["mlflow_run_id"]).info.status for trial in trials}
    assert statuses == {8: "FINISHED", 9: "FAILED", 11: "FAILED"}


def test_callbacks_receive_hyperparameters_and_metrics_of_each_epoch(search):
    winner, results = search.run.winner(), get_events(search, "result")
    assert [config for config, _ in results] == [{"width": 8}] * 2
    for epoch, ((_, result), metrics) in enumerate(zip(results, winner.history, strict=True), 1):
        assert (result["training_iteration"], result["trial_number"]) == (epoch, winner.id)
        assert (result["auc"], result["train_loss"]) == (metrics["auc"], metrics["train_loss"])
        assert winner.cost.items() <= result.items()
    assert [result["state"] for _, result in results] == ["running", "complete"]
    assert get_events(search, "complete") == [({"width": 8}, winner.name)]


def test_failed_trials_are_errors_in_tune(search):
    errors = {config["width"]: error for config, error in get_events(search, "error")}
    assert errors.keys() == {9, 11}
    assert "injected allocation failure" in errors[9]


def test_logger_callback_files_are_kept_in_run_directory(search):
    winner = search.run.winner()
    (path,) = search.run.path.glob(f"tune/trials-*/{winner.id:04d}-*/progress.csv")
    aucs = [float(row["auc"]) for row in csv.DictReader(path.read_text().splitlines())]
    assert aucs == [metrics["auc"] for metrics in winner.history]
