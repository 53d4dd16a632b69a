"""Task heads: the outputs and losses of a main regression and of auxiliary tasks. Only losses read a target."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ectsearch.data.jets import Jets
from ectsearch.data.schema import COLLECTION_INDEX, TRUTH_TRACK_VERTEX, VERTEX_TASK, Column, Schema
from ectsearch.models.custom_features import apply_transform, invert_transform, is_present
from ectsearch.models.network import Encoding
from ectsearch.models.packing import Batch, Packing

VERTEX_EMBEDDING_WIDTH = 16


def compute_weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the mean of `values` [N] with `weights` [N], or 0 if all weights are 0."""
    return (values * weights).sum() / weights.sum().clamp(min=1e-6)


class TargetScaler(nn.Module):
    """Converts between the raw values of the continuous target `column` and standardised transformed ones."""

    mean: Tensor
    standard_deviation: Tensor

    def __init__(self, column: Column) -> None:
        super().__init__()
        self.column = column
        self.register_buffer("mean", torch.zeros(()))
        self.register_buffer("standard_deviation", torch.ones(()))

    def fit(self, raw_values: np.ndarray) -> None:
        """Fit to the training values `raw_values` [N]."""
        values = torch.tensor(raw_values, dtype=torch.float32)
        values = apply_transform(self.column, values[is_present(self.column, values)])
        if len(values):
            self.mean.copy_(values.mean())
            self.standard_deviation.copy_(values.std(correction=0).clamp(min=1e-12))

    def compute_loss(self, outputs: Tensor, raw_values: Tensor, weights: Tensor) -> Tensor:
        """Return the Huber loss of standardised `outputs` against non-missing `raw_values`, with `weights`, all [N]."""
        targets = (apply_transform(self.column, raw_values) - self.mean) / self.standard_deviation
        losses = functional.huber_loss(outputs, targets.to(outputs.dtype), reduction="none")
        return compute_weighted_mean(losses, weights * is_present(self.column, raw_values))

    def forward(self, outputs: Tensor) -> Tensor:
        """Return the standardised `outputs` in the target's unit."""
        return invert_transform(self.column, outputs * self.standard_deviation + self.mean)


class TaskHead(nn.Module, ABC):
    """An auxiliary task on a model's `Encoding`.

    Attributes:
        target_key: The stored column that the loss reads.
        collection: The collection whose items have predictions, or None for a per-jet task.
        output_names: The name of each channel of `predict`.
    """

    target_key: str
    collection: str | None
    output_names: list[str]

    def fit(self, training_jets: Jets) -> None:
        """Fit any normalisation of the target to `training_jets`."""

    @abstractmethod
    def compute_loss(self, encoding: Encoding, batch: Batch, jet_weights: Tensor) -> Tensor:
        """Return the scalar loss of `encoding` against the targets in `batch`, with `jet_weights` [B]."""

    @abstractmethod
    def predict(self, encoding: Encoding, packing: Packing) -> Tensor:
        """Return the predictions [B or T, len(output_names)] from the `encoding` of the batch with `packing`.

        The rows of items in other collections are unspecified.
        """


class _ColumnHead(TaskHead):
    def __init__(self, column: Column, schema: Schema, jet_width: int, track_width: int) -> None:
        super().__init__()
        self.column, self.target_key = column, column.key
        self.collection = None if column.is_per_jet else column.owner
        has_other_collections = self.collection and len(schema.collections) > 1
        self.collection_index = schema.get_collection_index(column.owner) if has_other_collections else None
        self.output_names = [f"p_{column.name}_{category:g}" for category in column.categories] or [column.name]
        width = jet_width if column.is_per_jet else track_width
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, len(self.output_names)))

    def _compute_outputs(self, encoding: Encoding) -> Tensor:
        return self.head(encoding.jets if self.collection is None else encoding.tracks).float()

    def _get_weights(self, batch: Batch, jet_weights: Tensor) -> Tensor:
        if self.collection is None:
            return jet_weights
        weights = batch.packing.to_tracks(jet_weights)
        if self.collection_index is None:
            return weights
        return weights * (batch.columns[COLLECTION_INDEX] == self.collection_index)


class ClassificationHead(_ColumnHead):
    """Predicts the probability of each category of a target. The loss ignores values outside the categories."""

    def compute_loss(self, encoding: Encoding, batch: Batch, jet_weights: Tensor) -> Tensor:
        values = batch.columns[self.target_key]
        one_hot = torch.stack([values == category for category in self.column.categories], dim=1)
        losses = -(self._compute_outputs(encoding).log_softmax(1) * one_hot).sum(1)
        return compute_weighted_mean(losses, self._get_weights(batch, jet_weights) * one_hot.any(1))

    def predict(self, encoding: Encoding, packing: Packing) -> Tensor:
        return self._compute_outputs(encoding).softmax(1)


