"""Starts and monitors a private Ray instance on this machine."""

import logging
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import ray

from ectsearch.device.process import get_spin_wait_environment
from ectsearch.environment import set_environment
from ectsearch.errors import UserError, describe_error
from ectsearch.execution.ray import compat
from ectsearch.execution.ray.cleanup import create_scratch_directory, find_marked_processes, get_marker_environment
from ectsearch.execution.resources import Allocation
from ectsearch.storage.disk_space import is_disk_full

RETRY_DELAYS_SECONDS = (2, 10)
LOG_TAIL_CHARACTERS = 4000
# Ensures that no task or actor ever waits for a CPU.
SPARE_CPU_COUNT = 2

logger = logging.getLogger(__name__)


def start_local_ray(
    stack: ExitStack, allocation: Allocation, gpu_indices: list[int], fork_workers: bool, log_file: Path
) -> Path:
    """Start a Ray instance, with retries, and connect to it.

    Args:
        stack: Closing it kills Ray's processes and removes the scratch directory.
        allocation: Determines the number of CPUs and each worker's thread count.
        gpu_indices: GPUs to use, as indices into the visible devices.
        fork_workers: Whether to start workers through the fork server.
        log_file: Receives the end of Ray's logs after a failed attempt.

    Returns:
        The scratch directory.

    Raises:
        UserError: If every attempt fails.
    """
    delays = list(RETRY_DELAYS_SECONDS)
    while True:
        with ExitStack() as attempt:
            scratch_directory = attempt.enter_context(create_scratch_directory())
            try:
                _init_ray(attempt, scratch_directory, allocation, gpu_indices, fork_workers)
            except Exception as error:  # Ray's startup timeouts have no specific type
                ray.shutdown()
                if is_disk_full(error):
                    raise
                _log_startup_failure(error, scratch_directory, log_file)
                cause = describe_error(error).partition("\n")[0]
                if not delays:
                    raise UserError(
                        f"Ray did not start in {len(RETRY_DELAYS_SECONDS) + 1} attempts ({cause}). See {log_file}. "
                        "If the machine is overloaded, repeat the command later."
                    ) from error
            else:
                stack.enter_context(attempt.pop_all())
                return scratch_directory
        logger.warning("Ray did not start (%s). Retrying in %d s.", cause, delays[0])
        time.sleep(delays.pop(0))


def _log_startup_failure(error: Exception, scratch_directory: Path, log_file: Path) -> None:
    """Append `error` and the end of Ray's logs to `log_file`, before `scratch_directory` is removed."""
    with log_file.open("a") as stream:
        print(f"Ray did not start: {describe_error(error)}", file=stream)
        for name in ("gcs_server.err", "raylet.out", "raylet.err"):
            for path in scratch_directory.glob(f"*/session_latest/logs/{name}"):
                print(f"{name}:\n{path.read_text(errors='replace')[-LOG_TAIL_CHARACTERS:]}", file=stream)


def _init_ray(
    stack: ExitStack, scratch_directory: Path, allocation: Allocation, gpu_indices: list[int], fork_workers: bool
) -> None:
    variables = get_marker_environment(scratch_directory) | get_spin_wait_environment()
    variables["OMP_NUM_THREADS"] = str(allocation.thread_count)
    if gpu_indices:
        visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(
            visible_devices.split(",")[index].strip() if visible_devices else str(index) for index in gpu_indices
        )
    cpu_count = allocation.concurrent_trial_count * allocation.worker_count * allocation.thread_count
    with (
        set_environment(variables),
        compat.disable_metadata_probe(scratch_directory),
        compat.skip_dashboard_agent_wait(),
    ):
        if fork_workers:
            stack.enter_context(compat.run_fork_server(scratch_directory, len(gpu_indices)))
        ray.init(
            address="local",
            num_cpus=cpu_count + SPARE_CPU_COUNT,
            num_gpus=len(gpu_indices),
            include_dashboard=False,
            log_to_driver=False,
            configure_logging=False,
            # Ray makes this directory world-writable, so it must be a subdirectory of the private one.
            _temp_dir=str(scratch_directory / "r"),
        )


def _find_raylet(scratch_directory: Path) -> psutil.Process | None:
    for process in find_marked_processes(scratch_directory):
        with suppress(psutil.Error):
            if process.name() == "raylet":
                return process
    return None


@contextmanager
def monitor_raylet(scratch_directory: Path) -> Iterator[None]:
    """Interrupt the block if the raylet of the Ray instance in `scratch_directory` exits.

    Ray calls would otherwise block until Ray terminates this process without a message. Only the main thread can be
    interrupted; in another thread, only an exception that Ray raises is converted.

    Raises:
        UserError: If the raylet exited.
    """
    message = "Ray's raylet was killed, possibly by the out-of-memory killer. Repeat the command to resume."
    if (raylet := _find_raylet(scratch_directory)) is None:
        raise UserError(message)
    has_exited, is_monitoring = threading.Event(), threading.current_thread() is threading.main_thread()

    def wait_for_exit() -> None:
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, raylet.pid, os.WEXITED | os.WNOWAIT)  # Ray reaps the process
        has_exited.set()
        if is_monitoring:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)

    def raise_interrupt(signal_number: int, frame: object) -> None:
        if is_monitoring and has_exited.is_set():
            raise KeyboardInterrupt  # aborts Ray's blocking calls, and bypasses its `except Exception` clauses

    with ExitStack() as stack:
        if is_monitoring:
            # SIGINT may be ignored or handled by the caller. SIGURG is harmless if it arrives after the block.
            previous_handler = signal.signal(signal.SIGURG, raise_interrupt)
            stack.callback(signal.signal, signal.SIGURG, previous_handler or signal.SIG_DFL)
        try:
            threading.Thread(target=wait_for_exit, name="raylet-monitor", daemon=True).start()
            yield
        except (Exception, KeyboardInterrupt) as error:
            is_monitoring = False
            if has_exited.is_set():
                raise UserError(message) from error
            raise
        finally:
            is_monitoring = False
