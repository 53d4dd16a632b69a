"""Loads one worker's partition of a split, in an order that depends only on the seed and the epoch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from ectsearch.data.dataset import DataSet, Shard
from ectsearch.data.jets import Jets
from ectsearch.data.tasks import Task

# Returns the tables of the given shards in order, from disk, from Ray's object store or from a stream.
type ShardReader = Callable[[Sequence[Shard]], Iterable[pa.Table]]


@dataclass(frozen=True)
class EpochShard:
    """The jets of one shard that a worker trains on in one epoch.

    Attributes:
        shard: The shard.
        jet_count: The number of its jets that have one of the task's flavours.
        seed: The seed of their permutation.
        selection: The worker's slice of that permutation.
    """

    shard: Shard
    jet_count: int
    seed: tuple[int, ...]
    selection: slice

    def draw_order(self) -> np.ndarray:
        """Return the shuffled indices of the selected jets among the shard's `jet_count` jets."""
        return np.random.default_rng(self.seed).permutation(self.jet_count)[self.selection]


@dataclass(frozen=True)
class JetLoader:
    """Reads the jets of a task for one data-parallel worker.

    Attributes:
        dataset: The data set.
        task: The task. Jets of flavours that it excludes are neither read nor counted.
        read_shards: The source of the shards' tables.
        rank: The index of this worker.
        worker_count: The number of workers that partition each split.
        is_streamed: Whether the user requested that no copy of the data be cached.
    """

    dataset: DataSet
    task: Task
    read_shards: ShardReader
    rank: int = 0
    worker_count: int = 1
    is_streamed: bool = False

    @staticmethod
    def from_disk(dataset: DataSet, task: Task) -> "JetLoader":
        """Return a single-worker loader that reads the jets of `task` directly from the files of `dataset`."""
        return JetLoader(dataset, task, lambda shards: map(dataset.read_shard, shards))

    def count_jets(self, split: str) -> int:
        """Return the number of jets in `split`, over all workers."""
        return sum(map(self.task.count_jets, self.dataset.splits[split]))

    def get_worker_range(self, split: str) -> range:
        """Return this worker's jet indices in `split`. In rank order, the ranges cover each jet exactly once."""
        jet_count = self.count_jets(split)
        return range(self.rank * jet_count // self.worker_count, (self.rank + 1) * jet_count // self.worker_count)

    def iter_in_order(self, split: str, columns: Sequence[str]) -> Iterator[Jets]:
        """Yield the `columns` of this worker's jets in `split`, in stored order."""
        return self._read_range(split, self.get_worker_range(split), columns)

    def read_sample(self, split: str, count: int, columns: Sequence[str]) -> Jets:
        """Return the `columns` of the first `count` jets of `split`: a random sample, identical on every worker."""
        return Jets.concatenate(list(self._read_range(split, range(count), columns)))

    def get_epoch_shards(self, seed: int, epoch: int) -> list[EpochShard]:
        """Return this worker's shards of the training split for `seed` and `epoch`.

        All workers get the same number of jets, so that they run the same number of steps.
        """
        shards = self.dataset.splits["train"]
        shards = [shards[index] for index in np.random.default_rng([seed, epoch]).permutation(len(shards))]
        jets_per_worker = self.count_jets("train") // self.worker_count
        jet_range = range(self.rank * jets_per_worker, (self.rank + 1) * jets_per_worker)
        return [
            EpochShard(shards[index], self.task.count_jets(shards[index]), (seed, epoch, index + 1), selection)
            for index, selection in self._find_overlaps(shards, jet_range)
        ]

    def iter_shuffled(self, seed: int, epoch: int, columns: Sequence[str]) -> Iterator[Jets]:
        """Yield the `columns` of this worker's training jets, shuffled for `seed` and `epoch`, one shard at a time."""
        epoch_shards = self.get_epoch_shards(seed, epoch)
        chunks = self.read_jets([epoch_shard.shard for epoch_shard in epoch_shards], columns)
        for epoch_shard, jets in zip(epoch_shards, chunks, strict=True):
            yield jets.take(epoch_shard.draw_order())

    def read_jets(self, shards: Sequence[Shard], columns: Sequence[str]) -> Iterator[Jets]:
        """Yield the `columns` of the jets in each of `shards`."""
        for table in self.read_shards(shards):
            yield self.task.select_jets(Jets.from_arrow(table.select(columns)))

    def _read_range(self, split: str, jet_range: range, columns: Sequence[str]) -> Iterator[Jets]:
        shards = self.dataset.splits[split]
        overlaps = self._find_overlaps(shards, jet_range)
        chunks = self.read_jets([shards[index] for index, _ in overlaps], columns)
        for (_, selection), jets in zip(overlaps, chunks, strict=True):
            yield jets.slice(selection.start, selection.stop)

    def _find_overlaps(self, shards: Sequence[Shard], jet_range: range) -> list[tuple[int, slice]]:
        """Return the index of each shard that overlaps `jet_range`, and the overlap relative to that shard."""
        start, stop = jet_range.start, jet_range.stop
        offsets = np.cumsum([0, *map(self.task.count_jets, shards)]).tolist()
        return [
            (index, slice(max(start - shard_start, 0), stop - shard_start))
            for index, (shard_start, shard_stop) in enumerate(pairwise(offsets))
            if max(shard_start, start) < min(shard_stop, stop)
        ]
