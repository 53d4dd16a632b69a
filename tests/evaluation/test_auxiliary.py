"""Tests of the metrics of auxiliary tasks."""

from itertools import combinations

import numpy as np
import pytest
from sklearn.metrics import f1_score, r2_score

from ectsearch.data.jets import Jets
from ectsearch.data.schema import COLLECTION_INDEX, JET_WEIGHT, TRUTH_TRACK_VERTEX, Collection, Column, Schema
from ectsearch.evaluation.auxiliary import AuxiliaryMetrics, compute_auxiliary_metrics
from ectsearch.models.config import ModelConfig

SCHEMA = Schema(
    collections=(Collection("tracks"), Collection("neutrals", ("pt",))),
    columns=(
        Column("jets", "count", "target", (0, 2)),
        Column("neutrals", "kind", "target", (0, 22)),
        Column("tracks", "energy", "target", transform="log"),
    ),
)
CONFIG = ModelConfig(schema=SCHEMA)


def test_accuracy_is_weighted_and_skips_unknown_categories_and_unpredicted_items():
    jet_columns = {JET_WEIGHT: np.array([1.0, 3.0]), "jets__count": np.array([0, 2], np.float32)}
    item_columns = {
        COLLECTION_INDEX: np.array([0, 1, 1, 1, 0, 1, 1]),
        "neutrals__kind": np.array([0, 22, 5, 0, 0, 22, 0], np.float32),
    }
    predictions = {
        "count": np.array([[0.4, 0.6], [0.1, 0.9]]),
        "kind": np.array([[0, 1], [0, 1], [np.nan, np.nan], [1, 0], [1, 0]]),
        "vertex": np.ones((2, 2)),  # The jets lack its target.
    }
    metrics = compute_auxiliary_metrics(Jets(np.array([4, 3]), jet_columns, item_columns), predictions, CONFIG)
    assert metrics == pytest.approx({"count_accuracy": 3 / 4, "kind_accuracy": (1 + 3) / (1 + 2 * 3)})


def test_track_metrics_equal_scikit_learn_when_accumulated_in_chunks():
    rng = np.random.default_rng(0)
    counts, weights = rng.integers(0, 8, 60), rng.exponential(size=60)
    true_ids, predicted_ids = rng.integers(-1, 3, counts.sum()), rng.integers(0, 3, counts.sum())
    log_energies, noise = rng.normal(size=(2, counts.sum()))
    log_energies[::5] = np.nan
    columns = {COLLECTION_INDEX: 0 * true_ids, TRUTH_TRACK_VERTEX: true_ids, "tracks__energy": np.exp(log_energies)}
    jets, metrics = Jets(counts, {JET_WEIGHT: weights}, columns), AuxiliaryMetrics(CONFIG)
    predicted_logs = np.nan_to_num(log_energies) + noise / 2
    predictions = {"vertex": np.stack([noise, predicted_ids], 1), "energy": np.exp(predicted_logs)[:, None]}
    for start, stop in ((0, 25), (25, 60)):
        rows = slice(jets.offsets[start], jets.offsets[stop])
        metrics.add_jets(jets.slice(start, stop), {name: values[rows] for name, values in predictions.items()})

    pairs = [
        (true_ids[i] == true_ids[j] > 0, predicted_ids[i] == predicted_ids[j] > 0, weight)
        for start, count, weight in zip(jets.offsets[:-1], counts, weights, strict=True)
        for i, j in combinations(range(start, start + count), 2)
        if min(true_ids[i], true_ids[j]) >= 0
    ]
    true_links, predicted_links, pair_weights = zip(*pairs, strict=True)
    mask = np.isfinite(log_energies)
    expected = {
        "vertex_f1": f1_score(true_links, predicted_links, sample_weight=pair_weights),
        "energy_r2": r2_score(log_energies[mask], predicted_logs[mask], sample_weight=weights.repeat(counts)[mask]),
    }
    assert {name: estimate.value for name, estimate in metrics.measure_metrics().items()} == pytest.approx(expected)


def test_error_treats_items_of_one_jet_as_correlated():
    is_correct = np.arange(100).repeat(10) % 2
    columns = {COLLECTION_INDEX: np.ones(1000, int), "neutrals__kind": np.zeros(1000, np.float32)}
    metrics = AuxiliaryMetrics(CONFIG)
    metrics.add_jets(Jets(np.full(100, 10), {}, columns), {"kind": np.stack([is_correct, 1.0 - is_correct], 1)})
    assert metrics.measure_metrics()["kind_accuracy"].error == pytest.approx(0.5 / 99**0.5)


def test_task_without_valid_targets_has_no_metric():
    columns = {COLLECTION_INDEX: np.zeros(2, int), TRUTH_TRACK_VERTEX: np.array([-1, -1])}
    assert compute_auxiliary_metrics(Jets(np.array([2]), {}, columns), {"vertex": np.ones((2, 2))}, CONFIG) == {}
