"""The training loop on a CPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ectsearch.data.loader import JetLoader
from ectsearch.data.tasks import TASKS
from ectsearch.evaluation.metrics import compute_basic_metrics
from ectsearch.evaluation.scoring import Scorer
from ectsearch.evaluation.splits import score_split
from ectsearch.models.config import ModelConfig
from ectsearch.training.checkpoint import Checkpoint
from ectsearch.training.config import TrainConfig, TrialConfig
from ectsearch.training.trainer import DivergenceError, Trainer
from support.gpu_checks import finish_training, get_weights

CPU = torch.device("cpu")
MODEL_CONFIG = ModelConfig(k=4, depth=1, heads=2, width=16, class_depth=1, dropout=0.1, features="rich", crossings=True)


def build_host_trainer(dataset, task="flavour", epoch_count=3, seed=0, **settings):
    auxiliary_tasks = ("vertex",) if settings.get("vertex_loss") else ()
    model_config = replace(MODEL_CONFIG, classes=len(TASKS[task].classes), auxiliary_tasks=auxiliary_tasks)
    train_config = TrainConfig(**{"lr": 1e-2, "batch_size": 128, "precision": "fp32"} | settings)
    trial_config = TrialConfig(model_config, train_config, epoch_count, seed)
    return Trainer(trial_config, JetLoader.from_disk(dataset, TASKS[task]), CPU)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["flavour", "b-vs-c", "b-vs-light", "b-vs-all"])
def test_training_converges_on_each_task(small_dataset, task):
    assert finish_training(build_host_trainer(small_dataset, task)).history[-1]["auc"] > 0.75


@pytest.mark.slow
def test_validation_uses_current_weights(small_dataset):
    trainer, jets = build_host_trainer(small_dataset), small_dataset.read_sample("valid", 50)
    for _ in range(2):
        trainer.run_epoch()
        np.testing.assert_array_equal(trainer.epoch_runner.scorer(jets), Scorer(trainer.model, "fp32")(jets))


@pytest.mark.slow
def test_seed_determines_weights(small_dataset):
    weights, same_seed_weights, other_seed_weights = (
        get_weights(finish_training(build_host_trainer(small_dataset, epoch_count=1, seed=seed))) for seed in (1, 1, 2)
    )
    assert torch.equal(weights, same_seed_weights)
    assert not torch.equal(weights, other_seed_weights)


def test_training_does_not_change_global_random_state(small_dataset):
    initial_state = torch.get_rng_state()
    build_host_trainer(small_dataset, vertex_loss=0.5).run_epoch()
    assert torch.equal(torch.get_rng_state(), initial_state)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adam", "ranger", "muon"])
def test_resumed_training_equals_uninterrupted_training(small_dataset, optimizer):
    settings = {"epoch_count": 2, "optimizer": optimizer, "schedule": "one-cycle", "mirror": True, "vertex_loss": 0.5}
    uninterrupted = build_host_trainer(small_dataset, **settings)
    uninterrupted.run_epoch()
    resumed = build_host_trainer(small_dataset, **settings)
    resumed.restore_state(uninterrupted.serialize_state())
    assert torch.equal(get_weights(finish_training(resumed)), get_weights(finish_training(uninterrupted)))


@pytest.mark.slow
def test_early_stopping_keeps_best_checkpoint(small_dataset, tmp_path):
    trainer = build_host_trainer(small_dataset, epoch_count=50, patience=2)
    trainer.run_epoch()
    trainer.trial_config = replace(trainer.trial_config, train=replace(trainer.trial_config.train, lr=1e-9))
    trainer.model.classifier.weight.data.neg_()
    finish_training(trainer)
    assert (len(trainer.history), trainer.best_epoch) == (3, 1)
    (tmp_path / "model.pt").write_bytes(trainer.best_model)
    checkpoint = Checkpoint.load(tmp_path / "model.pt")
    scores = score_split(Scorer(checkpoint.model, "fp32"), small_dataset, checkpoint.task, "valid")
    assert compute_basic_metrics(scores)["auc"] == pytest.approx(trainer.history[0]["auc"])


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.slow)])
def test_divergence_raises_error(small_dataset, precision):
    with pytest.raises(DivergenceError, match=r"in epoch \d with lr=1e\+30"):
        finish_training(build_host_trainer(small_dataset, lr=1e30, precision=precision))


@pytest.mark.slow
def test_model_may_have_non_tensor_state(small_dataset):
    class VersionedModule(torch.nn.Module):
        def get_extra_state(self):
            return {"version": 1}

    trainer = build_host_trainer(small_dataset)
    trainer.model.network.versioned_module = VersionedModule()
    trainer.run_epoch()
    assert len(trainer.history) == 1


@pytest.mark.slow
@pytest.mark.parametrize("parameter_name", ["norm.bias", "norm.weight", "linear.weight"])
def test_nan_in_edge_layer_raises_error_in_bf16(small_dataset, parameter_name):
    trainer = build_host_trainer(small_dataset, precision="bf16")
    trainer.model.network.edge_convs[-1].hidden_layers[-1].get_parameter(parameter_name).data[0] = -torch.nan
    with pytest.raises(DivergenceError):
        trainer.run_epoch()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_converges_and_scores_match_fp32(small_dataset, precision):
    trainer = finish_training(build_host_trainer(small_dataset, epoch_count=1, precision=precision, vertex_loss=0.5))
    assert trainer.epoch_runner.stepper.scaler.is_enabled() == (precision == "fp16")
    assert trainer.history[0]["auc"] > 0.7
    jets = small_dataset.read_sample("valid", 200)
    mixed_scores, fp32_scores = trainer.epoch_runner.scorer(jets), Scorer(trainer.model, "fp32")(jets)
    assert 0 < np.abs(mixed_scores - fp32_scores).max() < 0.02


def test_normalization_is_fitted_to_training_split(small_dataset):
    scaler = build_host_trainer(small_dataset).model.features.track_scaler
    log_pt = np.log(small_dataset.read_sample("train", 10**6).track["track_pt"])
    index = scaler.names.index("log_pt")
    assert scaler.shift[index] == pytest.approx(log_pt.mean(), rel=1e-5)
    assert scaler.scale[index] == pytest.approx(1 / log_pt.std(), rel=1e-5)
