"""Resource allocation on a cluster that has lost nodes or is unreachable."""

from dataclasses import replace

import pytest

from ectsearch.errors import UserError
from ectsearch.execution.ray.runtime import plan_allocation
from ectsearch.execution.resources import Allocation, Node, fit_allocation
from ectsearch.options import ResourceRequest
from support.servers import find_free_ports

CPU_ALLOCATION = Allocation(concurrent_trial_count=1, worker_count=2, thread_count=8, gpu_count=0, is_local=False)
GPU_ALLOCATION = Allocation(concurrent_trial_count=1, worker_count=8, thread_count=2, gpu_count=1, is_local=False)


@pytest.mark.parametrize(
    ("allocation", "nodes", "expected_changes"),
    [
        (CPU_ALLOCATION, [Node(8, 0), Node(8, 0)], {}),
        (CPU_ALLOCATION, [Node(0, 0), Node(8, 0)], {"thread_count": 4}),
        (CPU_ALLOCATION, [Node(1, 0)], {"worker_count": 1, "thread_count": 1}),
        (CPU_ALLOCATION, [Node(0, 0)], {}),
        (GPU_ALLOCATION, [Node(64, 0), Node(16, 4)], {"worker_count": 4}),
    ],
)
def test_allocation_is_reduced_to_fit_remaining_nodes(allocation, nodes, expected_changes):
    assert fit_allocation(allocation, nodes) == replace(allocation, **expected_changes)


def test_unreachable_cluster_address_is_rejected(monkeypatch):
    (port,) = find_free_ports(1)
    monkeypatch.setenv("RAY_ADDRESS", f"127.0.0.1:{port}")
    for address in (f"127.0.0.1:{port}", "auto"):
        with pytest.raises(UserError, match=f"No Ray cluster is reachable at 127.0.0.1:{port}"):
            plan_allocation(ResourceRequest(address=address), 1)
