"""Tests of metrics with jet weights."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import norm
from sklearn import metrics

from ectsearch.data.schema import JET_WEIGHT, LABEL
from ectsearch.data.tasks import TASKS
from ectsearch.evaluation.estimates import Estimate, TooFewJets
from ectsearch.evaluation.metrics import Scores
from ectsearch.evaluation.objective import RejectionMetric, compute_validation_metrics, list_rejection_metrics
from ectsearch.evaluation.quality import measure_quality
from ectsearch.evaluation.roc import RocCurve
from ectsearch.evaluation.working_points import compute_cuts, compute_pass_rates, measure_pass_rate
from ectsearch.report.bootstrap import resample_auc

TASK = TASKS["flavour"]


def sample_scores(seed=0, jet_count=3000):
    """Return scores whose integer weights are correlated with the signal probability."""
    rng = np.random.default_rng(seed)
    flavours = rng.integers(3, size=jet_count)
    logits = rng.normal(size=(jet_count, 3)) + np.eye(3)[flavours]
    weights = rng.integers(1, 3, jet_count) + 3.0 * (logits[:, 0] < 0)
    return Scores(TASK, softmax(logits, 1), flavours, weights)


def list_estimates(scores):
    quality = measure_quality(scores, list_rejection_metrics(TASK))
    estimates = [*quality.basic_metrics.values(), *quality.rejections.values(), quality.confusion_fractions[1][0]]
    return [*estimates, quality.efficiencies["c+light"]["loose"]]


def test_metrics_equal_scikit_learn():
    scores = sample_scores()
    quality, options = measure_quality(scores), {"sample_weight": scores.weights}
    labels, probabilities, predictions = scores.flavours, scores.probabilities, scores.probabilities.argmax(1)
    assert [estimate.value for estimate in quality.basic_metrics.values()] == pytest.approx(
        [
            metrics.log_loss(labels, probabilities, **options),
            metrics.accuracy_score(labels, predictions, **options),
            metrics.roc_auc_score(labels == 0, probabilities[:, 0], **options),
            metrics.f1_score(labels == 0, predictions == 0, **options),
        ]
    )
    fractions = [[fraction.value for fraction in row] for row in quality.confusion_fractions]
    np.testing.assert_allclose(fractions, metrics.confusion_matrix(labels, predictions, normalize="true", **options))
    assert quality.confusion == metrics.confusion_matrix(labels, predictions).tolist()
    b_and_c = scores.select_jets(labels < 2)
    mistag_rates, efficiencies, _ = metrics.roc_curve(
        b_and_c.flavours == 0, b_and_c.discriminant, sample_weight=b_and_c.weights, drop_intermediate=False
    )
    expected_rejection = 1 / mistag_rates[np.searchsorted(efficiencies, 0.7, "right")]
    assert compute_validation_metrics(scores, "auc")["c_rejection_70"] == pytest.approx(expected_rejection)
    assert RejectionMetric("c", 70).compute_value(scores) == pytest.approx(expected_rejection)


def test_integer_weights_equal_repeated_jets():
    scores = sample_scores()
    indices = np.repeat(np.arange(len(scores.flavours)), scores.weights.astype(int))
    repeated = Scores(TASK, scores.probabilities[indices], scores.flavours[indices], np.ones(len(indices)))
    values = [estimate.value for estimate in list_estimates(scores)]
    assert values == pytest.approx([estimate.value for estimate in list_estimates(repeated)], rel=1e-12)
    cuts = compute_cuts(scores).at_efficiency
    assert cuts == compute_cuts(repeated).at_efficiency
    # Unweighted cuts are interpolated between neighbouring jets.
    unweighted = replace(repeated, weights=None)
    assert values == pytest.approx([estimate.value for estimate in list_estimates(unweighted)], rel=3e-3)
    assert compute_pass_rates(scores, cuts[77]) == pytest.approx(compute_pass_rates(unweighted, cuts[77]))


def test_values_and_errors_are_independent_of_weight_scale():
    scores = sample_scores()
    assert list_estimates(replace(scores, weights=scores.weights * 2.0**-40)) == list_estimates(scores)


@pytest.mark.slow
def test_errors_match_standard_deviations():
    rng, auc_errors, aucs, rejections = np.random.default_rng(0), [], [], []
    for _ in range(300):
        signal, background, weights = rng.normal(1, 1, 500), rng.normal(0, 1, 500), rng.exponential(size=(2, 500))
        curve = RocCurve(signal, background, *weights)
        aucs.append(np.average(signal[:, None] > background, weights=np.outer(*weights)))
        auc_errors.append(curve.auc_error)
        rejections.append(curve.measure_rejection(0.7))
    assert np.mean(auc_errors) == pytest.approx(np.std(aucs), rel=0.12)
    true_rejection = 1 / norm.sf(1 + norm.isf(0.7))
    coverage = np.mean([abs(estimate.value - true_rejection) <= estimate.error for estimate in rejections])
    assert coverage == pytest.approx(0.683, abs=0.07)


@pytest.mark.slow
def test_bootstrap_uses_weights():
    scores = sample_scores(jet_count=900)
    # The effective sample is a tenth of the jets.
    scores = replace(scores, weights=np.where(np.arange(900) % 10, 1e-9, 1))
    assert resample_auc(scores).shifts.std() == pytest.approx(measure_quality(scores).auc.error, rel=0.2)


def test_withholding_counts_unweighted_jets():
    signal, background = np.full(100, 1.0), np.repeat([0.0, 2.0], [95, 5])
    curve = RocCurve(signal, background, np.ones(100), np.where(background > 0, 1000.0, 1))
    assert curve.measure_rejection(0.7) == TooFewJets(5, 100)
    assert isinstance(curve.measure_efficiency(0.5), TooFewJets)
    assert measure_pass_rate(background > 0, np.full(100, 1000.0)) == TooFewJets(5, 100)
    assert isinstance(measure_pass_rate(background == 0, np.full(100, 1e-3)), Estimate)


def test_jets_of_weight_zero_are_omitted():
    columns = {LABEL: np.array([0, 1, 2]), JET_WEIGHT: np.array([2, 0, 1], np.float32)}
    scores = Scores.from_columns(TASK, np.eye(3), columns)
    assert (scores.flavours.tolist(), scores.weights.tolist()) == ([0, 2], [2, 1])
    assert scores.probabilities.argmax(1).tolist() == [0, 2]
