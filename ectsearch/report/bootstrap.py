"""Paired bootstrap confidence intervals for the difference between two models that scored the same jets.

The jets of each flavour are partitioned into groups, and each group is reduced to a histogram of the discriminant. A
resample is a weighted sum of these histograms, so its cost is independent of the jet count. The weights depend only
on the flavour and its jet count. Every model therefore gets the same resamples, which makes the bootstrap paired.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from ectsearch.evaluation.metrics import Scores, compute_basic_metrics
from ectsearch.evaluation.objective import RejectionMetric
from ectsearch.evaluation.uncertainty import compute_quantiles, select_weights

RESAMPLE_COUNT = 1000
MAX_GROUP_COUNT = 1000
BIN_COUNT = 500  # Each histogram bin contains the same fraction of the signal jets.
CONFIDENCE_LEVEL = 0.95


@dataclass(frozen=True)
class Difference:
    """A metric difference `value` between two models, with its interval [`low`, `high`] at `CONFIDENCE_LEVEL`."""

    value: float
    low: float
    high: float

    @property
    def is_significant(self) -> bool:
        """Whether the confidence interval excludes zero."""
        return self.low > 0 or self.high < 0


@dataclass(frozen=True)
class ResampledMetric:
    """A metric of one model and its bootstrap distribution.

    Attributes:
        value: Unbinned metric of the original sample.
        shifts: `[RESAMPLE_COUNT]` binned metric of each resample minus that of the original sample. The subtraction
            cancels the binning error.
    """

    value: float
    shifts: np.ndarray

    def compute_difference(self, other: ResampledMetric) -> Difference:
        """Return this metric minus `other`, which must have been computed on the same jets."""
        difference = self.value - other.value
        shifts, levels = self.shifts - other.shifts, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2]
        quantiles = np.quantile(shifts, levels)
        low, high = difference + quantiles
        return Difference(difference, float(low), float(high))


def resample_auc(scores: Scores) -> ResampledMetric:
    """Bootstrap the signal-versus-rest AUC of `scores`."""
    signal_counts, background_counts = _resample_passing_counts(scores, scores.signal_log_odds, ~scores.is_signal)
    mistag_rates = background_counts / background_counts[:, -1:]
    efficiencies = signal_counts / signal_counts[:, -1:]
    areas = np.trapezoid(mistag_rates, efficiencies)
    aucs = 1 - areas
    return ResampledMetric(compute_basic_metrics(scores)["auc"], aucs[1:] - aucs[0])


def resample_rejection(scores: Scores, rejection: RejectionMetric) -> ResampledMetric:
    """Bootstrap the metric `rejection` of `scores`."""
    signal_counts, background_counts = _resample_passing_counts(
        scores, scores.discriminant, scores.get_flavour_mask(rejection.background)
    )
    tagged_counts = signal_counts[:, -1] * rejection.efficiency_percent / 100
    resamples = zip(tagged_counts, signal_counts, background_counts, strict=True)
    mistag_counts = np.array([np.interp(*resample) for resample in resamples])
    min_mistag_count = 1 if scores.weights is None else scores.weights.min()
    rejections = background_counts[:, -1] / mistag_counts.clip(min=min_mistag_count)
    return ResampledMetric(rejection.compute_value(scores), rejections[1:] - rejections[0])


def resample_r2(scores: Scores) -> ResampledMetric:
    """Bootstrap the R² of a regression's `scores`. The jets of all flavours are one sample."""
    sample = scores.get_regression_sample()
    group_count = min(len(sample.targets), MAX_GROUP_COUNT)
    group_indices, weights = (
        np.arange(len(sample.targets)) % group_count,
        1.0 if sample.weights is None else sample.weights,
    )
    residual_sums, deviation_sums = (
        _sample_group_weights(0, group_count) @ np.bincount(group_indices, squares * weights)
        for squares in sample.compute_squares()
    )
    unexplained_fractions = residual_sums / np.where(deviation_sums > 0, deviation_sums, np.inf)
    return ResampledMetric(compute_basic_metrics(scores)["r2"], unexplained_fractions[0] - unexplained_fractions[1:])


def _resample_passing_counts(
    scores: Scores, discriminant: np.ndarray, is_background: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted counts of signal and background jets that pass each cut, `[1 + RESAMPLE_COUNT, cut_count]`.

    The cuts are in descending order: no jet passes the first, and all jets pass the last.
    """
    is_signal, levels = scores.is_signal, np.linspace(0, 1, BIN_COUNT + 1)
    edges = compute_quantiles(discriminant[is_signal], levels, select_weights(scores.weights, is_signal))
    cut_count = len(edges) + 2

    def count_passing(flavour: int) -> np.ndarray:
        is_flavour = scores.flavours == flavour
        bin_indices = cut_count - 1 - np.searchsorted(edges, discriminant[is_flavour], "right")
        group_count = min(len(bin_indices), MAX_GROUP_COUNT)
        # Separate statements, because mypy's run time grows exponentially with nested numpy overloads.
        group_indices = np.arange(len(bin_indices)) % group_count
        flat_indices = group_indices * cut_count + bin_indices
        histograms = np.bincount(flat_indices, select_weights(scores.weights, is_flavour), group_count * cut_count)
        cumulative_counts = histograms.reshape(group_count, cut_count).cumsum(1, dtype=np.float64)
        return _sample_group_weights(flavour, group_count) @ cumulative_counts

    signal_counts = count_passing(scores.task.class_of_flavour.index(0))
    background_counts = [count_passing(flavour) for flavour in np.unique(scores.flavours[is_background]).tolist()]
    return signal_counts, np.sum(background_counts, axis=0)


@lru_cache(maxsize=4)
def _sample_group_weights(flavour: int, group_count: int) -> np.ndarray:
    """Return each group's multiplicity, `[1 + RESAMPLE_COUNT, group_count]`. Row 0 is the original sample."""
    probabilities = np.full(group_count, 1 / group_count)
    multiplicities = np.random.default_rng(flavour).multinomial(group_count, probabilities, RESAMPLE_COUNT)
    return np.vstack([np.ones(group_count), multiplicities])
