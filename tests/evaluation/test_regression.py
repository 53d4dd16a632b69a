"""Tests of the metrics of a main regression."""

import numpy as np
import pytest
from scipy.special import huber
from sklearn.metrics import r2_score

from ectsearch.data.schema import Column, Schema
from ectsearch.data.tasks import get_task
from ectsearch.errors import UserError
from ectsearch.evaluation.metrics import Scores, compute_basic_metrics
from ectsearch.evaluation.objective import compute_validation_metrics
from ectsearch.evaluation.quality import measure_regression_quality
from ectsearch.report.bootstrap import resample_r2


def create_scores(predictions, targets, weights=None, **column_fields):
    schema = Schema(classes=("all",), columns=(Column("jets", "energy", "target", **column_fields),))
    predictions, targets = np.asarray(predictions, float), np.asarray(targets, float)
    return Scores(get_task("energy", schema), predictions[:, None], np.zeros(len(targets), int), weights, targets)


@pytest.mark.parametrize("is_weighted", [False, True])
def test_r2_and_loss_use_transformed_values(is_weighted):
    rng = np.random.default_rng(0)
    log_targets, noise = rng.normal(4, 1, 500), rng.normal(0, 0.8, 500)
    weights = rng.exponential(size=500) if is_weighted else None
    metrics = compute_basic_metrics(
        create_scores(np.exp(log_targets + noise), np.exp(log_targets), weights, transform="log")
    )
    assert metrics["r2"] == pytest.approx(r2_score(log_targets, log_targets + noise, sample_weight=weights))
    standard_deviation = np.sqrt(np.cov(log_targets, aweights=weights, ddof=0))
    assert metrics["loss"] == pytest.approx(np.average(huber(1, noise / standard_deviation), weights=weights))


@pytest.mark.parametrize(("first_target", "scale"), [(10, 0.1), (0, 1)])
def test_residuals_are_relative_only_if_every_target_is_positive(first_target, scale):
    targets = np.array([first_target, *[10] * 100])
    quality = measure_regression_quality(create_scores(targets + np.linspace(-1, 3, 101), targets))
    assert quality.is_relative == (first_target > 0)
    assert quality.basic_metrics["bias"].value == pytest.approx(scale)
    assert quality.basic_metrics["resolution"].value == pytest.approx(2 * 0.68269 * scale)


def test_integer_weights_equal_repeated_jets():
    rng = np.random.default_rng(0)
    (predictions, targets), counts = rng.normal(size=(2, 200)), rng.integers(1, 5, 200)
    repeated = create_scores(predictions.repeat(counts), targets.repeat(counts), np.ones(counts.sum()))
    expected = compute_basic_metrics(repeated)
    assert compute_basic_metrics(create_scores(predictions, targets, counts * 1.0)) == pytest.approx(expected)


def test_missing_targets_are_excluded_and_counted():
    scores = create_scores([1, 7, 2, 7, 4], [1, np.nan, 2, -999, 4], sentinel=-999)
    output = measure_regression_quality(scores).to_json()
    assert (output["r2"], output["jets_without_target"], output["relative_residuals"]) == (1, 2, True)


def test_split_without_targets_is_rejected():
    scores = create_scores([1, 2], [np.nan, 1])
    assert not scores.is_measurable
    with pytest.raises(UserError, match="only 1 of 2 jets"):
        compute_validation_metrics(scores, "r2")


def test_constant_target_has_finite_metrics():
    metrics = compute_validation_metrics(create_scores([0.1, 0.2, 0.3], [0.1] * 3), "r2")
    assert metrics["r2"] == 0 and np.isfinite(list(metrics.values())).all()


@pytest.mark.slow
@pytest.mark.parametrize("is_weighted", [False, True])
def test_errors_match_standard_deviations(is_weighted):
    rng, experiments = np.random.default_rng(0), []
    for _ in range(200):
        targets, weights = rng.normal(size=800), rng.exponential(size=800) if is_weighted else None
        scores = create_scores(targets + rng.normal(0, 0.5, 800), targets, weights)
        experiments.append(measure_regression_quality(scores).basic_metrics)
    for name in experiments[0]:
        standard_deviation = np.std([metrics[name].value for metrics in experiments])
        assert np.mean([metrics[name].error for metrics in experiments]) == pytest.approx(standard_deviation, rel=0.15)
    assert resample_r2(scores).shifts.std() == pytest.approx(experiments[-1]["r2"].error, rel=0.2)
