"""Throughput and peak memory of `train` and `predict` at two input sizes.

    python -m benchmarks.commands FILE DIRECTORY

FILE contains labelled jets, and DIRECTORY must be new. The large input is ten copies of the jets, each rotated in φ.
Throughputs exclude start-up: `predict` subtracts a run on 100 jets, and `train` reports the epoch's throughput.
"""

import argparse
import contextlib
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq

from ectsearch.data.jets import Jets
from ectsearch.ingest.prepare import prepare
from ectsearch.runs.run import Run


def measure_command(*arguments):
    """Run ectsearch with `arguments`, and return the seconds and its processes' peak proportional set size in MB."""
    start_time, peak_bytes = time.perf_counter(), 0
    command = psutil.Popen([sys.executable, "-m", "ectsearch", *map(str, arguments)], stdout=subprocess.DEVNULL)
    while True:
        with contextlib.suppress(psutil.Error):
            processes = [command, *command.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(process.memory_full_info().pss for process in processes))
        with contextlib.suppress(psutil.TimeoutExpired):
            # Reading the memory of all of Ray's processes is slow enough to disturb a training.
            assert command.wait(timeout=3 if arguments[0] == "train" else 0.3) == 0
            return time.perf_counter() - start_time, peak_bytes / 1e6


def rotate_jets(jets, angle):
    """Return `jets` rotated in φ by `angle` radians."""

    def rotate_phi(phi):
        return ((phi + angle + np.pi) % (2 * np.pi) - np.pi).astype(np.float32)

    jet_columns = jets.jet | {"jet_phi": rotate_phi(jets.jet["jet_phi"])}
    return Jets(jets.track_counts, jet_columns, jets.track | {"track_phi": rotate_phi(jets.track["track_phi"])})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--train", default="--stream", help="options for `ectsearch train ect`")
    options = parser.parse_args()
    directory, source = options.directory, prepare([options.file], options.directory / "source")
    jets = source.read_sample("train", 10**9)
    held_out_files = {split: [source.path / source.splits[split][0].file_name] for split in ("valid", "test")}
    small_input_path = directory / "small.parquet"
    pq.write_table(jets.slice(0, 100).to_arrow(), small_input_path)
    for copy_count in options.copies:
        input_path, jet_count = directory / f"{copy_count}.parquet", copy_count * len(jets)
        data_path, run_path = directory / f"data{copy_count}", directory / f"run{copy_count}"
        with pq.ParquetWriter(input_path, jets.to_arrow().schema) as writer:
            for copy_index in range(copy_count):
                writer.write_table(rotate_jets(jets, 0.1 * (copy_index + 1)).to_arrow())
        prepare([input_path], data_path, **held_out_files)
        train_arguments = ["--data", data_path, "--out", run_path, "--max-epochs", 1, *options.train.split()]
        _, megabytes = measure_command("train", "ect", *train_arguments)
        throughput = Run.open(run_path).winner().history[0]["train_jets_per_s"]
        print(f"{jet_count:,} jets: train {throughput:,.0f} jets/s, {megabytes:,.0f} MB", end="; ")
        startup_seconds, _ = measure_command("predict", run_path, small_input_path, "--out", run_path / "small.parquet")
        seconds, megabytes = measure_command("predict", run_path, input_path, "--out", run_path / "scores.parquet")
        throughput = jet_count / (seconds - startup_seconds)
        print(f"predict {throughput:,.0f} jets/s after {startup_seconds:.1f} s, {megabytes:,.0f} MB", flush=True)


if __name__ == "__main__":
    main()
