"""The selection of finalists and of the winner."""

from dataclasses import replace

import pytest

from ectsearch.cli.display import format_leaderboard
from ectsearch.errors import UserError
from ectsearch.evaluation.objective import compute_validation_metrics
from ectsearch.runs.directory import acquire_run
from ectsearch.runs.trials import Trial, rank_trials
from ectsearch.search.journal import Journal
from ectsearch.search.samplers import SearchSampler
from ectsearch.search.selection import get_finalist_candidates, select_best_trial
from ectsearch.storage.atomic import write_bytes
from tests.helpers.scores import LIGHT_REJECTION, build_scores
from tests.helpers.search import SAMPLE_DATASET, build_config


def get_paper_candidate(tmp_path, space=None, trials=(), **options):
    with acquire_run(tmp_path / "run", build_config(tmp_path, space, **options), SAMPLE_DATASET) as run:
        return get_finalist_candidates(run, SAMPLE_DATASET, trials, 1)["paper"]


def test_withheld_objective_still_ranks_trials(tmp_path):
    config = replace(build_config(tmp_path, "lr: [0.01, 0.02, 0.03]"), objective=LIGHT_REJECTION)
    with acquire_run(tmp_path / "run", config, SAMPLE_DATASET) as run:
        journal, sampler = Journal(run, "trials"), SearchSampler(run.config, 3)
        for mistagged_count in (20, 7, 0):
            metrics = compute_validation_metrics(build_scores(mistagged_count), LIGHT_REJECTION)
            assert metrics[LIGHT_REJECTION] == pytest.approx(1000 / max(mistagged_count, 1))
            journal.record_epoch(sampler(journal), metrics)
    assert [trial.id for trial in rank_trials(journal.trials)] == [2, 1, 0]
    assert [LIGHT_REJECTION in trial.history[0] for trial in journal.trials] == [True, False, False]
    measured_row, *withheld_rows = format_leaderboard(journal.trials).splitlines()[1:]
    assert "50 ± 11" in measured_row
    assert ["too few jets" in row for row in withheld_rows] == [True, True]


def test_trained_model_over_latency_budget_is_not_selected(tmp_path):
    with acquire_run(tmp_path / "run", build_config(tmp_path, max_latency_us=20.0), SAMPLE_DATASET) as run:
        slow_trial, fast_trial = trials = [
            Trial(index, {}, 0, "auc", state="complete", history=[{"auc": auc}], cost={"latency_us": latency_us})
            for index, (auc, latency_us) in enumerate([(0.9, 21.0), (0.8, 19.0)])
        ]
        for trial in trials:
            write_bytes(run.get_model_path(trial), b"weights")
    assert select_best_trial(run, trials, []) is fast_trial
    assert list(get_finalist_candidates(run, SAMPLE_DATASET, trials, 2)) == ["trial 1", "paper"]
    with pytest.raises(UserError, match="within --max-latency-us 20"):
        select_best_trial(run, [slow_trial], [])


def test_paper_candidate_keeps_constraints_but_not_other_overrides(tmp_path):
    settings = get_paper_candidate(tmp_path, settings={"track_errors": False, "width": 8})
    assert (settings["track_errors"], settings["width"], settings["vertices"]) == (False, 128, "finder")


def test_paper_candidate_keeps_constraint_that_equals_recipe_value(tmp_path):
    assert get_paper_candidate(tmp_path, settings={"vertices": "none"})["vertices"] == "none"


def test_paper_candidate_stays_inside_searched_constraint(tmp_path):
    trial = Trial(0, {"max_tracks": 8}, 0, "auc", state="complete", history=[{"auc": 0.9}])
    assert get_paper_candidate(tmp_path, "max_tracks: [4, 8]", [trial])["max_tracks"] == 8
