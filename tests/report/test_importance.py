"""Tests of the permutation importance of hyperparameters."""

import numpy as np
import pytest

from ectsearch.report.importance import MIN_R_SQUARED, get_varied_parameters, measure_importance
from ectsearch.runs.trials import Trial

TRIAL_COUNT = 30


def sample_parameters(rng):
    return {
        "lr": (10 ** rng.uniform(-4, -1, TRIAL_COUNT)).tolist(),
        "width": rng.choice([16, 32, 64], TRIAL_COUNT).tolist(),
        "optimizer": rng.choice(["adam", "muon"], TRIAL_COUNT).tolist(),
    }


def test_informative_parameter_outranks_parameter_with_higher_cardinality():
    rng = np.random.default_rng(0)
    parameters = sample_parameters(rng)
    objective_values = (np.array(parameters["optimizer"]) == "muon") + rng.normal(0, 0.1, TRIAL_COUNT)
    importance = measure_importance(parameters, objective_values.tolist())
    decreases = importance.r_squared_decreases
    assert importance.r_squared > 0.5
    assert next(iter(decreases)) == "optimizer"
    assert decreases["optimizer"].value > 5 * abs(decreases["lr"].value)


@pytest.mark.slow
def test_random_objective_values_rarely_reach_minimum_r_squared():
    rng = np.random.default_rng(0)
    results = [measure_importance(sample_parameters(rng), rng.normal(size=TRIAL_COUNT).tolist()) for _ in range(8)]
    assert sum(importance.r_squared >= MIN_R_SQUARED for importance in results) <= 1


def test_constant_objective_has_zero_r_squared():
    assert measure_importance(sample_parameters(np.random.default_rng(0)), [0.5] * TRIAL_COUNT).r_squared == 0


def test_unsampled_parameter_defaults_to_run_setting():
    trials = [Trial(0, {"k": 4}, 0, "auc"), Trial(1, {"k": 4, "heads": 2}, 0, "auc")]
    assert get_varied_parameters(trials, {"heads": 8}) == {"heads": [8, 2]}
