"""The `Packing` of one jet whose track count is a dynamic dimension of the ONNX graph.

No tensor is empty, because ONNX Runtime's kernels handle empty tensors inconsistently. A jet without tracks has one
padding track, and a track without neighbours has one self-edge. Both have weight 0.
"""

from collections.abc import Callable
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from ectsearch.models.packing import Edges, Packing


def get_top_indices(values: Tensor, count: Tensor, *, largest: bool) -> Tensor:
    """Return the indices of the `largest` or smallest `max(count, 1)` of `values` along the last axis.

    `count` is a tensor of shape `[1]`, so that it is not traced as a constant.
    """
    return values.topk(cast(int, count.clamp(min=1).long()[0]), largest=largest).indices


class SingleJetPacking(Packing):
    """A traceable packing of one jet.

    Args:
        track_count: The number of tracks without padding, `[1]`.
        track_column: Any track column, `[T]`. It includes the padding track if `track_count` is 0.
        k: The maximum number of neighbours per track.
        node_count: The number of leading tracks that have edges, `[1]`. By default, all of them.
    """

    def __init__(self, track_count: Tensor, track_column: Tensor, k: int, node_count: Tensor | None = None) -> None:
        self.counts, self.k, self.node_count = track_count, k, node_count
        self.ones = torch.ones_like(track_column, dtype=track_count.dtype)
        self.track_indices = torch.arange(track_column.shape[0])
        self.has_tracks = track_count.clamp(max=1)

    def to_tracks(self, per_jet: Tensor) -> Tensor:
        return per_jet.index_select(0, self.jet_indices)

    @cached_property
    def jet_indices(self) -> Tensor:
        """The jet index of each track, `[T]`: all zeros."""
        return self.track_indices * 0

    @cached_property
    def track_weights(self) -> Tensor:
        """The weight of each track, `[1, T]`: 0 for padding, otherwise 1."""
        return (self.ones * self.has_tracks)[None]

    def jet_sum(self, per_track: Tensor) -> Tensor:
        return self.track_weights @ per_track

    def jet_max(self, per_track: Tensor, floor: Tensor) -> Tensor:
        return torch.where(self.counts > 0, torch.maximum(per_track.amax(0, keepdim=True), floor), floor)

    @cached_property
    def pair_track_indices(self) -> tuple[Tensor, ...]:
        """The higher and the lower track index of each pair, both `[P]`."""
        return (self.track_indices[:, None] >= self.track_indices).nonzero().unbind(1)

    @cached_property
    def pair_indices(self) -> Tensor:
        """The pair index of any two tracks, `[T, T]`."""
        lower_triangle = self.track_indices.cumsum(0)[:, None] + self.track_indices
        # The formula is valid where row >= column, and that entry is the larger of the two transposed entries.
        return torch.maximum(lower_triangle, lower_triangle.T)

    def pair_ends(self, per_track: Tensor) -> tuple[Tensor, Tensor]:
        higher_indices, lower_indices = self.pair_track_indices
        return per_track.index_select(0, higher_indices), per_track.index_select(0, lower_indices)

    def to_rows(self, per_track: Tensor) -> Tensor:
        return per_track[None]

    def from_rows(self, rows: Tensor) -> Tensor:
        return rows[0]

    def square(self, per_pair: Tensor) -> Tensor:
        return per_pair[self.pair_indices].permute(2, 0, 1)[None]

    def attention_mask(self, bias: Tensor | None) -> Tensor | None:
        return None if bias is None else self.square(bias)

    @cached_property
    def degree(self) -> Tensor:
        """The number of neighbours per track, `[1]`."""
        return ((self.counts if self.node_count is None else self.node_count) - 1).clamp(0, self.k)

    @cached_property
    def is_node(self) -> Tensor | None:
        """Whether each track has edges, `[T]`, or None if all have."""
        return None if self.node_count is None else self.track_indices < self.node_count.long()

    def edges(self, distances: Callable[[], Tensor]) -> Edges:
        masked_distances = torch.where(self.track_indices[:, None] == self.track_indices, torch.inf, distances()[0])
        if self.is_node is not None:
            masked_distances = torch.where(self.is_node, masked_distances, torch.inf)
        return SingleJetEdges(self, get_top_indices(masked_distances, self.degree, largest=False))


class SingleJetEdges(Edges):
    """The edges of `packing`. All tracks have K neighbours, so the source indices `sources` are a dense `[T, K]`."""

    def __init__(self, packing: SingleJetPacking, sources: Tensor) -> None:
        self.packing, self.sources = packing, sources

    def join(self, halves: Tensor) -> Tensor:
        channel_count = int(halves.shape[1]) // 2
        target_half, source_half = halves.split(channel_count, dim=1)
        return (target_half[:, None] + source_half[self.sources]).reshape(-1, channel_count)

    def of_pairs(self, per_pair: Tensor) -> Tensor:
        return per_pair.index_select(0, self.packing.pair_indices.gather(1, self.sources).reshape(-1))

    def mean(self, per_edge: Tensor) -> Tensor:
        degree = self.packing.degree
        by_target = per_edge.reshape(self.packing.track_indices.shape[0], -1, int(per_edge.shape[1]))
        means = by_target.sum(1) * (degree.clamp(max=1) / degree.clamp(min=1))
        return means if self.packing.is_node is None else means * self.packing.is_node.float()[:, None]
