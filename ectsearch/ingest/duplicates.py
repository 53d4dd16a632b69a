"""Remove duplicate jets. A jet that is in several splits is kept in the test split, or else in the validation split."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ectsearch.data.jets import Jets
from ectsearch.data.schema import SPLITS
from ectsearch.ingest.decoding.cleaning import DROPPED_JET_REASON, DropCounts, count_failures
from ectsearch.ingest.hashing import hash_jets
from ectsearch.ingest.identity import compute_identity_keys, find_keys


class DuplicateFilter:
    """Removes duplicates within and between splits. All calls to `add_jets` must precede `filter_chunks`.

    Attributes:
        drop_counts: The numbers of removed jets and tracks.
    """

    def __init__(self) -> None:
        self.drop_counts = DropCounts()
        self._identity_keys: dict[str, list[np.ndarray]] = {split: [] for split in SPLITS[1:]}

    def add_jets(self, split: str, jets: Jets) -> None:
        """Record the identity keys of `jets` if `split` is the validation or the test split."""
        if split in self._identity_keys:
            self._identity_keys[split].append(compute_identity_keys(jets).ravel())

    def filter_chunks(self, split: str, chunks: Iterable[Jets]) -> Iterator[Jets]:
        """Yield the `chunks` of `split` without duplicates. Exact copies must be adjacent, as after a `Shuffler`."""
        keys_by_split = {
            other_split: np.sort(np.concatenate(self._identity_keys[other_split]))
            for other_split in reversed(SPLITS[SPLITS.index(split) + 1 :])
        }
        previous_key = None
        for jets in chunks:
            keys, identity_keys = hash_jets(jets), compute_identity_keys(jets)
            failures: dict[str, Any] = {
                "duplicate of another jet": np.append(keys[0] == previous_key, keys[1:] == keys[:-1])
            }
            order = identity_keys.argsort(axis=None)  # sorted keys are faster to look up
            for other_split, sorted_keys in keys_by_split.items():
                is_found = np.empty(identity_keys.shape, bool)
                is_found.put(order, find_keys(sorted_keys, identity_keys.take(order))[0])
                failures[f"in {split} and also in {other_split}"] = is_found.any(axis=1)
            previous_key = keys[-1]
            is_unique = count_failures(failures, self.drop_counts.jets)
            if not is_unique.all():
                self.drop_counts.tracks[DROPPED_JET_REASON] += int(jets.track_counts[~is_unique].sum())
                jets = jets.take(np.flatnonzero(is_unique))
            yield jets
