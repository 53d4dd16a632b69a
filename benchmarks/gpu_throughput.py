"""The timed jobs of `benchmarks.gpu`. Each `prepare_*` function warms up, and returns a function measuring jets/s."""

import statistics
import time
from functools import partial

import numpy as np
import torch

from benchmarks import models
from ectsearch.data.jets import Jets
from ectsearch.device.graphs import EAGER_CALL_COUNT
from ectsearch.device.streams import synchronize_stream
from ectsearch.evaluation.scoring import Scorer
from ectsearch.training.bench import POOL_JET_COUNT, build_from_recipe, measure_throughputs
from support.gpu_checks import assert_no_fallback, build_trainer, finish_training, run_in_threads

REPEAT_COUNT = 3
BASELINE_TRAINING_BATCH_SIZE, BASELINE_SCORING_BATCH_SIZE = 1024, 8192
SEARCH_EPOCH_COUNT = 6


def measure_throughput(function, jet_count):
    """Return the median jets/s of `function`, which must process `jet_count` jets and then synchronize its stream."""
    throughputs = []
    for _ in range(REPEAT_COUNT):
        start_time = time.perf_counter()
        function()
        throughputs.append(jet_count / (time.perf_counter() - start_time))
    return statistics.median(throughputs)


def train_epoch(trainer):
    """Run one epoch of `trainer` without validation, and wait for it to complete."""
    for _ in trainer.epoch_runner.train_epoch(0, np.random.default_rng(0)):
        pass
    synchronize_stream(trainer.model.device)


def prepare_training(dataset, device, model, recipe, is_compiled, **overrides):
    """Prepare to time the training epochs of `model`."""
    trainer = build_trainer(dataset, device, model, recipe, **overrides)
    trainer.epoch_runner.stepper.compiler.is_enabled = is_compiled
    for _ in range(EAGER_CALL_COUNT + 1):  # until rare shapes are captured too
        train_epoch(trainer)
    assert_no_fallback(trainer.epoch_runner.stepper, is_compiled)
    return lambda: {"training": measure_throughput(partial(train_epoch, trainer), trainer.epoch_runner.jet_count)}


def prepare_scoring(dataset, device, model, recipe):
    """Prepare to time scoring from host arrays to host probabilities, as in `predict --precision auto`."""
    jets = Jets.concatenate(list(dataset.iter_chunks("train")))
    tagger, _ = build_from_recipe(model, recipe, jets.slice(0, POOL_JET_COUNT), device)
    scorer = Scorer(tagger, "auto", cuda_graphs=True)
    for _ in range(EAGER_CALL_COUNT + 1):
        scorer(jets)
    return lambda: {"scoring": measure_throughput(partial(scorer, jets), len(jets))}


def prepare_baseline(dataset, device, baseline_name, is_compiled):
    """Prepare to time a padded model of the paper's size, with its features already on `device`."""
    jets = dataset.read_sample("train", POOL_JET_COUNT)
    model, build_baseline, min_length = models.BASELINES[baseline_name]
    tagger, _ = build_from_recipe(model, "paper", jets, device)
    baseline = torch.compile(build_baseline(tagger), dynamic=False) if is_compiled else build_baseline(tagger)
    min_length = max(min_length, min(models.MAX_TRACK_COUNT, jets.track_counts.max())) if is_compiled else min_length
    train_batch, score_batch = models.build_padded_workloads(baseline, tagger, jets, min_length, "auto")
    phases = {"training": (train_batch, BASELINE_TRAINING_BATCH_SIZE)}
    if not is_compiled:
        phases["scoring"] = score_batch, BASELINE_SCORING_BATCH_SIZE

    def measure_phases(seconds):
        return {
            phase: measure_throughputs({phase: workload}, len(jets), batch_size, seconds, device)[phase]
            for phase, (workload, batch_size) in phases.items()
        }

    measure_phases(0)
    return partial(measure_phases, 1)


def prepare_concurrent_trials(dataset, device, trial_counts):
    """Prepare to time concurrent default ECT trials: steps only, and full trials with setup, capture and validation."""
    trainers = [build_trainer(dataset, device, seed=seed) for seed in range(max(trial_counts))]
    for _ in range(EAGER_CALL_COUNT + 1):
        run_in_threads([partial(train_epoch, trainer) for trainer in trainers], device)
    jet_count = trainers[0].epoch_runner.jet_count

    def run_trial(seed):
        finish_training(build_trainer(dataset, device, epoch_count=SEARCH_EPOCH_COUNT, seed=seed))

    def measure_trials():
        throughputs = {}
        for trial_count in trial_counts:
            epoch_functions = [partial(train_epoch, trainer) for trainer in trainers[:trial_count]]
            run_epochs = partial(run_in_threads, epoch_functions, device)
            throughputs[f"steps (x{trial_count})"] = measure_throughput(run_epochs, trial_count * jet_count)
        for trial_count in (min(trial_counts), max(trial_counts)):
            start_time = time.perf_counter()
            run_in_threads([partial(run_trial, seed) for seed in range(trial_count)], device)
            seconds = time.perf_counter() - start_time
            throughputs[f"full trials (x{trial_count})"] = trial_count * SEARCH_EPOCH_COUNT * jet_count / seconds
        return throughputs

    return measure_trials
