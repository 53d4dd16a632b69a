"""A whole search against the same trials run as Ray's documentation recommends, on the dense cropped ECT.

    python -m benchmarks.documented_search DATA DIRECTORY [--trials 16] [--max-epochs 6] [--seed 0]

The baseline is a Tune function that builds a TorchTrainer for each trial. It gets the parameters and epoch count of
each of the search's trials, the same concurrency, precision and allocator settings, and precomputed features. Its time
excludes imports, and it does no tracking, latency measurement, test scoring or report. The two run in alternating time
slices. The search stays a few trials ahead, since the baseline repeats its finished trials.
"""

import argparse
import multiprocessing
import subprocess
import uuid
from pathlib import Path

import numpy as np
import psutil
import ray
import torch
from ray import train, tune
from ray.train.torch import TorchConfig, TorchTrainer
from ray.tune.integration.ray_train import TuneReportCallback
from torch.nn import functional

from benchmarks.time_slicing import TimeSlicedProcess
from ectsearch.data.dataset import DataSet
from ectsearch.data.schema import LABEL
from ectsearch.device import hardware
from ectsearch.device.process import retain_freed_memory
from ectsearch.execution.ray.runtime import plan_allocation, start_ray
from ectsearch.models.tagger import Tagger
from ectsearch.options import ResourceRequest
from ectsearch.runs.run import Run
from ectsearch.search.settings import build_trial_config
from support.commands import COMMAND, get_environment
from support.dense import DenseECT, build_dense_inputs

INPUT_NAMES = ("tracks", "points", "mask", "jets")
# With this ratio of durations, the search and the baseline finish trials at about the same rate.
SEARCH_SLICE_SECONDS, BASELINE_SLICE_SECONDS = 3, 15
FIRST_SLICE_SECONDS = 25  # Ray times out if it is suspended while it starts
STARTED_SUFFIX = ".started"
SETUP_TIMEOUT_SECONDS = 600


def iter_dense_splits(dataset, model_config):
    tagger, splits = Tagger(model_config), {split: dataset.read_sample(split, 10**9) for split in ("train", "valid")}
    tagger.features.fit(splits["train"])
    for split, jets in splits.items():
        inputs = build_dense_inputs(tagger, jets, int(jets.track_counts.max()))
        columns = {name: values.numpy() for name, values in zip(INPUT_NAMES, inputs, strict=True)}
        yield split, columns | {LABEL: jets.jet[LABEL].astype(np.int64)}


def train_dense_model(config):
    trial_config = config["trial_config"]
    retain_freed_memory()
    model = train.torch.prepare_model(DenseECT(Tagger(trial_config.model), exclude_padding=False))
    optimizer = torch.optim.Adam(model.parameters(), trial_config.train.lr, fused=True)

    def compute_loss(batch):
        length = max(2, int(batch["mask"].sum(1).max()))
        with hardware.autocast(trial_config.train.precision, torch.device("cpu")):
            logits = model(*(batch[name][:, :length] for name in INPUT_NAMES[:3]), batch["jets"])
        return functional.cross_entropy(logits.float(), batch[LABEL])

    batch_size = trial_config.train.batch_size
    for _ in range(config["epoch_count"]):
        model.train()
        for batch in train.get_dataset_shard("train").iter_torch_batches(
            batch_size=batch_size, drop_last=True, local_shuffle_buffer_size=20 * batch_size
        ):
            optimizer.zero_grad()
            compute_loss(batch).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            losses = list(map(compute_loss, train.get_dataset_shard("valid").iter_torch_batches(batch_size=batch_size)))
        train.report({"loss": float(np.mean(losses))})


def run_baseline_trial(config, run, directory, datasets, thread_count, scratch_directory):
    (directory / f"{config['id']}{STARTED_SUFFIX}").touch()
    trial = run.read_trials()[config["id"]]
    assert trial.is_selectable, f"{trial.name} is {trial.state}"
    trial_config = build_trial_config(run.config, trial.params, trial.seed)
    TorchTrainer(
        train_dense_model,
        train_loop_config={"trial_config": trial_config, "epoch_count": trial.epoch_count},
        torch_config=TorchConfig(backend="gloo"),
        scaling_config=train.ScalingConfig(num_workers=1, resources_per_worker={"CPU": thread_count}),
        run_config=train.RunConfig(uuid.uuid4().hex, str(scratch_directory), callbacks=[TuneReportCallback()]),
        datasets=datasets,
    ).fit()


