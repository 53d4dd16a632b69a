"""Correctness checks of the device path, which raise on failure. On a CPU they run without graph capture."""

import copy
import json
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import distributed, multiprocessing

from ectsearch.batching.capacity import ShapePlanner
from ectsearch.batching.store import JetStore
from ectsearch.data.loader import JetLoader
from ectsearch.data.tasks import DEFAULT_TASK, get_task
from ectsearch.device.graphs import EAGER_CALL_COUNT
from ectsearch.device.streams import use_new_stream
from ectsearch.evaluation.device_scoring import DeviceScorer
from ectsearch.evaluation.objective import get_default_objective
from ectsearch.evaluation.scoring import Scorer
from ectsearch.training.bench import build_from_recipe, build_training_pool, get_recipe_configs
from ectsearch.training.config import TrialConfig
from ectsearch.training.device_epochs import DeviceEpochRunner
from ectsearch.training.device_step import DeviceStepper
from ectsearch.training.step import Stepper
from ectsearch.training.trainer import Trainer

CPU = torch.device("cpu")
STEP_COUNT = EAGER_CALL_COUNT + 3  # one capture, then two replays
# Keyword arguments of `build_trainer` that cover every model, every optimizer and streaming.
MIXED_TRIALS = [
    {"model": "ect", "k": 4, "dropout": 0.1},
    {"model": "ect", "width": 24, "heads": 4, "seed": 1},
    {"model": "part", "dropout": 0.1, "optimizer": "ranger"},
    {"model": "particlenet", "k": 4, "dropout": 0.1, "optimizer": "adam", "loader_overrides": {"is_streamed": True}},
]


def get_gradient(stepper):
    """Return the gradients of all parameters of `stepper` as one CPU vector."""
    return torch.cat([parameter.grad.flatten().cpu() for parameter in stepper.parameters])


def get_weights(trainer):
    """Return the parameters and buffers of `trainer`'s model as one CPU vector."""
    return torch.cat([tensor.flatten().float().cpu() for tensor in trainer.model.state_dict().values()])


def assert_no_fallback(stepper, is_compiled=False):
    """Assert that `stepper` compiles if `is_compiled`, and replays CUDA graphs if it is on a GPU."""
    assert stepper.compiler.is_enabled == is_compiled
    uses_graphs = bool(stepper.graph_runner.graphs) and stepper.graph_runner.is_capturing_enabled
    assert uses_graphs == (stepper.device.type == "cuda")


def run_device_step(stepper, jet_indices):
    """Run one step on `jet_indices` with a learning rate of 0, and return its logits."""
    return stepper.run_steps(jet_indices[None], np.ones((1, 2, len(jet_indices)), np.int8), np.zeros(1)).cpu()


def check_against_host(model, recipe, jets, device, precision, is_compiled=False, **overrides):
    """Check the device path's logits, gradients and scores against unpadded fp32 batches on the CPU."""
    overrides |= {"dropout": 0.0, "jet_dropout": 0.0, "charm_weight": 1.0, "precision": "fp32"}
    host_tagger, config = build_from_recipe(model, recipe, jets, CPU, **overrides)
    unselected_jets = jets
    tagger, jets = copy.deepcopy(host_tagger).to(device), build_training_pool(jets, host_tagger.config)
    is_fp32, batch_size = precision == "fp32", len(jets) // STEP_COUNT
    tolerance = 1e-4 if is_fp32 else 0.02
    host_stepper = Stepper(host_tagger, config)
    store, planner = JetStore.from_jets(jets, device), ShapePlanner(jets.track_counts, batch_size, tagger.config)
    stepper = DeviceStepper(tagger, replace(config, precision=precision), store, planner, is_compiled=is_compiled)
    stepper.loss.load_state_dict(host_stepper.loss.state_dict())
    # The default initial loss scale overflows in the first steps, which would leave no finite gradient to compare.
    stepper.scaler = torch.amp.GradScaler(device.type, 2.0**8, enabled=stepper.scaler.is_enabled())
    batches = np.arange(STEP_COUNT * batch_size).reshape(STEP_COUNT, -1)
    # `grad` refers to the tensors of the most recently captured graph, so all steps must have the same shape.
    shapes = planner.get_shapes(jets.track_counts[batches])
    batches = batches[[shape == planner.common_shape for shape in shapes]]
    assert len(batches)
    for jet_indices in np.resize(batches, (STEP_COUNT, batch_size)):
        logits, expected_logits = run_device_step(stepper, jet_indices), host_stepper(jets.take(jet_indices), 0.0)
        if is_fp32:
            torch.testing.assert_close(logits, expected_logits, atol=1e-3, rtol=0)
        assert (logits.softmax(1) - expected_logits.softmax(1)).abs().amax(1).quantile(0.99) < tolerance
        gradient, expected_gradient = get_gradient(stepper), get_gradient(host_stepper)
        assert (gradient - expected_gradient).norm() < (0.02 if is_fp32 else 0.5) * expected_gradient.norm()
    assert_no_fallback(stepper, is_compiled)
    scorer, expected_scores = DeviceScorer(tagger, precision, cuda_graphs=True), Scorer(host_tagger, "fp32")(jets)
    for _ in range(STEP_COUNT if device.type == "cuda" else 1):
        # In rare jets, rounding changes which of two equidistant tracks is a nearest neighbour.
        errors = np.abs(scorer.score_jets(unselected_jets).cpu().numpy() - expected_scores).max(1)
        assert np.quantile(errors, 0.99) < tolerance


