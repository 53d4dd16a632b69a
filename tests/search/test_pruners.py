"""ASHA's decisions and the ranking of trials, on constructed histories."""

from dataclasses import replace

from ectsearch.runs.finalists import rank_candidates
from ectsearch.runs.trials import Trial, get_best_trials, get_pareto_front
from ectsearch.search.pruners import AshaPruner, get_rungs


def build_trial(trial_id, *aucs, latency_us=10.0, state="complete", end_time=0):
    history = [{"auc": auc, "time": end_time} for auc in aucs]
    return Trial(trial_id, {}, 0, "auc", state=state, history=history, cost={"latency_us": latency_us})


def is_pruned(trial, other_trials, max_epochs=9, is_pareto=False):
    return AshaPruner(max_epochs, is_pareto).get_prune_reason(trial, other_trials) is not None


def test_rungs_grow_by_factor_four_up_to_a_third_of_max_epochs():
    expected = {1: [], 2: [1], 6: [1], 12: [1, 4], 20: [1, 4], 27: [2, 8], 100: [8, 32]}
    assert {max_epochs: get_rungs(max_epochs) for max_epochs in expected} == expected


def test_train_auc_ranks_only_first_epoch_of_auc_search_without_dropout():
    def is_pruned_with_better_train_auc(epoch_count, objective, **params):
        def add_metrics(trial, train_auc):
            history = [epoch | {"train_auc": train_auc, "c_rejection_70": epoch["auc"]} for epoch in trial.history]
            return replace(trial, history=history, objective=objective, params=params)

        trial, other = build_trial(1, *[0.8] * epoch_count), build_trial(2, *[0.9] * 4)
        return is_pruned(add_metrics(trial, 0.7), [add_metrics(other, 0.6)], max_epochs=12)

    assert not is_pruned_with_better_train_auc(1, "auc")
    assert is_pruned_with_better_train_auc(4, "auc")
    assert is_pruned_with_better_train_auc(1, "c_rejection_70")
    assert is_pruned_with_better_train_auc(1, "auc", jet_dropout=0.1)


def test_only_top_quarter_passes_a_rung():
    other_trials = [build_trial(trial_id, 0.80 + trial_id / 100, 0.99) for trial_id in range(5)]
    assert [is_pruned(build_trial(9, auc), other_trials) for auc in (0.85, 0.835, 0.825)] == [False, False, True]
    assert not is_pruned(build_trial(9, 0.1, 0.1), other_trials)
    assert not is_pruned(build_trial(9, 0.1), [])
    assert not is_pruned(build_trial(0, 0.1), other_trials[1:])


def test_trials_that_reach_a_rung_later_do_not_change_a_decision():
    assert not is_pruned(build_trial(1, 0.8, end_time=1), [build_trial(2, 0.9, end_time=2)])
    assert is_pruned(build_trial(1, 0.8, end_time=3), [build_trial(2, 0.9, end_time=2)])


def test_pareto_search_compares_only_with_trials_of_no_higher_latency():
    slow_trials = [build_trial(trial_id, 0.9, latency_us=100) for trial_id in range(5)]
    assert is_pruned(build_trial(9, 0.8), slow_trials)
    assert not is_pruned(build_trial(9, 0.8), slow_trials, is_pareto=True)
    assert is_pruned(build_trial(9, 0.8, latency_us=200), slow_trials, is_pareto=True)


def test_candidate_with_failed_seed_ranks_below_stable_candidate():
    trials = {
        "unstable": [build_trial(0, 0.96), build_trial(1, state="failed")],
        "stable": [build_trial(2, 0.95), build_trial(3, 0.95)],
    }
    finalists = [replace(trial, candidate_name=name) for name in trials for trial in trials[name]]
    assert [candidate.name for candidate in rank_candidates(finalists)] == ["stable", "unstable"]


def test_candidate_has_latency_of_its_best_seed():
    trials = [replace(build_trial(0, 0.9, latency_us=latency), candidate_name="paper") for latency in (19, 22, 12)]
    assert rank_candidates(trials)[0].latency_us == 19


def test_ranking_and_pareto_front_exclude_failed_trials():
    trials = [
        build_trial(0, 0.99, state="failed"),
        build_trial(1, 0.9),
        build_trial(2, 0.8, latency_us=20),
        build_trial(3, 0.7, latency_us=5),
    ]
    assert [trial.id for trial in get_best_trials(trials)] == [1, 2, 3]
    assert [trial.id for trial in get_pareto_front(trials)] == [1, 3]
