"""The device path, run on a CPU. `benchmarks.gpu` runs the same checks with CUDA graphs and streams."""

import gc
import logging
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor, FakeTensorMode

from ectsearch.data.dataset import DataSet
from ectsearch.data.loader import JetLoader
from ectsearch.data.schema import JET_WEIGHT, SPLITS
from ectsearch.data.tasks import get_task
from ectsearch.device import compilation
from ectsearch.training import device_data
from ectsearch.training.bench import get_recipe_configs
from ectsearch.training.config import TrialConfig
from ectsearch.training.device_epochs import DeviceEpochRunner
from ectsearch.training.epochs import HostEpochRunner, concatenate_labels
from ectsearch.training.trainer import Trainer
from support import gpu_checks
from tests.helpers.cuda_rules import emulate_cuda
from tests.helpers.rich import RICH_SCHEMA, load_rich_jets, write_dataset

CPU = torch.device("cpu")
SMALL_MODEL = {"k": 4, "width": 16, "heads": 2, "depth": 1}
FAST_SETTINGS = SMALL_MODEL | {"precision": "fp32", "batch_size": 128}


@pytest.fixture(scope="module")
def jets():
    return DataSet.open().read_sample("train", 192)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """A data set with shards of unequal sizes, one of which is smaller than a batch."""
    directory, sample = tmp_path_factory.mktemp("shards"), DataSet.open()
    splits, jets, start = {"train": [], "valid": [], "test": []}, sample.read_sample("train", 1200), 0
    shard_sizes = [("train", 400), ("train", 50), ("train", 450), ("valid", 150), ("valid", 150)]
    for index, (split, size) in enumerate(shard_sizes):
        chunk, start = jets.slice(start, start + size), start + size
        pq.write_table(chunk.to_arrow(), directory / f"{index}.parquet")
        fields = {
            "file_name": f"{index}.parquet",
            "track_count": int(chunk.track_counts.sum()),
            "flavour_counts": np.bincount(chunk.jet["flavour"], minlength=3).tolist(),
        }
        splits[split].append(replace(sample.splits["train"][0], **fields))
    dataset = replace(sample, path=directory, splits=splits, fingerprint="unequal shards")
    dataset.write_manifest()
    return dataset


@pytest.fixture(scope="module")
def rich_dataset(tmp_path_factory):
    """A data set with two collections, jet weights, and a feature and a target that are odd under reflections."""
    jets = load_rich_jets().slice(0, 400)
    jets = replace(jets, jet=jets.jet | {JET_WEIGHT: np.random.default_rng(0).uniform(0, 1e-50, len(jets))})
    changes = {"pixel_hits": {"parity": (1, -1), "sentinel": 3}, "true_pt": {"parity": (-1, 1), "transform": "none"}}
    columns = tuple(replace(column, **changes.get(column.name, {})) for column in RICH_SCHEMA.columns)
    directory = tmp_path_factory.mktemp("rich") / "data"
    return write_dataset(directory, dict.fromkeys(SPLITS, jets), replace(RICH_SCHEMA, columns=columns))


@pytest.mark.slow
@pytest.mark.parametrize("model", ["ect", "particlenet", "part"])
@pytest.mark.parametrize("recipe", ["paper", "best"])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_logits_gradients_and_scores_match_host(jets, model, recipe, precision):
    with emulate_cuda():
        gpu_checks.check_against_host(model, recipe, jets, CPU, precision, **SMALL_MODEL | {"depth": 2})


