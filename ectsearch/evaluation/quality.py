"""The metrics of a main task, with their statistical errors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ectsearch.data.schema import Column
from ectsearch.evaluation.estimates import Estimate, Measurement
from ectsearch.evaluation.metrics import Scores, compute_basic_metrics
from ectsearch.evaluation.objective import RejectionMetric, measure_regression, measure_rejections
from ectsearch.evaluation.roc import RocCurve, list_backgrounds
from ectsearch.evaluation.uncertainty import compute_standard_error, estimate_pass_rate, select_weights

# Keyed by working point name.
MISTAG_RATES = {"loose": 0.1, "medium": 0.01, "tight": 0.001}


@dataclass(frozen=True)
class Quality:
    """The classification metrics of one model on one task.

    Attributes:
        classes: Class names, with the signal first.
        loss: Mean cross-entropy.
        accuracy: Fraction of jets whose most probable class is the true class.
        auc: Area under the ROC curve of the signal versus the rest.
        f1: F1 score of the signal class.
        confusion: Unweighted jet counts, indexed `[true_class][predicted_class]`.
        confusion_fractions: The weighted confusion matrix, with each row normalised to 1.
        efficiencies: Signal efficiencies at `MISTAG_RATES`, indexed `[background][working_point]`.
        rejections: Background rejections at fixed signal efficiencies.
    """

    classes: tuple[str, ...]
    loss: Estimate
    accuracy: Estimate
    auc: Estimate
    f1: Estimate
    confusion: list[list[int]]
    confusion_fractions: list[list[Estimate]]
    efficiencies: dict[str, dict[str, Measurement]]
    rejections: dict[RejectionMetric, Measurement]

    @property
    def basic_metrics(self) -> dict[str, Estimate]:
        """Loss, accuracy, AUC and F1 by metric key."""
        return {"loss": self.loss, "accuracy": self.accuracy, "auc": self.auc, "f1": self.f1}

    def to_json(self) -> dict[str, Any]:
        """Return the metrics with the keys of `evaluate --json`."""
        fractions = self.confusion_fractions
        return {
            **serialize_measurements(self.basic_metrics),
            **serialize_measurements({metric.name: rejection for metric, rejection in self.rejections.items()}),
            f"{self.classes[0]}_efficiency": {
                background: serialize_measurements(row) for background, row in self.efficiencies.items()
            },
            "confusion": {
                "classes": list(self.classes),
                "jets": self.confusion,
                "shares": [[fraction.value for fraction in row] for row in fractions],
                "shares_error": [[fraction.error for fraction in row] for row in fractions],
            },
        }


@dataclass(frozen=True)
class RegressionQuality:
    """The metrics of one model on a regression.

    Attributes:
        target: The definition of the target.
        basic_metrics: `loss`, `r2`, `bias` and `resolution`.
        is_relative: Whether `bias` and `resolution` are fractions of the target, instead of values in its unit.
        missing_target_count: The number of jets that are excluded because their target is missing.
    """

    target: Column
    basic_metrics: dict[str, Estimate]
    is_relative: bool
    missing_target_count: int

    @property
    def rejections(self) -> dict[RejectionMetric, Measurement]:
        """Empty, because a regression has no background."""
        return {}

    def to_json(self) -> dict[str, Any]:
        """Return the metrics with the keys of `evaluate --json`."""
        return {
            **serialize_measurements(self.basic_metrics),
            "relative_residuals": self.is_relative,
            "jets_without_target": self.missing_target_count,
        }


def serialize_measurements(measurements: Mapping[str, Measurement | None]) -> dict[str, float | None]:
    """Return `NAME` and `NAME_error` for each of `measurements`. Both are None if it is missing or withheld."""
    serialized: dict[str, float | None] = {}
    for name, measurement in measurements.items():
        value, error = (measurement.value, measurement.error) if isinstance(measurement, Estimate) else (None, None)
        serialized |= {name: value, f"{name}_error": error}
    return serialized


def measure_quality(scores: Scores, rejections: Iterable[RejectionMetric] = ()) -> Quality:
    """Measure the metrics of `scores`, including those `rejections` whose background is present."""
    metrics, targets, class_count = compute_basic_metrics(scores), scores.targets, len(scores.task.classes)
    predictions, weights, discriminant = scores.probabilities.argmax(1), scores.weights, scores.discriminant
    flat_indices = targets * class_count + predictions
    confusion = np.bincount(flat_indices, minlength=class_count**2).reshape(class_count, class_count)
    curves = {name: RocCurve.from_scores(scores, name, discriminant) for name in list_backgrounds(scores)}
    class_masks = [targets == index for index in range(class_count)]
    return Quality(
        classes=scores.task.classes,
        loss=Estimate(metrics["loss"], compute_standard_error(scores.losses, weights)),
        accuracy=Estimate(metrics["accuracy"], estimate_pass_rate(predictions == targets, weights).error),
        auc=Estimate(metrics["auc"], RocCurve.from_scores(scores, None, scores.signal_log_odds).auc_error),
        f1=Estimate(metrics["f1"], _compute_f1_error(targets == 0, predictions == 0, weights)),
        confusion=confusion.tolist(),
        confusion_fractions=[
            [
                estimate_pass_rate(predictions[mask] == index, select_weights(weights, mask))
                for index in range(class_count)
            ]
            for mask in class_masks
        ],
        efficiencies={
            background: {name: curve.measure_efficiency(rate) for name, rate in MISTAG_RATES.items()}
            for background, curve in curves.items()
        },
        rejections={
            metric: curves[metric.background].measure_rejection(metric.efficiency_percent / 100)
            for metric in rejections
            if metric.background in curves
        },
    )


def measure_regression_quality(scores: Scores) -> RegressionQuality:
    """Measure the metrics of a regression's `scores`."""
    sample = scores.get_regression_sample()
    missing_target_count = len(scores.flavours) - len(sample.targets)
    return RegressionQuality(sample.column, measure_regression(scores), sample.is_relative, missing_target_count)


def measure_summary(scores: Scores, objective: str) -> dict[str, Measurement]:
    """Measure the basic metrics and the rejections, including `objective`, of the `scores` of any task."""
    if scores.task.regression_target:
        return {**measure_regression(scores)}
    return {**measure_quality(scores).basic_metrics, **measure_rejections(scores, objective)}


def _compute_f1_error(is_signal: np.ndarray, is_tagged: np.ndarray, weights: np.ndarray | None) -> float:
    """Propagate the binomial error of the Jaccard index J = TP / (TP + FP + FN) to F1 = 2J / (1 + J)."""
    is_in_union = is_signal | is_tagged
    jaccard_index = estimate_pass_rate((is_signal & is_tagged)[is_in_union], select_weights(weights, is_in_union))
    return 2 * jaccard_index.error / (1 + jaccard_index.value) ** 2