class RegressionHead(_ColumnHead):
    """Predicts the continuous target `column` of `schema` in its unit. `build_head` documents the widths."""

    def __init__(self, column: Column, schema: Schema, jet_width: int, track_width: int) -> None:
        super().__init__(column, schema, jet_width, track_width)
        self.target_scaler = TargetScaler(column)

    def fit(self, training_jets: Jets) -> None:
        values = (training_jets.jet | training_jets.track)[self.target_key]
        if self.collection_index is not None:
            values = values[training_jets.track[COLLECTION_INDEX] == self.collection_index]
        self.target_scaler.fit(values)

    def compute_loss(self, encoding: Encoding, batch: Batch, jet_weights: Tensor) -> Tensor:
        outputs, weights = self._compute_outputs(encoding)[:, 0], self._get_weights(batch, jet_weights)
        return self.target_scaler.compute_loss(outputs, batch.columns[self.target_key], weights)

    def predict(self, encoding: Encoding, packing: Packing) -> Tensor:
        return self.target_scaler(self._compute_outputs(encoding))


class VertexHead(TaskHead):
    """Predicts whether each track is displaced from the primary vertex, and whether two displaced ones share a vertex.

    The output `vertex_index` is 0 for the primary vertex. Otherwise it is the one-based rank of the first track in the
    jet that is predicted to have the same vertex.

    Args:
        schema: Its first collection contains the tracks.
        track_width: The width of the track embeddings.
    """

    def __init__(self, schema: Schema, track_width: int) -> None:
        super().__init__()
        self.target_key, self.collection = TRUTH_TRACK_VERTEX, schema.collections[0].name
        self.output_names = ["p_displaced", "vertex_index"]
        self.head = nn.Sequential(nn.LayerNorm(track_width), nn.Linear(track_width, 1 + VERTEX_EMBEDDING_WIDTH))
        self.pair_offset = nn.Parameter(torch.ones(()))

    def _compute_logits(self, encoding: Encoding, packing: Packing) -> tuple[Tensor, Tensor]:
        outputs = self.head(encoding.tracks).float()
        squared_distances = torch.sub(*packing.pair_ends(outputs[:, 1:].contiguous())).square().mean(1)
        return outputs[:, 0], self.pair_offset * 3 - squared_distances

    def compute_loss(self, encoding: Encoding, batch: Batch, jet_weights: Tensor) -> Tensor:
        packing, vertex_ids = batch.packing, batch.columns[TRUTH_TRACK_VERTEX]
        track_logits, pair_logits = self._compute_logits(encoding, packing)
        track_weights = (vertex_ids >= 0) * packing.to_tracks(jet_weights)
        is_displaced = (vertex_ids > 0).float()
        track_losses = functional.binary_cross_entropy_with_logits(track_logits, is_displaced, reduction="none")
        is_same_vertex = torch.eq(*packing.pair_ends(vertex_ids)).float()
        pair_losses = functional.binary_cross_entropy_with_logits(pair_logits, is_same_vertex, reduction="none")
        is_distinct = torch.ne(*packing.pair_ends(torch.arange(len(vertex_ids), device=vertex_ids.device)))
        pair_weights = torch.minimum(*packing.pair_ends(track_weights * is_displaced)) * is_distinct
        return compute_weighted_mean(track_losses, track_weights) + compute_weighted_mean(pair_losses, pair_weights)

    def predict(self, encoding: Encoding, packing: Packing) -> Tensor:
        track_logits, pair_logits = self._compute_logits(encoding, packing)
        is_displaced = (track_logits > 0).float()
        is_linked = torch.mul(*packing.pair_ends(is_displaced)) * (pair_logits > 0)
        # In each row: the first linked slot, and the first slot of the same jet.
        first_slots = packing.square(torch.stack([is_linked, torch.ones_like(is_linked)], dim=1)).argmax(3).float()
        ranks = packing.from_rows((first_slots[:, 0] - first_slots[:, 1] + 1)[..., None])[:, 0]
        return torch.stack([track_logits.sigmoid(), ranks.clamp(min=1) * is_displaced], dim=1)


def build_head(task_name: str, schema: Schema, jet_width: int, track_width: int) -> TaskHead:
    """Return the head for the task `task_name` of `schema`, on embeddings of widths `jet_width` and `track_width`."""
    if task_name == VERTEX_TASK:
        return VertexHead(schema, track_width)
    column = schema.get_target(task_name)
    return (ClassificationHead if column.categories else RegressionHead)(column, schema, jet_width, track_width)
