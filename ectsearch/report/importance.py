"""Permutation importance of the searched hyperparameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.ensemble import RandomForestRegressor
from sklearn.model_selection import KFold

from ectsearch.evaluation.estimates import Estimate
from ectsearch.evaluation.uncertainty import compute_standard_error
from ectsearch.runs.trials import Trial

MIN_TRIAL_COUNT, MIN_TRIALS_PER_PARAMETER = 12, 4
FOLD_COUNT, TREE_COUNT, SHUFFLE_COUNT = 5, 30, 10
MIN_R_SQUARED = 0.2  # Random objective values rarely reach this R².


@dataclass(frozen=True)
class Importance:
    """The result of a permutation importance analysis.

    Attributes:
        r_squared: Cross-validated R² of the predicted trial ranks.
        r_squared_decreases: Decrease of `r_squared` when each parameter is shuffled, in descending order.
    """

    r_squared: float
    r_squared_decreases: dict[str, Estimate]


def get_varied_parameters(trials: Sequence[Trial], settings: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return the per-trial values of each parameter that varies among `trials`. `settings` supplies missing values."""
    names = dict.fromkeys(name for trial in trials for name in trial.params)
    columns = {name: [trial.params.get(name, settings.get(name)) for trial in trials] for name in names}
    return {name: values for name, values in columns.items() if any(value != values[0] for value in values)}


def get_required_trial_count(parameter_count: int) -> int:
    """Return the minimum number of trials for estimating the importance of `parameter_count` parameters."""
    return max(MIN_TRIAL_COUNT, MIN_TRIALS_PER_PARAMETER * parameter_count)


def measure_importance(parameters: Mapping[str, Sequence[Any]], objective_values: Sequence[float]) -> Importance:
    """Measure the cross-validated permutation importance of `parameters` for the per-trial `objective_values`.

    The random forest is fitted to ranks, so that one outlier trial cannot dominate the result.
    """
    rng = np.random.default_rng(0)
    features = np.stack([_encode_ordinal(values) for values in parameters.values()], axis=1)
    ranks = _encode_ordinal(objective_values)
    squared_errors, shuffled_squared_errors = np.empty(len(ranks)), np.empty((len(parameters), len(ranks)))
    for train_indices, test_indices in KFold(FOLD_COUNT, shuffle=True, random_state=0).split(features):
        forest = RandomForestRegressor(TREE_COUNT, min_samples_leaf=2, random_state=0)
        forest.fit(features[train_indices], ranks[train_indices])
        squared_errors[test_indices] = (forest.predict(features[test_indices]) - ranks[test_indices]) ** 2
        for column_index in range(len(parameters)):
            shuffled_features = np.tile(features[test_indices], (SHUFFLE_COUNT, 1))
            shuffled_features[:, column_index] = rng.choice(features[:, column_index], len(shuffled_features))
            predictions = forest.predict(shuffled_features).reshape(SHUFFLE_COUNT, -1)
            shuffled_squared_errors[column_index, test_indices] = ((predictions - ranks[test_indices]) ** 2).mean(0)
    variance = ranks.var() or 1.0
    decreases = [
        Estimate(float(trial_decreases.mean()), compute_standard_error(trial_decreases))
        for trial_decreases in (shuffled_squared_errors - squared_errors) / variance
    ]
    sorted_decreases = sorted(zip(parameters, decreases, strict=True), key=lambda item: -item[1].value)
    return Importance(float((ranks.var() - squared_errors.mean()) / variance), dict(sorted_decreases))


def _encode_ordinal(values: Sequence[Any]) -> np.ndarray:
    """Return the dense ranks of `values`. Non-numeric values are ordered by their string representation."""
    is_numeric = all(isinstance(value, int | float) for value in values)
    return np.unique(values if is_numeric else list(map(str, values)), return_inverse=True)[1].astype(np.float64)
