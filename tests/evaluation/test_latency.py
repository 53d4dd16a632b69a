"""Tests of the latency estimator with a simulated thread clock."""

from itertools import chain, cycle, repeat
from types import SimpleNamespace

import pytest
import torch

from ectsearch.evaluation.latency import measure_latency

JET_COUNT = 10_000


@pytest.fixture
def measure_simulated_latency(monkeypatch):
    """Return a function of each call's CPU time in µs per jet. The estimator has no access to a wall clock."""
    clock = SimpleNamespace(seconds=0.0, thread_time=lambda: clock.seconds)
    monkeypatch.setattr("ectsearch.evaluation.latency.time", clock)

    def measure_durations(durations_us, budget_us=None):
        def advance_clock():
            clock.seconds += next(durations_us) * JET_COUNT / 1e6

        return measure_latency(advance_clock, JET_COUNT, torch.device("cpu"), budget_us)

    return measure_durations


def test_warmup_is_excluded(measure_simulated_latency):
    latency = measure_simulated_latency(chain([900], repeat(20)))
    assert (latency.microseconds, latency.spread_microseconds) == pytest.approx((20, 0))


def test_contention_in_majority_of_samples_affects_only_spread(measure_simulated_latency):
    latency = measure_simulated_latency(cycle([1, 2, 2]))
    assert (latency.microseconds, latency.spread_microseconds) == pytest.approx((1, 1))


@pytest.mark.parametrize(
    ("slow_call_count", "budget_us", "expected_us"), [(16, 13, 12), (16, None, 20), (16, 5, 20), (100, 13, 20)]
)
def test_only_latency_slightly_above_budget_is_remeasured(
    measure_simulated_latency, slow_call_count, budget_us, expected_us
):
    latency = measure_simulated_latency(chain(repeat(20, slow_call_count), repeat(12)), budget_us)
    assert latency.microseconds == pytest.approx(expected_us)
