"""Rules that stop a trial early: the latency budget, and ASHA (Li et al., arXiv:1810.05934).

Each is a function of the recorded trials, so a resumed search repeats its decisions. Ray Tune's `ASHAScheduler` keeps
its rungs in memory, loses them when it is killed, and cannot take latency into account.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from ectsearch.evaluation.flat_metrics import get_ranking_value
from ectsearch.runs.run import SearchConfig
from ectsearch.runs.trials import Trial, get_best_trials

REDUCTION_FACTOR = 4
# Repeated measurements of one model's latency differ by about this factor.
LATENCY_TOLERANCE = 1.1


class Pruner(Protocol):
    """Decides after each step whether a trial stops."""

    def get_prune_reason(self, trial: Trial, trials: Iterable[Trial]) -> str | None:
        """Return why `trial` must stop, given all `trials` of its search, or None if it continues."""


@dataclass(frozen=True)
class LatencyBudgetPruner:
    """Prunes a trial whose latency exceeds `config.max_latency_us`."""

    config: SearchConfig

    def get_prune_reason(self, trial: Trial, trials: Iterable[Trial]) -> str | None:
        """Return a reason if `trial` exceeds the latency budget, or None. `trials` is unused."""
        if not is_over_latency_budget(self.config, trial):
            return None
        return f"{trial.cost['latency_us']:.3g} µs per jet exceeds the budget of {self.config.max_latency_us:g}"


@dataclass(frozen=True)
class AshaPruner:
    """Prunes a trial that ranks below the top 1/REDUCTION_FACTOR at a rung of a `max_epochs` schedule.

    If `is_pareto`, a trial is compared only with trials whose latency is no higher.
    """

    max_epochs: int
    is_pareto: bool = False

    def get_prune_reason(self, trial: Trial, trials: Iterable[Trial]) -> str | None:
        """Return a reason if `trial` is at a rung and ranks too low among `trials`, or None."""
        epoch = trial.epoch_count
        # The first trial is the baseline, so it always trains to `max_epochs`.
        if trial.id == 0 or epoch not in get_rungs(self.max_epochs):
            return None
        # Trials that reached the rung later are excluded, so that a resumed trial gets the same decision again.
        arrival_time = trial.history[-1]["time"]
        competitors = [
            other
            for other in trials
            if other is not trial and other.epoch_count >= epoch and other.history[epoch - 1]["time"] <= arrival_time
        ]
        if self.is_pareto:
            max_latency_us = LATENCY_TOLERANCE * trial.cost["latency_us"]
            competitors = [other for other in competitors if other.cost["latency_us"] <= max_latency_us]
        value = get_rung_value(trial, epoch)
        better_count = sum(get_rung_value(other, epoch) > value for other in competitors)
        if better_count < math.ceil((len(competitors) + 1) / REDUCTION_FACTOR):
            return None
        return f"{get_rung_metric(trial, epoch)} below the top quarter after epoch {epoch}"


def build_pruners(config: SearchConfig) -> list[Pruner]:
    """Return the pruners of the search `config`, in order of precedence."""
    return [LatencyBudgetPruner(config), AshaPruner(config.max_epochs, config.pareto)]


def get_rungs(max_epochs: int) -> list[int]:
    """Return the epochs after which ASHA may prune: a twelfth and a third of `max_epochs`.

    There is no later rung, because in the middle of a decaying schedule low learning rates have converged and high
    ones have not, so the better configurations rank lower.
    """
    if first_rung := max_epochs // (3 * REDUCTION_FACTOR):
        return [first_rung, first_rung * REDUCTION_FACTOR]
    return [1] if max_epochs > 1 else []


def get_rung_metric(trial: Trial, epoch: int) -> str:
    """Return the name of the metric that ranks `trial` after `epoch`, counted from 1."""
    # In the first epoch, each training jet is scored before the model is updated on it. `train_auc` is therefore a
    # held-out metric that averages over many steps, and is less noisy than the validation AUC. Dropout biases it.
    is_unbiased = epoch == 1 and not any(name.endswith("dropout") for name in trial.params)
    if is_unbiased and trial.objective == "auc" and "train_auc" in trial.history[0]:
        return "train_auc"
    return trial.objective


def get_rung_value(trial: Trial, epoch: int) -> float:
    """Return the best value of the rung's metric that `trial` had up to `epoch`, counted from 1."""
    name = get_rung_metric(trial, epoch)
    return max(get_ranking_value(metrics, name) for metrics in trial.history[:epoch])


def is_over_latency_budget(config: SearchConfig, trial: Trial, factor: float = 1.0) -> bool:
    """Return whether the measured latency of `trial` exceeds `factor` times `config.max_latency_us`."""
    return config.max_latency_us is not None and trial.cost.get("latency_us", 0) > factor * config.max_latency_us


def get_eligible_trials(config: SearchConfig, trials: Iterable[Trial]) -> list[Trial]:
    """Return the `trials` that have a model within the latency budget of `config`, best first.

    A trained model can exceed the budget after the search has moved to slower hardware.
    """
    return [trial for trial in get_best_trials(trials) if not is_over_latency_budget(config, trial)]
