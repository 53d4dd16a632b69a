"""Simulated hosts on one machine: network namespaces on an isolated bridge. Requires root and iproute2."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from support.tiny_search import wait_until

HEAD_ADDRESS = "10.213.0.1"


def enter_head_namespace():
    """Re-execute this script in new namespaces as the head host. Its processes and mounts are removed on exit."""
    if os.getpid() != 1:
        unshare = ["unshare", "--net", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
        os.execvp("unshare", [*unshare, sys.executable, *sys.orig_argv[1:]])
    run_ip_commands(
        "link set lo up",
        "link add bridge0 type bridge",
        f"address add {HEAD_ADDRESS}/24 dev bridge0",
        "link set bridge0 up",
    )


def run_ip_commands(*commands, prefix=()):
    subprocess.run([*prefix, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _get_network_namespace(pid):
    return Path(f"/proc/{pid}/ns/net").readlink()


class Host:
    """The network namespace `host_index` on the bridge. Commands that start with `prefix` run inside it."""

    def __init__(self, host_index):
        self.address, self.link = f"10.213.0.{host_index + 1}", f"host{host_index}"
        namespace_process = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        wait_until(
            lambda: _get_network_namespace(namespace_process.pid) != _get_network_namespace("self"), "a namespace"
        )
        self.namespace = _get_network_namespace(namespace_process.pid)
        self.prefix = ["nsenter", "--target", str(namespace_process.pid), "--net"]
        run_ip_commands(
            f"link add {self.link} type veth peer eth0 netns {namespace_process.pid}",
            f"link set {self.link} master bridge0 up",
        )
        run_ip_commands(
            "link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up", prefix=self.prefix
        )

    def list_processes(self):
        processes = []
        for process in psutil.Process().children(recursive=True):
            with suppress(OSError):
                if _get_network_namespace(process.pid) == self.namespace:
                    processes.append(process)
        return processes

    def simulate_power_failure(self):
        """Kill the host's processes. The link is disabled first, so that peers receive no connection resets."""
        run_ip_commands(f"link set {self.link} down")
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
