"""Runs a group of Ray Train workers that form a torch process group.

It replaces `TorchTrainer`, whose import of torch would add 4 s to each intermediate process that starts the workers.
"""

import os
import socket
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.train import BackendConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from ectsearch.device.process import limit_spin_waiting
from ectsearch.errors import describe_error
from ectsearch.execution.resources import Allocation


def _find_free_tcp_url() -> str:
    with socket.create_server((ray.util.get_node_ip_address(), 0)) as listener:
        return "tcp://{}:{}".format(*listener.getsockname())


def _init_process_group(rendezvous_url: str, rank: int, worker_count: int, use_gpu: bool) -> None:
    import ray.train.torch
    import torch

    # By default, gloo resolves the host name, which may differ from the address that Ray uses for this node.
    node_address = ray.util.get_node_ip_address()
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == node_address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    if use_gpu:
        torch.cuda.set_device(ray.train.torch.get_device())
    backend = "nccl" if use_gpu else "gloo"
    torch.distributed.init_process_group(backend, rendezvous_url, world_size=worker_count, rank=rank)


class _TorchBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        # A cluster's workers do not inherit the driver's environment, and have not imported torch at this point.
        worker_group.execute(limit_spin_waiting)
        worker_count = len(worker_group)
        if worker_count > 1:
            url = backend_config.file_url or worker_group.execute_single(0, _find_free_tcp_url)
            use_gpu = backend_config.use_gpu
            result_refs = [
                worker_group.execute_single_async(rank, _init_process_group, url, rank, worker_count, use_gpu)
                for rank in range(worker_count)
            ]
            ray.get(result_refs)


@dataclass
class _TorchBackendConfig(BackendConfig):
    """On a single machine, the rendezvous is `file_url`, because torch's TCP store listens on every interface."""

    file_url: str | None
    use_gpu: bool

    @property
    def backend_cls(self) -> type[Backend]:
        return _TorchBackend


def _run_worker_loop(config: dict[str, Any]) -> None:
    from ectsearch.execution.ray.worker import run_worker  # imports torch

    run_worker(config["command_queue"], config["allocation"])


def run_workers(allocation: Allocation, scratch_directory: Path, command_queue: Any) -> str:
    """Start a worker group, and block until it exits.

    Args:
        allocation: The number of workers, and the resources of each.
        scratch_directory: Directory for Ray Train's state and the rendezvous file.
        command_queue: Handle of the actor from which the workers receive commands.

    Returns:
        The reason for the exit.
    """
    name, use_gpu = uuid.uuid4().hex[:8], allocation.gpu_count > 0
    file_url = f"file://{scratch_directory / name}.rendezvous" if allocation.is_local else None
    trainer = DataParallelTrainer(
        _run_worker_loop,
        train_loop_config={"command_queue": command_queue, "allocation": allocation},
        backend_config=_TorchBackendConfig(file_url, use_gpu),
        scaling_config=ScalingConfig(
            num_workers=allocation.worker_count,
            use_gpu=use_gpu,
            resources_per_worker={"CPU": allocation.thread_count} | ({"GPU": allocation.gpu_count} if use_gpu else {}),
        ),
        run_config=RunConfig(name=name, storage_path=str(scratch_directory)),
    )
    try:
        trainer.fit()
    except Exception as error:
        return describe_error(next(iter(getattr(error, "worker_failures", {}).values()), error))
    return "the workers exited normally"
