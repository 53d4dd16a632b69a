"""Starts a private Ray instance on loopback, or connects to a running cluster."""

import ctypes
import faulthandler
import logging
import os
import secrets
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import ray

from ectsearch.environment import set_default_environment, set_environment
from ectsearch.errors import UserError
from ectsearch.execution.ray import compat
from ectsearch.execution.ray.cleanup import create_scratch_directory
from ectsearch.execution.ray.local import monitor_raylet, start_local_ray
from ectsearch.execution.resources import Allocation, Node, allocate_resources, count_available_cores
from ectsearch.options import ResourceRequest

CONNECT_TIMEOUT_SECONDS = 10
TOKEN_HINT = "Run `ray get-auth-token` on the head node, and store the token in RAY_AUTH_TOKEN or ~/.ray/auth_token."
CAN_FORK = sys.platform == "linux"  # macOS's system libraries are not fork-safe

# `ray.init` installs handlers for these signals, and `ray.shutdown` does not restore the previous ones.
_CRASH_SIGNALS = (signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGTRAP)
_MAX_SIGACTION_BYTES = 256  # `struct sigaction` has 152 bytes on Linux

_TELEMETRY_DEFAULTS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}
_TRAIN_AND_TUNE_VARIABLES = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_STATE_TRACKING": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000000",
    "RAY_AIR_NEW_OUTPUT": "0",
}
_LOCAL_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, keeps Ray on loopback on every system
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # at Ray's default of 15, any other busy process starves the workers
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    # An idle worker wakes every 10 ms, which stalls all training threads on a busy machine.
    "RAY_num_workers_soft_limit": "0",
    "RAY_idle_worker_killing_time_threshold_ms": "15000",
}


@contextmanager
def _redirect_ray_logs(log_file: Path) -> Iterator[None]:
    """Write the warnings of Ray's loggers to `log_file`, and ignore Python warnings from Ray and Optuna."""
    ray_loggers = [logging.getLogger(name) for name in ("ray", "ray.data", "ray.train", "ray.tune")]
    previous_settings = [(ray_logger.handlers, ray_logger.propagate) for ray_logger in ray_loggers]
    handler = logging.FileHandler(log_file, delay=True)
    handler.setLevel(logging.WARNING)
    for ray_logger in ray_loggers:
        ray_logger.handlers, ray_logger.propagate = [handler], False
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"(ray|optuna|ectsearch\.(search|execution))\b")
            yield
    finally:
        handler.close()
        for ray_logger, (handlers, propagate) in zip(ray_loggers, previous_settings, strict=True):
            ray_logger.handlers, ray_logger.propagate = handlers, propagate


@contextmanager
def _preserve_signal_handlers(*signal_numbers: int) -> Iterator[None]:
    """Restore the handlers of `signal_numbers` on exit, including native ones, which `signal` does not track."""
    sigaction = ctypes.CDLL(None).sigaction
    python_handlers = {number: signal.getsignal(number) for number in signal_numbers}
    native_actions = {number: ctypes.create_string_buffer(_MAX_SIGACTION_BYTES) for number in signal_numbers}
    for number, action in native_actions.items():
        sigaction(number, None, action)
    try:
        yield
    finally:
        for number, handler in python_handlers.items():
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(number, handler)
            sigaction(number, native_actions[number], None)


def _shut_down_ray(was_faulthandler_enabled: bool) -> None:
    with _preserve_signal_handlers(signal.SIGTERM):  # `ray.shutdown` resets it to the default action
        ray.shutdown()
    if not was_faulthandler_enabled:
        faulthandler.disable()


def _allocate_locally(request: ResourceRequest, max_trial_count: int | None) -> tuple[Allocation, list[int]]:
    """Return the allocation on this machine, and the indices of its usable GPUs."""
    # Deferred, because Ray Data's read tasks import this module and do not need torch.
    from ectsearch.device.gpus import find_usable_gpus

    gpu_indices = find_usable_gpus()
    return allocate_resources(request, [Node(count_available_cores(), len(gpu_indices))], max_trial_count), gpu_indices


def get_current_node_selector() -> dict[str, str]:
    """Return a label selector that matches only this process's node."""
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


