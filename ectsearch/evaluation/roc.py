"""ROC curves: signal efficiency versus mistag rate.

A cut computed from one finite sample has a statistical error, which propagates to the pass rate of the other sample.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from ectsearch.data.tasks import Task
from ectsearch.evaluation.estimates import MIN_PASSING_JET_COUNT, Estimate, Measurement, TooFewJets
from ectsearch.evaluation.metrics import Scores
from ectsearch.evaluation.uncertainty import (
    compute_binomial_error,
    compute_effective_count,
    compute_quantiles,
    compute_standard_error,
    select_weights,
)

# Half-width of the finite difference for the curve's slope, in standard deviations of the cut. At 1, noise dominates.
SLOPE_HALF_WIDTH = 2.0
_MAX_JOINED_NAME_COUNT = 3


def list_background_flavours(task: Task) -> list[str]:
    """Return the names of the flavours that `task` includes, other than its signal."""
    return [name for name, target in zip(task.flavour_names, task.class_of_flavour, strict=True) if target]


def format_combined_background(flavours: Sequence[str]) -> str:
    """Return the name of the union of the background `flavours`, such as `c+light`."""
    return "+".join(flavours) if len(flavours) <= _MAX_JOINED_NAME_COUNT else "all backgrounds"


def list_backgrounds(scores: Scores) -> list[str]:
    """Return the background flavours present in `scores`, followed by their union if there are several."""
    names = [name for name in scores.list_flavours() if name in list_background_flavours(scores.task)]
    return [*names, format_combined_background(names)] if len(names) > 1 else names


def get_background_mask(scores: Scores, background: str) -> np.ndarray:
    """Return whether each jet of `scores` belongs to `background`, one of `list_backgrounds`, `[jet_count]`."""
    return scores.get_flavour_mask(background) if background in scores.task.flavour_names else ~scores.is_signal


class SortedSample:
    """The discriminant `values` `[N]` of a sample of jets, with optional `weights` `[N]`, in ascending order."""

    def __init__(self, values: np.ndarray, weights: np.ndarray | None = None) -> None:
        order = None if weights is None else np.argsort(values)
        self.values: np.ndarray = np.sort(values) if order is None else values[order]
        self.weights = None if order is None else select_weights(weights, order)
        self.effective_count = compute_effective_count(len(values), weights)
        # The total weight of the jets from each index to the end.
        self._tail_weights: np.ndarray = np.arange(len(values), -1, -1)
        if self.weights is not None:
            reversed_sums = self.weights[::-1].cumsum()
            self._tail_weights = np.append(reversed_sums[::-1], 0)

    def __len__(self) -> int:
        return len(self.values)

    def count_passing_jets(self, cut: ArrayLike) -> np.ndarray:
        """Return the unweighted number of values that are at least each `cut`."""
        return len(self) - np.searchsorted(self.values, cut)

    def compute_pass_rate(self, cut: ArrayLike) -> np.ndarray:
        """Return the weighted fraction of values that are at least each `cut`."""
        return self._tail_weights[np.searchsorted(self.values, cut)] / self._tail_weights[0]

    def compute_placement_values(self, values: np.ndarray) -> np.ndarray:
        """Return DeLong's placement values: the fraction of this sample below each of `values`, with ties as 1/2."""
        left, right = np.searchsorted(self.values, values, "left"), np.searchsorted(self.values, values, "right")
        double_total = 2 * self._tail_weights[0]
        return (double_total - self._tail_weights[left] - self._tail_weights[right]) / double_total


