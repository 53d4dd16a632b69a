"""Tests of the reported errors against the variation between pseudo-experiments with known true values."""

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import norm

from ectsearch.data.tasks import TASKS
from ectsearch.evaluation.metrics import Scores
from ectsearch.evaluation.objective import RejectionMetric
from ectsearch.evaluation.quality import measure_quality
from ectsearch.evaluation.roc import RocCurve
from ectsearch.evaluation.uncertainty import compute_binomial_error
from ectsearch.report.bootstrap import resample_auc, resample_rejection

SEPARATION = 2.0  # Between the signal and background means, in standard deviations.


def sample_roc_curves(signal_count, background_count):
    rng = np.random.default_rng(0)
    return [RocCurve(rng.normal(SEPARATION, 1, signal_count), rng.normal(0, 1, background_count)) for _ in range(1000)]


def compute_coverage(estimates, true_value):
    return np.mean([abs(estimate.value - true_value) <= estimate.error for estimate in estimates])


def create_binary_scores(log_odds, flavours):
    return Scores(TASKS["b-vs-c"], softmax(np.stack([log_odds, np.zeros_like(log_odds)], 1), 1), flavours)


@pytest.mark.parametrize(
    ("signal_count", "background_count", "mistag_rate"),
    [
        (1000, 1000, 0.1),
        pytest.param(1000, 1000, 0.01, marks=pytest.mark.slow),
        pytest.param(200, 5000, 0.1, marks=pytest.mark.slow),
    ],
)
def test_efficiency_error_has_nominal_coverage(signal_count, background_count, mistag_rate):
    estimates = [curve.measure_efficiency(mistag_rate) for curve in sample_roc_curves(signal_count, background_count)]
    true_efficiency = norm.sf(norm.isf(mistag_rate) - SEPARATION)
    assert compute_coverage(estimates, true_efficiency) == pytest.approx(0.683, abs=0.05)


@pytest.mark.parametrize(
    ("signal_count", "background_count", "efficiency"),
    [
        (1000, 1000, 0.7),
        pytest.param(300, 5000, 0.7, marks=pytest.mark.slow),
        pytest.param(1000, 1500, 0.5, marks=pytest.mark.slow),
    ],
)
def test_rejection_error_has_nominal_coverage(signal_count, background_count, efficiency):
    estimates = [curve.measure_rejection(efficiency) for curve in sample_roc_curves(signal_count, background_count)]
    true_rejection = 1 / norm.sf(SEPARATION + norm.isf(efficiency))
    assert compute_coverage(estimates, true_rejection) == pytest.approx(0.683, abs=0.05)


@pytest.mark.slow
def test_binomial_error_without_cut_error_undercovers():
    efficiencies = np.array([curve.measure_efficiency(0.01).value for curve in sample_roc_curves(1000, 1000)])
    true_efficiency = norm.sf(norm.isf(0.01) - SEPARATION)
    assert np.mean(abs(efficiencies - true_efficiency) <= compute_binomial_error(efficiencies, 1000)) < 0.4


@pytest.mark.slow
def test_basic_metric_errors_match_standard_deviations():
    rng, experiments = np.random.default_rng(0), []
    for _ in range(250):
        flavours = rng.integers(3, size=600)
        logits = rng.normal(size=(600, 3)) + 1.5 * np.eye(3)[flavours]
        quality = measure_quality(Scores(TASKS["flavour"], softmax(logits, 1), flavours))
        experiments.append([*quality.basic_metrics.values(), quality.confusion_fractions[1][0]])
    for estimates in zip(*experiments, strict=True):
        standard_deviation = np.std([estimate.value for estimate in estimates])
        assert np.mean([estimate.error for estimate in estimates]) == pytest.approx(standard_deviation, rel=0.12)


@pytest.mark.slow
@pytest.mark.parametrize("jets_per_flavour", [600, 6000])
def test_bootstrap_interval_width_matches_standard_deviation_of_difference(jets_per_flavour):
    rng, flavours, rejection = np.random.default_rng(0), np.repeat([0, 1], jets_per_flavour), RejectionMetric("c", 70)

    def sample_correlated_log_odds():
        common_log_odds = rng.normal(size=len(flavours)) + 1.5 * (flavours == 0)
        return [common_log_odds + rng.normal(0, noise_scale, len(flavours)) for noise_scale in (0.2, 0.4)]

    def compute_metrics(log_odds):
        curve = RocCurve(log_odds[:jets_per_flavour], log_odds[jets_per_flavour:])
        auc = np.searchsorted(curve.background.values, curve.signal.values).mean() / jets_per_flavour
        return np.array([auc, curve.measure_rejection(0.7).value])

    differences = [np.subtract(*map(compute_metrics, sample_correlated_log_odds())) for _ in range(300)]
    widths = []
    for _ in range(4):
        first, second = (create_binary_scores(log_odds, flavours) for log_odds in sample_correlated_log_odds())
        intervals = [
            resample_auc(first).compute_difference(resample_auc(second)),
            resample_rejection(first, rejection).compute_difference(resample_rejection(second, rejection)),
        ]
        widths.append([interval.high - interval.low for interval in intervals])
    assert np.mean(widths, axis=0) == pytest.approx(2 * 1.96 * np.std(differences, axis=0), rel=0.2)


def test_paired_bootstrap_detects_difference_below_single_model_error():
    rng, flavours = np.random.default_rng(0), np.repeat([0, 1], 2000)
    log_odds = rng.normal(size=4000) + 1.5 * (flavours == 0)
    baseline = create_binary_scores(log_odds, flavours)
    improved = create_binary_scores(log_odds + 0.02 * (flavours == 0), flavours)
    baseline_auc = resample_auc(baseline)
    difference = resample_auc(improved).compute_difference(baseline_auc)
    assert 0 < difference.low < difference.value < difference.high < measure_quality(improved).auc.error
    assert difference.is_significant
    assert not resample_auc(baseline).compute_difference(baseline_auc).is_significant
