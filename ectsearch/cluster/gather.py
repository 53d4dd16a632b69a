"""`python -m ectsearch.cluster.gather HOST:PORT NODES`: waits until NODES nodes have joined a Ray cluster.

Generated Slurm scripts call this module, so its path and arguments must not change.
"""

import logging
import sys
import time

import ray

TIMEOUT_SECONDS = 600


def wait_for_nodes(address: str, node_count: int) -> None:
    """Block until the cluster at `address` has `node_count` live nodes, or exit after `TIMEOUT_SECONDS`."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    ray.init(address=address, logging_level=logging.ERROR)
    while (live_count := sum(node["Alive"] for node in ray.nodes())) < node_count:
        if time.monotonic() > deadline:
            sys.exit(
                f"Error: only {live_count} of {node_count} nodes joined {address} within {TIMEOUT_SECONDS} s. "
                "Check that the nodes can reach that address."
            )
        time.sleep(1)


if __name__ == "__main__":
    wait_for_nodes(sys.argv[1], int(sys.argv[2]))
