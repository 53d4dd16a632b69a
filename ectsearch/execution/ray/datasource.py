"""Reads a data set's shards with Ray Data: cached in the object store if they fit, and streamed otherwise."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa
import ray
from ray.data import DataContext, Datasource, ExecutionResources, ReadTask
from ray.data.block import BlockMetadata

from ectsearch.data.dataset import DataSet, Shard
from ectsearch.execution.ray.compat import SchedulerPauseCallback
from ectsearch.execution.ray.runtime import get_current_node_selector

MAX_OBJECT_STORE_FRACTION = 0.5
PREFETCH_SHARD_COUNT = 4


def _estimate_bytes(dataset: DataSet, shard: Shard) -> int:
    return 4 * len(dataset.columns) * (shard.track_count + sum(shard.flavour_counts))


def _read_shard(dataset: DataSet, shard: Shard) -> list[pa.Table]:
    return [dataset.read_shard(shard)]


class _ShardDatasource(Datasource):
    """Produces one block per shard, in order. `read_parquet` merges files and restarts its readers in every epoch."""

    def __init__(self, dataset: DataSet, shards: Sequence[Shard]) -> None:
        super().__init__()
        self.dataset, self.shards = replace(dataset, splits={}, origin={}, spectra={}), shards

    def estimate_inmemory_data_size(self) -> int:
        return sum(_estimate_bytes(self.dataset, shard) for shard in self.shards)

    def get_read_tasks(self, parallelism: int, *args: Any, **kwargs: Any) -> list[ReadTask]:
        return [
            ReadTask(
                partial(_read_shard, self.dataset, shard),
                BlockMetadata(
                    num_rows=sum(shard.flavour_counts),
                    size_bytes=_estimate_bytes(self.dataset, shard),
                    input_files=None,
                    exec_stats=None,
                ),
            )
            for shard in self.shards
        ]


def _build_ray_dataset(dataset: DataSet, shards: Sequence[Shard], max_bytes: int | None = None) -> ray.data.Dataset:
    """Configure the current `DataContext`, and return a lazy dataset that buffers at most `max_bytes`."""
    context = DataContext.get_current()
    context.execution_options.preserve_order = True
    context.execution_options.resource_limits = ExecutionResources.for_limits(object_store_memory=max_bytes)
    context.enable_progress_bars = context.print_on_execution_start = False
    context.target_max_block_size = None
    context.custom_execution_callback_classes = [] if max_bytes is None else [SchedulerPauseCallback]
    return ray.data.read_datasource(
        _ShardDatasource(dataset, shards),
        override_num_blocks=len(shards),
        num_cpus=0,  # read tasks must not wait for a CPU that a trial has reserved
        concurrency=2,
        # On the caller's node, cached data survives the loss of other nodes, and a stream crosses the network once.
        label_selector=get_current_node_selector(),
    )


@dataclass(frozen=True)
class RayShardReader:
    """A `ShardReader` that is sent to worker processes and called there.

    Attributes:
        dataset: The data set that the shards belong to.
        table_refs: The cached tables by shard file name, or None if shards are streamed.
    """

    dataset: DataSet
    table_refs: dict[str, ray.ObjectRef] | None

    @staticmethod
    def create(dataset: DataSet, stream: bool) -> RayShardReader:
        """Cache the training and validation shards of `dataset`, unless `stream` is set or they do not fit."""
        shards = [*dataset.splits["train"], *dataset.splits["valid"]]
        store_bytes = min(node["Resources"]["object_store_memory"] for node in ray.nodes() if node["Alive"])
        if stream or sum(_estimate_bytes(dataset, shard) for shard in shards) > MAX_OBJECT_STORE_FRACTION * store_bytes:
            return RayShardReader(dataset, None)
        # This runs in the caller's process, whose context must not change.
        with DataContext.current(DataContext.get_current().copy()):
            table_refs = _build_ray_dataset(dataset, shards).materialize().to_arrow_refs()
        return RayShardReader(dataset, dict(zip((shard.file_name for shard in shards), table_refs, strict=True)))

    def __call__(self, shards: Sequence[Shard]) -> Iterator[pa.Table]:
        """Yield one table for each of `shards`, in order."""
        if self.table_refs is not None:
            yield from (ray.get(self.table_refs[shard.file_name]) for shard in shards)
        elif shards:
            max_bytes = PREFETCH_SHARD_COUNT * max(_estimate_bytes(self.dataset, shard) for shard in shards)
            ray_dataset = _build_ray_dataset(self.dataset, shards, max_bytes)
            yield from ray_dataset.iter_batches(batch_size=None, batch_format="pyarrow")
