"""Regression metrics with their statistical errors."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from ectsearch.data.schema import Column
from ectsearch.evaluation.estimates import Estimate
from ectsearch.evaluation.uncertainty import (
    compute_effective_count,
    compute_quantiles,
    compute_standard_error,
    estimate_ratio,
    select_weights,
)
from ectsearch.models import custom_features

# The fraction of a normal distribution that is more than one standard deviation below its mean.
TAIL_FRACTION = 0.158655
# Half-width of the finite difference for the slope of a quantile function, in standard deviations of its level.
_SLOPE_HALF_WIDTH = 2.0


def is_present(column: Column, values: np.ndarray) -> np.ndarray:
    """Return whether each of the raw `values` `[N]` of `column` is not missing."""
    return custom_features.is_present(column, torch.tensor(values)).numpy()


def apply_transform(column: Column, values: np.ndarray) -> np.ndarray:
    """Return the raw `values` `[N]` of `column` after its transform, as float64."""
    return custom_features.apply_transform(column, torch.tensor(values, dtype=torch.float64)).numpy()


def estimate_r2(squared_residuals: np.ndarray, squared_deviations: np.ndarray, weights: np.ndarray | None) -> Estimate:
    """Return R² from per-jet `squared_residuals`, `squared_deviations` and `weights`, or 0 for a constant target."""
    if not squared_deviations.any():
        return Estimate(0.0, 0.0)
    unexplained_fraction = estimate_ratio(squared_residuals, squared_deviations, weights)
    return Estimate(1 - unexplained_fraction.value, unexplained_fraction.error)


def measure_residuals(residuals: np.ndarray, weights: np.ndarray | None) -> dict[str, Estimate]:
    """Return `bias` (median) and `resolution` (half the central 68% interval) of `residuals` `[N]` with `weights`."""
    levels = np.array([TAIL_FRACTION, 0.5, 1 - TAIL_FRACTION])
    level_errors = np.sqrt(levels * (1 - levels) / compute_effective_count(len(residuals), weights))
    low_levels, high_levels = (np.clip(levels + sign * _SLOPE_HALF_WIDTH * level_errors, 0, 1) for sign in (-1, 1))
    lows, quantiles, highs = compute_quantiles(residuals, [low_levels, levels, high_levels], weights)
    low_error, median_error, high_error = (level_errors * (highs - lows) / (high_levels - low_levels)).tolist()
    covariance = low_error * high_error * TAIL_FRACTION / (1 - TAIL_FRACTION)
    width_error = math.sqrt(low_error**2 + high_error**2 - 2 * covariance)
    return {
        "bias": Estimate(float(quantiles[1]), median_error),
        "resolution": Estimate(float(quantiles[2] - quantiles[0]) / 2, width_error / 2),
    }


@dataclass(frozen=True)
class RegressionSample:
    """The jets that have a regression's target.

    Attributes:
        column: The target's definition.
        predictions: `[jet_count]`, in the target's unit.
        targets: `[jet_count]`, in the target's unit.
        weights: `[jet_count]`, or None.
        is_included: Whether each jet of the original sample has a target.
    """

    column: Column
    predictions: np.ndarray
    targets: np.ndarray
    weights: np.ndarray | None
    is_included: np.ndarray

    @staticmethod
    def from_arrays(
        column: Column, predictions: np.ndarray, targets: np.ndarray, weights: np.ndarray | None
    ) -> "RegressionSample":
        """Build a sample of `column` from `predictions`, `targets` and `weights` `[N]`, omitting missing targets."""
        is_included = is_present(column, targets)
        predictions, targets = (values[is_included].astype(np.float64) for values in (predictions, targets))
        return RegressionSample(column, predictions, targets, select_weights(weights, is_included), is_included)

    @property
    def is_relative(self) -> bool:
        """Whether the residuals are relative, which requires every target to be positive."""
        return bool((self.targets > 0).all())

    @property
    def residuals(self) -> np.ndarray:
        """Prediction minus target, divided by the target if `is_relative`, `[jet_count]`."""
        differences = self.predictions - self.targets
        return differences / self.targets if self.is_relative else differences

    def compute_squares(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each jet's squared residual and squared deviation from the mean target, after the transform."""
        targets = apply_transform(self.column, self.targets)
        # Constant targets must have deviations of exactly 0, despite the rounding error of their mean.
        deviations = (targets - np.average(targets, weights=self.weights)) * (np.ptp(targets) > 0)
        return np.square(apply_transform(self.column, self.predictions) - targets), np.square(deviations)

    def measure_metrics(self) -> dict[str, Estimate]:
        """Return `loss`, `r2`, `bias` and `resolution`.

        `loss` and `r2` use transformed values. `loss` is the Huber loss in standard deviations of `targets`.
        """
        squared_residuals, squared_deviations = self.compute_squares()
        variance = float(np.average(squared_deviations, weights=self.weights)) or 1.0
        distances = np.sqrt(squared_residuals / variance)
        losses = np.where(distances < 1, distances**2 / 2, distances - 0.5)
        # `variance` is measured on the same jets, so its error propagates to the loss.
        variance_slope = -np.average(distances.clip(max=1) * distances, weights=self.weights) / (2 * variance)
        loss_error = compute_standard_error(losses + variance_slope * squared_deviations, self.weights)
        return {
            "loss": Estimate(float(np.average(losses, weights=self.weights)), loss_error),
            "r2": estimate_r2(squared_residuals, squared_deviations, self.weights),
            **measure_residuals(self.residuals, self.weights),
        }
