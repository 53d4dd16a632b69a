"""The entry point of a Ray Train worker. Each of its slots is a thread that executes commands from a queue."""

import gc
import pickle
from queue import SimpleQueue
from threading import Thread
from typing import Any, NoReturn

import ray
import ray.train.torch
import torch

from ectsearch.device.process import allow_concurrent_streams, retain_freed_memory
from ectsearch.device.streams import use_new_stream
from ectsearch.evaluation.flat_metrics import mask_withheld
from ectsearch.execution.commands import Command, StartTrial
from ectsearch.execution.resources import Allocation
from ectsearch.execution.trial_runner import TrialRunner
from ectsearch.search.executor import StepResult


def run_worker(command_queue: Any, allocation: Allocation) -> NoReturn:
    """Serve the slots of `allocation` from the actor `command_queue`, until an error requires a restart."""
    torch.set_num_threads(allocation.thread_count)
    retain_freed_memory()
    if allocation.slot_count > 1:
        allow_concurrent_streams()
    device = ray.train.torch.get_device() if allocation.gpu_count else torch.device("cpu")
    gc.freeze()  # a collection between trials then skips the imported modules, and takes milliseconds
    rank, errors = ray.train.get_context().get_world_rank(), SimpleQueue[BaseException]()

    def run_thread(slot_index: int) -> None:
        try:
            _serve_slot(command_queue, slot_index, TrialRunner(rank, allocation, device))
        except BaseException as error:
            errors.put(error)

    # The threads are daemons, so that the first error ends the worker without waiting for the other trials.
    for slot_index in range(allocation.slot_count):
        Thread(target=run_thread, args=[slot_index], daemon=True).start()
    raise errors.get()


def _serve_slot(command_queue: Any, slot_index: int, runner: TrialRunner) -> NoReturn:
    with use_new_stream(runner.device):
        while True:
            result = _execute_command(ray.get(command_queue.get_command.remote(slot_index, runner.rank)), runner)
            if runner.rank == 0:
                metrics = {"epoch": len(result.history)} | mask_withheld(result.history[-1] if result.history else {})
                failure_reason = result.failure.reason if result.failure else None
                command_queue.put_result.remote(slot_index, pickle.dumps(result), metrics, failure_reason)


def _execute_command(command: Command, runner: TrialRunner) -> StepResult:
    try:
        if isinstance(command, StartTrial):
            shard_reader = ray.get(command.shard_reader_ref)
            return runner.start_trial(pickle.loads(command.pickled_spec), shard_reader.dataset, shard_reader)
        return runner.run_epoch()
    except Exception as error:
        if (failure := runner.classify_error(error)) is None:
            raise
        return StepResult(failure=failure)