def run_baseline(data_path, run, trial_count, directory, ready_event):
    splits = dict(iter_dense_splits(DataSet.open(data_path), build_trial_config(run.config, {}, 0).model))
    ready_event.set()
    log_path = directory / "baseline.log"
    with start_ray(ResourceRequest(), trial_count, log_path, fork_workers=False) as (allocation, scratch_directory):
        build_block = ray.data.block.BlockAccessor.batch_to_arrow_block
        datasets = {split: ray.data.from_arrow(build_block(columns)).materialize() for split, columns in splits.items()}
        trainable = tune.with_parameters(
            run_baseline_trial,
            run=run,
            directory=directory,
            datasets=datasets,
            thread_count=allocation.thread_count,
            scratch_directory=scratch_directory,
        )
        results = tune.Tuner(
            tune.with_resources(trainable, {"cpu": 0.01}),
            param_space={"id": tune.grid_search(list(range(trial_count)))},
            tune_config=tune.TuneConfig(max_concurrent_trials=allocation.concurrent_trial_count),
            run_config=tune.RunConfig(storage_path=str(scratch_directory), verbose=0),
        ).fit()
        assert not results.errors, results.errors
        expected_epoch_counts = [trial.epoch_count for trial in run.read_trials()]
        assert [result.metrics["training_iteration"] for result in results] == expected_epoch_counts


def count_available_trials(run, directory):
    """Return the number of consecutive finished trials of `run` that the baseline in `directory` has not started."""
    finished_ids = {trial.id for trial in run.read_trials() if trial.is_selectable}
    first_unfinished_id = min(set(range(len(finished_ids) + 1)) - finished_ids)
    return first_unfinished_id - len(list(directory.glob(f"*{STARTED_SUFFIX}")))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--trials", type=int, default=16)
    parser.add_argument("--max-epochs", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    directory = options.directory.resolve()
    directory.mkdir(parents=True)
    # The baseline may start this many trials in one time slice.
    concurrent_trial_count = plan_allocation(ResourceRequest(), options.trials).concurrent_trial_count
    arguments = ["tune", "ect", "--recipe", "paper", "--data", options.data, "--out", directory / "search"]
    arguments += ["--trials", options.trials, "--max-epochs", options.max_epochs, "--seed", options.seed]
    search_process = psutil.Popen([*COMMAND, *map(str, arguments)], env=get_environment(), stdout=subprocess.DEVNULL)
    with TimeSlicedProcess(search_process) as search:
        search.run_time_slice(FIRST_SLICE_SECONDS)
        run = Run.open(directory / "search")

        def advance_search():
            while not search.has_exited and count_available_trials(run, directory) <= concurrent_trial_count:
                search.run_time_slice(SEARCH_SLICE_SECONDS)

        advance_search()
        context = multiprocessing.get_context("fork")
        ready_event = context.Event()
        process = context.Process(target=run_baseline, args=(options.data, run, options.trials, directory, ready_event))
        process.start()
        assert ready_event.wait(SETUP_TIMEOUT_SECONDS)
        with TimeSlicedProcess(psutil.Process(process.pid)) as baseline:
            baseline.run_time_slice(FIRST_SLICE_SECONDS)
            while not (search.has_exited and baseline.has_exited):
                search.run_time_slice(SEARCH_SLICE_SECONDS)
                advance_search()
                baseline.run_time_slice(BASELINE_SLICE_SECONDS)
    print(f"{options.trials} trials and {sum(trial.epoch_count for trial in run.read_trials())} epochs")
    speedup = baseline.elapsed_seconds / search.elapsed_seconds
    print(f"ectsearch {search.elapsed_seconds:.0f} s, baseline {baseline.elapsed_seconds:.0f} s: {speedup:.2f}x")


if __name__ == "__main__":
    main()
