"""The runner on a real journal and MLflow store. The trials' results are given by the tests."""

import json
import math
import shutil

import pytest
import torch

from ectsearch.cli.display import print_run_summary
from ectsearch.data.loader import JetLoader
from ectsearch.data.tasks import TASKS
from ectsearch.errors import UserError
from ectsearch.evaluation.estimates import TooFewJets
from ectsearch.evaluation.objective import compute_validation_metrics, list_rejection_metrics
from ectsearch.evaluation.quality import measure_quality
from ectsearch.options import TuneOptions
from ectsearch.runner import execute_run
from ectsearch.runs.directory import acquire_run
from ectsearch.runs.run import Run
from ectsearch.search import selection
from ectsearch.search.executor import StepResult
from ectsearch.search.journal import Journal
from ectsearch.search.samplers import FinalistSampler, SearchSampler
from ectsearch.search.settings import build_trial_config
from ectsearch.storage.atomic import write_bytes
from ectsearch.tracking import best_trial
from ectsearch.tracking.tracker import connect_to_store, get_default_store_uri
from ectsearch.training.trainer import Trainer
from tests.helpers.executors import SETUP, FakeExecutor, run_controller
from tests.helpers.scores import LIGHT_REJECTION, build_scores
from tests.helpers.search import SAMPLE_DATASET, build_config

pytestmark = pytest.mark.slow

SPACE = "lr: [0.01, 0.02]\nwidth: 8\ndepth: 1\nheads: 1\nbatch_size: 64\nprecision: fp32"
ONE_EPOCH_RESULTS = [SETUP, StepResult([{"auc": 0.9}], is_finished=True)]


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    """Shared, because creating an MLflow store takes seconds."""
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def model_bytes(runs_directory, small_dataset):
    trial_config = build_trial_config(build_config(runs_directory, SPACE, dataset=small_dataset), {}, 0)
    trainer = Trainer(trial_config, JetLoader.from_disk(small_dataset, TASKS["flavour"]), torch.device("cpu"))
    trainer.run_epoch()
    return trainer.best_model


@pytest.fixture
def run(runs_directory, tmp_path, small_dataset, model_bytes, monkeypatch):
    """Two trials and four finalists have finished, with 20 and then 7 mistagged light jets. There is no winner yet."""
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setattr(best_trial, "write_report", lambda runs, path: path.write_text("report"))
    config = build_config(tmp_path, SPACE, dataset=small_dataset)
    with acquire_run(runs_directory / tmp_path.name, config, small_dataset) as acquired_run:
        samplers = {
            "trials": SearchSampler(config, 2),
            "finalists": FinalistSampler({"trial 1": {"lr": 0.02}, "paper": {}}, [1, 2]),
        }
        for table, sampler in samplers.items():
            journal = Journal(acquired_run, table)
            while trial := sampler(journal):
                journal.record_cost(trial, {"latency_us": 10.0, "parameters": 1})
                for mistagged_count, auc in ((20, 0.5), (7, 0.9 + trial.id / 100)):
                    metrics = compute_validation_metrics(build_scores(mistagged_count), "auc")
                    journal.record_epoch(trial, metrics | {"auc": auc})
                journal.finish_trial(trial, "complete")
                write_bytes(acquired_run.get_model_path(trial), model_bytes)
    return acquired_run


def finish_search(run, **options):
    return execute_run(run.config, run.open_dataset(), TuneOptions("ect", out=run.path, trials=2, **options), None)


def get_parent_run(run):
    client, experiment_id = connect_to_store(get_default_store_uri(run.path.parent))
    (parent,) = client.search_runs([experiment_id], f"attributes.run_name = '{run.path.name}'")
    return client, parent


def test_repeating_search_with_fewer_finalists_keeps_its_winner(run):
    assert finish_search(run).winner().name == "trial 1"
    expected = finish_search(run, finalists=1, finalist_seeds=2).selection
    assert run.winner().name == "paper, seed 2"
    assert finish_search(run).selection == expected
    assert finish_search(run, finalists=1, finalist_seeds=1).selection == expected
    assert get_parent_run(run)[1].data.tags["winner"].startswith("paper, seed 2")