@pytest.mark.parametrize("is_streamed", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(
    ("fixture_name", "task", "rank", "worker_count"),
    [
        ("dataset", "flavour", 0, 1),
        ("dataset", "b-vs-c", 1, 2),
        pytest.param("rich_dataset", "flavour", 1, 2, marks=pytest.mark.slow),
        pytest.param("rich_dataset", "true_pt", 0, 1, marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_batches_losses_and_learning_rates_match_host(
    request, fixture_name, task, rank, worker_count, is_streamed, monkeypatch
):
    monkeypatch.setattr("torch.distributed.broadcast", lambda *_: None)
    monkeypatch.setattr("torch.distributed.all_reduce", lambda *_: None)
    dataset, settings = request.getfixturevalue(fixture_name), FAST_SETTINGS | {"max_tracks": 9, "lr": 1e-5}
    model_config, train_config = get_recipe_configs("ect", "best", dataset.columns, dataset.schema, task, **settings)
    trial_config = TrialConfig(model_config, train_config, 2, 3)
    loader = JetLoader.from_disk(dataset, get_task(task, dataset.schema))
    loader = replace(loader, rank=rank, worker_count=worker_count, is_streamed=is_streamed)

    def record_steps(epoch_runner_class):
        epoch_runner = Trainer(trial_config, loader, CPU, epoch_runner_class).epoch_runner
        stepper, steps, lrs = epoch_runner.stepper, [], []
        stepper.loss.register_forward_hook(lambda _, inputs, outputs: steps.append((inputs[0], outputs[0])))
        stepper.optimizers[0].register_step_pre_hook(lambda *_: lrs.append(float(stepper.lr)))
        outputs = [*epoch_runner.train_epoch(1, np.random.default_rng(0)), *epoch_runner.score_validation_split()]
        assert len(steps) == epoch_runner.step_count > 2
        return steps, lrs, concatenate_labels([labels for _, labels in outputs])

    host_steps, host_lrs, host_labels = record_steps(HostEpochRunner)
    device_steps, device_lrs, device_labels = record_steps(DeviceEpochRunner)
    np.testing.assert_equal(device_labels, host_labels)
    assert device_lrs == host_lrs
    for (expected, expected_loss), (batch, loss) in zip(host_steps, device_steps, strict=True):
        for name in (*model_config.columns, *model_config.target_columns, "target", "weight", "truth_track_vertex"):
            assert torch.equal(batch.columns[name][: len(expected.columns[name])], expected.columns[name]), name
        assert not batch.columns["weight"][len(expected.columns["weight"]) :].any()
        torch.testing.assert_close(loss, expected_loss, rtol=1e-4, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["muon", "ranger"])
def test_streaming_and_resuming_give_identical_weights(dataset, optimizer):
    gpu_checks.check_variants_agree(dataset, CPU, optimizer=optimizer, dropout=0.1, **FAST_SETTINGS)


@pytest.mark.slow
def test_concurrent_trials_are_isolated(dataset):
    gpu_checks.check_trial_isolation(dataset, CPU, [FAST_SETTINGS | arguments for arguments in gpu_checks.MIXED_TRIALS])


def test_trials_share_one_copy_of_the_data(dataset):
    paper_trainer, rich_trainer = (
        gpu_checks.build_trainer(dataset, CPU, **FAST_SETTINGS | {"features": name}) for name in ("paper", "rich")
    )
    assert paper_trainer.epoch_runner.stepper.store is rich_trainer.epoch_runner.stepper.store


def build_device_runner(dataset, **settings):
    return gpu_checks.build_trainer(dataset, CPU, **FAST_SETTINGS | settings).epoch_runner


def test_trials_with_equal_selections_share_the_data(rich_dataset):
    variants = [{}, {"max_tracks": 3}, {"exclude_inputs": "neutrals"}, {"exclude_inputs": "lepton", "origin_loss": 0}]
    runners = [build_device_runner(rich_dataset, **settings) for settings in variants]
    assert [runner.resident_data is runners[0].resident_data for runner in runners] == [True, False, False, True]
    assert runners[1].stepper.store.host_track_counts.max() == 6


@pytest.mark.slow
def test_memory_limit_applies_to_all_selections(rich_dataset, monkeypatch):
    gc.collect()
    runner = build_device_runner(rich_dataset, max_tracks=4)
    monkeypatch.setattr(device_data, "_get_memory_limit", lambda _: 1.5 * device_data._estimate_byte_count(loader))
    loader = runner.loader
    assert build_device_runner(rich_dataset, max_tracks=5).resident_data is None
    del runner
    gc.collect()
    assert build_device_runner(rich_dataset, max_tracks=5).resident_data is not None


@pytest.mark.slow
def test_two_workers_have_identical_weights_and_metrics(rich_dataset):
    gpu_checks.check_two_workers(rich_dataset, CPU, **FAST_SETTINGS | {"batch_size": 64})


def run_fake_step(trainer):
    """Run a real step, which creates the optimizer state, and then a step on fake tensors."""
    stepper = trainer.epoch_runner.stepper
    gpu_checks.run_device_step(stepper, np.arange(trainer.epoch_runner.batch_size))
    stepper.step_table.cursor.zero_()
    with emulate_cuda(), FakeTensorMode(allow_non_fake_inputs=True):
        stepper.run_full_step(stepper.planner.common_shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "optimizer", "precision"),
    [("ect", "muon", "fp16"), ("part", "ranger", "fp16"), ("particlenet", "adam", "bf16")],
)
def test_step_does_not_synchronize_host(dataset, model, optimizer, precision):
    settings = SMALL_MODEL | {"optimizer": optimizer, "precision": precision, "batch_size": 16, "dropout": 0.1}
    trainer = gpu_checks.build_trainer(dataset, CPU, model, vertices="finder", **settings)
    run_fake_step(trainer)
    assert all(isinstance(parameter.grad, FakeTensor) for parameter in trainer.epoch_runner.stepper.parameters)


@pytest.mark.slow
def test_step_on_custom_schema_does_not_synchronize_host(rich_dataset):
    trainer = gpu_checks.build_trainer(rich_dataset, CPU, task="true_pt", **SMALL_MODEL | {"batch_size": 16})
    run_fake_step(trainer)
    assert all(isinstance(parameter.grad, FakeTensor) for parameter in trainer.epoch_runner.stepper.parameters)


@pytest.mark.slow
def test_fake_tensors_detect_host_synchronization(dataset):
    trainer = gpu_checks.build_trainer(dataset, CPU, **FAST_SETTINGS)
    trainer.model.classifier.register_forward_hook(lambda _, inputs, logits: logits * logits.max().item())
    with pytest.raises(DataDependentOutputException):
        run_fake_step(trainer)


@pytest.fixture
def full_graph_compiler(monkeypatch):
    # The eager backend needs no C compiler, and still runs the branches that layers select during compilation.
    compile_full_graph = partial(torch.compile, fullgraph=True, dynamic=False, backend="eager")
    monkeypatch.setattr(compilation, "compile_function", compile_full_graph)


@pytest.mark.slow
@pytest.mark.usefixtures("full_graph_compiler")
@pytest.mark.parametrize(("model", "recipe"), [("particlenet", "best"), ("part", "paper")])
def test_step_compiles_without_graph_breaks(jets, model, recipe):
    gpu_checks.check_against_host(model, recipe, jets, CPU, "fp32", is_compiled=True, **SMALL_MODEL)


@pytest.mark.slow
@pytest.mark.usefixtures("full_graph_compiler")
def test_step_on_custom_schema_compiles_without_graph_breaks(rich_dataset):
    jets, options = rich_dataset.read_sample("train", 192), {"schema": rich_dataset.schema, "max_tracks": 6}
    gpu_checks.check_against_host("ect", "best", jets, CPU, "fp32", is_compiled=True, **SMALL_MODEL | options)


@pytest.mark.slow
def test_compilation_failure_falls_back_to_eager_mode(dataset, caplog):
    trainer = gpu_checks.build_trainer(dataset, CPU, **FAST_SETTINGS)
    trainer.model.features.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    trainer.epoch_runner.stepper.compiler.is_enabled = True
    with caplog.at_level(logging.WARNING):
        assert np.isfinite(trainer.run_epoch()["loss"])
    assert caplog.text.count("runs uncompiled") == 1
