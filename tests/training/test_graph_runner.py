"""The verification of new CUDA graphs. Tracing substitutes for capture: both record Python values as constants."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from ectsearch.device.graphs import GraphRunner
from ectsearch.device.random_state import use_generator
from ectsearch.device.state_vector import StateVector
from support import gpu_checks

CPU = torch.device("cpu")


def trace_step(runner, function):
    state = StateVector(runner.get_state())
    initial, traced = state.take_snapshot(), make_fx(function)()
    state.restore_snapshot(initial)
    return SimpleNamespace(replay=traced)


@pytest.mark.parametrize("has_python_state", [False, True])
def test_graph_is_kept_only_if_it_matches_eager_step(has_python_state, monkeypatch, caplog):
    monkeypatch.setattr(GraphRunner, "_capture", trace_step)
    total, increments = torch.zeros(3), itertools.count(1) if has_python_state else itertools.repeat(1)
    runner = GraphRunner(CPU, True, lambda: [total])
    runner.is_capturing_enabled = True
    for _ in range(2):
        runner.run("step", lambda: total.add_(next(increments)))
    assert total.tolist() == [3 if has_python_state else 2] * 3
    assert bool(runner.graphs) != has_python_state
    assert ("runs without CUDA graphs" in caplog.text) == has_python_state


def test_uncapturable_step_runs_eagerly_once_per_call(monkeypatch, caplog):
    def raise_capture_error(runner, function):
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    monkeypatch.setattr(GraphRunner, "_capture", raise_capture_error)
    total = torch.zeros(1)
    runner = GraphRunner(CPU, True, lambda: [total])
    runner.is_capturing_enabled = True
    for _ in range(4):
        runner.run("step", lambda: total.add_(1))
    assert total.item() == 4
    assert caplog.text.count("cannot be captured") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("optimizer", "precision"), [("muon", "fp32"), ("ranger", "fp16")])
def test_verification_restores_all_step_state(small_dataset, optimizer, precision, monkeypatch):
    def build_eager_graph(runner, function):
        def replay():
            with use_generator(runner.generator):
                function()

        return SimpleNamespace(replay=replay)

    monkeypatch.setattr(GraphRunner, "_capture", build_eager_graph)
    settings = {"width": 8, "depth": 1, "k": 2, "optimizer": optimizer, "precision": precision, "dropout": 0.1}
    graph_trainer, eager_trainer = (gpu_checks.build_trainer(small_dataset, CPU, **settings) for _ in range(2))
    graph_trainer.epoch_runner.stepper.graph_runner.is_capturing_enabled = True
    for trainer in (graph_trainer, eager_trainer):
        trainer.run_epoch()
    assert graph_trainer.epoch_runner.stepper.graph_runner.graphs
    state, expected_state = (trainer.epoch_runner.stepper.state_dict() for trainer in (graph_trainer, eager_trainer))
    torch.testing.assert_close(state, expected_state, rtol=0, atol=0)
