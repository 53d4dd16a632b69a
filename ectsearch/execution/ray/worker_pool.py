"""The `TrialExecutor` on Ray."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import ray

from ectsearch.data.dataset import DataSet
from ectsearch.execution.ray.datasource import RayShardReader
from ectsearch.execution.ray.runtime import start_ray
from ectsearch.execution.ray.tune_adapter import TuneSession
from ectsearch.execution.ray.worker_group import WorkerGroup, WorkerSlot
from ectsearch.options import TuneOptions
from ectsearch.search.controller import SearchController

logger = logging.getLogger(__name__)


class WorkerPool(ExitStack):
    """A context manager for Ray, the worker groups and the shards of `dataset`. Several runs can share it.

    Nothing starts until a trial needs it. `options` specifies the requested resources and the Tune callbacks.
    """

    _scratch_directory: Path
    _shard_reader_ref: ray.ObjectRef

    def __init__(self, dataset: DataSet, options: TuneOptions) -> None:
        super().__init__()
        self._dataset, self._options = dataset, options
        self._slots: list[WorkerSlot] = []

    def start(self, log_directory: Path, on_starting: Callable[[], None]) -> None:
        """Start Ray and the workers once, log to `log_directory`, and call `on_starting` during their startup."""
        if self._slots:
            return
        logger.info("Starting Ray's workers.")
        allocation, self._scratch_directory = self.enter_context(
            start_ray(self._options, self._options.max_concurrent_trial_count, log_directory / "ray.log")
        )
        groups = [WorkerGroup(allocation, self._scratch_directory) for _ in range(allocation.group_count)]
        self._slots = [
            WorkerSlot(groups[index % len(groups)], index // len(groups))
            for index in range(allocation.concurrent_trial_count)
        ]
        on_starting()
        shard_reader = RayShardReader.create(self._dataset, self._options.stream)
        self._shard_reader_ref = ray.put(shard_reader)
        logger.info("%s; data %s.", allocation, "streamed" if shard_reader.table_refs is None else "in memory")

    def run_trials(self, controller: SearchController, log_directory: Path) -> None:
        """Run the pending trials of `controller` through Tune. Logger callbacks write to `log_directory`."""
        callbacks = self._options.callbacks
        # Tune's logger callbacks write to the storage directory, which must then outlive the search.
        storage_directory = log_directory / "tune" if callbacks else self._scratch_directory
        session = TuneSession(controller, self._slots, self._shard_reader_ref, self._scratch_directory)
        session.run_tuner(callbacks, storage_directory)
