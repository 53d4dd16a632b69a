"""The metric of each auxiliary task.

Each is a ratio of sums over jets. Items of one jet are correlated, so the error treats the jet as the sampling unit.
"""

from collections.abc import Mapping

import numpy as np

from ectsearch.data.jets import Jets, get_group_indices
from ectsearch.data.schema import COLLECTION_INDEX, JET_WEIGHT, TRUTH_TRACK_VERTEX, VERTEX_TASK, Column, Schema
from ectsearch.evaluation.estimates import Estimate
from ectsearch.evaluation.regression import apply_transform, estimate_r2, is_present
from ectsearch.evaluation.uncertainty import estimate_ratio
from ectsearch.models.config import ModelConfig


class AuxiliaryMetrics:
    """Accumulates the metrics of the auxiliary tasks of `config`, in memory proportional to the jet count."""

    def __init__(self, config: ModelConfig) -> None:
        self.schema = config.schema
        self.jet_sums: dict[str, list[np.ndarray]] = {}  # by task name: `[1 + sum_count, jet_count]`, weights first

    def add_jets(self, jets: Jets, predictions: Mapping[str, np.ndarray]) -> None:
        """Add `jets`, skipping the tasks whose target they lack.

        Args:
            jets: Jets with their targets, and `JET_WEIGHT` if the data set has it.
            predictions: By task name, the head's outputs for each jet, or for each item of the task's collection. The
                row of an item that the model did not read is NaN.
        """
        weights = jets.jet.get(JET_WEIGHT, np.ones(len(jets)))
        for name, outputs in predictions.items():
            column = None if name == VERTEX_TASK else self.schema.get_target(name)
            if (column.key if column else TRUTH_TRACK_VERTEX) not in jets.columns:
                continue
            jet_indices, targets = _get_targets(jets, column, self.schema)
            is_predicted = ~np.isnan(outputs[:, 0])
            arguments = jet_indices[is_predicted], targets[is_predicted], outputs[is_predicted], len(jets)
            if column is None:
                sums = _count_vertex_pairs(*arguments)
            else:
                sums = (_count_correct_categories if column.categories else _sum_squares)(column, *arguments)
            self.jet_sums.setdefault(name, []).append(np.stack([weights, *sums], dtype=np.float64))

    def measure_metrics(self) -> dict[str, Estimate]:
        """Return `vertex_f1`, `NAME_accuracy` and `NAME_r2`, omitting the tasks that had no valid target."""
        metrics = {}
        for name, chunks in self.jet_sums.items():
            weights, counts, *sums = np.concatenate(chunks, axis=1)
            if not weights @ counts > 0:
                continue
            if name == VERTEX_TASK:
                metrics[f"{name}_f1"] = estimate_ratio(sums[0], counts, weights)
            elif self.schema.get_target(name).categories:
                metrics[f"{name}_accuracy"] = estimate_ratio(sums[0], counts, weights)
            else:
                target_sums, squared_targets, squared_residuals = sums
                mean = weights @ target_sums / (weights @ counts)
                squared_deviations = (squared_targets - 2 * mean * target_sums + counts * mean**2).clip(min=0)
                is_varying = weights @ squared_deviations > 1e-14 * (weights @ squared_targets)  # above rounding error
                metrics[f"{name}_r2"] = estimate_r2(squared_residuals, squared_deviations * is_varying, weights)
        return metrics


def compute_auxiliary_metrics(
    jets: Jets, predictions: Mapping[str, np.ndarray], config: ModelConfig
) -> dict[str, float]:
    """Return the metrics of the auxiliary tasks of `config`. See `AuxiliaryMetrics` for `jets` and `predictions`."""
    metrics = AuxiliaryMetrics(config)
    metrics.add_jets(jets, predictions)
    return {name: estimate.value for name, estimate in metrics.measure_metrics().items()}


def _get_targets(jets: Jets, column: Column | None, schema: Schema) -> tuple[np.ndarray, np.ndarray]:
    """Return the jet index and the target of each row of predictions. A `column` of None is the vertex task."""
    if column and column.is_per_jet:
        return np.arange(len(jets)), jets.jet[column.key]
    if len(schema.collections) > 1:
        collection_index = schema.get_collection_index(column.owner) if column else 0
        jets = jets.filter_tracks(jets.track[COLLECTION_INDEX] == collection_index)
    return get_group_indices(jets.track_counts), jets.track[column.key if column else TRUTH_TRACK_VERTEX]


def _count_correct_categories(
    column: Column, jet_indices: np.ndarray, targets: np.ndarray, outputs: np.ndarray, jet_count: int
) -> list[np.ndarray]:
    """Return each jet's number of `targets` that are a category, and its number of correct predictions."""
    categories = np.array(column.categories, np.float32)
    masks = np.isin(targets, categories), categories[outputs.argmax(1)] == targets
    return [np.bincount(jet_indices[mask], minlength=jet_count) for mask in masks]


def _sum_squares(
    column: Column, jet_indices: np.ndarray, targets: np.ndarray, outputs: np.ndarray, jet_count: int
) -> list[np.ndarray]:
    """Return each jet's sums of 1, y, y² and the squared residual, over its transformed targets y."""
    has_target = is_present(column, targets)
    targets, predictions = (apply_transform(column, values[has_target]) for values in (targets, outputs[:, 0]))
    terms = np.ones(len(targets)), targets, targets**2, (predictions - targets) ** 2
    return [np.bincount(jet_indices[has_target], values, jet_count) for values in terms]


def _count_vertex_pairs(
    jet_indices: np.ndarray, targets: np.ndarray, outputs: np.ndarray, jet_count: int
) -> list[np.ndarray]:
    """Return each jet's 2 TP + FP + FN and 2 TP, where a positive is a pair of tracks with one displaced vertex.

    Tracks whose true vertex is unknown are excluded.
    """
    is_known = targets >= 0
    jet_indices, true_ids, predicted_ids = jet_indices[is_known], targets[is_known], outputs[is_known, 1]

    def count_pairs(*vertex_ids: np.ndarray) -> np.ndarray:
        keys = np.stack([jet_indices, *vertex_ids]).astype(np.int64)
        keys = keys[:, (keys[1:] > 0).all(0)]
        shape = tuple(keys.max(1, initial=0) + 1)
        vertices, sizes = np.unique(np.ravel_multi_index(tuple(keys), shape), return_counts=True)
        return np.bincount(np.unravel_index(vertices, shape)[0], sizes * (sizes - 1) / 2, jet_count)

    return [count_pairs(true_ids) + count_pairs(predicted_ids), 2 * count_pairs(true_ids, predicted_ids)]