def build_trainer(
    dataset,
    device,
    model="ect",
    recipe="best",
    epoch_count=2,
    seed=0,
    loader_overrides=None,
    task=DEFAULT_TASK,
    **overrides,
):
    """Return a trainer for `task` that uses the device path, with `overrides` applied to `recipe`."""
    loader = replace(JetLoader.from_disk(dataset, get_task(task, dataset.schema)), **loader_overrides or {})
    configs = get_recipe_configs(model, recipe, dataset.columns, dataset.schema, task, **overrides)
    trial_config = TrialConfig(*configs, epoch_count, seed, get_default_objective(loader.task))
    return Trainer(trial_config, loader, device, DeviceEpochRunner)


def finish_training(trainer):
    """Run the remaining epochs of `trainer`, and return it."""
    while not trainer.is_finished:
        trainer.run_epoch()
    return trainer


def check_variants_agree(dataset, device, **overrides):
    """Check that the weights are bitwise identical with and without CUDA graphs, streaming and resuming."""
    reference = build_trainer(dataset, device, **overrides)
    reference.run_epoch()
    resumed = build_trainer(dataset, device, **overrides)
    resumed.restore_state(reference.serialize_state())
    expected_weights = get_weights(finish_training(reference))
    assert reference.history[-1]["train_loss"] < reference.history[0]["train_loss"]
    assert_no_fallback(reference.epoch_runner.stepper)
    variants = {"resumed": resumed}
    variants["streamed"] = build_trainer(dataset, device, loader_overrides={"is_streamed": True}, **overrides)
    if device.type == "cuda":
        variants["without graphs"] = build_trainer(dataset, device, cuda_graphs=False, **overrides)
    for name, trainer in variants.items():
        assert torch.equal(get_weights(finish_training(trainer)), expected_weights), name
        assert trainer.history[-1]["loss"] == reference.history[-1]["loss"] or name == "streamed", name


def run_in_threads(functions, device):
    """Run `functions` concurrently, each on a separate stream of `device`, and return their results."""

    def run_on_new_stream(function):
        with use_new_stream(device):
            return function()

    with ThreadPoolExecutor(len(functions)) as pool:
        return list(pool.map(run_on_new_stream, functions))


def check_trial_isolation(dataset, device, trials):
    """Check that `trials`, given as keyword arguments of `build_trainer`, give equal results alone and concurrently."""

    def run_trial(arguments):
        trainer = finish_training(build_trainer(dataset, device, **arguments))
        return get_weights(trainer), [metrics["loss"] for metrics in trainer.history]

    concurrent_results = run_in_threads([partial(run_trial, arguments) for arguments in trials], device)
    for arguments, (weights, losses) in zip(trials, concurrent_results, strict=True):
        expected_weights, expected_losses = run_trial(arguments)
        assert torch.equal(weights, expected_weights), arguments
        assert losses == expected_losses, arguments


def check_no_synchronization(dataset, device):
    """Check that replayed training and validation steps never synchronize the host. This requires a GPU."""
    epoch_runner = build_trainer(dataset, device).epoch_runner

    def run_epoch():
        list(epoch_runner.train_epoch(1, np.random.default_rng(0)))
        list(epoch_runner.score_validation_split())

    for _ in range(EAGER_CALL_COUNT + 1):  # until every shape of this epoch is captured
        run_epoch()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_epoch()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def check_uncapturable_model(dataset, device):
    """Check that a synchronizing model trains to the same weights without graphs, and that later captures succeed."""
    settings = {"epoch_count": 1, "dropout": 0.1, "batch_size": 1024}
    uncapturable, reference = (build_trainer(dataset, device, **settings) for _ in range(2))
    uncapturable.model.classifier.register_forward_hook(
        lambda _, inputs, logits: logits * bool(logits.isfinite().all())
    )
    assert torch.equal(get_weights(finish_training(uncapturable)), get_weights(finish_training(reference)))
    assert not uncapturable.epoch_runner.stepper.graph_runner.is_capturing_enabled
    assert_no_fallback(reference.epoch_runner.stepper)


def _run_worker(rank, dataset, device, directory, overrides):
    has_gpu_per_worker = device.type == "cuda" and torch.cuda.device_count() > 1
    if has_gpu_per_worker:
        torch.cuda.set_device(device := torch.device("cuda", rank))
    backend = "nccl" if has_gpu_per_worker else "gloo"
    distributed.init_process_group(backend, f"file://{directory}/store", world_size=2, rank=rank)
    trainer = build_trainer(dataset, device, loader_overrides={"rank": rank, "worker_count": 2}, **overrides)
    assert_no_fallback(finish_training(trainer).epoch_runner.stepper)
    untimed_history = [metrics | {"train_jets_per_s": 0, "step_seconds": 0} for metrics in trainer.history]
    torch.save((get_weights(trainer), json.dumps(untimed_history)), f"{directory}/{rank}")
    distributed.destroy_process_group()


def check_two_workers(dataset, device, **overrides):
    """Check that two workers converge with identical weights and metrics. They use NCCL with two GPUs, else gloo."""
    with tempfile.TemporaryDirectory() as directory:
        multiprocessing.spawn(_run_worker, (dataset, device, directory, overrides), nprocs=2)
        (first_weights, history), (second_weights, second_history) = (
            torch.load(f"{directory}/{rank}") for rank in range(2)
        )
    assert torch.equal(first_weights, second_weights)
    assert history == second_history
    first_epoch, second_epoch = json.loads(history)
    assert second_epoch["train_loss"] < first_epoch["train_loss"]
