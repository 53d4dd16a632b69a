"""Per-jet summaries of the reconstructed or truth secondary vertices that a file provides."""

import numpy as np

from ectsearch.data.jets import get_group_indices
from ectsearch.data.schema import TRUTH_TRACK_VERTEX, TRUTH_VERTEX_COLUMNS
from ectsearch.ingest.columns import Column, get_group_starts
from ectsearch.ingest.decoding.association import resolve_indices

# A truth vertex with a shorter flight distance is treated as the primary vertex.
MIN_FLIGHT_MM = 1e-3


def summarise_vertices(
    names: tuple[str, ...],
    jet_indices: np.ndarray,
    flight_distances: np.ndarray,
    track_counts: np.ndarray,
    jet_count: int,
) -> dict[str, np.ndarray]:
    """Compute each jet's vertex count, maximum flight distance and maximum number of tracks per vertex.

    Args:
        names: The names of the three output columns.
        jet_indices: `[vertex_count]`, with -1 for a vertex to ignore.
        flight_distances: `[vertex_count]`, in mm.
        track_counts: `[vertex_count]`.
        jet_count: The number of jets.

    Returns:
        A `[jet_count]` array per name, with 0 for a jet without vertices.
    """
    valid_indices = np.flatnonzero((jet_indices >= 0) & np.isfinite(flight_distances) & np.isfinite(track_counts))
    jet_indices = jet_indices[valid_indices]
    vertex_counts = np.bincount(jet_indices, minlength=jet_count).astype(np.float32)
    max_flight_distances, max_track_counts = np.zeros((2, jet_count), np.float32)
    np.maximum.at(max_flight_distances, jet_indices, flight_distances[valid_indices])
    np.maximum.at(max_track_counts, jet_indices, track_counts[valid_indices].astype(np.float32))
    return dict(zip(names, (vertex_counts, max_flight_distances, max_track_counts), strict=True))


def compute_truth_columns(
    local_vertex_indices: np.ndarray, track_jet_indices: np.ndarray, flight_column: Column
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Compute the truth columns from a list of truth vertices per jet.

    Args:
        local_vertex_indices: `[track_count]`, each track's index into its jet's list of vertices.
        track_jet_indices: `[track_count]`, the jet of each track.
        flight_column: One list of vertex flight distances per jet, in mm.

    Returns:
        The `TRUTH_VERTEX_COLUMNS`, each `[jet_count]`, and the `TRUTH_TRACK_VERTEX` column, `[track_count]`.
    """
    flight_distances, vertices_per_jet = flight_column.values, flight_column.lengths[-1]
    vertex_indices = resolve_indices(local_vertex_indices, track_jet_indices, vertices_per_jet, "truth vertex")
    track_counts = np.bincount(vertex_indices + 1, minlength=len(flight_distances) + 1)[1:]
    is_secondary = flight_distances >= MIN_FLIGHT_MM
    vertex_jet_indices = get_group_indices(vertices_per_jet)
    masked_jet_indices = np.where(is_secondary & (track_counts > 0), vertex_jet_indices, -1)
    # A file's vertex 0 is not necessarily the primary vertex, so each jet's secondary vertices are renumbered from 1.
    cumulative_counts = np.concatenate([[0], np.cumsum(is_secondary)])
    jet_offsets = cumulative_counts[get_group_starts(vertices_per_jet)]
    vertex_ids = np.where(is_secondary, cumulative_counts[1:] - jet_offsets[vertex_jet_indices], 0)
    jet_columns = summarise_vertices(
        TRUTH_VERTEX_COLUMNS, masked_jet_indices, flight_distances, track_counts, len(vertices_per_jet)
    )
    return jet_columns, {TRUTH_TRACK_VERTEX: np.append(vertex_ids, -1).astype(np.int16)[vertex_indices]}
