"""The time per trial and the driver's memory over a long search of a tiny model.

python -m benchmarks.long_search DIRECTORY [--trials 500]
"""

import argparse
import os
import statistics
import time
from itertools import pairwise
from pathlib import Path

import psutil

from ectsearch import api
from support.commands import get_environment
from support.tiny_search import build_tiny_search_command

BLOCK_COUNT = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--trials", type=int, default=500)
    options = parser.parse_args()
    directory, driver, samples = options.directory.resolve(), psutil.Process(), []
    build_tiny_search_command(directory, jet_counts=(200, 100, 100))
    os.environ["PYTHONPATH"] = get_environment()["PYTHONPATH"]

    def record_sample(trial):
        if trial.state != "running":
            samples.append((time.perf_counter(), time.process_time(), driver.memory_info().rss / 1e6))

    api.tune(
        "examples.deep_sets:DeepSets",
        directory / "data",
        directory / "runs/search",
        space=directory / "space.yaml",
        settings={"batch_size": 200, "optimizer": "adam", "vertices": "none", "vertex_loss": 0},
        trials=options.trials,
        max_epochs=1,
        concurrent=1,
        observe=record_sample,
    )
    print("trials    ms per trial (median)         driver CPU ms         driver MB at the end")
    block_size = len(samples) // BLOCK_COUNT
    for start in range(0, block_size * BLOCK_COUNT, block_size):
        block = samples[start : start + block_size]
        wall_ms, cpu_ms = (
            1e3 * statistics.median(later[clock] - earlier[clock] for earlier, later in pairwise(block))
            for clock in (0, 1)
        )
        print(f"{start + 1:>4}-{start + block_size:<4} {wall_ms:>20.0f} {cpu_ms:>21.0f} {block[-1][2]:>28.1f}")


if __name__ == "__main__":
    main()
