"""Statistics of samples with optional weights, and their errors. A `weights` of None means equal weights."""

import math

import numpy as np
from numpy.typing import ArrayLike

from ectsearch.evaluation.estimates import Estimate


def select_weights(weights: np.ndarray | None, indices: np.ndarray) -> np.ndarray | None:
    """Return `weights[indices]`, or None if `weights` is None."""
    return None if weights is None else weights[indices]


def compute_effective_count(sample_count: int, weights: np.ndarray | None) -> float:
    """Return Kish's effective sample size (Σw)² / Σw² of `sample_count` samples with `weights`."""
    if weights is None or not sample_count:
        return sample_count
    return float(weights.sum() ** 2 / np.square(weights).sum())


def compute_quantiles(values: np.ndarray, levels: ArrayLike, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the quantiles of `values` at `levels` in [0, 1].

    Weighted quantiles are not interpolated, so they are independent of the scale of `weights`, and an integer weight
    is equivalent to repeating a value.
    """
    if weights is None:
        return np.quantile(values, np.asarray(levels))
    return np.quantile(values, np.asarray(levels), method="inverted_cdf", weights=weights)


def compute_wilson_interval(fraction: ArrayLike, total_count: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper bounds of the 68% Wilson interval of `fraction` in `total_count` samples.

    Unlike the normal approximation √(p(1-p)/n), the interval has a non-zero width at fractions of 0 and 1.
    """
    fraction, total_count = np.asarray(fraction, np.float64), np.asarray(total_count, np.float64)
    centre, half_width = fraction * total_count + 0.5, np.sqrt(fraction * (1 - fraction) * total_count + 0.25)
    return (centre - half_width) / (total_count + 1), (centre + half_width) / (total_count + 1)


def compute_binomial_error(fraction: ArrayLike, total_count: ArrayLike) -> np.ndarray:
    """Return the half-width of the Wilson interval of `fraction` in `total_count` samples."""
    low, high = compute_wilson_interval(fraction, total_count)
    return (high - low) / 2


def estimate_proportion(passing_count: int, total_count: int) -> Estimate:
    """Return `passing_count / total_count` with its binomial error."""
    fraction = passing_count / total_count
    return Estimate(fraction, float(compute_binomial_error(fraction, total_count)))


def estimate_pass_rate(is_passing: np.ndarray, weights: np.ndarray | None = None) -> Estimate:
    """Return the fraction of true values in `is_passing` `[N]` with `weights`, and its binomial error."""
    if weights is None:
        return estimate_proportion(int(is_passing.sum()), len(is_passing))
    fraction = min(float(weights[is_passing].sum() / weights.sum()), 1.0)
    return Estimate(fraction, float(compute_binomial_error(fraction, compute_effective_count(len(weights), weights))))


def compute_standard_error(values: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Return the standard error of the mean of `values` with `weights`."""
    if weights is None:
        return float(values.std() / math.sqrt(max(len(values) - 1, 1)))
    variance = np.average(np.square(values - np.average(values, weights=weights)), weights=weights)
    return math.sqrt(variance / max(compute_effective_count(len(values), weights) - 1, 1))


def estimate_ratio(numerators: np.ndarray, denominators: np.ndarray, weights: np.ndarray | None = None) -> Estimate:
    """Return the ratio of the sums of `numerators` and `denominators`, with its error by the delta method.

    Both, and `weights`, are `[N]`, with one entry per independent sample. The sum of `denominators` must be positive.
    """
    denominator = float(np.average(denominators, weights=weights))
    ratio = float(np.average(numerators, weights=weights)) / denominator
    return Estimate(ratio, compute_standard_error(numerators - ratio * denominators, weights) / denominator)
