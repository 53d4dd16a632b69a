"""Tests of the `evaluate` command."""

import json
import logging

import pytest
from typer.testing import CliRunner

from ectsearch.cli import app
from ectsearch.errors import UserError
from ectsearch.evaluation.objective import compute_validation_metrics
from ectsearch.evaluation.scoring import Scorer
from ectsearch.evaluation.splits import score_split
from ectsearch.report.terminal import format_evaluation
from ectsearch.runs.evaluate import UNFINISHED_WARNING, evaluate_run
from ectsearch.runs.run import TRUTH_WARNING

pytestmark = pytest.mark.slow


def invoke_evaluate(run, *arguments):
    command = ["evaluate", str(run.path), "--no-latency", *arguments]
    return CliRunner().invoke(app, command, catch_exceptions=False)


def test_json_contains_test_metrics_of_winner(search_run):
    checkpoint = search_run.load_checkpoint()
    scores = score_split(Scorer(checkpoint.model, "fp32"), search_run.open_dataset(), checkpoint.task, "test")
    output = json.loads(invoke_evaluate(search_run, "--json").stdout)
    for name, value in compute_validation_metrics(scores, "auc").items():
        assert output[name] == pytest.approx(value, rel=1e-12)
        assert output[f"{name.removesuffix('_error')}_error"] > 0
    assert output["trial"] == search_run.winner().name
    assert output["latency_us"] is None
    assert output["truth_vertices"] is False
    assert list(output["questions"]) == ["b-vs-c", "b-vs-light", "b-vs-all"]
    assert output["questions"]["b-vs-all"]["auc"] == pytest.approx(output["auc"])


def test_json_keys_are_stable(search_run):
    output = json.loads(invoke_evaluate(search_run, "--json").stdout)
    run_keys = {"run", "data", "trial", "ended", "model", "task", "parameters", "truth_vertices", "jets", "left_out"}
    metric_names = {"loss", "accuracy", "auc", "f1", "c_rejection_70", "light_rejection_85", "latency_us"}
    metric_keys = metric_names | {f"{name}_error" for name in metric_names}
    table_keys = {"b_efficiency", "confusion", "questions", "working_points", "auxiliary"}
    assert output.keys() == run_keys | metric_keys | table_keys | {"timed_on", "weighted"}
    assert output["confusion"].keys() == {"classes", "jets", "shares", "shares_error"}


def test_text_shows_requested_trial_and_withheld_metrics(search_run, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ectsearch"), "propagate", True)
    with caplog.at_level(logging.INFO, "ectsearch"):
        text = invoke_evaluate(search_run, "--trial", "1").stdout
    assert "bundled sample" in caplog.text
    assert f"{search_run.path}, trial 1:" in text
    assert str(evaluate_run(search_run, trial=1, latency=False).quality.auc) in text
    assert "too few jets" in text
    assert TRUTH_WARNING not in text and UNFINISHED_WARNING not in text


def test_warnings_are_printed_to_stderr_with_json(unfinished_truth_run):
    text_result, json_result = invoke_evaluate(unfinished_truth_run), invoke_evaluate(unfinished_truth_run, "--json")
    for warning in (TRUTH_WARNING, UNFINISHED_WARNING):
        assert warning in text_result.stdout and warning in json_result.stderr
    output = json.loads(json_result.stdout)
    assert (output["truth_vertices"], output["ended"]) == (True, False)
    assert list(output["b_efficiency"]) == ["c"] and "light_rejection_85" not in output


def test_latency_is_reported_with_error_and_device(unfinished_truth_run, monkeypatch):
    # Fixed durations of 2, 3 and 4 µs per jet after the warm-up, so that the result is independent of machine load.
    durations = iter(1024e-6 * latency_us for latency_us in (900, 2, 3, 4))

    def run_with_fixed_duration(workload, *_):
        workload()
        return next(durations)

    monkeypatch.setattr("ectsearch.evaluation.latency._measure_seconds", run_with_fixed_duration)
    monkeypatch.setattr("ectsearch.evaluation.latency.PAPER_WARMUP_BATCH_COUNT", 1)
    monkeypatch.setattr("ectsearch.evaluation.latency.PAPER_TIMED_BATCH_COUNT", 3)
    evaluation = evaluate_run(unfinished_truth_run)
    output = evaluation.to_json()
    assert (output["latency_us"], output["latency_us_error"]) == pytest.approx((3, 3**-0.5))
    assert output["timed_on"].endswith("fp32")
    assert f"Latency (µs per jet)  3.00 ± 0.58 on {output['timed_on']}" in format_evaluation(evaluation)


def test_dataset_without_model_inputs_is_rejected(search_run, data_without_track_errors):
    with pytest.raises(UserError, match="track_d0_error"):
        evaluate_run(search_run, data_without_track_errors)
