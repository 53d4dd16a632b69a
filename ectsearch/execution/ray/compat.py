"""Every use of a private Ray API, each with its reason. Check all of them when upgrading Ray.

`docs/benchmarks.md` lists the measured effect of each patch.
"""

import site
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray import _raylet
from ray._private import parameter, ray_constants, services, worker
from ray._private.node import Node
from ray.data._internal.execution.execution_callback import ExecutionCallback

from ectsearch.environment import set_environment
from ectsearch.execution.ray import fork_server

SCHEDULER_PAUSE_SECONDS = 0.02
_native: Any = _raylet  # its type stub lacks the names used here


@contextmanager
def _replace_attribute(target: object, name: str, replacement: object) -> Iterator[None]:
    original = getattr(target, name)
    setattr(target, name, replacement)
    try:
        yield
    finally:
        setattr(target, name, original)


def disable_metadata_probe(scratch_directory: Path) -> AbstractContextManager[None]:
    """Stop a starting Ray's dashboard process from querying the cloud metadata addresses.

    It queries them even with the dashboard and usage statistics disabled, unless its HOME contains
    `ray_bootstrap_config.yaml`. Only that process gets `scratch_directory` as its HOME, because readers need the user's
    `~/.aws/credentials`.
    """
    (scratch_directory / "ray_bootstrap_config.yaml").write_text("{}\n")
    use_scratch_home = set_environment({"HOME": str(scratch_directory), "PYTHONUSERBASE": site.getuserbase()})
    return _replace_attribute(services, "start_api_server", use_scratch_home(services.start_api_server))


def keep_loopback_address() -> AbstractContextManager[None]:
    """Stop Ray from replacing a loopback address with the machine's external address.

    Otherwise a local Ray listens on the external interface, and a driver cannot reach a head that listens on loopback.
    Ray reads the equivalent environment variable only on import.
    """
    return _replace_attribute(ray_constants, "ENABLE_RAY_CLUSTER", False)


def redirect_node_messages(handle_message: Callable[[str], None]) -> AbstractContextManager[None]:
    """Pass the nodes' error messages, such as a worker's death, to `handle_message`.

    Regardless of its logging settings, Ray prints them on standard output, which is reserved for results.
    """

    def handle_batch(batch: dict[str, Any], ignore_prefix: bool) -> None:
        for message in batch["lines"]:
            handle_message(message)

    return _replace_attribute(worker, "print_to_stdstream", handle_batch)


def skip_dashboard_agent_wait() -> AbstractContextManager[None]:
    """Stop a starting raylet from aborting when its dashboard agent is slow, as on an overloaded machine.

    The raylet waits for the agent's ports with a fixed timeout. A search uses none of them, so they are published in
    advance as -1, Ray's value for a disabled service.
    """
    start_raylet = Node.start_raylet
    port_names = (
        _native.METRICS_AGENT_PORT_NAME,
        _native.METRICS_EXPORT_PORT_NAME,
        _native.DASHBOARD_AGENT_LISTEN_PORT_NAME,
    )

    def start_raylet_with_ports(node: Node, *args: Any, **kwargs: Any) -> None:
        for port_name in port_names:
            _native.persist_port(node.get_session_dir_path(), node.node_id, port_name, -1)
        start_raylet(node, *args, **kwargs)

    return _replace_attribute(Node, "start_raylet", start_raylet_with_ports)


@contextmanager
def run_fork_server(scratch_directory: Path, gpu_count: int) -> Iterator[None]:
    """Make a starting Ray fork its workers from a process that has already imported their modules.

    A search starts about twenty workers, and each would spend seconds on imports. `ray.init` has no parameter for the
    worker scripts. Enter this context in the environment that Ray starts in, and exit it after Ray has stopped.

    Args:
        scratch_directory: Private directory for the server's socket.
        gpu_count: If positive, the server does not import torch.
    """
    script_directory = Path(ray.__file__).parent / "_private" / "workers"
    scripts: dict[str, Any] = {"worker_path": fork_server.__file__, "setup_worker_path": fork_server.__file__}
    with (
        fork_server.start_server(scratch_directory, script_directory, gpu_count) as variables,
        set_environment(variables),
        _replace_attribute(parameter, "RayParams", partial(parameter.RayParams, **scripts)),
    ):
        yield


@contextmanager
def isolate_auth_token() -> Iterator[None]:
    """Clear Ray's cached token on entry and exit.

    Ray reads the token once per process. A local Ray's temporary token would otherwise be sent to any cluster that the
    caller connects to later, and an earlier cluster's token would be sent to a local Ray.
    """
    loader = _native.AuthenticationTokenLoader.instance()
    loader.reset_cache()
    try:
        yield
    finally:
        loader.reset_cache()


def resolve_head_address(address: str) -> str:
    """Return the HOST:PORT that `ray.init` would connect to for `address`, which may be `auto`.

    No public API resolves an address without connecting, and `ray.init` retries an unreachable one for minutes.
    """
    return str(services.canonicalize_bootstrap_address(address))


class SchedulerPauseCallback(ExecutionCallback):
    """Sleeps in every iteration of Ray Data's scheduling loop.

    While a stream is ahead of its consumer, that loop busy-waits and competes with training for the GIL.
    """

    def on_execution_step(self, executor: Any) -> None:
        time.sleep(SCHEDULER_PAUSE_SECONDS)
