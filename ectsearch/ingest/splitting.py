"""Assign jets to splits by event key, so that the result is independent of file order and file boundaries."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ectsearch.data.jets import Jets
from ectsearch.ingest.hashing import apply_seed, mix_keys

HELD_OUT_FRACTION = 0.1
# With fewer jets, fixed thresholds could give an empty or badly sized split, so quantiles are used instead.
MIN_RANDOM_SPLIT_JET_COUNT = 2000


def split_by_event(
    chunks: Iterable[tuple[Jets, np.ndarray]], held_out_splits: Sequence[str], seed: int
) -> Iterator[tuple[str, Jets]]:
    """Assign `HELD_OUT_FRACTION` of the events to each held-out split, and the remainder to the training split.

    Args:
        chunks: Jets with their `[jet_count]` event keys.
        held_out_splits: The names of the splits to create.
        seed: The seed of the assignment.

    Yields:
        A split name and a chunk of its jets, which may be empty.
    """
    split_numbers = np.arange(1, len(held_out_splits) + 1)
    buffer: list[tuple[Jets, np.ndarray]] = []
    jet_count = 0
    for jets, event_keys in chunks:
        buffer.append((jets, apply_seed(mix_keys(event_keys), seed) / 2.0**64))
        jet_count += len(jets)
        if jet_count >= MIN_RANDOM_SPLIT_JET_COUNT:
            yield from _assign_splits(buffer, held_out_splits, HELD_OUT_FRACTION * split_numbers)
            buffer = []
    if 0 < jet_count < MIN_RANDOM_SPLIT_JET_COUNT:
        event_draws = np.unique(np.concatenate([draws for _, draws in buffer]))
        events_per_split = max(1, round(HELD_OUT_FRACTION * len(event_draws)))
        thresholds = event_draws.take(events_per_split * split_numbers, mode="clip")
        yield from _assign_splits(buffer, held_out_splits, thresholds)


def _assign_splits(
    chunks: list[tuple[Jets, np.ndarray]], held_out_splits: Sequence[str], thresholds: np.ndarray
) -> Iterator[tuple[str, Jets]]:
    for jets, draws in chunks:
        split_indices = np.searchsorted(thresholds, draws, side="right")
        for index, split in enumerate([*held_out_splits, "train"]):
            yield split, jets.take(np.flatnonzero(split_indices == index))
