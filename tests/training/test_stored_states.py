"""Trainer states that were saved after one of two epochs resume to the losses of the uninterrupted trainings."""

import json

import pytest
import torch

from ectsearch.data.dataset import DataSet
from ectsearch.data.loader import JetLoader
from ectsearch.data.tasks import TASKS
from ectsearch.models.config import ModelConfig
from ectsearch.training.checkpoint import Checkpoint
from ectsearch.training.config import TrainConfig, TrialConfig
from ectsearch.training.device_epochs import DeviceEpochRunner
from ectsearch.training.epochs import HostEpochRunner
from ectsearch.training.trainer import Trainer
from tests.helpers.stored_runs import STORED_DIRECTORY


@pytest.mark.parametrize("runner_type", [HostEpochRunner, pytest.param(DeviceEpochRunner, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("version", "optimizer"), [("1", "adam"), ("1", "muon"), ("1", "ranger"), ("2", "muon"), ("3", "muon")]
)
@pytest.mark.slow
def test_stored_state_resumes_to_uninterrupted_losses(version, optimizer, runner_type, tmp_path):
    states_directory = STORED_DIRECTORY / version / "states"
    model_config = ModelConfig("particlenet", k=4, depth=1, width=8, jet_dropout=0.0)
    train_config = TrainConfig(1e-2, 8, optimizer, "cosine", weight_decay=0.1, mirror=True, precision="fp32")
    loader = JetLoader.from_disk(DataSet.open(STORED_DIRECTORY / "1/data"), TASKS["flavour"])
    trainer = Trainer(TrialConfig(model_config, train_config, 2, 0), loader, torch.device("cpu"), runner_type)
    trainer.restore_state((states_directory / f"{optimizer}.pt").read_bytes())

    (tmp_path / "model.pt").write_bytes(trainer.best_model)
    assert Checkpoint.load(tmp_path / "model.pt").model.config == model_config

    trainer.run_epoch()
    expected_losses = json.loads((states_directory / "losses.json").read_text())[optimizer]
    assert [metrics["loss"] for metrics in trainer.history] == pytest.approx(expected_losses, rel=1e-4)
