"""Estimate the z position of the primary vertex, for files that measure z0 from the detector's centre."""

import numpy as np

from ectsearch.data.jets import get_group_indices

WINDOW_MM = 1.0
# pT is clipped, so that a few high-pT tracks from a displaced decay cannot dominate the weights.
MAX_WEIGHT_PT_GEV = 3.0


def estimate_primary_vertex_z(z0: np.ndarray, pt: np.ndarray, tracks_per_event: np.ndarray) -> np.ndarray:
    """Return each event's pT²-weighted median z0 within the window of width `WINDOW_MM` that has the most weight.

    Args:
        z0: `[track_count]`, in mm.
        pt: `[track_count]`, in GeV.
        tracks_per_event: `[event_count]`.

    Returns:
        `[event_count]`, in mm. 0 for an event without valid tracks.
    """
    is_valid = np.isfinite(z0) & (pt > 0)
    event_indices, z0 = get_group_indices(tracks_per_event)[is_valid], z0[is_valid]
    # Integer sums are exact, so the other events of a chunk cannot change the result.
    weights = np.ceil(1000 * np.minimum(pt[is_valid], MAX_WEIGHT_PT_GEV) ** 2).astype(np.int64)
    keys = (event_indices << 32) + np.rint(1e4 * np.clip(z0, -1e4, 1e4).astype(np.float64)).astype(np.int64)
    order = np.lexsort((z0, event_indices))
    event_indices, z0, keys = event_indices[order], z0[order], keys[order]
    cumulative_weights = np.concatenate([[0], np.cumsum(weights[order])])
    window_stops = np.searchsorted(keys, keys + round(1e4 * WINDOW_MM), side="right")
    window_weights = cumulative_weights[window_stops] - cumulative_weights[:-1]
    non_empty_events, event_starts = np.unique(event_indices, return_index=True)
    best_windows = np.lexsort((-window_weights, event_indices))[event_starts]
    median_weights = cumulative_weights[best_windows] + window_weights[best_windows] // 2
    median_indices = np.searchsorted(cumulative_weights, median_weights, side="right") - 1
    vertex_z = np.zeros(len(tracks_per_event), np.float32)
    vertex_z[non_empty_events] = z0[median_indices]
    return vertex_z