def test_rejection_from_seven_jets_is_withheld_in_every_output(run, monkeypatch, capsys):
    monkeypatch.setattr(selection, "score_split", lambda *_: build_scores(7))
    quality = measure_quality(build_scores(7), list_rejection_metrics(build_scores(7).task))
    charm_rejection, light_rejection = quality.rejections.values()
    assert light_rejection == TooFewJets(7, 1000)

    print_run_summary(finish_search(run))

    output = capsys.readouterr().out
    assert output.count(f"{LIGHT_REJECTION}=too few jets (7 of 1,000)") == 2
    assert output.count(f"c_rejection_70={charm_rejection}") == 2
    assert f"auc={quality.auc}" in output
    expected = {name: value for name, value in quality.to_json().items() if "rejection" in name}
    assert expected[LIGHT_REJECTION] is None
    assert expected.items() <= run.selection["test"].items()
    assert expected.items() <= json.loads(json.dumps(run.winner().to_summary(), allow_nan=False))["metrics"].items()
    client, parent = get_parent_run(run)
    child = client.get_run(run.winner().mlflow_run_id)
    for metrics, prefix in ((parent.data.metrics, "test_"), (parent.data.metrics, ""), (child.data.metrics, "")):
        assert math.isnan(metrics[prefix + LIGHT_REJECTION])
        assert metrics[f"{prefix}c_rejection_70_error"] == charm_rejection.error


def test_report_error_is_not_attributed_to_mlflow(run, monkeypatch):
    def raise_error(runs, path):
        raise ValueError("no such font")

    warnings = []
    monkeypatch.setattr(best_trial.logger, "warning", lambda text, *values: warnings.append(text % values))
    with monkeypatch.context() as context:
        context.setattr(best_trial, "write_report", raise_error)
        finish_search(run, finalists=1, finalist_seeds=2)
    (warning,) = warnings
    assert "report could not be written (ValueError: no such font)" in warning
    client, parent = get_parent_run(run)
    assert {artifact.path for artifact in client.list_artifacts(parent.info.run_id)} == {"model"}
    finish_search(run)
    assert {artifact.path for artifact in client.list_artifacts(parent.info.run_id)} == {"model", "report.html"}


@pytest.mark.parametrize(("is_gpu_free", "expected"), [(True, ["cuda"]), (False, ["cuda", "cpu"])])
def test_test_split_is_scored_on_gpu_if_it_is_free(run, monkeypatch, is_gpu_free, expected):
    device_types, load_checkpoint = [], Run.load_checkpoint

    def load_on_fake_gpu(self, trial, device):
        device_types.append(device.type)
        if device.type == "cuda" and not is_gpu_free:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return load_checkpoint(self, trial)

    monkeypatch.setattr(selection, "get_default_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(Run, "load_checkpoint", load_on_fake_gpu)
    selection.save_best_trial(run, run.open_dataset(), Journal(run, "trials").trials, [])
    assert device_types == expected
    assert run.selection["test"]["auc"] > 0.7


def test_rejected_extension_leaves_finished_search_unchanged(tmp_path):
    class RejectingExecutor(FakeExecutor):
        def start(self, log_directory, on_starting):
            raise UserError("too few GPUs")

    config, directory = build_config(tmp_path), tmp_path / "run"
    run_controller(directory, config, ONE_EPOCH_RESULTS, trial_count=1)
    Run.open(directory).write_selection({"table": "trials", "id": 0, "trials": 1, "finalists": [], "test": {}})
    with pytest.raises(UserError, match="too few GPUs"):
        execute_run(config, SAMPLE_DATASET, TuneOptions("ect", out=directory, trials=2), RejectingExecutor())
    assert (directory / "winner.json").exists()
    assert run_controller(directory, config, [], trial_count=1) == [("complete", 1, "")]


@pytest.mark.parametrize("has_winner", [False, True])
def test_search_interrupted_in_finalists_does_not_spend_its_time_budget_again(tmp_path, has_winner):
    class TrialCountingExecutor(FakeExecutor):
        def start(self, log_directory, on_starting):
            with acquire_run(tmp_path / "copy", config, SAMPLE_DATASET) as run_copy:
                shutil.copy(run.path / "journal.log", run_copy.path)
                raise UserError(f"started with {len(Journal(run_copy, 'trials').trials)} trials")

    config = build_config(tmp_path)
    run_controller(tmp_path / "run", config, ONE_EPOCH_RESULTS, trial_count=1)
    with acquire_run(tmp_path / "run", config, SAMPLE_DATASET) as run:
        run.write_trial(FinalistSampler({"trial 0": {}}, [1])(Journal(run, "finalists")))
    if has_winner:
        run.write_selection({"table": "trials", "id": 0, "trials": 1, "finalists": [], "test": {}})
    options = TuneOptions("ect", out=run.path, time_budget=3600, finalists=1)
    with pytest.raises(UserError, match=f"with {1 + has_winner} trials"):
        execute_run(config, SAMPLE_DATASET, options, TrialCountingExecutor())
