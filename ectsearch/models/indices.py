"""The index arrays of a packed batch, built in NumPy from the track counts alone."""

from dataclasses import dataclass, replace

import numpy as np

from ectsearch.data.jets import get_group_indices, get_indices_within_groups

MIN_ROW_LENGTH = 16


def round_up_to_grid(size: int) -> int:
    """Return the smallest value above `size` on a grid with 16 steps per doubling."""
    step = 2 ** max(size.bit_length() - 5, 0)
    return (size // step + 1) * step


@dataclass(frozen=True)
class BatchShape:
    """The dimensions of a packed batch, including any padding. `ectsearch.models.packing` defines the symbols.

    Attributes:
        jet_count: B.
        track_count: T.
        pair_count: P.
        edge_count: E.
        row_count: R.
        row_length: L.
        k: The maximum number of neighbours per track.
        is_fully_connected: Whether every jet has at most k + 1 tracks, so that no neighbour search is needed.
        node_collection: The index of the only collection whose items have edges, or None if all items have.
    """

    jet_count: int
    track_count: int
    pair_count: int
    edge_count: int
    row_count: int
    row_length: int
    k: int
    is_fully_connected: bool
    node_collection: int | None = None

    def round_up(self) -> "BatchShape":
        """Return the next larger shape on a coarse grid.

        Shapes must repeat, because oneDNN takes longer to generate the kernels for a new shape than to run them.
        """
        track_count = round_up_to_grid(self.track_count)
        return replace(
            self,
            jet_count=round_up_to_grid(self.jet_count),
            track_count=track_count,
            pair_count=round_up_to_grid(self.pair_count),
            edge_count=round_up_to_grid(self.edge_count),
            row_count=round_up_to_grid(max(self.row_count - 1, track_count // self.row_length)),
        )


def assign_row_slots(track_counts: np.ndarray, row_length: int) -> tuple[np.ndarray, int]:
    """Pack jets into rows by first-fit decreasing, filling all rows with the same pattern of jet lengths at once.

    Args:
        track_counts: [B] tracks per jet, at most `row_length` each.
        row_length: Slots per row.

    Returns:
        The index of each jet's first slot in the flattened rows [B], and the number of rows.
    """
    # Both lists are indexed by jet length. Jets without tracks get slot 0.
    remaining_counts = np.bincount(track_counts, minlength=row_length + 1).tolist()
    slots_by_length: list[list[np.ndarray]] = [[] for _ in range(row_length + 1)]
    slots_by_length[0].append(np.zeros(remaining_counts[0], np.int64))
    row_count = 0
    while any(remaining_counts[1:]):
        pattern: list[int] = []
        free_slot_count = row_length
        for length in range(row_length, 0, -1):
            jet_count = min(remaining_counts[length], free_slot_count // length)
            pattern += [length] * jet_count
            free_slot_count -= length * jet_count
        repeat_count = min(remaining_counts[length] // pattern.count(length) for length in pattern)
        slots = np.arange(row_count, row_count + repeat_count) * row_length
        for length in pattern:
            slots_by_length[length].append(slots)
            remaining_counts[length] -= repeat_count
            slots = slots + length
        row_count += repeat_count
    first_slots = np.empty(len(track_counts), np.int64)
    sorted_slots = np.concatenate([slots for slot_arrays in slots_by_length for slots in slot_arrays])
    first_slots[np.argsort(track_counts, kind="stable")] = sorted_slots
    return first_slots, max(row_count, 1)


def _get_offsets(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts)])


def build_indices(
    track_counts: np.ndarray, k: int, node_counts: np.ndarray | None = None
) -> tuple[BatchShape, dict[str, np.ndarray]]:
    """Build the shape and the index arrays of an unpadded batch.

    Args:
        track_counts: [B] tracks per jet.
        k: The maximum number of neighbours per track.
        node_counts: [B] the number of leading tracks in each jet that have edges. By default, all of them.

    Returns:
        The shape, and these arrays by name:

        - `jet_offsets` [B + 1]: the index of each jet's first track, then T.
        - `jet_of_track`, `slot_of_track` [T]: each track's jet, and its slot in the flattened rows.
        - `track_of_slot`, `jet_of_slot` [R * L]: each slot's track and jet, which are 0 and -1 for an empty slot.
        - `pair_later`, `pair_earlier` [P]: the larger and the smaller track index of each pair.
        - `pair_base` [T]: the pair of tracks `(later, earlier)` has the index `pair_base[later] + earlier`.
        - `edge_offsets` [T + 1]: the index of each target's first edge, then E.
        - `edge_target`, `edge_rank` [E]: each edge's target, and its index among that target's edges.
        - `edge_source` [E]: each edge's source. Valid only if the shape `is_fully_connected`.
    """
    max_track_count = int(track_counts.max(initial=0))
    row_length = max(MIN_ROW_LENGTH, -(-max_track_count // 8) * 8)
    first_slots, row_count = assign_row_slots(track_counts, row_length)
    jet_of_track, track_rank = get_group_indices(track_counts), get_indices_within_groups(track_counts)
    track_indices = np.arange(len(track_rank))
    first_track = track_indices - track_rank
    slot_of_track = first_slots[jet_of_track] + track_rank
    track_of_slot = np.zeros(row_count * row_length, np.int64)
    track_of_slot[slot_of_track] = track_indices
    jet_of_slot = np.full(row_count * row_length, -1)
    jet_of_slot[slot_of_track] = jet_of_track

    # Each track is paired with itself and with the preceding tracks of its jet.
    pair_base = _get_offsets(track_rank + 1)[:-1] - first_track
    pair_later = get_group_indices(track_rank + 1)
    node_counts = track_counts if node_counts is None else node_counts
    degrees = np.minimum(node_counts - 1, k)[jet_of_track] * (track_rank < node_counts[jet_of_track])
    edge_target, edge_rank = get_group_indices(degrees), get_indices_within_groups(degrees)
    indices = {
        "jet_offsets": _get_offsets(track_counts),
        "jet_of_track": jet_of_track,
        "slot_of_track": slot_of_track,
        "track_of_slot": track_of_slot,
        "jet_of_slot": jet_of_slot,
        "pair_base": pair_base,
        "pair_later": pair_later,
        "pair_earlier": np.arange(len(pair_later)) - pair_base[pair_later],
        "edge_offsets": _get_offsets(degrees),
        "edge_target": edge_target,
        "edge_rank": edge_rank,
        "edge_source": first_track[edge_target] + edge_rank + (edge_rank >= track_rank[edge_target]),
    }
    shape = BatchShape(
        jet_count=len(track_counts),
        track_count=len(track_rank),
        pair_count=len(pair_later),
        edge_count=len(edge_target),
        row_count=row_count,
        row_length=row_length,
        k=k,
        is_fully_connected=int(node_counts.max(initial=0)) <= k + 1,
    )
    return shape, indices


def _split_evenly(total: int, part_count: int) -> np.ndarray:
    return np.diff(np.arange(part_count + 1) * total // part_count)


def pad_indices(shape: BatchShape, indices: dict[str, np.ndarray], padded_shape: BatchShape) -> dict[str, np.ndarray]:
    """Extend the `indices` of a batch from `shape` to `padded_shape`, which has at least one more jet and track.

    Padding refers only to other padding. It is distributed evenly, so that no segment sum is long.
    """
    padding_track_count = padded_shape.track_count - shape.track_count
    padding_jet_lengths = _split_evenly(padding_track_count, padded_shape.jet_count - shape.jet_count)
    padding_degrees = _split_evenly(padded_shape.edge_count - shape.edge_count, padding_track_count)
    padding_targets = shape.track_count + get_group_indices(padding_degrees)
    padding_pair_tracks = np.full(padded_shape.pair_count - shape.pair_count, padded_shape.track_count - 1)
    padding_slot_count = (padded_shape.row_count - shape.row_count) * padded_shape.row_length
    empty_slots = np.flatnonzero(np.append(indices["jet_of_slot"], np.full(padding_slot_count, -1)) < 0)
    padding = {
        "jet_offsets": shape.track_count + np.cumsum(padding_jet_lengths),
        "jet_of_track": shape.jet_count + get_group_indices(padding_jet_lengths),
        "slot_of_track": empty_slots[-padding_track_count:],
        "track_of_slot": np.zeros(padding_slot_count, np.int64),
        "jet_of_slot": np.full(padding_slot_count, -1),
        "pair_base": np.zeros(padding_track_count, np.int64),
        "pair_later": padding_pair_tracks,
        "pair_earlier": padding_pair_tracks,
        "edge_offsets": shape.edge_count + np.cumsum(padding_degrees),
        "edge_target": padding_targets,
        "edge_rank": np.zeros_like(padding_targets),
        "edge_source": padding_targets,
    }
    padded = {name: np.concatenate([indices[name], values]) for name, values in padding.items()}
    padded["track_of_slot"][padded["jet_of_slot"] < 0] = padded_shape.track_count - 1
    return padded
