"""`ectsearch train` against the bare step of `ectsearch bench`, on a CPU: `python -m benchmarks.overhead DATA RUN`.

Timing drift on a shared machine exceeds the overhead, so the two run in alternating time slices: the command and all
of Ray's processes are suspended while the bare step runs. An epoch must last several slices.
"""

import argparse
import os
import subprocess
import sys
import time
from itertools import takewhile
from pathlib import Path

import numpy as np
import psutil
import torch

from benchmarks.time_slicing import suspend_process_tree
from ectsearch.data.dataset import DataSet
from ectsearch.device.process import retain_freed_memory
from ectsearch.execution.resources import count_available_cores
from ectsearch.runs.run import Run
from ectsearch.training.bench import POOL_JET_COUNT, build_from_recipe, build_workloads

SLICE_SECONDS = 3.0
MAX_TIMESTAMP_DELAY_SECONDS = 0.3  # after the end of an epoch


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path, help="a new directory")
    parser.add_argument("--model", default="ect")
    parser.add_argument("--recipe", default="paper")
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(count_available_cores())
    retain_freed_memory()
    dataset, generator = DataSet.open(options.data), np.random.default_rng(0)
    jets = dataset.read_sample("train", POOL_JET_COUNT)
    run_step, _ = build_workloads(*build_from_recipe(options.model, options.recipe, jets, torch.device("cpu")), jets)
    for indices in generator.integers(len(jets), size=(20, options.batch_size)):
        run_step(indices)

    arguments = ["train", options.model, "--recipe", options.recipe, "--set", f"batch_size={options.batch_size}"]
    arguments += ["--max-epochs", str(options.epochs), "--data", options.data, "--out", options.run]
    command = psutil.Popen(
        [sys.executable, "-m", "ectsearch", *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    startup_lines = list(takewhile(lambda line: "begins" not in line, command.stderr))
    assert (options.run / "trials").exists(), "".join(startup_lines)
    run, time_slices = Run.open(options.run), []
    while (trial := run.read_trials()[0]).state == "running":
        assert command.poll() is None, command.stderr.read()
        time.sleep(SLICE_SECONDS)
        with suspend_process_tree(command):
            start_time, step_count = time.time(), 0
            while time.time() < start_time + SLICE_SECONDS:
                run_step(generator.integers(len(jets), size=options.batch_size))
                step_count += 1
            time_slices.append((start_time, time.time(), step_count * options.batch_size))
    command.communicate()

    start_times, end_times, bare_jet_counts = np.transpose(time_slices)
    epoch_jet_count = sum(dataset.get_flavour_counts("train").values()) // options.batch_size * options.batch_size
    for epoch, metrics in enumerate(trial.history, 1):
        if any(0 <= metrics["time"] - end_time < MAX_TIMESTAMP_DELAY_SECONDS for end_time in end_times):
            print(f"epoch {epoch}: skipped, since a time slice may lie between its end and its timestamp")
            continue
        epoch_start, seconds = metrics["time"] - metrics["step_seconds"], epoch_jet_count / metrics["train_jets_per_s"]
        overlaps = np.diff(np.clip([start_times, end_times], epoch_start, epoch_start + seconds), axis=0)[0]
        train_throughput = epoch_jet_count / (seconds - overlaps.sum())
        bare_throughput = np.average(bare_jet_counts / (end_times - start_times), 0, overlaps)
        print(
            f"epoch {epoch}: bare step {bare_throughput:,.0f} jets/s, "
            f"train {train_throughput:,.0f} ({train_throughput / bare_throughput:.1%})"
        )


if __name__ == "__main__":
    main()
