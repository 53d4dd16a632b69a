"""The dry run of a search."""

import logging
import shutil

import optuna
import pytest
import torch

from ectsearch import api
from ectsearch.errors import UserError

pytestmark = pytest.mark.slow


class DryRunFinished(Exception):
    pass


def get_forecast(data, out, **options):
    def raise_forecast(forecast):
        raise DryRunFinished(forecast)

    options = {"settings": {"width": 8, "depth": 1, "batch_size": 64}} | options
    with pytest.raises(DryRunFinished) as exception_info:
        api.tune("ect", data, out, preview=raise_forecast, **options)
    return exception_info.value.args[0]


def test_dry_run_estimates_cost_without_side_effects(small_dataset, tmp_path, caplog):
    rng_state = torch.get_rng_state()
    with caplog.at_level(logging.WARNING, "optuna"):
        forecast = get_forecast(small_dataset.path, tmp_path / "runs/a", trials=20, max_epochs=9, task="b-vs-c")
        assert optuna.logging.get_verbosity() == logging.WARNING
    assert forecast.remaining_trial_count == 20
    assert forecast.epochs_per_trial == (pytest.approx(1 + 8 / 4), 9)
    assert 0 < forecast.training_seconds[0] < forecast.training_seconds[1]
    assert not list(tmp_path.iterdir())
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_dry_run_supports_space_with_few_valid_combinations(small_dataset, tmp_path):
    space = tmp_path / "space.yaml"
    space.write_text("width: {low: 10, high: 11}\nheads: {low: 11, high: 1000000}")
    forecast = get_forecast(small_dataset.path, tmp_path / "run", space=space, settings={"depth": 1, "batch_size": 64})
    assert len(forecast.epoch_seconds) == 1


def test_dry_run_detects_missing_shard(small_dataset, tmp_path):
    shutil.copytree(small_dataset.path, tmp_path / "data", ignore=shutil.ignore_patterns("test-*"))
    with pytest.raises(UserError, match=r"test-00000\.parquet is missing"):
        get_forecast(tmp_path / "data", tmp_path / "run")
