"""Pseudorandom uint64 keys that depend on the content of a jet or an event, not on its position in the input."""

from collections.abc import Iterable

import numpy as np

from ectsearch.data.jets import Jets
from ectsearch.data.schema import KEY_SEPARATOR
from ectsearch.ingest.columns import get_group_starts


def mix_keys(keys: np.ndarray, salt: int = 0) -> np.ndarray:
    """Apply the SplitMix64 finaliser to `keys`, so that each output bit depends on every bit of the key and `salt`."""
    keys = keys + np.uint64((salt + 1) * 0x9E3779B97F4A7C15 % 2**64)
    keys = (keys ^ (keys >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ (keys >> 27)) * np.uint64(0x94D049BB133111EB)
    return keys ^ (keys >> 31)


def apply_seed(keys: np.ndarray, seed: int) -> np.ndarray:
    """Rehash `keys` with `seed`."""
    return mix_keys(keys, seed + 1)  # salt 0 was used to compute the keys


def hash_jets(jets: Jets) -> np.ndarray:
    """Return `[jet_count]` keys from the pT, η, φ and track d0 values of `jets`.

    The key of a jet with neither φ nor d0 covers the other values of its items, because pT and η alone can collide.
    """
    item_sums = sum_groups(jets.track["track_d0"].view(np.uint32), jets.track_counts)
    if (lacks_phi_and_d0 := (item_sums == 0) & (jets.jet["jet_phi"] == 0) & (jets.track_counts > 0)).any():
        names = ["track_pt", "track_eta", "track_phi", *sorted(name for name in jets.track if KEY_SEPARATOR in name)]
        item_keys = hash_columns(jets.track[name] for name in names)
        item_sums = np.where(lacks_phi_and_d0, sum_groups(item_keys, jets.track_counts), item_sums)
    return hash_columns([item_sums, *(jets.jet[name] for name in ("jet_pt", "jet_eta", "jet_phi"))])


def hash_columns(columns: Iterable[np.ndarray]) -> np.ndarray:
    """Return one key per row of `columns`, from the bit patterns of its values."""
    keys = np.zeros(1, np.uint64)
    for values in columns:
        keys = mix_keys(keys ^ values.view(f"u{values.itemsize}"))
    return keys


def sum_groups(keys: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Sum `keys` modulo 2**64 over consecutive groups of sizes `counts`."""
    sums = np.zeros(len(counts), np.uint64)
    is_non_empty = counts > 0
    sums[is_non_empty] = np.add.reduceat(keys, get_group_starts(counts)[is_non_empty], dtype=np.uint64)
    return sums
