"""Whole searches through the command line, on real Ray, Optuna and MLflow."""

import json
import signal
import subprocess
import urllib.parse
import urllib.request
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
import torch

from ectsearch.data.loader import JetLoader
from ectsearch.data.tasks import TASKS
from ectsearch.runs.run import Run
from ectsearch.search.settings import build_trial_config
from ectsearch.tracking.tracker import connect_to_store, get_default_store_uri
from ectsearch.training.trainer import Trainer
from support.commands import COMMAND, get_environment, read_trials, run_ectsearch

pytestmark = pytest.mark.slow

SPACE = "lr: {low: 1e-4, high: 2e-2, log: true}\nwidth: [8, 16]\ndepth: 1\nbatch_size: 64\nprecision: fp32\n"
EXTENSION_ARGUMENTS = ["--trials", 6, "--finalists", 1, "--finalist-seeds", 1]


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


def get_listening_addresses(processes):
    addresses = set()
    for process in processes:
        with suppress(psutil.Error):
            connections = process.net_connections()
            addresses |= {connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN}
    return addresses


def get_running_processes(processes):
    _, remaining_processes = psutil.wait_procs(processes, timeout=3)
    return [process for process in remaining_processes if process.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture(scope="module")
def search(runs_directory, small_dataset):
    """A search that is stopped by SIGTERM in its first trial, and then resumed and extended with a long TMPDIR."""
    search = SimpleNamespace(directory=runs_directory / "search")
    space_path, temporary_directory = runs_directory / "space.yaml", runs_directory / ("t" * 100)
    temporary_directory.mkdir()
    space_path.write_text(SPACE)
    search.arguments = ["tune", "ect", "--data", small_dataset.path, "--out", search.directory, "--space", space_path]
    search.arguments += ["--max-epochs", "4"]
    command, environment = [*COMMAND, *search.arguments, "--trials", "3"], get_environment(OMP_NUM_THREADS="1")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as driver:
        lines = []
        for line in driver.stderr:
            lines.append(line)
            if "trial 0, epoch 1" in line:
                break
        else:
            pytest.fail("".join(lines))
        driver.send_signal(signal.SIGSTOP)
        search.processes = psutil.Process(driver.pid).children(recursive=True)
        search.addresses = get_listening_addresses([psutil.Process(driver.pid), *search.processes])
        search.interrupted_trials = read_trials(search.directory)
        driver.send_signal(signal.SIGTERM)
        driver.send_signal(signal.SIGCONT)
        search.shutdown_output, search.exit_code = driver.stderr.read(), driver.wait()
    search.leaked_processes = get_running_processes(search.processes)
    search.result = run_ectsearch(
        *search.arguments, *EXTENSION_ARGUMENTS, TMPDIR=str(temporary_directory), OMP_NUM_THREADS="1"
    )
    return search


def test_sigterm_ends_search_and_all_its_processes(search):
    assert search.exit_code != 0
    assert "Traceback" not in search.shutdown_output
    assert "resume" in search.shutdown_output
    assert len(search.processes) > 3
    assert search.leaked_processes == []


def test_local_search_listens_on_loopback_only(search):
    assert search.addresses
    assert search.addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_interrupted_trial_keeps_its_id_and_mlflow_run(search):
    (interrupted_trial,), trials = search.interrupted_trials, read_trials(search.directory)
    assert interrupted_trial["state"] == "running"
    assert [trial["id"] for trial in trials] == list(range(6))
    assert all(trials[0][name] == interrupted_trial[name] for name in ("params", "mlflow_run_id"))
    assert {trial["state"] for trial in trials} == {"complete", "pruned"}


def test_resumed_trial_on_ray_equals_uninterrupted_local_training(search, small_dataset):
    run = Run.open(search.directory)
    trial = run.read_trials()[0]
    trial_config = build_trial_config(run.config, trial.params, trial.seed)
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    trainer = Trainer(trial_config, JetLoader.from_disk(small_dataset, TASKS["flavour"]), torch.device("cpu"))
    losses = [trainer.run_epoch()["loss"] for _ in range(4)]
    torch.set_num_threads(thread_count)
    assert [epoch["loss"] for epoch in trial.history] == pytest.approx(losses, rel=1e-6)


def test_output_shows_winner_and_no_ray_logs(search):
    result = search.result
    assert all(text in result.stdout for text in ("Winner:", "Test:", "paper", "ectsearch predict"))
    assert not any(text in result.stdout + result.stderr for text in ("INFO", "WARNING", "Warning", "pid="))


def test_mlflow_mirrors_every_trial(search, runs_directory):
    client, experiment_id = connect_to_store(get_default_store_uri(runs_directory))
    run = Run.open(search.directory)
    mlflow_runs = client.search_runs([experiment_id], f"tags.`ectsearch.run` = '{run.id}'")
    (parent,) = (mlflow_run for mlflow_run in mlflow_runs if "mlflow.parentRunId" not in mlflow_run.data.tags)
    assert len(mlflow_runs) == 1 + 6 + 2
    for trial in read_trials(run.path):
        child = client.get_run(trial["mlflow_run_id"])
        assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert child.info.status == {"complete": "FINISHED", "pruned": "KILLED"}[trial["state"]]
        logged_metrics = {name: None if np.isnan(value) else value for name, value in child.data.metrics.items()}
        assert trial["metrics"].items() <= logged_metrics.items()
        assert {"auc", "f1", "latency_us", "parameters"} <= set(trial["metrics"])
        assert child.data.params["lr"] == str(trial["params"]["lr"])
        assert child.data.params["data_fingerprint"] == run.config.data_fingerprint
        for name in ("loss", "val_accuracy", "auc", "val_f1", "train_loss"):
            steps = [point.step for point in client.get_metric_history(child.info.run_id, name)]
            assert sorted(steps) == list(range(1, trial["epochs"] + 1))
    assert parent.info.status == "FINISHED"
    assert parent.data.metrics["test_auc"] == run.selection["test"]["auc"]
    assert {artifact.path for artifact in client.list_artifacts(parent.info.run_id)} == {"model", "report.html"}


def test_mlflow_model_gives_scores_of_predict_command(search, runs_directory, small_dataset, tmp_path):
    import mlflow.pyfunc

    client, experiment_id = connect_to_store(get_default_store_uri(runs_directory))
    (parent,) = client.search_runs([experiment_id], "attributes.run_name = 'search'")
    input_path = small_dataset.path.parent / "test.parquet"
    run_ectsearch("predict", search.directory, input_path, "--out", tmp_path / "scores.parquet")
    scores = mlflow.pyfunc.load_model(f"{parent.info.artifact_uri}/model").predict(pd.read_parquet(input_path))
    assert list(scores) == ["p_b", "p_c", "p_light"]
    np.testing.assert_allclose(scores, pd.read_parquet(tmp_path / "scores.parquet"), atol=1e-5)


def test_only_complete_or_best_trials_keep_their_models(search):
    run = Run.open(search.directory)
    trials = run.read_trials()
    best_trial = max(trials, key=lambda trial: trial.value)
    expected = [trial for trial in trials if trial.state == "complete" or trial == best_trial]
    assert [trial for trial in trials if run.get_model_path(trial).exists()] == expected
    assert not list(run.path.rglob("state.pt"))
    assert run.winner() == max(run.read_finalists(), key=lambda trial: trial.value)


def test_finished_search_is_not_run_again(search):
    expected = read_trials(search.directory)
    result = run_ectsearch(*search.arguments, *EXTENSION_ARGUMENTS)
    assert "Starting Ray" not in result.stderr
    assert result.stdout == search.result.stdout
    assert read_trials(search.directory) == expected


def test_ui_serves_the_comparison_that_it_links_to(search):
    command = [*COMMAND, "ui", search.directory]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=get_environment()) as ui_process:
        try:
            ui_process.stdout.readline()
            base_url, _, query = ui_process.stdout.readline().split()[-1].partition("/#/compare-runs?")
            best_run_id = json.loads(urllib.parse.parse_qs(query)["runs"][0])[0]
            with urllib.request.urlopen(f"{base_url}/api/2.0/mlflow/runs/get?run_id={best_run_id}") as response:
                metrics = {metric["key"]: metric["value"] for metric in json.load(response)["run"]["data"]["metrics"]}
            processes = psutil.Process(ui_process.pid).children(recursive=True)
            assert get_listening_addresses(processes) == {"127.0.0.1"}
        finally:
            ui_process.terminate()
    assert metrics["auc"] == max(trial["metrics"]["auc"] for trial in read_trials(search.directory))
    assert get_running_processes(processes) == []


