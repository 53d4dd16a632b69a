"""Packed jets in host memory: one array per column, with the tracks of all jets concatenated."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from ectsearch.data.schema import COLLECTION_INDEX


def get_group_indices(counts: np.ndarray) -> np.ndarray:
    """Return each element's group index, for groups of sizes `counts`: [2, 0, 3] gives [0, 0, 2, 2, 2]."""
    return np.repeat(np.arange(len(counts)), counts)


def get_indices_within_groups(counts: np.ndarray) -> np.ndarray:
    """Return each element's index within its group, for groups of sizes `counts`: [2, 0, 3] gives [0, 1, 0, 1, 2]."""
    return np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)


@dataclass(frozen=True)
class Jets:
    """A sequence of jets, with the column names and units of `ectsearch.data.schema`.

    Attributes:
        track_counts: The number of tracks in each jet, `[jet_count]`.
        jet: The jet columns by name, each `[jet_count]`.
        track: The track columns by name, each `[track_count]`. A jet's tracks are contiguous, in descending pT.
    """

    track_counts: np.ndarray
    jet: dict[str, np.ndarray]
    track: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.track_counts)

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the jet and track columns."""
        return (*self.jet, *self.track)

    @cached_property
    def offsets(self) -> np.ndarray:
        """The index of each jet's first track, followed by the total track count, `[jet_count + 1]`."""
        return np.concatenate([[0], np.cumsum(self.track_counts)])

    def slice(self, start: int, stop: int) -> "Jets":
        """Return a view of the jets from `start` up to `stop`, which may exceed the length."""
        stop = min(stop, len(self))
        track_start, track_stop = self.offsets[start], self.offsets[stop]
        return Jets(
            self.track_counts[start:stop],
            {name: values[start:stop] for name, values in self.jet.items()},
            {name: values[track_start:track_stop] for name, values in self.track.items()},
        )

    def take(self, indices: np.ndarray, max_tracks: int | None = None) -> "Jets":
        """Return a copy of the jets at `indices`, each truncated to its `max_tracks` leading tracks."""
        track_counts = self.track_counts[indices]
        if max_tracks is not None:
            track_counts = np.minimum(track_counts, max_tracks)
        track_indices = np.repeat(self.offsets[indices] + track_counts - np.cumsum(track_counts), track_counts)
        track_indices += np.arange(len(track_indices))
        return Jets(
            track_counts,
            {name: values.take(indices) for name, values in self.jet.items()},
            {name: values.take(track_indices) for name, values in self.track.items()},
        )

    def truncate_tracks(self, max_tracks: int) -> "Jets":
        """Return these jets, each truncated to its `max_tracks` leading tracks."""
        return self if self.track_counts.max(initial=0) <= max_tracks else self.take(np.arange(len(self)), max_tracks)

    def count_tracks(self, is_counted: np.ndarray) -> np.ndarray:
        """Return the number of tracks per jet, `[jet_count]`, for which `is_counted` `[track_count]` is true."""
        return np.diff(np.concatenate([[0], np.cumsum(is_counted)])[self.offsets])

    def select_collection(self, index: int) -> "Jets":
        """Return these jets with only the items of the collection at `index`."""
        return self.filter_tracks(self.track[COLLECTION_INDEX] == index) if COLLECTION_INDEX in self.track else self

    def filter_tracks(self, is_kept: np.ndarray) -> "Jets":
        """Return these jets with only the tracks for which `is_kept` `[track_count]` is true."""
        if is_kept.all():
            return self
        return Jets(
            self.count_tracks(is_kept), self.jet, {name: values[is_kept] for name, values in self.track.items()}
        )

    def select_collections(self, indices: Sequence[int], max_count: int) -> "Jets":
        """Return these jets with only the collections at `indices`, and at most `max_count` leading items of each."""
        collection_indices = self.track[COLLECTION_INDEX]
        is_kept = np.isin(collection_indices, indices)
        if self.track_counts.max(initial=0) > max_count:
            # `keys` is sorted, so item i exceeds the limit if it has the same key as item i - `max_count`.
            keys = get_group_indices(self.track_counts) * 256 + collection_indices
            is_kept[max_count:] &= keys[max_count:] != keys[:-max_count]
        return self.filter_tracks(is_kept)

    def select_columns(self, columns: Iterable[str]) -> "Jets":
        """Return a view with those of `columns` that exist."""
        names = set(columns)
        return Jets(
            self.track_counts,
            {name: values for name, values in self.jet.items() if name in names},
            {name: values for name, values in self.track.items() if name in names},
        )

    def iter_batches(self, size: int) -> Iterator["Jets"]:
        """Yield consecutive views of `size` jets. The last may be shorter."""
        for start in range(0, len(self), size):
            yield self.slice(start, start + size)

    @staticmethod
    def concatenate(chunks: Sequence["Jets"]) -> "Jets":
        """Concatenate one or more `chunks` that have the same columns."""
        if len(chunks) == 1:
            return chunks[0]
        return Jets(
            np.concatenate([chunk.track_counts for chunk in chunks]),
            {name: np.concatenate([chunk.jet[name] for chunk in chunks]) for name in chunks[0].jet},
            {name: np.concatenate([chunk.track[name] for chunk in chunks]) for name in chunks[0].track},
        )

    @staticmethod
    def from_arrow(table: pa.Table) -> "Jets":
        """Convert a `table` with one row per jet. Its list columns, at least one, become the track columns."""
        columns = {name: table[name].combine_chunks() for name in table.column_names}
        list_columns = {name: column for name, column in columns.items() if isinstance(column, pa.ListArray)}
        return Jets(
            next(iter(list_columns.values())).value_lengths().to_numpy().astype(np.int64),
            {name: column.to_numpy() for name, column in columns.items() if name not in list_columns},
            {name: column.flatten().to_numpy() for name, column in list_columns.items()},
        )

    def to_arrow(self) -> pa.Table:
        """Return a table with one row per jet, in which the track columns are lists."""
        offsets = pa.array(self.offsets, pa.int32())
        list_columns = {
            name: pa.ListArray.from_arrays(offsets, pa.array(values)) for name, values in self.track.items()
        }
        return pa.table({**self.jet, **list_columns})


def rebatch_jets(chunks: Iterable[Jets], size: int) -> Iterator[Jets]:
    """Yield the jets of `chunks` in order, in batches of `size`. The last may be shorter."""
    pending: list[Jets] = []
    missing_count = size
    for chunk in chunks:
        start = 0
        while len(chunk) - start >= missing_count:
            yield Jets.concatenate([*pending, chunk.slice(start, start + missing_count)])
            start, pending, missing_count = start + missing_count, [], size
        if start < len(chunk):
            pending.append(chunk.slice(start, len(chunk)))
            missing_count -= len(chunk) - start
    if pending:
        yield Jets.concatenate(pending)
