"""The controller's decisions, on a real journal and a fake executor."""

import itertools
import time
from dataclasses import replace

import pytest

from ectsearch.errors import UserError
from ectsearch.runs.directory import acquire_run
from ectsearch.search import samplers
from ectsearch.search.controller import SearchController
from ectsearch.search.executor import Failure, FailureKind, StepResult
from ectsearch.search.journal import Journal
from ectsearch.search.samplers import SearchSampler
from tests.helpers.executors import SETUP, WORKER_LOSS, run_controller
from tests.helpers.search import SAMPLE_DATASET, build_config

ONLY_EPOCH = StepResult([{"auc": 0.9}], is_finished=True)


def build_failure(reason, kind=FailureKind.EXCEPTION):
    return StepResult(failure=Failure(kind, reason))


def test_model_over_latency_budget_is_pruned_before_training(tmp_path):
    outcomes = run_controller(tmp_path / "run", build_config(tmp_path, max_latency_us=20.0), [SETUP], trial_count=1)
    assert outcomes == [("pruned", 0, "30 µs per jet exceeds the budget of 20")]


def test_asha_prunes_worse_trials_and_removes_their_models(tmp_path):
    first_aucs = iter([0.8, 0.7, 0.9])

    def get_results(spec):
        history = [{"auc": next(first_aucs)}, {"auc": 0.5}]
        return [SETUP, StepResult(history[:1], state=b"state", model=b"weights"), StepResult(history, is_finished=True)]

    outcomes = run_controller(tmp_path / "run", build_config(tmp_path, max_epochs=2), get_results, trial_count=3)
    pruned = ("pruned", 1, "auc below the top quarter after epoch 1")
    assert outcomes == [("complete", 2, ""), pruned, ("complete", 2, "")]
    paths = sorted((tmp_path / "run/trials").glob("*/*.pt"))
    assert [f"{path.parent.name}/{path.name}" for path in paths] == ["0000/model.pt", "0002/model.pt"]


def test_expired_time_budget_still_produces_one_model(tmp_path):
    results = [SETUP, StepResult([{"auc": 0.9}], model=b"weights")]
    outcomes = run_controller(tmp_path / "run", build_config(tmp_path), results, None, deadline=time.monotonic())
    assert outcomes == [("pruned", 1, "the time budget expired")]
    assert (tmp_path / "run/trials/0000/model.pt").exists()


def test_time_budget_stops_search_in_which_every_trial_diverges(tmp_path):
    results = [build_failure("Diverged: NaN", FailureKind.DIVERGED)]
    outcomes = run_controller(tmp_path / "run", build_config(tmp_path), results, 9, deadline=time.monotonic())
    assert outcomes == [("failed", 0, "Diverged: NaN")]


def test_time_budget_stops_waiting_for_nodes(tmp_path):
    config = build_config(tmp_path)
    run_controller(tmp_path / "run", config, [SETUP, ONLY_EPOCH], trial_count=1)
    with acquire_run(tmp_path / "run", config, SAMPLE_DATASET) as run:
        deadline = time.monotonic() + 3600
        controller = SearchController(run, Journal(run, "trials"), SearchSampler(config, None), None, deadline)
        assert not controller.is_finished()
        controller.deadline -= 7200
        assert controller.is_finished()


def test_search_stops_when_every_trial_raises_the_same_exception(tmp_path):
    with pytest.raises(UserError, match=r"all 3 trials raised the same exception type\. KeyError: x"):
        run_controller(tmp_path / "run", build_config(tmp_path), [build_failure("KeyError: x")])


@pytest.mark.parametrize(
    "failures",
    [[build_failure("KeyError: x"), build_failure("OSError: y")], [build_failure("Diverged", FailureKind.DIVERGED)]],
)
def test_search_continues_after_different_exceptions_or_divergence(tmp_path, failures):
    results = itertools.cycle(failures)
    outcomes = run_controller(tmp_path / "run", build_config(tmp_path), lambda spec: [next(results)], trial_count=4)
    assert [state for state, *_ in outcomes] == ["failed"] * 4


def test_user_error_stops_search_and_leaves_trial_resumable(tmp_path):
    config = build_config(tmp_path)
    with pytest.raises(UserError, match="shard is missing"):
        run_controller(tmp_path / "run", config, [build_failure("shard is missing", FailureKind.USER_ERROR)])
    assert run_controller(tmp_path / "run", config, [SETUP, ONLY_EPOCH], trial_count=1) == [("complete", 1, "")]


def test_trial_fails_after_repeated_worker_losses(tmp_path):
    outcomes = run_controller(tmp_path / "run", build_config(tmp_path), [WORKER_LOSS], trial_count=1)
    assert outcomes == [("failed", 0, "ActorDiedError: node lost")]


def test_trial_resumes_from_its_state_after_worker_loss(tmp_path):
    states = []

    def get_results(spec):
        states.append(spec.state)
        if spec.state is None:
            return [SETUP, StepResult([{"auc": 0.9}], state=b"state"), WORKER_LOSS]
        return [StepResult([{"auc": 0.9}, {"auc": 0.8}], is_finished=True)]

    assert run_controller(tmp_path / "run", build_config(tmp_path), get_results, trial_count=1) == [("complete", 2, "")]
    assert states == [None, b"state"]


def test_exception_in_train_command_keeps_finished_epochs(tmp_path):
    config = build_config(tmp_path, kind="train")
    first_epoch = StepResult([{"auc": 0.9}], state=b"state", model=b"weights")
    with pytest.raises(UserError, match="OutOfMemoryError"):
        run_controller(tmp_path / "run", config, [SETUP, first_epoch, build_failure("OutOfMemoryError: x")], 1)
    assert (tmp_path / "run/trials/0000/state.pt").read_bytes() == b"state"
    last_epoch = StepResult([{"auc": 0.9}, {"auc": 0.8}], is_finished=True)
    assert run_controller(tmp_path / "run", config, [last_epoch], 1) == [("complete", 2, "")]


def test_pareto_search_records_both_objectives(tmp_path):
    config = build_config(tmp_path, pareto=True)
    assert run_controller(tmp_path / "run", config, [SETUP, ONLY_EPOCH], 8) == [("complete", 1, "")] * 8
    with acquire_run(tmp_path / "run", config, SAMPLE_DATASET) as run:
        assert Journal(run, "trials").study.best_trials[0].values == [0.9, 30.0]


def test_latency_of_one_precision_does_not_exclude_another(tmp_path):
    config = replace(build_config(tmp_path, max_latency_us=20.0), space={"precision": ["fp32", "bf16"]})
    assert len(run_controller(tmp_path / "run", config, [SETUP], trial_count=2)) == 2


def test_sampler_finds_only_valid_combination_of_sparse_space(tmp_path, monkeypatch):
    monkeypatch.setattr(samplers, "MAX_PROPOSALS", 3)
    space = {"width": [100], "heads": {"low": 51, "high": 250, "log": False, "step": 1}}
    config = replace(build_config(tmp_path), space=space)
    with acquire_run(tmp_path / "run", config, SAMPLE_DATASET) as run:
        assert SearchSampler(config, 1)(Journal(run, "trials")).params == {"width": 100, "heads": 100}
