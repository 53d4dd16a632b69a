"""The slot utilisation of an uninterrupted search, from its trials: `python -m benchmarks.search RUN`."""

import sys
from pathlib import Path

import numpy as np

from ectsearch.runs.run import Run


def main(run_path):
    trials = [trial for trial in Run.open(Path(run_path)).read_trials() if trial.history]
    intervals = sorted(
        (trial.history[0]["time"] - trial.history[0]["step_seconds"], trial.history[-1]["time"]) for trial in trials
    )
    # Each trial is attributed to the slot that has been free the longest, or else to a new slot.
    slot_end_times, gaps = [], []
    for start_time, end_time in intervals:
        if slot_end_times and (free_time := min(slot_end_times)) <= start_time:
            gaps.append(start_time - free_time)
            slot_end_times.remove(free_time)
        slot_end_times.append(end_time)
    step_seconds = sum(metrics["step_seconds"] for trial in trials for metrics in trial.history)
    total_seconds = len(slot_end_times) * (max(slot_end_times) - intervals[0][0])
    epoch_count = sum(trial.epoch_count for trial in trials)
    print(f"{len(trials)} trials and {epoch_count} epochs in {len(slot_end_times)} slot(s)")
    print(f"gap between trials: median {np.median(gaps):.2f} s, maximum {max(gaps):.2f} s")
    print(f"training and validation: {step_seconds / total_seconds:.1%} of the time from the first step to the last")


if __name__ == "__main__":
    main(*sys.argv[1:])
