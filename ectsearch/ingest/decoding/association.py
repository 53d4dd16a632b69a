"""Associate tracks and vertices with jets, in files with one entry per event."""

import numpy as np

from ectsearch.data.jets import get_group_indices
from ectsearch.errors import UserError
from ectsearch.ingest.columns import ListLengths, get_group_starts


def resolve_indices(
    local_indices: np.ndarray, group_indices: np.ndarray, target_counts: np.ndarray, target_name: str
) -> np.ndarray:
    """Convert indices within a group, such as an event, to indices into the flat target collection.

    Args:
        local_indices: `[item_count]`, relative to the start of the group. Negative or NaN means no target.
        group_indices: `[item_count]`, the group of each item.
        target_counts: `[group_count]`, the number of targets per group.
        target_name: The kind of target, for error messages.

    Returns:
        `[item_count]`, with -1 for no target.

    Raises:
        UserError: If an index is out of range.
    """
    # The range is checked before the cast, in which an infinite or very large index would become negative.
    if (is_out_of_range := local_indices >= target_counts[group_indices]).any():
        item_index = np.argmax(is_out_of_range)
        raise UserError(
            f"{target_name} index {local_indices[item_index]:.0f} is out of range for a list of length "
            f"{target_counts[group_indices[item_index]]}. Check the layout's index columns, and that the file was not "
            "filtered after they were written."
        )
    has_target = local_indices >= 0
    offsets = np.where(has_target, local_indices, 0).astype(np.int64)
    return np.where(has_target, get_group_starts(target_counts)[group_indices] + offsets, -1)


def resolve_index_lists(
    local_indices: np.ndarray, lengths: ListLengths, tracks_per_event: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Convert one list of track indices per jet to links between the flat jets and the flat tracks.

    Args:
        local_indices: `[link_count]`, relative to the event's first track. Negative or NaN means no track.
        lengths: The nesting of `local_indices`: the number of jets per event, then the number of links per jet.
        tracks_per_event: `[event_count]`.

    Returns:
        The jet index and the track index of each link, each `[link_count]`. The track index is -1 for no track.

    Raises:
        UserError: If an index is out of range for its event.
    """
    jet_indices = get_group_indices(lengths[-1])
    event_indices = get_group_indices(lengths[0])[jet_indices] if len(lengths) > 1 else jet_indices
    return jet_indices, resolve_indices(local_indices, event_indices, tracks_per_event, "track")


def find_nearest_jets(
    tracks: dict[str, np.ndarray],
    tracks_per_event: np.ndarray,
    jets: dict[str, np.ndarray],
    jets_per_event: np.ndarray,
    radius: float,
) -> np.ndarray:
    """Find the nearest jet in each track's event.

    Args:
        tracks: `track_eta` and `track_phi`, each `[track_count]`.
        tracks_per_event: `[event_count]`.
        jets: `jet_eta` and `jet_phi`, each `[jet_count]`.
        jets_per_event: `[event_count]`.
        radius: The exclusive upper bound on the distance in (η, φ).

    Returns:
        Jet indices `[track_count]`, with -1 for a track that has no jet within `radius`.
    """
    nearest_indices = np.full(len(tracks["track_eta"]), -1)
    min_squared_distances = np.full(len(nearest_indices), radius**2, np.float32)
    # One pass per jet index within the event limits memory to one value per track.
    for local_index in range(jets_per_event.max(initial=0)):
        has_jet = local_index < jets_per_event
        jet_indices = np.where(has_jet, get_group_starts(jets_per_event) + local_index, 0)
        jet_eta = np.where(has_jet, jets["jet_eta"][jet_indices], np.float32("nan"))
        delta_eta = tracks["track_eta"] - np.repeat(jet_eta, tracks_per_event)
        delta_phi = np.abs(tracks["track_phi"] - np.repeat(jets["jet_phi"][jet_indices], tracks_per_event))
        squared_distances = delta_eta**2 + np.minimum(delta_phi, 2 * np.pi - delta_phi) ** 2
        closer_indices = np.flatnonzero(squared_distances < min_squared_distances)
        min_squared_distances[closer_indices] = squared_distances[closer_indices]
        nearest_indices[closer_indices] = np.repeat(jet_indices, tracks_per_event)[closer_indices]
    return nearest_indices
