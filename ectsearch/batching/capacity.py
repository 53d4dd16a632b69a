"""Static shapes for batches that are built on a device, computed from track counts only."""

from dataclasses import dataclass

import numpy as np

from ectsearch.models.config import ModelConfig
from ectsearch.models.indices import MIN_ROW_LENGTH, BatchShape, round_up_to_grid

HEADROOM_STANDARD_DEVIATIONS = 3.5
# The maximum fraction of batches that contain a jet with too many tracks for the common shape.
LONG_BATCH_FRACTION = 0.05
# Padding elements are distributed over at least this many padding segments, so that every segment sum is short.
MIN_PADDING_COUNT = 32


def get_slot_sizes(row_length: int) -> list[int]:
    """Return the slot counts that a jet can occupy in a row of `row_length`. Each divides the previous count."""
    sizes = [row_length]
    while sizes[-1] > 1:
        sizes.append(1 if sizes[-1] % 2 else sizes[-1] // 2)
    return sizes


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class _Capacity:
    max_length: int  # tracks per jet
    sizes: np.ndarray  # [4]: tracks, pairs, edges and slots per batch


class ShapePlanner:
    """Assigns one common shape to nearly all batches, and a scaled-up shape to each of the others.

    Args:
        sample_track_counts: The track counts [sample_size] of representative jets. Equal samples give equal shapes.
        batch_size: Jets per batch.
        config: The model's config, which provides `k` and `max_constituent_count`.
    """

    def __init__(self, sample_track_counts: np.ndarray, batch_size: int, config: ModelConfig) -> None:
        self.batch_size, self.k, self.max_track_count = batch_size, config.k, config.max_constituent_count
        # Capacities count edges between all items, which is an upper bound if only this collection has any.
        self.node_collection = config.node_collection
        track_counts = np.minimum(sample_track_counts, self.max_track_count)
        max_length = int(np.quantile(track_counts, 1 - LONG_BATCH_FRACTION / batch_size, method="higher"))
        row_length = self._get_row_length(max_length)
        max_length = min(row_length, self.k + 1) if max_length <= self.k + 1 else row_length
        sizes = self._get_sizes(track_counts[track_counts <= max_length], max_length)
        totals = batch_size * sizes.mean(1) + HEADROOM_STANDARD_DEVIATIONS * np.sqrt(batch_size) * sizes.std(1)
        self.common_capacity = _Capacity(max_length, totals.astype(np.int64) + 1)
        self.common_shape = self._build_shape(self.common_capacity)

    def get_shapes(self, track_counts: np.ndarray) -> list[BatchShape]:
        """Return the shape of each batch, given its `track_counts` [step_count, batch_size]."""
        track_counts, capacity = np.minimum(track_counts, self.max_track_count), self.common_capacity
        totals = self._get_sizes(track_counts, capacity.max_length).sum(2).T
        common_mask = (totals <= capacity.sizes).all(1) & (track_counts.max(1) <= capacity.max_length)
        return [
            self.common_shape if is_common else self._get_larger_shape(batch_track_counts)
            for is_common, batch_track_counts in zip(common_mask, track_counts, strict=True)
        ]

    def _get_larger_shape(self, track_counts: np.ndarray) -> BatchShape:
        max_length = self.common_capacity.max_length
        if track_counts.max() > max_length:
            max_length = 1 << int(track_counts.max() - 1).bit_length()
        size_ratio = (self._get_sizes(track_counts, max_length).sum(1) / self.common_capacity.sizes).max()
        # Round up to a power of √2, because each distinct shape needs a separate CUDA graph.
        scale = 2 ** (np.ceil(2 * np.log2(max(size_ratio, 1.01))) / 2)
        return self._build_shape(_Capacity(max_length, np.ceil(scale * self.common_capacity.sizes).astype(np.int64)))

    def _get_sizes(self, track_counts: np.ndarray, max_length: int) -> np.ndarray:
        """Return the track, pair, edge and slot counts [4, ...] of jets with `track_counts` [...]."""
        lengths = np.arange(max(track_counts.max(initial=0), max_length) + 1)
        slot_sizes = np.array([0, *reversed(get_slot_sizes(self._get_row_length(max_length)))])
        slot_counts = slot_sizes.take(np.searchsorted(slot_sizes, lengths), mode="clip")
        edge_counts = lengths * np.clip(lengths - 1, 0, self.k)
        return np.stack([lengths, lengths * (lengths + 1) // 2, edge_counts, slot_counts]).take(track_counts, axis=1)

    @staticmethod
    def _get_row_length(max_length: int) -> int:
        return max(MIN_ROW_LENGTH, _round_up(max_length, 8))

    def _build_shape(self, capacity: _Capacity) -> BatchShape:
        *element_counts, slot_count = capacity.sizes.tolist()
        track_count, pair_count, edge_count = (_round_up(count + MIN_PADDING_COUNT, 64) for count in element_counts)
        row_length = self._get_row_length(capacity.max_length)
        # The last row is reserved for the padding tracks.
        row_count = round_up_to_grid(-(-slot_count // row_length))
        jet_count = self.batch_size + _round_up(max(MIN_PADDING_COUNT, self.batch_size // 32), 8)
        is_fully_connected = capacity.max_length <= self.k + 1
        return BatchShape(
            jet_count,
            track_count,
            pair_count,
            edge_count,
            row_count,
            row_length,
            self.k,
            is_fully_connected,
            self.node_collection,
        )
