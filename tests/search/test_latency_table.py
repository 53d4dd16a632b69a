"""Each architecture has one latency per device, and a search compares its trials on one device."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from ectsearch.data.loader import JetLoader
from ectsearch.data.tasks import TASKS
from ectsearch.execution import latency
from ectsearch.runs.directory import acquire_run
from ectsearch.runs.trials import Trial
from ectsearch.search import samplers
from ectsearch.search.controller import SearchController
from ectsearch.search.executor import LatencyRequest, LatencyResult, StepResult
from ectsearch.search.journal import Journal
from ectsearch.search.samplers import FinalistSampler, SearchSampler
from ectsearch.search.settings import build_trial_config
from tests.helpers.executors import FakeExecutor
from tests.helpers.search import SAMPLE_DATASET, build_config

SPACE = "width: [16, 32]\nlr: [0.001, 0.002]\ndropout: [0.0, 0.1]"


class FakeWorker:
    """Measures a slightly different latency at every call, and finishes each trial in one epoch."""

    def __init__(self, device_name, microseconds_per_channel):
        self.device_name, self.microseconds_per_channel = device_name, microseconds_per_channel
        self.measured_widths = []

    def get_results(self, spec):
        request, costs = spec.latency_request, {}
        for key, config in request.trial_configs.items():
            if key not in request.measured_keys.get(self.device_name, ()):
                self.measured_widths.append(config.model.width)
                latency_us = self.microseconds_per_channel * config.model.width + len(self.measured_widths) / 100
                costs[key] = {"latency_us": latency_us, "latency_spread_us": 0.5, "parameters": 1}
        history = [{"auc": 0.5 + spec.config.model.width / 100}]
        return [StepResult(latency=LatencyResult(self.device_name, costs)), StepResult(history, True, model=b"weights")]


def run_table(run, workers, sampler, table="trials"):
    journal, worker_cycle = Journal(run, table), itertools.cycle(workers)
    executor = FakeExecutor(lambda spec: next(worker_cycle).get_results(spec), slot_count=len(workers))
    executor.run_trials(SearchController(run, journal, sampler, run.write_trial))
    return journal.trials


@pytest.fixture
def run(tmp_path):
    with acquire_run(tmp_path / "run", build_config(tmp_path, SPACE), SAMPLE_DATASET) as acquired_run:
        yield acquired_run


def test_architecture_is_measured_once_across_trials_commands_and_finalists(run):
    worker = FakeWorker("CPU", 1)
    run_table(run, [worker], SearchSampler(run.config, 4))
    trials = run_table(run, [worker], SearchSampler(run.config, 8))
    finalists = run_table(run, [worker], FinalistSampler({"trial 0": trials[0].params}, [1, 2]), "finalists")

    assert sorted(worker.measured_widths) == [16, 32]
    assert len({(trial.params["width"], trial.cost["latency_us"]) for trial in [*trials, *finalists]}) == 2
    assert {(trial.latency_device, trial.cost["latency_spread_us"]) for trial in run.read_trials()} == {("CPU", 0.5)}


def test_concurrent_trials_of_one_architecture_get_one_latency(run):
    workers = [FakeWorker("CPU", 1 + index / 10) for index in range(8)]
    trials = run_table(run, workers, SearchSampler(run.config, 8))
    assert len({trial.cost["latency_us"] for trial in trials}) == 2


def test_resuming_on_another_device_measures_earlier_trials_again(run):
    run_table(run, [FakeWorker("CPU", 10)], SearchSampler(run.config, 7))
    worker = FakeWorker("GPU", 1)
    run_table(run, [worker], SearchSampler(run.config, 8))

    assert sorted(worker.measured_widths) == [16, 32]
    for trials in (run.read_trials(), Journal(run, "trials").trials):
        assert [trial.latency_device for trial in trials] == ["GPU"] * 8
        assert [round(trial.cost["latency_us"]) for trial in trials] == [trial.params["width"] for trial in trials]


def test_latency_without_device_is_measured_again(run):
    journal = Journal(run, "trials")
    journal.record_cost(SearchSampler(run.config, 1)(journal), {"latency_us": 999.0, "parameters": 1})
    (trial,) = run_table(run, [FakeWorker("CPU", 1)], SearchSampler(run.config, 1))
    assert (round(trial.cost["latency_us"]), trial.latency_device) == (trial.params["width"], "CPU")


def test_worker_skips_architectures_measured_on_its_device(run, monkeypatch):
    measurement, scorers = SimpleNamespace(microseconds=3.0, spread_microseconds=0.1), []
    monkeypatch.setattr(latency, "_cost_cache", {})
    monkeypatch.setattr(latency, "measure_batch_latency", lambda scorer, *_: scorers.append(scorer) or measurement)
    loader, device = JetLoader.from_disk(SAMPLE_DATASET, TASKS["flavour"]), torch.device("cpu")
    trial_configs = {str(width): build_trial_config(run.config, {"width": width}, 0) for width in (16, 32)}
    request = LatencyRequest("batch", None, trial_configs, {latency.get_device_name(device): {"16"}, "other": {"32"}})
    random_state = torch.get_rng_state()

    first_result, second_result = (latency.measure_costs(request, loader, device) for _ in range(2))

    (scorer,) = scorers
    expected = {"latency_us": 3.0, "latency_spread_us": 0.1, "parameters": scorer.model.parameter_count}
    assert first_result.costs == second_result.costs == {"32": expected}
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(("latency_us", "expected_widths"), [(21.0, {32}), (30.0, set())])
def test_only_latency_far_over_budget_excludes_larger_models(tmp_path, monkeypatch, latency_us, expected_widths):
    monkeypatch.setattr(samplers, "MAX_PROPOSALS", 30)
    with acquire_run(tmp_path / "run", build_config(tmp_path, SPACE, max_latency_us=20.0), SAMPLE_DATASET) as run:
        journal = Journal(run, "trials")
        journal.record_cost(journal.create_trial(journal.study.ask(), {"width": 16}, 0), {"latency_us": latency_us})
        SearchSampler(run.config, 2)(journal)
    assert {trial.params["width"] for trial in journal.trials[1:]} == expected_widths


def test_empty_exclude_inputs_keeps_the_architecture_key(run):
    def get_key(settings):
        table = Journal(replace(run, config=replace(run.config, settings=settings)), "trials").latency_table
        trial = Trial(0, {}, 0, "auc")
        (key,) = table.build_request(trial, [trial]).trial_configs
        return key

    earlier_settings = {name: value for name, value in run.config.settings.items() if name != "exclude_inputs"}
    assert run.config.settings["exclude_inputs"] == ""
    assert get_key(run.config.settings) == get_key(earlier_settings)
