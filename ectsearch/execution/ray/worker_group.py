"""A Ray Train worker group that persists from trial to trial, because starting one takes up to ten seconds."""

import logging
import pickle
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from ectsearch.errors import UserError
from ectsearch.execution.commands import StartTrial
from ectsearch.execution.ray.command_queue import CommandQueue
from ectsearch.execution.ray.runtime import get_alive_nodes, get_current_node_selector
from ectsearch.execution.resources import Allocation, fit_allocation
from ectsearch.search.executor import StepResult, TrialSpec

MAX_FAILED_STARTS = 3
# After this many trials per slot without a worker loss, all slots are enabled again.
RECOVERY_TRIALS_PER_SLOT = 4

logger = logging.getLogger(__name__)


class WorkerGroup:
    """The workers of one `allocation` group, which run one trial in each slot and write to `scratch_directory`.

    A worker loss interrupts every trial of the group, and any of them, or their total memory, may be the cause. Each
    loss therefore halves the enabled slots, until a repeatedly failing trial is isolated.

    Attributes:
        queue_name: The name of the current `CommandQueue` actor.
        exit_reason: Why the workers last exited.
        was_shared: Whether two trials have run concurrently since the workers started.
    """

    def __init__(self, allocation: Allocation, scratch_directory: Path) -> None:
        self._requested_allocation, self._scratch_directory = allocation, scratch_directory
        self._enabled_slot_count = allocation.slot_count
        self._busy_slots: set[int] = set()
        self._failed_start_count = 0
        self.exit_reason = ""
        self._start_workers(allocation)

    def prepare_slot(self, slot_index: int) -> bool:
        """Restart the workers if they were lost or the cluster changed, and return whether `slot_index` is usable.

        The restart waits until every slot is released.
        """
        allocation = self._requested_allocation
        if not allocation.is_local:
            allocation = fit_allocation(allocation, get_alive_nodes())
        if allocation != self._allocation or self._wait_for_exit(timeout=0):
            if self._busy_slots:
                return False
            self._restart_workers(allocation)
        # On a cluster, a group may wait for nodes indefinitely, so it gets a trial only when its workers are ready.
        return slot_index < self._enabled_slot_count and (allocation.is_local or self._are_workers_ready())

    def assign_trial(self, slot_index: int, spec: TrialSpec, shard_reader_ref: ray.ObjectRef) -> None:
        """Reserve `slot_index` for the trial `spec`, which reads its data through `shard_reader_ref`."""
        self._busy_slots.add(slot_index)
        self.was_shared |= len(self._busy_slots) > 1
        self._trial_count += 1
        if self._trial_count >= RECOVERY_TRIALS_PER_SLOT * self._allocation.slot_count:
            self._enabled_slot_count = self._allocation.slot_count
        ray.get(self._queue.assign_trial.remote(slot_index, StartTrial(pickle.dumps(spec), shard_reader_ref)))

    def take_result(self, slot_index: int) -> StepResult | None:
        """Return the result of the last step in `slot_index`, or None if the workers were lost."""
        if (pickled_result := ray.get(self._queue.take_result.remote(slot_index))) is not None:
            return pickle.loads(pickled_result)
        if not ray.get(self._queue.is_closed.remote()):
            raise RuntimeError("Ray lost a trial's actor during a step. Repeat the command to resume.")
        self._wait_for_exit(timeout=None)
        logger.warning("A trial's workers were lost (%s).", self.exit_reason.partition("\n")[0])
        return None

    def release_slot(self, slot_index: int) -> None:
        """Mark `slot_index` as free."""
        self._busy_slots.discard(slot_index)

    def _start_workers(self, allocation: Allocation) -> None:
        self._allocation, self._trial_count, self.was_shared = allocation, 0, False
        self.queue_name = f"ectsearch-commands-{uuid.uuid4().hex[:12]}"
        actor_class: Any = ray.remote(num_cpus=0, label_selector=get_current_node_selector())(CommandQueue)
        self._queue = actor_class.options(name=self.queue_name).remote(allocation.worker_count, allocation.slot_count)
        self._exit_reason_ref = self._queue.run_workers.remote(allocation, self._scratch_directory)

    def _restart_workers(self, allocation: Allocation) -> None:
        if allocation != self._allocation:
            logger.info("The cluster has changed. Continuing with %d worker(s) per trial.", allocation.worker_count)
        elif not allocation.is_local:
            self._failed_start_count = 0 if self._are_workers_ready() else self._failed_start_count + 1
            if self._failed_start_count == MAX_FAILED_STARTS:
                raise UserError(
                    f"Workers cannot start on the cluster ({self.exit_reason}). Every node needs the same ectsearch, "
                    "which `ectsearch submit` uploads, and must be able to reach every other node."
                )
        if self.was_shared and self._wait_for_exit(timeout=0):
            self._enabled_slot_count //= 2
            logger.info("Restarting the worker with %d trial(s) at a time.", self._enabled_slot_count)
        ray.kill(self._queue)  # also ends its remaining workers
        self._start_workers(allocation)

    def _are_workers_ready(self) -> bool:
        return bool(ray.get(self._queue.are_workers_ready.remote()))

    def _wait_for_exit(self, timeout: float | None) -> bool:
        """Return whether the workers exited within `timeout` seconds."""
        ready_refs, _ = ray.wait([self._exit_reason_ref], timeout=timeout)
        if ready_refs:
            self.exit_reason = ray.get(self._exit_reason_ref)
        return bool(ready_refs)


@dataclass(frozen=True)
class WorkerSlot:
    """The slot `index` of `group`, which runs one trial at a time."""

    group: WorkerGroup
    index: int
