"""Identify the same jet in different splits or data sets, regardless of its input file and layout."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from ectsearch.data.jets import Jets
from ectsearch.data.schema import FILL_VALUES, JET_COLUMNS, SOURCE_KEY
from ectsearch.ingest.columns import get_group_starts
from ectsearch.ingest.hashing import hash_columns

LEADING_TRACK_COLUMNS = ("track_pt", "track_eta", "track_phi")
IDENTITY_COLUMNS = (*JET_COLUMNS, *LEADING_TRACK_COLUMNS)
SAMPLED_BLOCK_COUNT = 16
SAMPLED_BLOCK_BYTES = 16_384


def hash_files(paths: Iterable[Path], table_name: str) -> int:
    """Hash `table_name`, and the size and evenly spaced blocks of each of `paths`, which avoids reading whole files."""
    digest = hashlib.blake2b(table_name.encode(), digest_size=8)
    for path in paths:
        size = path.stat().st_size
        digest.update(size.to_bytes(8))
        with path.open("rb") as file:
            for offset in np.linspace(0, max(size - SAMPLED_BLOCK_BYTES, 0), SAMPLED_BLOCK_COUNT, dtype=np.int64):
                file.seek(int(offset))
                digest.update(file.read(SAMPLED_BLOCK_BYTES))
    return int.from_bytes(digest.digest())


def compute_identity_keys(jets: Jets) -> np.ndarray:
    """Return `[jet_count, key_count]` keys for `jets`. Two jets are the same if they have any key in common.

    Each key is invariant under different changes:

    - The four-momentum key: a different file, or different tracks.
    - The key of the direction and the leading track: a different file, or a different jet calibration.
    - The source key, if `jets` has one: a different layout, also with other collections or without φ and mass.
    """
    momentum_keys = hash_columns(jets.jet[name] for name in JET_COLUMNS)
    # In files of reduced precision, different jets can have the same direction, so the key includes the leading track.
    has_tracks = jets.track_counts > 0
    leading_indices = get_group_starts(jets.track_counts)[has_tracks]
    direction_keys = momentum_keys.copy()
    direction_keys[has_tracks] = hash_columns(
        [jets.jet[name][has_tracks] for name in ("jet_eta", "jet_phi")]
        + [jets.track[name][leading_indices] for name in LEADING_TRACK_COLUMNS]
    )
    # An item without kinematics adds no information to the direction, which may be η alone.
    has_fill_values = jets.track["track_pt"][leading_indices] == FILL_VALUES["track_pt"]
    for name in ("eta", "phi"):
        has_fill_values &= jets.track[f"track_{name}"][leading_indices] == jets.jet[f"jet_{name}"][has_tracks]
    jet_indices = np.flatnonzero(has_tracks)[has_fill_values]
    direction_keys[jet_indices] = momentum_keys[jet_indices]
    source_keys = [jets.jet[SOURCE_KEY]] if SOURCE_KEY in jets.jet else []
    return np.stack([momentum_keys, direction_keys, *source_keys], axis=1)


def find_keys(sorted_keys: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each of `keys` is in the non-empty array `sorted_keys`, and its index in that array."""
    indices = np.searchsorted(sorted_keys, keys)
    return sorted_keys.take(indices, mode="clip") == keys, indices
