"""Training and inference throughput on random batches, including batch construction."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import torch

from ectsearch.batching.capacity import ShapePlanner
from ectsearch.batching.store import JetStore
from ectsearch.data.dataset import DataSet
from ectsearch.data.jets import Jets
from ectsearch.data.schema import LABEL, PAPER_SCHEMA, Schema
from ectsearch.data.tasks import list_tasks
from ectsearch.device.hardware import choose_precision, describe_device, get_default_device
from ectsearch.device.random_state import use_seed
from ectsearch.evaluation.scoring import Scorer
from ectsearch.models.config import ModelConfig
from ectsearch.models.packed import select_constituents
from ectsearch.models.registry import BUILTIN_MODELS
from ectsearch.models.tagger import Tagger
from ectsearch.training.augment import MIRROR_COLUMN_GROUPS
from ectsearch.training.config import TrainConfig
from ectsearch.training.device_step import DeviceStepper
from ectsearch.training.loss import SPECTRUM_WEIGHT, TARGET, WEIGHT
from ectsearch.training.recipes import build_configs, get_supported_settings
from ectsearch.training.step import Stepper

POOL_JET_COUNT = 32_768
MIN_ROUND_COUNT = 3

Workload = Callable[[np.ndarray], object]  # processes the jets at the given indices into the pool


@dataclass(frozen=True)
class ModelThroughput:
    """The throughput of one model and recipe. The field names are keys in the output of `bench --json`.

    Attributes:
        model: The model name.
        recipe: The recipe name.
        parameters: The parameter count.
        training: The training throughput, in jets per second.
        inference: The inference throughput, in jets per second.
    """

    model: str
    recipe: str
    parameters: int
    training: float
    inference: float


def measure_throughputs[Key: Hashable](
    workloads: Mapping[Key, Workload], pool_size: int, batch_size: int, seconds: float, device: torch.device
) -> dict[Key, float]:
    """Time workloads in interleaved rounds on the same random batches, so that background load affects all equally.

    Args:
        workloads: The functions to time.
        pool_size: The number of jets from which batches are drawn.
        batch_size: Jets per batch.
        seconds: The measurement time per workload. At least `MIN_ROUND_COUNT` rounds run, after one warm-up round.
        device: The device that the workloads use.

    Returns:
        The median throughput of each workload, in jets per second.
    """
    rng = np.random.default_rng(0)
    # A GPU needs several batches per round, because the host builds each batch while the GPU processes the previous.
    batches_per_round = 20 if device.type == "cuda" else 1

    def run_round() -> dict[Key, float]:
        batches, throughputs = rng.integers(pool_size, size=(batches_per_round, batch_size)), {}
        for key, workload in workloads.items():
            start_time = time.perf_counter()
            for jet_indices in batches:
                workload(jet_indices)
            if device.type == "cuda":
                torch.cuda.synchronize()
            throughputs[key] = batches.size / (time.perf_counter() - start_time)
        return throughputs

    run_round()
    deadline, rounds = time.perf_counter() + seconds * len(workloads), list[dict[Key, float]]()
    while len(rounds) < MIN_ROUND_COUNT or time.perf_counter() < deadline:
        rounds.append(run_round())
    return {key: statistics.median(throughputs[key] for throughputs in rounds) for key in workloads}


def get_recipe_configs(
    model: str,
    recipe: str,
    columns: Sequence[str],
    schema: Schema = PAPER_SCHEMA,
    task: str | None = None,
    **overrides: Any,
) -> tuple[ModelConfig, TrainConfig]:
    """Return the configs of `model` and `recipe` for data with `columns` and `schema`, with `overrides` applied.

    `task` defaults to the classification of all classes, or to the first regression if there is only one class.
    """
    task = task or next(iter(list_tasks(schema)))
    settings = get_supported_settings(recipe, model, task, columns, schema, [overrides])
    return build_configs(model, settings | overrides, task, schema)


def build_from_recipe(
    model: str, recipe: str, jets: Jets, device: torch.device, **options: Any
) -> tuple[Tagger, TrainConfig]:
    """Build `model` on `device` from `recipe`, with seed 0 and a normalization fitted to `jets`.

    `options` are passed to `get_recipe_configs`.
    """
    model_config, train_config = get_recipe_configs(model, recipe, jets.columns, **options)
    with use_seed(0):
        tagger = Tagger(model_config)
    tagger.features.fit(jets)
    tagger.fit_targets(jets)
    return tagger.to(device), train_config


def build_training_pool(jets: Jets, config: ModelConfig) -> Jets:
    """Return the constituents and columns of `jets` that `config` trains on, with valid targets and weights of 1."""
    jets = select_constituents(jets.select_columns([*config.columns, *config.target_columns, LABEL]), config)
    weights = dict.fromkeys((WEIGHT, SPECTRUM_WEIGHT), np.ones(len(jets), np.float32))
    return replace(jets, jet=jets.jet | weights | {TARGET: jets.jet[LABEL].astype(np.int64) % config.classes})


def build_workloads(tagger: Tagger, config: TrainConfig, jets: Jets) -> tuple[Workload, Workload]:
    """Return the uncompiled step of `train` and scoring pass of `predict`, for `tagger` and `config` on `jets`."""
    jets, scorer = build_training_pool(jets, tagger.config), Scorer(tagger, config.precision, config.cuda_graphs)

    def score_batch(jet_indices: np.ndarray) -> torch.Tensor:
        return scorer.score_on_device(jets.take(jet_indices))

    if tagger.device.type == "cpu":
        stepper = Stepper(tagger, config)
        return lambda jet_indices: stepper(jets.take(jet_indices), config.lr), score_batch
    store, lrs = JetStore.from_jets(jets, tagger.device), np.array([config.lr])

    @cache
    def get_stepper(batch_size: int) -> DeviceStepper:
        planner = ShapePlanner(jets.track_counts, batch_size, tagger.config)
        return DeviceStepper(tagger, config, store, planner)

    def train_batch(jet_indices: np.ndarray) -> None:
        mirror_signs = np.ones((1, len(MIRROR_COLUMN_GROUPS), len(jet_indices)), np.int8)
        get_stepper(len(jet_indices)).run_steps(jet_indices[None], mirror_signs, lrs)

    return train_batch, score_batch


def benchmark_models(dataset: DataSet, batch_size: int | None, seconds: float) -> tuple[str, list[ModelThroughput]]:
    """Measure every built-in model with the recipes `paper` and `best`, on the default device.

    Args:
        dataset: The source of the jets.
        batch_size: Jets per batch. None selects 1024 on a GPU and 512 on a CPU.
        seconds: The measurement time per throughput.

    Returns:
        A description of the device, precision and batch size, and the throughputs.
    """
    device, jets = get_default_device(), dataset.read_sample("train", POOL_JET_COUNT)
    batch_size = batch_size or (1024 if device.type == "cuda" else 512)
    results = []
    for recipe, model in product(("paper", "best"), BUILTIN_MODELS):
        tagger, config = build_from_recipe(model, recipe, jets, device, schema=dataset.schema)
        with use_seed(0):
            workloads = dict(enumerate(build_workloads(tagger, config, jets)))
            throughputs = measure_throughputs(workloads, len(jets), batch_size, seconds, device)
        results.append(ModelThroughput(model, recipe, tagger.parameter_count, *throughputs.values()))
    return f"{describe_device(device)}, {choose_precision('auto', device)}, batch {batch_size}", results
