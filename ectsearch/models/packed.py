"""`Packing` for many jets in flat arrays. No operation synchronises with the device or loops over jets or lengths."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ectsearch.data.jets import Jets
from ectsearch.data.schema import COLLECTION_INDEX
from ectsearch.models.config import ModelConfig
from ectsearch.models.indices import BatchShape, build_indices, pad_indices
from ectsearch.models.layers.linear_maps import (
    LinearMap,
    apply_linear_map,
    build_gather,
    build_group_sum,
    build_group_sum_adjoint,
    build_segment_sum,
)
from ectsearch.models.packing import Batch, Edges, Packing, Real


class PackedEdges(Edges):
    """A flat edge list, sorted by target.

    Args:
        indices: The index tensors of the batch, as `build_indices` defines them.
        sources: [E] the source track of each edge.
        shape: The dimensions of the batch.
        real: The edges that are not padding.
    """

    def __init__(self, indices: dict[str, Tensor], sources: Tensor, shape: BatchShape, real: Real) -> None:
        self.real = real
        self._targets, self._sources, self._offsets = indices["edge_target"], sources, indices["edge_offsets"]
        self._pair_base, self._shape = indices["pair_base"], shape
        # [2 * E] indices into the argument of `join`, viewed as [2 * T, C].
        self._endpoints = torch.stack([2 * self._targets, 2 * sources + 1], dim=1).flatten()
        self._endpoint_sum = build_group_sum(self._endpoints, 2)
        self._mean_maps: dict[torch.dtype, tuple[LinearMap, LinearMap]] = {}

    @cached_property
    def _endpoint_sum_adjoint(self) -> LinearMap:
        return build_group_sum_adjoint(self._endpoints, 2, 2 * self._shape.track_count, self._shape.row_length)

    @cached_property
    def _pair_indices(self) -> Tensor:
        later, earlier = torch.maximum(self._targets, self._sources), torch.minimum(self._targets, self._sources)
        return (self._pair_base.index_select(0, later) + earlier).clamp(max=self._shape.pair_count - 1)

    def join(self, halves: Tensor) -> Tensor:
        values = halves.reshape(2 * len(halves), halves.shape[1] // 2)
        if not values.requires_grad:
            return self._endpoint_sum(values)  # Avoids building the adjoint, which needs a sort.
        return apply_linear_map(values, self._endpoint_sum, self._endpoint_sum_adjoint)

    def of_pairs(self, per_pair: Tensor) -> Tensor:
        return per_pair.index_select(0, self._pair_indices)

    def mean(self, per_edge: Tensor) -> Tensor:
        if per_edge.dtype not in self._mean_maps:
            # Cast after the reciprocal, which CUDA's autocast would promote to fp32.
            weights = self._offsets.diff().double().reciprocal().to(per_edge.dtype).index_select(0, self._targets)
            max_degree = min(self._shape.k, self._shape.row_length)
            edge_indices = torch.arange(len(self._targets), device=weights.device)
            self._mean_maps[per_edge.dtype] = (
                build_segment_sum(edge_indices, self._offsets, max_degree, weights),
                build_group_sum(self._targets, 1, weights),
            )
        return apply_linear_map(per_edge, *self._mean_maps[per_edge.dtype])


class _HeadLayout:
    """Gathers between the layouts [T, parts, heads, D] and [parts, R, heads, L, D]. Each one avoids three copies."""

    def __init__(self, indices: dict[str, Tensor], shape: BatchShape, parts: int, heads: int) -> None:
        tracks, slots = indices["track_of_slot"], indices["slot_of_track"]
        row_count, row_length, device = shape.row_count, shape.row_length, tracks.device
        self.sizes = (parts, row_count, heads, row_length)
        within_track = torch.arange(parts * heads, device=device).view(parts, 1, heads, 1)
        self.to_heads = build_gather((tracks.view(row_count, 1, row_length) * (parts * heads) + within_track).flatten())
        first_head_slots = slots + slots // row_length * (row_length * (heads - 1))
        part_offsets = torch.arange(parts, device=device)[:, None] * (row_count * heads)
        head_offsets = part_offsets + torch.arange(heads, device=device)
        self.from_heads = build_gather((first_head_slots[:, None] + head_offsets.flatten() * row_length).flatten())


class PackedJets(Packing):
    """The structure of a batch of jets whose tracks are concatenated.

    Args:
        shape: The dimensions of the batch, including any padding.
        indices: The index tensors, as `build_indices` defines them.
        unpadded_shape: The dimensions before padding on the host. A batch that is built on a device instead has the
            masks `real_jets`, `real_tracks`, `real_pairs` and `real_edges` in `indices`, [N, 1] each.
    """

    def __init__(self, shape: BatchShape, indices: dict[str, Tensor], unpadded_shape: BatchShape | None = None) -> None:
        self.shape, self.indices = shape, indices
        self.counts = indices["jet_offsets"].diff().float()
        self.real_jets = unpadded_shape.jet_count if unpadded_shape else indices.get("real_jets")
        self.real_tracks = unpadded_shape.track_count if unpadded_shape else indices.get("real_tracks")
        self.real_pairs = unpadded_shape.pair_count if unpadded_shape else indices.get("real_pairs")
        self.real_edges = unpadded_shape.edge_count if unpadded_shape else indices.get("real_edges")
        track_indices = torch.arange(shape.track_count, device=self.counts.device)
        self._jets_to_tracks = build_gather(indices["jet_of_track"])
        self._sum_by_jet = build_segment_sum(track_indices, indices["jet_offsets"], shape.row_length)
        self._tracks_to_slots = build_gather(indices["track_of_slot"])
        self._slots_to_tracks = build_gather(indices["slot_of_track"])
        self._head_layouts: dict[tuple[int, int], _HeadLayout] = {}

    def to_tracks(self, per_jet: Tensor) -> Tensor:
        return apply_linear_map(per_jet, self._jets_to_tracks, self._sum_by_jet)

    def jet_sum(self, per_track: Tensor) -> Tensor:
        return apply_linear_map(per_track, self._sum_by_jet, self._jets_to_tracks)

    def jet_max(self, per_track: Tensor, floor: Tensor) -> Tensor:
        jet_indices = self.indices["jet_of_track"][:, None].expand_as(per_track).contiguous()
        return floor.detach().scatter_reduce(0, jet_indices, per_track.detach(), "amax")

    @cached_property
    def _pair_end_maps(self) -> tuple[LinearMap, LinearMap]:
        ends = torch.cat([self.indices["pair_later"], self.indices["pair_earlier"]])
        return build_gather(ends), build_group_sum_adjoint(ends, 1, self.shape.track_count, self.shape.row_length + 1)

    def pair_ends(self, per_track: Tensor) -> tuple[Tensor, Tensor]:
        later, earlier = self.indices["pair_later"], self.indices["pair_earlier"]
        if per_track.requires_grad and per_track.ndim == 2:
            first, second = apply_linear_map(per_track, *self._pair_end_maps).chunk(2)
            return first, second
        return per_track.index_select(0, later), per_track.index_select(0, earlier)

    # An empty slot receives a copy of an arbitrary track's value and gradient. Neither affects a real track, because
    # empty slots attend only to each other.
    def to_rows(self, per_track: Tensor) -> Tensor:
        per_slot = apply_linear_map(per_track, self._tracks_to_slots, self._slots_to_tracks)
        return per_slot.unflatten(0, (self.shape.row_count, self.shape.row_length))

    def from_rows(self, rows: Tensor) -> Tensor:
        return apply_linear_map(rows.flatten(0, 1), self._slots_to_tracks, self._tracks_to_slots)

    def to_heads(self, per_track: Tensor, parts: int, heads: int) -> Tensor:
        layout = self._get_head_layout(parts, heads)
        per_head = per_track.reshape(len(per_track) * parts * heads, -1)
        return apply_linear_map(per_head, layout.to_heads, layout.from_heads).unflatten(0, layout.sizes)

    def from_heads(self, rows: Tensor) -> Tensor:
        layout = self._get_head_layout(1, rows.shape[1])
        return apply_linear_map(rows.flatten(0, 2), layout.from_heads, layout.to_heads).view(self.shape.track_count, -1)

    def _get_head_layout(self, parts: int, heads: int) -> _HeadLayout:
        if (parts, heads) not in self._head_layouts:
            self._head_layouts[parts, heads] = _HeadLayout(self.indices, self.shape, parts, heads)
        return self._head_layouts[parts, heads]

    @cached_property
    def _triangle_indices(self) -> tuple[Tensor, Tensor]:
        """[P] each: the index of each pair in the lower and in the upper triangles of a flattened [R, L, L]."""
        later, earlier = self.pair_ends(self.indices["slot_of_track"])
        row_length = self.shape.row_length
        return later * row_length + earlier % row_length, earlier * row_length + later % row_length

    def square(self, per_pair: Tensor) -> Tensor:
        row_count, row_length, channel_count = self.shape.row_count, self.shape.row_length, per_pair.shape[1]
        matrices = per_pair.new_zeros(row_count * row_length * row_length, channel_count)
        for indices in self._triangle_indices:
            matrices.index_copy_(0, indices, per_pair)
        return matrices.view(row_count, row_length, row_length, channel_count).permute(0, 3, 1, 2).contiguous()

    @cached_property
    def block_diagonal_mask(self) -> Tensor:
        """[R, 1, L, L]: 0 between slots of the same jet and between empty slots, and -inf elsewhere."""
        jet_indices = self.indices["jet_of_slot"].view(self.shape.row_count, 1, self.shape.row_length)
        return torch.where(jet_indices[..., None] == jet_indices[:, :, None], 0.0, -torch.inf)

    def attention_mask(self, bias: Tensor | None) -> Tensor:
        return self.block_diagonal_mask if bias is None else self.square(bias) + self.block_diagonal_mask

    @cached_property
    def _fully_connected_edges(self) -> PackedEdges:
        return PackedEdges(self.indices, self.indices["edge_source"], self.shape, self.real_edges)

    def edges(self, distances: Callable[[], Tensor]) -> Edges:
        if self.shape.is_fully_connected:
            return self._fully_connected_edges
        row_length, k, targets = self.shape.row_length, self.shape.k, self.indices["edge_target"]
        masked_distances = distances() - self.block_diagonal_mask[:, 0]
        masked_distances.diagonal(dim1=1, dim2=2).fill_(torch.inf)
        if self.shape.node_collection is not None:
            # An item that is the target of no edge is not a source either.
            is_isolated = (self.indices["edge_offsets"].diff() == 0).index_select(0, self.indices["track_of_slot"])
            masked_distances.masked_fill_(is_isolated.view(-1, 1, row_length), torch.inf)
        neighbours = masked_distances.topk(k, largest=False).indices.flatten()
        target_slots = self.indices["slot_of_track"].index_select(0, targets)
        row_starts = target_slots - target_slots % row_length
        source_slots = row_starts + neighbours.index_select(0, target_slots * k + self.indices["edge_rank"])
        sources = self.indices["track_of_slot"].index_select(0, source_slots)
        if isinstance(self.real_edges, Tensor):
            # Otherwise all padding edges have the same source, whose gradient is a long serial sum.
            sources = torch.where(self.real_edges[:, 0] > 0, sources, targets)
        return PackedEdges(self.indices, sources, self.shape, self.real_edges)


def select_constituents(jets: Jets, config: ModelConfig) -> Jets:
    """Return `jets` with only the input collections of `config`, and at most `max_tracks` leading items of each."""
    if len(config.schema.collections) == 1:
        return jets.truncate_tracks(config.max_tracks)
    return jets.select_collections(list(config.collections), config.max_tracks)


@dataclass(frozen=True)
class HostBatch:
    """A batch in NumPy arrays, with indices built on the host. Used for training and scoring on a CPU.

    Attributes:
        shape: The dimensions of the batch, including any padding.
        jet_columns: [B] each, in the units of `ectsearch.data.schema`.
        track_columns: [T] each, in the units of `ectsearch.data.schema`.
        indices: The index arrays, as `build_indices` defines them.
        unpadded_shape: The dimensions before `pad_to`, or None if it was not called.
    """

    shape: BatchShape
    jet_columns: dict[str, np.ndarray]
    track_columns: dict[str, np.ndarray]
    indices: dict[str, np.ndarray]
    unpadded_shape: BatchShape | None = None

    @staticmethod
    def from_jets(jets: Jets, config: ModelConfig) -> "HostBatch":
        """Pack `jets`, with the constituents that `select_constituents` keeps for `config`.

        If no jet has a track, a padding jet with one track is appended, because empty slots need a track to copy.
        """
        jets = select_constituents(jets, config)
        if not jets.track_counts.any():
            track_columns = {name: np.ones(1, values.dtype) for name, values in jets.track.items()}
            if COLLECTION_INDEX in track_columns:
                track_columns[COLLECTION_INDEX] *= next(iter(config.collections))
            jet_columns = {name: np.zeros(1, values.dtype) for name, values in jets.jet.items()}
            jets = Jets.concatenate([jets, Jets(np.ones(1, np.int64), jet_columns, track_columns)])
        node_counts = None
        if config.node_collection is not None:
            node_counts = jets.count_tracks(jets.track[COLLECTION_INDEX] == config.node_collection)
        shape, indices = build_indices(jets.track_counts, config.k, node_counts)
        return HostBatch(replace(shape, node_collection=config.node_collection), jets.jet, jets.track, indices)

    def pad_to(self, padded_shape: BatchShape) -> "HostBatch":
        """Return a copy that is padded to `padded_shape`.

        Padding jets are 0 in every column, including the training weight. Padding tracks repeat the last real track.
        """
        padding_jet_count = padded_shape.jet_count - self.shape.jet_count
        padding_track_count = padded_shape.track_count - self.shape.track_count
        jet_columns = {
            name: np.concatenate([values, np.zeros(padding_jet_count, values.dtype)])
            for name, values in self.jet_columns.items()
        }
        track_columns = {
            name: np.concatenate([values, values[-1:].repeat(padding_track_count)])
            for name, values in self.track_columns.items()
        }
        indices = pad_indices(self.shape, self.indices, padded_shape)
        return HostBatch(padded_shape, jet_columns, track_columns, indices, self.shape)

    def to_tensors(self) -> dict[str, Tensor]:
        """Return all columns and index arrays as CPU tensors, by name."""
        # Columns are copied because they may be read-only views of Arrow memory, which torch cannot share.
        columns = {name: torch.tensor(values) for name, values in (self.jet_columns | self.track_columns).items()}
        return columns | {name: torch.from_numpy(values) for name, values in self.indices.items()}

    def to(self, device: torch.device | str) -> Batch:
        """Return the model input on `device`."""
        tensors = {name: values.to(device, non_blocking=True) for name, values in self.to_tensors().items()}
        return build_packed_batch(self.shape, tensors, self.unpadded_shape)


def build_packed_batch(
    shape: BatchShape, tensors: dict[str, Tensor], unpadded_shape: BatchShape | None = None
) -> Batch:
    """Return a batch of the columns and indices in `tensors`, with `shape` and `unpadded_shape` as in `PackedJets`."""
    return Batch(tensors, PackedJets(shape, tensors, unpadded_shape))