def get_alive_nodes() -> list[Node]:
    """Return the core and GPU counts of every alive node."""
    node_resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [Node(int(resources.get("CPU", 0)), int(resources.get("GPU", 0))) for resources in node_resources]


def _find_reachable_head(address: str) -> str:
    """Return the head's HOST:PORT, after checking that it accepts connections.

    Ray retries an unreachable address for minutes, including one that `auto` finds in RAY_ADDRESS or in a stale file.
    """
    if "://" in address:
        raise UserError(
            "--address must be auto or the head's HOST:PORT, not a URL, and the command must run on a cluster node. "
            "From another machine, use `ectsearch submit --address http://HOST:8265 -- tune ...`."
        )
    try:
        address = compat.resolve_head_address(address)
        host, _, port = address.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, ValueError, OverflowError) as error:
        raise UserError(
            f"No Ray cluster is reachable at {address}. Set --address to the head's HOST:PORT, or to auto."
        ) from error
    return address


def _connect_to_cluster(address: str) -> None:
    head_address = _find_reachable_head(address)
    try:
        ray.init(address=head_address, log_to_driver=False, configure_logging=False)
    except ray.exceptions.AuthenticationError as error:
        raise UserError(f"The cluster at {address} requires a valid token. {TOKEN_HINT}") from error
    except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise UserError(f"Cannot connect to the Ray cluster at {address}: {error}") from error


@contextmanager
def start_ray(
    request: ResourceRequest, max_trial_count: int | None, log_file: Path, fork_workers: bool = CAN_FORK
) -> Iterator[tuple[Allocation, Path]]:
    """Start or connect to Ray. On exit, disconnect, and restore the environment, logging and signal handlers.

    Args:
        request: Requested resources. Without an `address`, a private instance runs on this machine until exit.
        max_trial_count: Upper bound on the number of concurrent trials, if any.
        log_file: Receives Ray's warnings.
        fork_workers: Whether a local instance starts its workers through the fork server.

    Yields:
        The allocation of resources to trials, and a temporary directory.

    Raises:
        UserError: If Ray is already initialized, cannot be started or reached, or loses its local raylet.
    """
    if ray.is_initialized():
        raise UserError(
            "Ray is already initialized in this process. Call ray.shutdown() first; to use a cluster, pass `address`."
        )
    # Listing PYTHONBREAKPOINT restores it after `ray.init` has overwritten it.
    variables = _TRAIN_AND_TUNE_VARIABLES | {"PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT")}
    if request.address is None:
        variables |= _LOCAL_VARIABLES | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    with (
        set_default_environment(_TELEMETRY_DEFAULTS),
        set_environment(variables),
        compat.isolate_auth_token(),
        compat.keep_loopback_address(),
        compat.redirect_node_messages(logging.getLogger("ray").warning),
        _redirect_ray_logs(log_file),
        _preserve_signal_handlers(*_CRASH_SIGNALS, signal.SIGUSR1),  # Ray Tune installs a handler for SIGUSR1
        ExitStack() as resources,
        ExitStack() as connection,
    ):
        connection.callback(_shut_down_ray, faulthandler.is_enabled())
        # Ray's SIGTERM handler prints a stack trace, and aborts on a second signal.
        with _preserve_signal_handlers(signal.SIGTERM):
            if request.address is None:
                allocation, gpu_indices = _allocate_locally(request, max_trial_count)
                scratch_directory = start_local_ray(resources, allocation, gpu_indices, fork_workers, log_file)
                connection.enter_context(monitor_raylet(scratch_directory))
            else:
                scratch_directory = resources.enter_context(create_scratch_directory())
                _connect_to_cluster(request.address)
                allocation = allocate_resources(request, get_alive_nodes(), max_trial_count)
        with _redirect_ray_logs(log_file):  # `ray.init` has removed the first handler
            yield allocation, scratch_directory


def plan_allocation(request: ResourceRequest, max_trial_count: int | None) -> Allocation:
    """Return the allocation that `start_ray` would yield for `request` and `max_trial_count`, and start no worker."""
    if request.address is None:
        return _allocate_locally(request, max_trial_count)[0]
    with start_ray(request, max_trial_count, Path(os.devnull)) as (allocation, _):
        return allocation
