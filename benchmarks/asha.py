"""The epochs that the default sampler and ASHA need to match an unpruned random search, on replayed learning curves.

`python -m benchmarks.asha record CURVES.jsonl` trains every configuration of a grid to the epoch limit, and can be
resumed. `python -m benchmarks.asha replay CURVES.jsonl` runs ectsearch's sampler, journal and pruner on those curves.
For each seed, the target is the best AUC of a random search of `--trials` trials.
"""

import argparse
import itertools
import json
import math
import random
import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.ablation import train_model
from ectsearch.data.dataset import DataSet
from ectsearch.device.process import retain_freed_memory
from ectsearch.options import TuneOptions
from ectsearch.runs.directory import acquire_run
from ectsearch.search.config import DEFAULT_SEARCH_EPOCH_COUNT, build_search_config
from ectsearch.search.journal import Journal
from ectsearch.search.pruners import AshaPruner
from ectsearch.search.samplers import SearchSampler

GRID = {"k": [4, 14], "depth": [1, 2, 4], "lr": [1e-3, 3e-3, 8e-3, 2e-2], "width": [16, 24, 32, 48]}


def read_curves(path):
    """Return the learning curves recorded in `path`, keyed by their `GRID` values."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {tuple(values): curve for values, curve in map(json.loads, lines)}


def record_curves(path, dataset, seed):
    """Train each `GRID` configuration that `path` lacks on `dataset` with `seed`, and append its curve."""
    retain_freed_memory()
    for values in set(itertools.product(*GRID.values())) - set(read_curves(path)):
        trainer = train_model(dataset, dict(zip(GRID, values, strict=True)), DEFAULT_SEARCH_EPOCH_COUNT, seed=seed)
        with path.open("a") as file:
            print(json.dumps([values, trainer.history]), file=file)


def iter_search_aucs(curves, config, dataset):
    """Yield the validation AUC of each epoch that the search `config` on `dataset` replays from `curves`."""
    with tempfile.TemporaryDirectory() as directory, acquire_run(Path(directory), config, dataset) as run:
        journal, sampler = Journal(run, "trials"), SearchSampler(config, len(curves))
        pruner = AshaPruner(config.max_epochs)
        while trial := sampler(journal):
            journal.record_cost(trial, {"latency_us": 1.0})
            for metrics in curves[tuple(trial.params.values())]:
                journal.record_epoch(trial, metrics)
                yield metrics["auc"]
                if pruner.get_prune_reason(trial, journal.trials):
                    break
            journal.finish_trial(trial, "complete" if trial.epoch_count == config.max_epochs else "pruned")


def replay_searches(path, dataset, trial_counts, seed_count):
    """Replay `seed_count` searches on `dataset` from `path`, against random searches of each of `trial_counts`."""
    curves = read_curves(path)
    config = replace(build_search_config("tune", TuneOptions("ect"), dataset), space=GRID)
    required_epochs = {trial_count: [] for trial_count in trial_counts}
    for seed in range(seed_count):
        random_keys = random.Random(seed).sample(sorted(curves), max(trial_counts))
        random_aucs = [max(metrics["auc"] for metrics in curves[key]) for key in random_keys]
        search_aucs = []
        for auc in iter_search_aucs(curves, replace(config, seed=seed), dataset):
            search_aucs.append(auc)
            if auc >= max(random_aucs):
                break
        for trial_count in trial_counts:
            matching_epochs = (
                epoch for epoch, auc in enumerate(search_aucs, 1) if auc >= max(random_aucs[:trial_count])
            )
            required_epochs[trial_count].append(next(matching_epochs, math.inf))
    for trial_count, epoch_counts in required_epochs.items():
        random_count, median_count = trial_count * config.max_epochs, statistics.median(epoch_counts)
        print(
            f"{trial_count} random trials: {random_count} epochs; ectsearch {median_count:g} "
            f"({median_count / random_count:.0%}), unmatched for {epoch_counts.count(math.inf)} seeds"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["record", "replay"])
    parser.add_argument("curves", type=Path)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--trials", type=int, nargs="+", default=[16, 32, 64])
    parser.add_argument("--seed", type=int, default=0, help="the seed of the recorded trainings")
    parser.add_argument("--seeds", type=int, default=40, help="the number of replayed searches")
    options = parser.parse_args()
    if options.action == "record":
        record_curves(options.curves, DataSet.open(options.data), options.seed)
    else:
        replay_searches(options.curves, DataSet.open(options.data), options.trials, options.seeds)


if __name__ == "__main__":
    main()
