"""A search whose training time is negligible, and the checks on its record."""

import time
from collections import Counter

from ectsearch.tracking.tracker import connect_to_store
from support.commands import create_small_dataset

SPACE = "lr: {low: 1e-4, high: 2e-2, log: true}\nwidth: 8\ndepth: 1\nheads: 1\nk: 4\nbatch_size: 100\nprecision: fp32\n"
TIMEOUT_SECONDS = 900  # Ray takes minutes to start on a busy machine
MLFLOW_STATUSES = {"complete": "FINISHED", "pruned": "KILLED"}


def build_tiny_search_command(directory, data=None, out=None, jet_counts=(600, 200, 200)):
    """Write a data set of `jet_counts` and a space into `directory`, and return the search's arguments.

    `data` and `out` override `--data` and `--out`. The arguments do not include `--trials`.
    """
    if not (directory / "data").exists():
        create_small_dataset(directory, jet_counts)
    (directory / "space.yaml").write_text(SPACE)
    options = {
        "--data": data or directory / "data",
        "--out": out or directory / "runs/search",
        "--space": directory / "space.yaml",
        "--max-epochs": 6,
    }
    return ["tune", "ect", *(str(argument) for option in options.items() for argument in option)]


def wait_until(condition, description, timeout=TIMEOUT_SECONDS):
    """Poll `condition` and return its first true value. After `timeout` seconds, raise an error with `description`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout} s for {description}.")
        time.sleep(0.2)
    return value


def count_epochs(run):
    """Return the total number of recorded epochs in the trials of `run`."""
    return sum(trial.epoch_count for trial in run.read_trials())


def check_progress_preserved(earlier_trials, later_trials):
    """Check that `later_trials` keep every epoch of `earlier_trials`. A retrained epoch has a different timestamp."""
    for earlier in earlier_trials:
        later = later_trials[earlier.id]
        assert later.params == earlier.params, f"{earlier.name} has different parameters"
        assert later.history[: earlier.epoch_count] == earlier.history, f"{earlier.name} has a different history"
        is_unchanged = (later.state, later.epoch_count) == (earlier.state, earlier.epoch_count)
        assert earlier.state == "running" or is_unchanged, f"{earlier.name} ran again"
        assert earlier.mlflow_run_id in (None, later.mlflow_run_id), f"{earlier.name} has a different MLflow run"


def check_search_record(run, trial_count, store_uri):
    """Check that `run` has `trial_count` distinct finished trials, each logged exactly once to `store_uri`."""
    trials = run.read_trials()
    assert [trial.id for trial in trials] == list(range(trial_count))
    assert len({str(trial.params) for trial in trials}) == trial_count
    assert all(trial.state in MLFLOW_STATUSES for trial in trials), [(trial.state, trial.reason) for trial in trials]
    assert run.selection["trials"] == trial_count
    client, experiment_id = connect_to_store(store_uri)
    mlflow_runs = client.search_runs([experiment_id], f"tags.`ectsearch.run` = '{run.id}'")
    keys = Counter(mlflow_run.data.tags["ectsearch.key"] for mlflow_run in mlflow_runs)
    assert keys == Counter(["search", *(f"trials/{trial.id}" for trial in trials)])
    infos = {mlflow_run.data.tags["ectsearch.key"]: mlflow_run.info for mlflow_run in mlflow_runs}
    assert infos["search"].status == "FINISHED"
    for trial in trials:
        info = infos[f"trials/{trial.id}"]
        assert info.status == MLFLOW_STATUSES[trial.state]
        losses = sorted((point.step, point.value) for point in client.get_metric_history(info.run_id, "val_loss"))
        assert losses == [(epoch, metrics["loss"]) for epoch, metrics in enumerate(trial.history, 1)]
