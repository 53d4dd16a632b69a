"""Measures the effect of other processes on training throughput and on `latency_us`. Run it on an idle machine.

python -m benchmarks.load threads [--spin-counts 0 1000 300000]
python -m benchmarks.load latency DIRECTORY [--data DATA]
"""

import argparse
import os
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context
from pathlib import Path

from ectsearch.device.process import SPIN_COUNT
from ectsearch.environment import set_environment

ROUND_COUNT, ROUND_SECONDS = 4, 0.5


@contextmanager
def run_busy_processes(process_count):
    with ExitStack() as stack:
        for _ in range(process_count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            stack.callback(process.kill)
        yield


def print_training_rates():
    # Imported here, because OpenMP reads GOMP_SPINCOUNT when torch loads.
    import numpy as np
    import torch

    from ectsearch.data.dataset import DataSet
    from ectsearch.device.process import retain_freed_memory
    from ectsearch.execution.resources import count_available_cores
    from ectsearch.training.bench import build_from_recipe, build_workloads

    retain_freed_memory()
    jets, generator = DataSet.open().read_sample("train", 8192), np.random.default_rng(0)
    tagger, config = build_from_recipe("ect", "best", jets, torch.device("cpu"))
    train_step = build_workloads(tagger, config, jets)[0]

    def measure_rate(thread_count):
        torch.set_num_threads(thread_count)
        start_time, jet_count = time.perf_counter(), 0
        while (seconds := time.perf_counter() - start_time) < ROUND_SECONDS:
            train_step(generator.integers(len(jets), size=config.batch_size))
            jet_count += config.batch_size
        return jet_count / seconds

    core_count = count_available_cores()
    measure_rate(core_count)
    for busy_count in (0, 1):
        with run_busy_processes(busy_count):
            rates = [[measure_rate(1), measure_rate(core_count)] for _ in range(ROUND_COUNT)]
        serial_rate, parallel_rate = np.mean(rates, axis=0)
        print(
            f"GOMP_SPINCOUNT={os.environ['GOMP_SPINCOUNT']}, {busy_count} busy: {serial_rate:,.0f} jets/s on 1 "
            f"thread, {parallel_rate:,.0f} on {core_count} ({parallel_rate / serial_rate:.2f}x)",
            flush=True,
        )


def compare_spin_counts(spin_counts):
    for spin_count in spin_counts:
        with set_environment({"GOMP_SPINCOUNT": str(spin_count)}):
            process = get_context("spawn").Process(target=print_training_rates)
            process.start()
            process.join()


def compare_latencies(directory, data_path):
    from ectsearch.models.registry import get_model_spec
    from ectsearch.runs.run import Run

    latencies = defaultdict(dict)
    for index, busy_count in enumerate((0, 0, 2)):
        output_directory = directory / f"search-{index}"
        command = [sys.executable, "-m", "ectsearch", "tune", "ect", "--trials", "3", "--max-epochs", "1"]
        command += ["--out", output_directory, *(["--data", data_path] if data_path else [])]
        with run_busy_processes(busy_count):
            subprocess.run(command, check=True, capture_output=True)
        for trial in Run.open(output_directory).read_trials():
            latencies[str(get_model_spec("ect").get_architecture(trial.params))][index] = trial.cost["latency_us"]
    print("latency_us in three searches, the last with two busy processes:")
    for architecture, by_search in latencies.items():
        values = list(by_search.values())
        print(*(f"{value:7.1f}" for value in values), f" {max(values) / min(values):.2f}x ", architecture)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    # 300,000 is OpenMP's default.
    commands.add_parser("threads").add_argument("--spin-counts", nargs="+", type=int, default=[SPIN_COUNT, 300_000])
    latency_parser = commands.add_parser("latency")
    latency_parser.add_argument("directory", type=Path)
    latency_parser.add_argument("--data", type=Path)
    options = parser.parse_args()
    if options.command == "threads":
        compare_spin_counts(options.spin_counts)
    else:
        compare_latencies(options.directory, options.data)


if __name__ == "__main__":
    main()
