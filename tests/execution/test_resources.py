"""The division of cores and GPUs among trials."""

import pytest

from ectsearch.errors import UserError
from ectsearch.execution.resources import Allocation, Node, allocate_resources, count_available_cores, fit_allocation
from ectsearch.options import ResourceRequest


@pytest.mark.parametrize(
    ("options", "node", "max_trial_count", "expected"),
    [
        ({}, Node(2, 0), 16, (2, 1, 0)),
        ({}, Node(2, 0), 4, (1, 2, 0)),
        ({"workers": 2}, Node(1, 0), 16, (1, 1, 0)),
        ({}, Node(16, 0), 16, (4, 4, 0)),
        ({}, Node(16, 0), 1, (1, 16, 0)),
        ({"workers": 2}, Node(16, 4), 16, (2, 2, 1)),
        ({"trials_per_gpu": 3}, Node(16, 1), 16, (3, 2, 1)),
    ],
)
def test_allocation_fits_available_cores_and_gpus(options, node, max_trial_count, expected):
    allocation = allocate_resources(ResourceRequest(**options), [node], max_trial_count)
    assert (allocation.concurrent_trial_count, allocation.thread_count, allocation.gpu_count) == expected


@pytest.mark.parametrize(
    ("options", "node", "max_trial_count", "expected"),
    [
        ({}, Node(16, 1), 1, (1, 1, 1)),
        ({}, Node(16, 1), 16, (4, 1, 4)),
        ({}, Node(2, 1), 200, (8, 1, 8)),
        ({}, Node(16, 4), 8, (4, 4, 1)),
        ({}, Node(16, 2), None, (16, 2, 8)),
        ({"workers": 2}, Node(16, 4), 200, (2, 2, 1)),
        ({"trials_per_gpu": 1}, Node(16, 2), 200, (2, 2, 1)),
        ({"trials_per_gpu": 16}, Node(16, 1), 16, (16, 1, 16)),
        ({"concurrent": 1}, Node(16, 2), 200, (1, 1, 1)),
        ({"concurrent": 5}, Node(16, 2), 200, (5, 2, 3)),
        ({"trials_per_gpu": 4}, Node(2, 0), 16, (2, 2, 1)),
    ],
)
def test_each_gpu_has_one_worker_with_a_slot_per_trial(options, node, max_trial_count, expected):
    allocation = allocate_resources(ResourceRequest(**options), [node], max_trial_count)
    assert (allocation.concurrent_trial_count, allocation.group_count, allocation.slot_count) == expected


def test_request_beyond_gpu_capacity_is_rejected():
    with pytest.raises(UserError, match="has 1"):
        allocate_resources(ResourceRequest(workers=2), [Node(8, 1)], 16)
    with pytest.raises(UserError, match="need 3 GPUs"):
        allocate_resources(ResourceRequest(concurrent=5, trials_per_gpu=2), [Node(8, 2)], 16)
    with pytest.raises(UserError, match="at most 32"):
        ResourceRequest(trials_per_gpu=33)


@pytest.mark.parametrize(("core_counts", "expected"), [([4, 4], (2, 4)), ([4], (2, 2)), ([1], (1, 1)), ([], (2, 4))])
def test_thread_count_is_reduced_before_worker_count(core_counts, expected):
    allocation = fit_allocation(Allocation(1, 2, 4, 0, is_local=False), [Node(count, 0) for count in core_counts])
    assert (allocation.worker_count, allocation.thread_count) == expected


def test_slurm_variable_limits_core_count(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert count_available_cores() == 1
