"""Divides the available cores and GPUs among trials and their workers."""

import math
import os
from dataclasses import dataclass, replace

import joblib

from ectsearch.device.process import MAX_STREAM_COUNT
from ectsearch.errors import UserError
from ectsearch.options import ResourceRequest

# Small models gain little from more threads, so further cores run further trials.
PREFERRED_THREADS_PER_CPU_WORKER = 4
MAX_THREADS_PER_GPU_WORKER = 2
# The number of concurrent trials up to which a CPU worker may get fewer threads. Each uses about 1.5 GB.
MAX_SINGLE_CORE_TRIAL_COUNT = 4
# ASHA can prune only if earlier trials have reached a rung, so by default each slot runs at least this many.
MIN_TRIALS_PER_SLOT = 4
DEFAULT_MAX_TRIALS_PER_GPU = 8


@dataclass(frozen=True)
class Node:
    """The cores and GPUs that one machine offers."""

    core_count: int
    gpu_count: int


@dataclass(frozen=True)
class Allocation:
    """How a run uses its hardware. A worker group runs one trial in each of its slots.

    Attributes:
        concurrent_trial_count: Trials that run at the same time, over all groups.
        worker_count: DDP workers per group.
        thread_count: CPU threads per worker.
        gpu_count: GPUs per worker: 0 or 1.
        is_local: Whether Ray is started on this machine, instead of joined.
        slot_count: Slots per group. Several slots are threads of one GPU worker.
        is_streamed: Whether the user requested that the data set be read in every epoch.
    """

    concurrent_trial_count: int
    worker_count: int
    thread_count: int
    gpu_count: int
    is_local: bool
    slot_count: int = 1
    is_streamed: bool = False

    @property
    def group_count(self) -> int:
        """The number of worker groups."""
        return math.ceil(self.concurrent_trial_count / self.slot_count)

    def __str__(self) -> str:
        if self.slot_count > 1:
            return f"{self.concurrent_trial_count} trials at a time on {self.group_count} GPU(s)"
        gpus = f" and {self.gpu_count} GPU" if self.gpu_count else ""
        return (
            f"{self.concurrent_trial_count} trial(s) at a time, "
            f"each on {self.worker_count} worker(s) with {self.thread_count} thread(s){gpus}"
        )


