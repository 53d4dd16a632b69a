"""Trials as threads of one Ray Train worker, as on a GPU. Here the worker's device is the CPU."""

import subprocess
import sys

import pytest
import torch

from ectsearch.data.loader import JetLoader
from ectsearch.data.tasks import TASKS
from ectsearch.runs.run import Run
from ectsearch.search.settings import build_trial_config
from ectsearch.training.device_epochs import DeviceEpochRunner
from ectsearch.training.trainer import Trainer
from support.commands import ROOT, get_environment, read_trials
from support.gpu_checks import finish_training

pytestmark = pytest.mark.slow

THREE_SLOT_SEARCH_SCRIPT = """
import dataclasses, logging, sys
from ectsearch import api
from ectsearch.execution.ray import runtime

allocate_resources = runtime.allocate_resources
runtime.allocate_resources = lambda *arguments: dataclasses.replace(
    allocate_resources(*arguments), concurrent_trial_count=3, slot_count=3
)
logging.basicConfig(level=logging.INFO)
data, out, space = sys.argv[1:]
api.tune("tests.helpers.networks:DeviceErrorNetwork", data, out, space=space, trials=3, max_epochs=2)
"""


def test_device_error_restarts_worker_and_fails_only_the_raising_trial(small_dataset, tmp_path, monkeypatch):
    (tmp_path / "space.yaml").write_text("width: [8, 9, 10]\nprecision: fp32\njet_dropout: 0.2\n")
    paths = [small_dataset.path, tmp_path / "run", tmp_path / "space.yaml"]
    command = [sys.executable, "-c", THREE_SLOT_SEARCH_SCRIPT, *paths]
    result = subprocess.run(command, capture_output=True, text=True, env=get_environment(OMP_NUM_THREADS="1"))
    assert result.returncode == 0, result.stderr
    assert "Restarting the worker with 1 trial(s) at a time" in result.stderr
    trials = {trial["params"]["width"]: trial for trial in read_trials(tmp_path / "run")}
    assert [width for width, trial in trials.items() if trial["state"] == "failed"] == [9]
    assert "device-side assert" in trials[9]["reason"]

    monkeypatch.syspath_prepend(ROOT / "examples")
    run = Run.open(tmp_path / "run")
    winner = run.winner()
    trial_config = build_trial_config(run.config, winner.params, winner.seed)
    loader = JetLoader.from_disk(small_dataset, TASKS["flavour"])
    trainer = finish_training(Trainer(trial_config, loader, torch.device("cpu"), DeviceEpochRunner))
    expected = [epoch["loss"] for epoch in trainer.history[: winner.epoch_count]]
    assert [epoch["loss"] for epoch in winner.history] == pytest.approx(expected)