def test_two_streaming_workers_on_one_core_end_with_equal_weights(runs_directory, small_dataset, tmp_path):
    directory = runs_directory / "ddp"
    arguments = ["train", "tests.helpers.networks:RecordingNetwork", "--data", small_dataset.path, "--out", directory]
    arguments += ["--set", "batch_size=64", "--set", "precision=fp32", "--max-epochs", 2, "--workers", 2, "--stream"]
    result = run_ectsearch(*arguments, "--truth-vertices", RECORDING_DIRECTORY=str(tmp_path), OMP_NUM_THREADS="1")
    assert "2 worker(s) with 1 thread(s); data streamed" in result.stderr
    first_rank, second_rank = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert not torch.equal(first_rank["tracks"][:5], second_rank["tracks"][:5])
    torch.testing.assert_close(first_rank["weights"], second_rank["weights"], atol=0, rtol=0)

    evaluation = run_ectsearch("--import", "tests.helpers.networks", "evaluate", directory, "--json", "--no-latency")
    assert json.loads(evaluation.stdout)["auc"] > 0.8
    (trial,) = read_trials(directory)
    assert "TRUTH VERTICES" in result.stdout
    client, _ = connect_to_store(get_default_store_uri(runs_directory))
    assert client.get_run(trial["mlflow_run_id"]).data.tags["truth_vertices"] == "true"
