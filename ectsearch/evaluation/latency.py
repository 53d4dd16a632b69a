"""Inference latency per jet, measured from host arrays to probabilities. It includes batch packing."""

import platform
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import torch

from ectsearch.data.jets import Jets
from ectsearch.device.graphs import EAGER_CALL_COUNT
from ectsearch.evaluation.scoring import Scorer

LatencyMode = Literal["batch", "single"]

# Minimum total duration of the samples in one round. CPU timings vary with cache contention. GPU timings are stable,
# and other trials are blocked during the measurement.
CPU_ROUND_SECONDS, GPU_ROUND_SECONDS = 1.0, 0.1
MIN_SAMPLE_COUNT = 5
MAX_ROUND_COUNT = 6
LATENCY_QUANTILE = 0.1
SINGLE_MODE_JET_COUNT = 16
# Contention for a sibling hyperthread or a shared cache can approximately double CPU time.
MAX_SLOWDOWN_FACTOR = 2.2
PAPER_BATCH_SIZE, PAPER_WARMUP_BATCH_COUNT, PAPER_TIMED_BATCH_COUNT = 1024, 10, 100


@dataclass(frozen=True)
class Latency:
    """The result of a latency measurement.

    Attributes:
        microseconds: Latency per jet: the `LATENCY_QUANTILE` quantile of the samples.
        spread_microseconds: Interquartile range of the samples.
    """

    microseconds: float
    spread_microseconds: float


def get_device_name(device: torch.device) -> str:
    """Return the hardware name of `device`. Latencies are comparable only between devices with the same name."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    match = re.search(r"^model name\s*: (.+)", cpuinfo.read_text(), re.MULTILINE) if cpuinfo.exists() else None
    return f"{match[1] if match else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"


def _measure_seconds(workload: Callable[[], object], device: torch.device, cpu_clock: Callable[[], float]) -> float:
    if device.type == "cuda":
        start_event, end_event = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start_event.record()
        workload()
        end_event.record()
        end_event.synchronize()
        return start_event.elapsed_time(end_event) / 1e3
    start_time = cpu_clock()
    workload()
    return cpu_clock() - start_time


def repeat_jets(jets: Jets, jet_count: int) -> Jets:
    """Return exactly `jet_count` jets by cycling through `jets`."""
    return jets.take(np.arange(jet_count) % len(jets))


def measure_latency(
    workload: Callable[[], object], jet_count: int, device: torch.device, budget_us: float | None
) -> Latency:
    """Measure the latency per jet of `workload` after a warm-up.

    Args:
        workload: Function to time. On a CPU it must run only on the calling thread, because the clock is that
            thread's CPU time, which excludes other processes.
        jet_count: Number of jets that one call of `workload` processes.
        device: Device on which `workload` runs.
        budget_us: Latency budget per jet, or None. A result above it by less than `MAX_SLOWDOWN_FACTOR` is measured
            again, for at most `MAX_ROUND_COUNT` rounds in total.

    Returns:
        The lowest latency of any round, and the spread of the samples of all rounds.
    """
    round_seconds = GPU_ROUND_SECONDS if device.type == "cuda" else CPU_ROUND_SECONDS

    def sample_round() -> list[float]:
        durations: list[float] = []
        while sum(durations) < round_seconds or len(durations) < MIN_SAMPLE_COUNT:
            durations.append(_measure_seconds(workload, device, time.thread_time))
        return [1e6 * duration / jet_count for duration in durations]

    # The warm-up generates kernels, captures CUDA graphs and triggers the initial page faults.
    for _ in range(EAGER_CALL_COUNT + 1 if device.type == "cuda" else 1):
        workload()
    samples = sample_round()
    latency_us = float(np.quantile(samples, LATENCY_QUANTILE))
    # Contention can only increase a timing, so repeat the measurement if it could explain a result above the budget.
    for _ in range(MAX_ROUND_COUNT - 1):
        if budget_us is None or not budget_us < latency_us < MAX_SLOWDOWN_FACTOR * budget_us:
            break
        round_samples = sample_round()
        latency_us = min(latency_us, float(np.quantile(round_samples, LATENCY_QUANTILE)))
        samples += round_samples
    return Latency(latency_us, float(np.ptp(np.quantile(samples, [0.25, 0.75]))))


def measure_batch_latency(scorer: Scorer, jets: Jets, budget_us: float | None = None) -> Latency:
    """Measure a trial's `latency_us` by calling `scorer` on one fixed batch of `jets`.

    The measurement uses one thread, so it is independent of the run's core allocation. The batch has
    `PAPER_BATCH_SIZE` jets: in a smaller batch, Python overhead would be a third of a small model's latency. See
    `measure_latency` for `budget_us`.
    """
    device, thread_count = scorer.model.device, torch.get_num_threads()
    batch = repeat_jets(jets, PAPER_BATCH_SIZE)
    torch.set_num_threads(1)
    try:
        return measure_latency(lambda: scorer.score_on_device(batch), len(batch), device, budget_us)
    finally:
        torch.set_num_threads(thread_count)


def measure_paper_latency(scorer: Scorer, jets: Jets) -> tuple[float, float]:
    """Time `scorer` on `jets` with the paper's protocol, and return the mean µs per jet and its standard error."""
    batch = repeat_jets(jets, PAPER_BATCH_SIZE)
    durations = [
        _measure_seconds(lambda: scorer.score_on_device(batch), scorer.model.device, time.perf_counter)
        for _ in range(PAPER_WARMUP_BATCH_COUNT + PAPER_TIMED_BATCH_COUNT)
    ]
    latencies_us = 1e6 * np.array(durations[PAPER_WARMUP_BATCH_COUNT:]) / PAPER_BATCH_SIZE
    return float(latencies_us.mean()), float(latencies_us.std(ddof=1) / np.sqrt(PAPER_TIMED_BATCH_COUNT))