class RocCurve:
    """An empirical ROC curve. A jet passes a cut if its discriminant is at least the cut.

    Args:
        signal: Discriminant values of the signal jets.
        background: Discriminant values of the background jets.
        signal_weights: Weights of the signal jets, or None.
        background_weights: Weights of the background jets, or None.
    """

    def __init__(
        self,
        signal: np.ndarray,
        background: np.ndarray,
        signal_weights: np.ndarray | None = None,
        background_weights: np.ndarray | None = None,
    ) -> None:
        self.signal = SortedSample(signal, signal_weights)
        self.background = SortedSample(background, background_weights)

    @staticmethod
    def from_scores(scores: Scores, background: str | None, discriminant: np.ndarray | None = None) -> "RocCurve":
        """Build the curve of `scores` for `background` (None: all), from `discriminant` or `scores.discriminant`."""
        values, is_signal = scores.discriminant if discriminant is None else discriminant, scores.is_signal
        is_background = ~is_signal if background is None else get_background_mask(scores, background)
        weights = (select_weights(scores.weights, mask) for mask in (is_signal, is_background))
        return RocCurve(values[is_signal], values[is_background], *weights)

    def get_cut_at_efficiency(self, efficiency: ArrayLike) -> np.ndarray:
        """Return the cut that the fraction `efficiency` of the signal jets passes."""
        return compute_quantiles(self.signal.values, 1 - np.asarray(efficiency), self.signal.weights)

    def get_cut_at_mistag_rate(self, mistag_rate: ArrayLike) -> np.ndarray:
        """Return the cut that the fraction `mistag_rate` of the background jets passes.

        Without weights, the cut is unbiased in the mistag rate even for small jet counts. Jets tied at the quantile
        fail it.
        """
        values, weights, levels = self.background.values, self.background.weights, 1 - np.asarray(mistag_rate)
        if weights is None:
            return np.nextafter(np.quantile(values, levels, method="weibull"), np.inf)
        return np.nextafter(compute_quantiles(values, levels, weights), np.inf)

    def compute_mistag_rates(self, efficiency: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return the mistag rate and its error at each signal `efficiency`."""
        return _compute_pass_rate(self.background, self.get_cut_at_efficiency, efficiency, self.signal.effective_count)

    def count_mistagged_jets(self, efficiency: ArrayLike) -> np.ndarray:
        """Return the unweighted number of background jets that pass at each signal `efficiency`."""
        return self.background.count_passing_jets(self.get_cut_at_efficiency(efficiency))

    def check_jet_count(self, mistag_rate: float) -> TooFewJets | None:
        """Return `TooFewJets` if fewer than `MIN_PASSING_JET_COUNT` jets are mistagged at `mistag_rate`, else None."""
        if self.background.weights is None:
            return self._check_mistag_count(round(mistag_rate * len(self.background)))
        cut = self.get_cut_at_mistag_rate(mistag_rate)
        return self._check_mistag_count(int(self.background.count_passing_jets(cut)))

    def _check_mistag_count(self, mistag_count: int) -> TooFewJets | None:
        return TooFewJets(mistag_count, len(self.background)) if mistag_count < MIN_PASSING_JET_COUNT else None

    def measure_efficiency(self, mistag_rate: float) -> Measurement:
        """Measure the signal efficiency at `mistag_rate`."""
        background_count = self.background.effective_count
        rate, error = _compute_pass_rate(self.signal, self.get_cut_at_mistag_rate, mistag_rate, background_count)
        return self.check_jet_count(mistag_rate) or Estimate(float(rate), float(error))

    def compute_rejection(self, efficiency: float) -> float:
        """Return the inverse mistag rate at the signal `efficiency`, or the background jet count if no jet passes."""
        cut = self.get_cut_at_efficiency(efficiency)
        mistag_count = int(self.background.count_passing_jets(cut))
        if self.background.weights is None or not mistag_count:
            return len(self.background) / max(mistag_count, 1)
        return 1 / float(self.background.compute_pass_rate(cut))

    def measure_rejection(self, efficiency: float) -> Measurement:
        """Measure the inverse mistag rate at the signal `efficiency`."""
        rate, error = map(float, self.compute_mistag_rates(efficiency))
        mistag_count = int(self.count_mistagged_jets(efficiency))
        return self._check_mistag_count(mistag_count) or Estimate(1 / rate, error / rate**2)

    @property
    def auc_error(self) -> float:
        """Standard error of the AUC, by DeLong's method."""
        signal, background = self.signal, self.background
        return math.hypot(
            compute_standard_error(background.compute_placement_values(signal.values), signal.weights),
            compute_standard_error(signal.compute_placement_values(background.values), background.weights),
        )


def _compute_pass_rate(
    sample: SortedSample,
    get_cut: Callable[[ArrayLike], np.ndarray],
    reference_rate: ArrayLike,
    reference_jet_count: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pass rate of one sample and its error, at a cut computed from a reference sample.

    Args:
        sample: The measured sample.
        get_cut: Maps a pass rate of the reference sample to its cut.
        reference_rate: Pass rate of the reference sample that defines the cut.
        reference_jet_count: Effective size of the reference sample.
    """
    reference_error = compute_binomial_error(reference_rate, reference_jet_count)
    low, high = (np.clip(np.add(reference_rate, sign * SLOPE_HALF_WIDTH * reference_error), 0, 1) for sign in (-1, 1))
    low_rate, rate, high_rate = sample.compute_pass_rate(get_cut(np.array([low, reference_rate, high])))
    cut_error = reference_error * (high_rate - low_rate) / (high - low)
    return rate, np.hypot(compute_binomial_error(rate, sample.effective_count), cut_error)
