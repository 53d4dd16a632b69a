"""The actor through which a worker group receives commands and returns results. It imports no torch."""

import asyncio
from pathlib import Path

import ray

from ectsearch.execution.commands import Command, RunEpoch, StartTrial
from ectsearch.execution.ray.train_backend import run_workers
from ectsearch.execution.resources import Allocation


class _Slot:
    """The command queues and the last result of one of a group's concurrent trials."""

    def __init__(self, worker_count: int) -> None:
        self.commands_by_rank = [asyncio.Queue[Command]() for _ in range(worker_count)]
        self.next_command: Command = RunEpoch()
        self.pickled_result: bytes | None = None
        self.metrics: dict[str, float] = {}
        self.failure_reason: str | None = None
        self.step_ended = asyncio.Event()


class CommandQueue:
    """Connects a Tune trial's actor and the driver with `worker_count` workers, for each of `slot_count` slots."""

    def __init__(self, worker_count: int, slot_count: int) -> None:
        self._slots = [_Slot(worker_count) for _ in range(slot_count)]
        self._starting_ranks = set(range(worker_count))
        self._is_closed = False

    async def run_workers(self, allocation: Allocation, scratch_directory: Path) -> str:
        """Run the workers of `allocation`, with their files in `scratch_directory`, and return why they exited.

        A thread of the driver cannot do this: Ray would abort the driver if the thread were still waiting at shutdown.
        """
        try:
            handle = ray.get_runtime_context().current_actor
            return await asyncio.to_thread(run_workers, allocation, scratch_directory, handle)
        finally:
            self._is_closed = True
            for slot in self._slots:
                slot.step_ended.set()

    async def are_workers_ready(self) -> bool:
        """Return whether every worker has requested its first command."""
        return not self._starting_ranks

    async def assign_trial(self, slot_index: int, command: StartTrial) -> None:
        """Make `command` the next step of the slot `slot_index`."""
        self._slots[slot_index].next_command = command

    async def run_step(self, slot_index: int) -> dict[str, float]:
        """Run the next step of the slot `slot_index`, and return its metrics.

        Raises:
            RuntimeError: If the step failed or the workers were lost.
        """
        slot = self._slots[slot_index]
        for commands in slot.commands_by_rank:
            commands.put_nowait(slot.next_command)
        slot.next_command = RunEpoch()
        await slot.step_ended.wait()
        if slot.pickled_result is None:
            raise RuntimeError("The trial's workers were lost.")
        if slot.failure_reason is not None:
            raise RuntimeError(slot.failure_reason)
        return slot.metrics

    async def get_command(self, slot_index: int, rank: int) -> Command:
        """Wait for the next command for the worker `rank` in the slot `slot_index`."""
        self._starting_ranks.discard(rank)
        return await self._slots[slot_index].commands_by_rank[rank].get()

    async def put_result(
        self, slot_index: int, pickled_result: bytes, metrics: dict[str, float], failure_reason: str | None
    ) -> None:
        """End the step of `slot_index`. `pickled_result` is for the driver, `metrics` or `failure_reason` for Tune."""
        slot = self._slots[slot_index]
        slot.pickled_result, slot.metrics, slot.failure_reason = pickled_result, metrics, failure_reason
        slot.step_ended.set()

    async def take_result(self, slot_index: int) -> bytes | None:
        """Remove and return the pickled `StepResult` of the slot `slot_index`, or None if it has none."""
        slot = self._slots[slot_index]
        pickled_result, slot.pickled_result = slot.pickled_result, None
        if not self._is_closed:
            slot.step_ended.clear()
        return pickled_result

    async def is_closed(self) -> bool:
        """Return whether the workers have exited."""
        return self._is_closed
