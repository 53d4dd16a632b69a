"""Trials, their stored forms and their ranking."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from ectsearch.evaluation.flat_metrics import get_ranking_value, mask_withheld
from ectsearch.storage.formats.base import translate_format_errors
from ectsearch.storage.formats.run import TRIAL_IDENTITY_FORMAT, TRIAL_IDENTITY_SCHEMA

TrialStatus = Literal["running", "complete", "pruned", "failed"]
TrialTable = Literal["trials", "finalists"]


def _is_progress_metric(name: str) -> bool:
    """Return whether the per-epoch metric `name` describes the training process and not the resulting model."""
    return name.startswith("train_") or name in ("step_seconds", "time")


@dataclass
class Trial:
    """One training of a run.

    Attributes:
        id: The trial's index in its table.
        params: The searched settings. The run's `config.settings` contains all others.
        seed: The random seed of the training.
        objective: The name of the validation metric to maximise.
        table: "trials" for the search, or "finalists" for the retrainings after it.
        state: Whether the trial is running, or how it ended.
        history: For each epoch: the validation metrics, `train_*`, `step_seconds` and the Unix `time` of its end.
        cost: `latency_us`, `latency_spread_us` and `parameters`.
        reason: Why the trial was pruned or failed.
        candidate_name: The configuration that a finalist retrains, such as "trial 7" or "paper".
        start_time: The Unix time at which the trial was created.
        mlflow_run_id: The trial's MLflow run, once it has been logged.
        latency_device: The device on which `latency_us` was measured.
    """

    id: int
    params: dict[str, Any]
    seed: int
    objective: str
    table: TrialTable = "trials"
    state: TrialStatus = "running"
    history: list[dict[str, float]] = field(default_factory=list)
    cost: dict[str, float] = field(default_factory=dict)
    reason: str = ""
    candidate_name: str = ""
    start_time: float = 0.0
    mlflow_run_id: str | None = None
    latency_device: str = ""

    @property
    def name(self) -> str:
        """The display name, such as "trial 7" or "paper, seed 2"."""
        return f"{self.candidate_name}, seed {self.seed}" if self.candidate_name else f"trial {self.id}"

    @property
    def epoch_count(self) -> int:
        """The number of finished epochs."""
        return len(self.history)

    @property
    def objective_values(self) -> list[float]:
        """The objective of each epoch, for ranking. Includes values that are withheld from `metrics`."""
        return [get_ranking_value(metrics, self.objective) for metrics in self.history]

    def get_best_epoch_metrics(self, epoch_count: int) -> dict[str, float]:
        """Return the validation metrics of the best of the first `epoch_count` epochs, with NaN where withheld."""
        best = max(
            self.history[:epoch_count], key=lambda metrics: get_ranking_value(metrics, self.objective), default={}
        )
        return mask_withheld({name: value for name, value in best.items() if not _is_progress_metric(name)})

    @property
    def metrics(self) -> dict[str, float]:
        """The validation metrics of the saved model, which is that of the best epoch, and `cost`."""
        return self.get_best_epoch_metrics(self.epoch_count) | self.cost

    @property
    def value(self) -> float:
        """The best objective over all epochs, or -inf before the first has finished."""
        return max(self.objective_values, default=float("-inf"))

    @property
    def is_objective_withheld(self) -> bool:
        """Whether `metrics` withholds the objective because too few jets determine it."""
        return math.isnan(self.metrics.get(self.objective, 0))

    @property
    def is_selectable(self) -> bool:
        """Whether the trial ended without failure after at least one epoch."""
        return self.state in ("complete", "pruned") and self.epoch_count > 0

    def to_summary(self) -> dict[str, Any]:
        """Return the trial's entry in the output of `ectsearch trials --json`."""
        return {
            "id": self.id,
            "state": self.state,
            "params": self.params,
            "epochs": self.epoch_count,
            "metrics": mask_withheld(self.metrics, None),
            "latency_device": self.latency_device,
            "mlflow_run_id": self.mlflow_run_id,
            "reason": self.reason,
        }


def serialize_trial_identity(trial: Trial) -> dict[str, Any]:
    """Return the journal attribute that stores the fields of `trial` that are fixed at its creation."""
    return TRIAL_IDENTITY_FORMAT.add_version(TRIAL_IDENTITY_SCHEMA.serialize(vars(trial)))


def deserialize_trial_identity(attribute: dict[str, Any], origin: object) -> dict[str, Any]:
    """Return keyword arguments of `Trial` from an `attribute` of any version in the journal `origin`."""
    with translate_format_errors(origin, "Restore it from a backup, or start a new run with another --out."):
        return TRIAL_IDENTITY_SCHEMA.deserialize(TRIAL_IDENTITY_FORMAT.upgrade(attribute, origin))


def rank_trials(trials: Iterable[Trial]) -> list[Trial]:
    """Return `trials` by descending objective, with failed trials last and ties in the order of their ids."""
    return sorted(trials, key=lambda trial: (trial.state == "failed", -trial.value, trial.id))


def get_best_trials(trials: Iterable[Trial]) -> list[Trial]:
    """Return the selectable `trials`, best first."""
    return rank_trials(trial for trial in trials if trial.is_selectable)


def get_pareto_front(trials: Iterable[Trial]) -> list[Trial]:
    """Return the selectable `trials` that are faster than every better trial, by descending objective."""
    front: list[Trial] = []
    for trial in get_best_trials(trials):
        if not front or trial.cost["latency_us"] < front[-1].cost["latency_us"]:
            front.append(trial)
    return front
