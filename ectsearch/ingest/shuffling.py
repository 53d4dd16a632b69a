"""Shuffle any number of jets in bounded memory, with an external radix sort on a pseudorandom key."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ectsearch.data.jets import Jets
from ectsearch.ingest.hashing import apply_seed, hash_jets

MAX_JETS_IN_MEMORY = 32_768
BITS_PER_PASS = 5
SHUFFLE_KEY = "shuffle_key"


class Shuffler:
    """Partitions jets into files by the leading bits of their keys, and recurses on partitions that exceed memory.

    Args:
        directory: A directory for the partition files. It is created on demand and deleted after iteration.
        seed: The seed of the keys.
        bit_offset: The number of leading key bits that outer passes have consumed.

    Attributes:
        jet_count: The number of jets added so far.
    """

    def __init__(self, directory: Path, seed: int, bit_offset: int = 0) -> None:
        self.jet_count = 0
        self._directory = directory
        self._seed = seed
        self._bit_offset = bit_offset
        self._buffer: list[Jets] = []
        self._spilled_partitions: set[int] = set()
        self._prototype: Jets | None = None  # zero jets with the column names and dtypes of the partition files

    def add_jets(self, jets: Jets) -> None:
        """Buffer `jets`, and spill the buffer to disk if it exceeds `MAX_JETS_IN_MEMORY`."""
        if SHUFFLE_KEY not in jets.jet:
            keys = apply_seed(hash_jets(jets), self._seed)
            jets = Jets(jets.track_counts, {**jets.jet, SHUFFLE_KEY: keys}, jets.track)
        self.jet_count += len(jets)
        self._buffer.append(jets)
        if sum(map(len, self._buffer)) > MAX_JETS_IN_MEMORY:
            self._spill_partitions()

    def iter_shuffled_chunks(self) -> Iterator[Jets]:
        """Yield all added jets in key order, in which exact copies are adjacent. This consumes the shuffler."""
        if not self._spilled_partitions:
            if self._buffer:
                yield _sort_by_key(Jets.concatenate(self._buffer))
                self._buffer = []
            return
        self._spill_partitions()
        for partition in sorted(self._spilled_partitions):
            path = self._directory / str(partition)
            if self._bit_offset + 2 * BITS_PER_PASS > 64:  # only identical jets have this many bits in common
                yield from map(_sort_by_key, self._read_partition(path))
            else:
                directory = self._directory / f"{partition}.partitions"
                inner_shuffler = Shuffler(directory, self._seed, self._bit_offset + BITS_PER_PASS)
                for jets in self._read_partition(path):
                    inner_shuffler.add_jets(jets)
                path.unlink()
                yield from inner_shuffler.iter_shuffled_chunks()
        shutil.rmtree(self._directory)

    def _spill_partitions(self) -> None:
        if not self._buffer:
            return
        jets, self._buffer = Jets.concatenate(self._buffer), []
        partitions = ((jets.jet[SHUFFLE_KEY] << self._bit_offset) >> (64 - BITS_PER_PASS)).astype(np.uint8)
        jets = jets.take(np.argsort(partitions, kind="stable"))
        self._prototype = jets.take(np.arange(0))
        self._directory.mkdir(parents=True, exist_ok=True)
        start = 0
        for partition, jet_count in enumerate(np.bincount(partitions).tolist()):
            if jet_count:
                _append_jets(self._directory / str(partition), jets.slice(start, start + jet_count))
                self._spilled_partitions.add(partition)
                start += jet_count

    def _read_partition(self, path: Path) -> Iterator[Jets]:
        assert self._prototype is not None
        with path.open("rb") as file:

            def read_array(dtype: np.dtype, count: int) -> np.ndarray:
                return np.frombuffer(file.read(count * dtype.itemsize), dtype)

            while header := file.read(16):
                jet_count, track_count = np.frombuffer(header, np.int64).tolist()
                yield Jets(
                    read_array(self._prototype.track_counts.dtype, jet_count),
                    {name: read_array(values.dtype, jet_count) for name, values in self._prototype.jet.items()},
                    {name: read_array(values.dtype, track_count) for name, values in self._prototype.track.items()},
                )


def _append_jets(path: Path, jets: Jets) -> None:
    header = np.array([len(jets), jets.track_counts.sum()], np.int64)
    with path.open("ab") as file:
        file.writelines(values.data for values in (header, jets.track_counts, *jets.jet.values(), *jets.track.values()))


def _sort_by_key(jets: Jets) -> Jets:
    return jets.select_columns(set(jets.columns) - {SHUFFLE_KEY}).take(np.argsort(jets.jet[SHUFFLE_KEY]))
