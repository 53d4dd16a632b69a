"""The index tensors of `PackedJets`, built on a device at a static shape without host synchronization."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from ectsearch.batching.capacity import get_slot_sizes
from ectsearch.models.indices import BatchShape


def _expand_segments(sizes: Tensor, real_count: Tensor | int, capacity: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Assign `capacity` elements to consecutive segments, distributing the padding elements over the padding segments.

    Args:
        sizes: The size of each segment [segment_count], which is 0 for padding segments.
        real_count: The number of real segments, which precede the padding segments.
        capacity: The number of real and padding elements.

    Returns:
        The segment offsets [segment_count + 1], and three tensors [capacity]: each element's segment, its index within
        that segment (0 for padding), and whether it is real.
    """
    offsets = functional.pad(sizes.cumsum(0), (1, 0))
    total, elements = offsets[-1:], torch.arange(capacity, device=sizes.device)
    padding_rank = (torch.arange(len(offsets), device=sizes.device) - real_count).clamp(min=0)
    offsets = offsets + padding_rank * (capacity - total) // (len(sizes) - real_count)
    segment, is_real = torch.bucketize(elements, offsets, right=True) - 1, elements < total
    return offsets, segment, (elements - offsets[segment]) * is_real, is_real


def _assign_first_slots(track_counts: Tensor, row_length: int) -> Tensor:
    """Return each jet's first slot [jet_count]. Jets are sorted by descending slot size, so none spans two rows."""
    sizes = get_slot_sizes(row_length)
    size_bounds = zip(sizes, [*sizes[1:], 0], strict=True)
    # [len(sizes), jet_count], with at most one non-zero entry per jet.
    slots_by_size = torch.stack(
        [((track_counts <= size) & (track_counts > next_size)) * size for size, next_size in size_bounds]
    )
    end_slots = slots_by_size.flatten().cumsum(0).view_as(slots_by_size)
    return ((end_slots - slots_by_size) * (slots_by_size > 0)).sum(0)


def build_device_indices(
    track_counts: Tensor, shape: BatchShape, get_node_mask: Callable[[Tensor, Tensor], Tensor] | None = None
) -> dict[str, Tensor]:
    """Build the indices of `models.indices.build_indices` on a device.

    Args:
        track_counts: Tracks per jet, [batch_size].
        shape: The static shape to pad the indices to.
        get_node_mask: Maps each track's jet index and rank in its jet to whether it has edges, which must hold for the
            leading tracks of a jet. By default, all tracks have edges.

    Returns:
        The index tensors by name, and the masks `real_jets`, `real_tracks`, `real_pairs` and `real_edges`, which have
        the shape [count, 1] and are 0 for padding.
    """
    jet_count, device, slot_count = len(track_counts), track_counts.device, shape.row_count * shape.row_length
    track_counts = functional.pad(track_counts, (0, shape.jet_count - jet_count))
    jet_offsets, jet_of_track, rank, is_track = _expand_segments(track_counts, jet_count, shape.track_count)
    track_count = jet_offsets[jet_count : jet_count + 1]
    track_indices = torch.arange(shape.track_count, device=device)
    first_track = track_indices - rank

    # All padding tracks map to the last slot, and scatter the value of an empty slot to it.
    first_slots = _assign_first_slots(track_counts, shape.row_length)
    slot_of_track = torch.where(is_track, first_slots[jet_of_track] + rank, slot_count - 1)
    track_of_slot = track_indices.new_full((slot_count,), shape.track_count - 1)
    track_of_slot = track_of_slot.scatter(0, slot_of_track, torch.where(is_track, track_indices, shape.track_count - 1))

    pair_offsets, pair_later, pair_rank, is_pair = _expand_segments(
        (rank + 1) * is_track, track_count, shape.pair_count
    )
    if get_node_mask is None:
        degrees = (track_counts - 1).clamp(0, shape.k)[jet_of_track]
    else:
        is_node = get_node_mask(jet_of_track, rank) & is_track
        node_counts = functional.pad(is_node.cumsum(0), (1, 0))[jet_offsets].diff()
        degrees = (node_counts - 1).clamp(0, shape.k)[jet_of_track] * is_node
    edge_offsets, edge_target, edge_rank, is_edge = _expand_segments(degrees, track_count, shape.edge_count)
    masks = {
        "jets": torch.arange(shape.jet_count, device=device) < jet_count,
        "tracks": is_track,
        "pairs": is_pair,
        "edges": is_edge,
    }
    return {f"real_{name}": mask[:, None].float() for name, mask in masks.items()} | {
        "jet_offsets": jet_offsets,
        "jet_of_track": jet_of_track,
        "track_rank": rank,
        "slot_of_track": slot_of_track,
        "track_of_slot": track_of_slot,
        "jet_of_slot": torch.where(is_track, jet_of_track, -1)[track_of_slot],
        "pair_base": pair_offsets[:-1] - first_track,
        "pair_later": pair_later,
        "pair_earlier": first_track[pair_later] + pair_rank,
        "edge_offsets": edge_offsets,
        "edge_target": edge_target,
        "edge_rank": edge_rank,
        "edge_source": first_track[edge_target] + edge_rank + (is_edge & (edge_rank >= rank[edge_target])),
    }
