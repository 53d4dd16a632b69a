"""The files in `tests/stored`, which earlier releases wrote, open and give the same results."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from ectsearch import api
from ectsearch.runs.overlap import get_removed_counts, remove_used_jets
from ectsearch.search.journal import Journal
from tests.helpers.rich import RICH_PATH
from tests.helpers.stored_runs import (
    INTERRUPTED_SEARCH_DIRECTORY,
    INTERRUPTED_SEARCH_OPTIONS,
    STORED_DIRECTORY,
    copy_interrupted_search,
)

TEST_JETS_PATH = STORED_DIRECTORY / "1/data/test-00000.parquet"


def assert_scores_match(scores, stored_directory):
    np.testing.assert_allclose(scores, pd.read_parquet(stored_directory / "scores.parquet"), atol=1e-4, rtol=0)


@pytest.mark.parametrize("version", ["1", "2", "4"])
def test_dataset_opens(version):
    dataset = api.DataSet.open(STORED_DIRECTORY / version / "data")
    assert [sum(map(len, dataset.iter_chunks(split))) for split in dataset.splits] == [120, 40, 40]


@pytest.mark.parametrize(
    "name",
    [
        "1/ect-best",
        "1/ect-paper",
        "1/particlenet-best",
        "1/part-paper",
        # Its stored layout has `tracks.keep: track_pt > 2`, which `predict` must apply to the unselected test jets.
        "2/ect-selected",
        "3/ect-search",
    ],
)
def test_run_reproduces_stored_scores(name, tmp_path):
    assert [trial.state for trial in api.trials(STORED_DIRECTORY / name)] == ["complete"]
    api.predict(STORED_DIRECTORY / name, TEST_JETS_PATH, tmp_path / "scores.parquet")
    assert_scores_match(pd.read_parquet(tmp_path / "scores.parquet"), STORED_DIRECTORY / name)


def test_run_with_custom_schema_reproduces_stored_scores(tmp_path):
    directory = STORED_DIRECTORY / "4/ect-rich"
    api.predict(directory, RICH_PATH, tmp_path / "scores.parquet")
    assert_scores_match(pd.read_parquet(tmp_path / "scores.parquet")[:40], directory)


@pytest.mark.parametrize("name", ["1/ect-best", "2/ect-selected", "3/ect-search", "4/ect-rich"])
def test_journal_reproduces_stored_trials(name, tmp_path):
    run = api.Run.open(shutil.copytree(STORED_DIRECTORY / name, tmp_path / "run"))
    assert Journal(run, "trials").trials == [replace(trial, mlflow_run_id=None) for trial in run.read_trials()]


def test_stored_identity_keys_match_used_jets():
    run = api.Run.open(STORED_DIRECTORY / "2/ect-selected")
    dataset = api.DataSet.open(STORED_DIRECTORY / "1/data")
    merged = replace(dataset, splits={"test": [shard for shards in dataset.splits.values() for shard in shards]})
    assert get_removed_counts(remove_used_jets(merged, [run]), "test") == {"train": 120, "valid": 40}


@pytest.mark.slow
def test_mlflow_model_reproduces_stored_scores():
    import mlflow.pyfunc

    model = mlflow.pyfunc.load_model(str(STORED_DIRECTORY / "1/mlflow-model/model"))
    assert_scores_match(model.predict(pd.read_parquet(TEST_JETS_PATH)), STORED_DIRECTORY / "1/mlflow-model")


@pytest.mark.slow
def test_interrupted_search_resumes_to_uninterrupted_results(tmp_path, monkeypatch):
    monkeypatch.setenv("ECTSEARCH_RUNS", str(tmp_path))
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    run_directory = copy_interrupted_search(tmp_path)
    stored_trials = api.Run.open(run_directory).read_trials()
    assert [trial.state for trial in stored_trials] == ["complete", "pruned", "pruned", "running"]

    run = api.tune("ect", **INTERRUPTED_SEARCH_OPTIONS)

    assert run.path == run_directory
    trials, expected = run.read_trials(), json.loads((INTERRUPTED_SEARCH_DIRECTORY / "expected.json").read_text())
    for trial, stored_trial in zip(trials, stored_trials, strict=False):
        assert trial.history[: stored_trial.epoch_count] == stored_trial.history, "a stored epoch was trained again"
    for trial, expected_trial in zip(trials, expected["trials"], strict=True):
        assert (trial.state, trial.params) == (expected_trial["state"], pytest.approx(expected_trial["params"]))
        # Rounding can reorder two jets, which changes the AUC of 40 jets by 0.003.
        for name, tolerance in (("loss", 1e-3), ("train_loss", 1e-3), ("auc", 1e-2), ("train_auc", 1e-2)):
            assert [metrics[name] for metrics in trial.history] == pytest.approx(expected_trial[name], abs=tolerance)
    assert run.winner().id == expected["selection"]["id"]
    assert run.selection["test"]["loss"] == pytest.approx(expected["selection"]["test"]["loss"], abs=1e-3)
