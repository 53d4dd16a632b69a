"""Objectives that a search maximises on the validation split."""

import re
from dataclasses import dataclass

from ectsearch.data.dataset import DataSet
from ectsearch.data.tasks import Task
from ectsearch.errors import UserError
from ectsearch.evaluation.estimates import Estimate, Measurement
from ectsearch.evaluation.flat_metrics import flatten_measurements, get_ranking_value
from ectsearch.evaluation.metrics import Scores, compute_basic_metrics
from ectsearch.evaluation.roc import RocCurve, list_background_flavours

# With fewer mistagged jets, the relative error of a rejection exceeds 20%, and noise would determine the ranking.
MIN_MISTAG_COUNT = 25
# By (signal, background): a well-performing tagger's rejection at 70% efficiency, and the factor by which it decreases
# per 10 percentage points of additional efficiency.
_TYPICAL_REJECTIONS = {("b", "c"): (25.0, 3.0), ("b", "light"): (1500.0, 4.0), ("b", "tau"): (100.0, 3.0)}
# The values for any other pair. They are low, as in quark/gluon tagging, so that only very small samples are rejected.
_DEFAULT_TYPICAL_REJECTION = (5.0, 1.5)


@dataclass(frozen=True)
class RejectionMetric:
    """The rejection of the flavour `background` at a signal efficiency of `efficiency_percent`."""

    background: str
    efficiency_percent: float

    @property
    def name(self) -> str:
        """Metric key, such as `c_rejection_70`."""
        return f"{self.background}_rejection_{self.efficiency_percent:g}"

    def compute_value(self, scores: Scores) -> float:
        """Return the rejection of `scores` without an error. The value is never withheld."""
        return RocCurve.from_scores(scores, self.background).compute_rejection(self.efficiency_percent / 100)

    def validate_dataset(self, dataset: DataSet, task: Task) -> None:
        """Check that this rejection can be the objective for `task` on `dataset`.

        Raises:
            UserError: The flavour is not a background of `task`, or the validation split has too few jets of it.
        """
        signal = task.classes[0]
        if self.background not in list_background_flavours(task):
            is_signal = self.background == signal
            problem = f"has {signal} jets as its signal" if is_signal else f"has no {self.background} jets"
            raise UserError(
                f"Cannot measure --objective {self.name}: --task {task.name} {problem}. "
                "Choose another --objective or --task."
            )
        rejection, decay_factor = _TYPICAL_REJECTIONS.get((signal, self.background), _DEFAULT_TYPICAL_REJECTION)
        expected_rejection = rejection / decay_factor ** ((self.efficiency_percent - 70) / 10)
        required_count = round(MIN_MISTAG_COUNT * max(expected_rejection, 1), -1)
        jet_count = dataset.get_flavour_counts("valid")[self.background]
        if jet_count < required_count:
            raise UserError(
                f"The validation split has {jet_count:,} {self.background} jets, too few to measure --objective "
                f"{self.name}: at a typical rejection, {MIN_MISTAG_COUNT} mistagged jets require about "
                f"{required_count:,.0f}. Use more validation jets, a higher {signal} efficiency, or --objective auc."
            )


def get_default_objective(task: Task) -> str:
    """Return `r2` if `task` is a regression, and otherwise `auc`."""
    return "r2" if task.regression_target else "auc"


def parse_objective(objective: str, task: Task) -> RejectionMetric | None:
    """Parse `objective`, given as an option value (`charm-rejection@70`) or as a metric key (`c_rejection_70`).

    Returns:
        The rejection metric, or None for the default objective of `task`.

    Raises:
        UserError: `objective` is neither the default nor a flavour's rejection at an efficiency between 0 and 100%.
    """
    if objective == get_default_objective(task):
        return None
    if task.regression_target:
        raise UserError(f"--objective {objective} does not apply to the regression --task {task.name}. Use r2.")
    match = re.fullmatch(r"(.+)[-_]rejection[@_](\d*\.?\d+)%?", objective)
    background, percent = (match[1], float(match[2])) if match else ("", 0.0)
    if background == "charm" and background not in task.flavour_names:
        background = "c"
    if background not in task.flavour_names or not 0 < percent < 100:
        examples = [
            f"{'charm' if metric.background == 'c' else metric.background}-rejection@{metric.efficiency_percent:g}"
            for metric in list_rejection_metrics(task)
        ]
        raise UserError(
            f"Unknown objective {objective!r}. Set --objective to auc, or to a rejection such as "
            f"{' or '.join(examples)}."
        )
    return RejectionMetric(background, round(percent * 100, 6) if percent < 1 else percent)


def resolve_objective(objective: str | None, task: Task, dataset: DataSet) -> str:
    """Return the metric key of `objective`, or by default that of `task`, and check that `dataset` can measure it."""
    if rejection := parse_objective(objective or get_default_objective(task), task):
        rejection.validate_dataset(dataset, task)
        return rejection.name
    return get_default_objective(task)


def list_rejection_metrics(task: Task, objective: str | None = None) -> list[RejectionMetric]:
    """Return the standard rejection of each background of `task`, followed by `objective` if it is another one."""
    metrics = [
        RejectionMetric(name, 85 if (task.classes[0], name) == ("b", "light") else 70)
        for name in list_background_flavours(task)
    ]
    objective_metric = parse_objective(objective, task) if objective else None
    return [*metrics, objective_metric] if objective_metric and objective_metric not in metrics else metrics


def measure_rejections(scores: Scores, objective: str) -> dict[str, Measurement]:
    """Measure the standard rejections and `objective` by metric key, skipping backgrounds that `scores` lacks."""
    flavours, discriminant = scores.list_flavours(), scores.discriminant
    return {
        metric.name: RocCurve.from_scores(scores, metric.background, discriminant).measure_rejection(
            metric.efficiency_percent / 100
        )
        for metric in list_rejection_metrics(scores.task, objective)
        if metric.background in flavours
    }


def compute_validation_metrics(scores: Scores, objective: str) -> dict[str, float]:
    """Return the flat metrics of `scores`. They include `objective` even if it is withheld, to select an epoch."""
    if scores.task.regression_target:
        return flatten_measurements(measure_regression(scores))
    metrics = compute_basic_metrics(scores) | flatten_measurements(measure_rejections(scores, objective))
    return metrics | {objective: get_ranking_value(metrics, objective)}


def measure_regression(scores: Scores) -> dict[str, Estimate]:
    """Measure the metrics of a regression's `scores`, or raise `UserError` if fewer than two jets have a target."""
    sample = scores.get_regression_sample()
    if len(sample.targets) < 2:
        raise UserError(
            f"Cannot measure --task {scores.task.name}: only {len(sample.targets)} of {len(scores.flavours):,} jets in "
            f"the split have a value of it. Correct jets.targets.{scores.task.name} in the layout, or add jets."
        )
    return sample.measure_metrics()