def count_available_cores() -> int:
    """Return the physical cores within the affinity mask, the cgroup's quota and the limits in the environment."""
    values = (os.environ.get(name, "") for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE", "OMP_NUM_THREADS"))
    limits = [int(value) for value in values if value.isdigit() and int(value) > 0]
    return int(min([joblib.cpu_count(), joblib.cpu_count(only_physical_cores=True), *limits]))


def allocate_resources(request: ResourceRequest, nodes: list[Node], max_trial_count: int | None) -> Allocation:
    """Return the allocation of `nodes` for `request`, for at most `max_trial_count` trials if that is known.

    If any node has a GPU, only GPUs train. The local machine's cores may be oversubscribed; a cluster's may not.

    Raises:
        UserError: If `request` needs more GPUs, or more cores of a cluster, than `nodes` have.
    """
    gpu_nodes = [node for node in nodes if node.gpu_count]
    if gpu_nodes:
        return _allocate_gpus(request, gpu_nodes, max_trial_count)
    return _allocate_cpus(request, nodes, max_trial_count)


def fit_allocation(allocation: Allocation, nodes: list[Node]) -> Allocation:
    """Return `allocation` reduced until one group fits `nodes`: first in threads, then in workers.

    If no worker fits, return it unchanged, so that the group waits for nodes.
    """
    needs_gpu = allocation.gpu_count > 0
    worker_count = min(allocation.worker_count, _count_workers(nodes, 1, needs_gpu))
    if not worker_count:
        return allocation
    thread_count = _get_thread_count(nodes, worker_count, allocation.thread_count, needs_gpu)
    return replace(allocation, worker_count=worker_count, thread_count=thread_count)


def _allocate_cpus(request: ResourceRequest, nodes: list[Node], max_trial_count: int | None) -> Allocation:
    is_local, core_count = request.address is None, _count_workers(nodes, 1)
    group_count = _count_workers(nodes, PREFERRED_THREADS_PER_CPU_WORKER) // request.workers
    # Two small models on one core each train nearly twice as fast as one model on both cores.
    max_group_count = _limit_for_asha(min(MAX_SINGLE_CORE_TRIAL_COUNT, core_count // request.workers), max_trial_count)
    trial_count = _get_concurrent_trial_count(request, max(group_count, max_group_count), max_trial_count)
    total_worker_count = trial_count * request.workers
    if not is_local:
        _check_capacity(request, trial_count, total_worker_count, core_count, "CPUs")
    thread_count = _get_thread_count(nodes, total_worker_count, max(node.core_count for node in nodes))
    return Allocation(trial_count, request.workers, thread_count, 0, is_local, is_streamed=request.stream)


def _allocate_gpus(request: ResourceRequest, nodes: list[Node], max_trial_count: int | None) -> Allocation:
    is_local = request.address is None
    gpu_count = sum(node.gpu_count for node in nodes) if is_local else _count_workers(nodes, 1, needs_gpu=True)
    group_count = gpu_count // request.workers
    # One small model leaves most of a GPU idle.
    default_slot_count = MAX_STREAM_COUNT if request.concurrent else DEFAULT_MAX_TRIALS_PER_GPU
    max_slot_count = (request.trials_per_gpu or default_slot_count) if request.workers == 1 else 1
    total_slot_count = group_count * max_slot_count
    if not request.trials_per_gpu:
        total_slot_count = _limit_for_asha(total_slot_count, max_trial_count)
    trial_count = _get_concurrent_trial_count(request, max(group_count, total_slot_count), max_trial_count)
    slot_count = min(max_slot_count, math.ceil(trial_count / max(group_count, 1)))
    total_worker_count = math.ceil(trial_count / slot_count) * request.workers
    _check_capacity(request, trial_count, total_worker_count, gpu_count, "GPUs")
    thread_count = _get_thread_count(nodes, total_worker_count, MAX_THREADS_PER_GPU_WORKER, needs_gpu=True)
    return Allocation(trial_count, request.workers, thread_count, 1, is_local, slot_count, request.stream)


def _count_workers(nodes: list[Node], thread_count: int, needs_gpu: bool = False) -> int:
    """Return how many workers of `thread_count` threads fit `nodes`, with one GPU each if `needs_gpu`."""
    return sum(min(node.core_count // thread_count, node.gpu_count if needs_gpu else node.core_count) for node in nodes)


def _get_thread_count(nodes: list[Node], worker_count: int, max_thread_count: int, needs_gpu: bool = False) -> int:
    thread_counts = range(max_thread_count, 0, -1)
    return next((count for count in thread_counts if _count_workers(nodes, count, needs_gpu) >= worker_count), 1)


def _limit_for_asha(trial_count: int, max_trial_count: int | None) -> int:
    return min(trial_count, max_trial_count // MIN_TRIALS_PER_SLOT) if max_trial_count else trial_count


def _get_concurrent_trial_count(request: ResourceRequest, default_count: int, max_trial_count: int | None) -> int:
    trial_count = request.concurrent or max(1, default_count)
    return min(trial_count, max_trial_count or trial_count)


def _check_capacity(
    request: ResourceRequest, trial_count: int, required_count: int, available_count: int, resource_name: str
) -> None:
    if required_count > available_count:
        raise UserError(
            f"{trial_count} trial(s) of {request.workers} worker(s) need {required_count} {resource_name}, and "
            f"{'this machine' if request.address is None else 'the cluster'} has {available_count}. "
            "Lower --workers or --concurrent."
        )
