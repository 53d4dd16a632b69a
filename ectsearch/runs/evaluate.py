"""Evaluates a run's model on a test split."""

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ectsearch.data.dataset import DataSet
from ectsearch.data.loader import JetLoader
from ectsearch.data.schema import LABEL
from ectsearch.device import hardware
from ectsearch.evaluation.auxiliary import AuxiliaryMetrics
from ectsearch.evaluation.binary_tasks import get_binary_task, project_to_binary_task
from ectsearch.evaluation.estimates import Estimate, Measurement
from ectsearch.evaluation.latency import PAPER_BATCH_SIZE, PAPER_TIMED_BATCH_COUNT, measure_paper_latency
from ectsearch.evaluation.metrics import Scores
from ectsearch.evaluation.objective import RejectionMetric, list_rejection_metrics
from ectsearch.evaluation.quality import (
    Quality,
    RegressionQuality,
    measure_quality,
    measure_regression_quality,
    serialize_measurements,
)
from ectsearch.evaluation.roc import list_backgrounds
from ectsearch.evaluation.scoring import Scorer
from ectsearch.evaluation.splits import score_split
from ectsearch.evaluation.working_points import measure_working_point_rejections
from ectsearch.ingest.track_selection import get_track_selection, list_applied_conditions
from ectsearch.runs.other_data import adapt_dataset
from ectsearch.runs.overlap import get_removed_counts, remove_used_jets
from ectsearch.runs.run import TRUTH_WARNING, Run
from ectsearch.runs.trials import Trial
from ectsearch.training.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

UNFINISHED_WARNING = "UNFINISHED: this run has not finished, and its best model may still change"
REDUCED_SPLIT_WARNING = "REDUCED TEST SPLIT: {train:,} training jets and {valid:,} validation jets are excluded"


@dataclass(frozen=True)
class Evaluation:
    """The test metrics of one trial's model.

    Attributes:
        run_path: The run's directory.
        trial_name: The name of the trial.
        is_run_finished: Whether the run has selected its best trial.
        model: The name of the model.
        task: The name of the task.
        parameter_count: The number of scalar parameters in the model.
        uses_truth: Whether generator-level vertices are an input.
        data_path: The data set's directory.
        jet_counts: The number of test jets of each of the task's flavours.
        quality: The metrics of the model's task.
        binary_tasks: A multi-class model's metrics on each binary task, by name.
        latency_us: The latency in µs, measured as in the paper, or None if it was not measured.
        latency_device: The device and precision of that measurement.
        removed_counts: The number of test jets removed because the run had used them, by the run's split.
        working_points: A classifier's rejection of each background flavour at the standard signal efficiencies.
        auxiliary: The metric of each auxiliary task whose target the data set has, by metric key.
        is_weighted: Whether the metrics use the data set's jet weights.
    """

    run_path: Path
    trial_name: str
    is_run_finished: bool
    model: str
    task: str
    parameter_count: int
    uses_truth: bool
    data_path: Path
    jet_counts: dict[str, int]
    quality: Quality | RegressionQuality
    binary_tasks: dict[str, Quality]
    latency_us: Estimate | None = None
    latency_device: str | None = None
    removed_counts: dict[str, int] = field(default_factory=dict)
    working_points: dict[RejectionMetric, Measurement] = field(default_factory=dict)
    auxiliary: dict[str, Estimate] = field(default_factory=dict)
    is_weighted: bool = False

    @property
    def warnings(self) -> list[str]:
        """The warnings that must accompany these metrics in every output."""
        warnings = [TRUTH_WARNING] if self.uses_truth else []
        if not self.is_run_finished:
            warnings.append(UNFINISHED_WARNING)
        if any(self.removed_counts.values()):
            warnings.append(REDUCED_SPLIT_WARNING.format_map(self.removed_counts))
        return warnings

    def to_json(self) -> dict[str, Any]:
        """Return the output of `evaluate --json`."""
        return {
            "run": str(self.run_path),
            "data": str(self.data_path),
            "trial": self.trial_name,
            "ended": self.is_run_finished,
            "model": self.model,
            "task": self.task,
            "parameters": self.parameter_count,
            "truth_vertices": self.uses_truth,
            "jets": self.jet_counts,
            "left_out": self.removed_counts,
            "timed_on": self.latency_device,
            **serialize_measurements({"latency_us": self.latency_us}),
            **self.quality.to_json(),
            "questions": {name: quality.to_json() for name, quality in self.binary_tasks.items()},
            "working_points": serialize_measurements(
                {metric.name: value for metric, value in self.working_points.items()}
            ),
            "auxiliary": serialize_measurements(self.auxiliary),
            "weighted": self.is_weighted,
        }


def evaluate_run(
    run: Run, data: Path | None = None, *, trial: int | None = None, latency: bool = True, allow_mismatch: bool = False
) -> Evaluation:
    """Evaluate one of a run's models on a test split, excluding the jets that the run has used.

    Args:
        run: The run.
        data: The data set's directory. Defaults to the run's data set.
        trial: The trial's ID. Defaults to the best trial.
        latency: Whether to measure latency too.
        allow_mismatch: Warn, instead of raising `UserError`, if `data` is incompatible with the training inputs.
    """
    selected_trial, dataset = run.get_trial(trial), remove_used_jets(run.open_dataset(data), [run])
    checkpoint = run.load_checkpoint(selected_trial, hardware.get_default_device())
    dataset = adapt_dataset(run, checkpoint, dataset, allow_mismatch)
    logger.info("Scoring the test split with %s.", selected_trial.name)
    evaluation, _ = evaluate_checkpoint(run, selected_trial, checkpoint, dataset)
    if not latency:
        return evaluation
    model, settings = checkpoint.model, run.get_trial_settings(selected_trial)
    precision = hardware.choose_precision(settings["precision"], model.device)
    loader = JetLoader.from_disk(dataset, checkpoint.task)
    jets = loader.read_sample("test", PAPER_BATCH_SIZE, [*model.config.columns, LABEL])
    logger.info("Timing %d batches of %d jets.", PAPER_TIMED_BATCH_COUNT, PAPER_BATCH_SIZE)
    latency_us = Estimate(*measure_paper_latency(Scorer(model, precision, settings["cuda_graphs"]), jets))
    return replace(
        evaluation, latency_us=latency_us, latency_device=f"{hardware.describe_device(model.device)}, {precision}"
    )


def compute_fp32_scores(
    checkpoint: Checkpoint, dataset: DataSet, split: str, auxiliary_metrics: AuxiliaryMetrics | None = None
) -> Scores:
    """Score the `split` of `dataset` with `checkpoint`, in fp32 so that no metric depends on the hardware.

    The predictions of the auxiliary tasks are added to `auxiliary_metrics`, if it is given.
    """
    config = checkpoint.model.config
    collections, conditions = (
        [collection.name for collection in config.collections.values()],
        list_applied_conditions(dataset),
    )
    selection = get_track_selection(checkpoint.inputs, config.columns, conditions, config.schema, collections)
    scorer = Scorer(checkpoint.model, "fp32")
    return score_split(scorer, dataset, checkpoint.task, split, selection.filter_tracks, auxiliary_metrics)


def evaluate_checkpoint(run: Run, trial: Trial, checkpoint: Checkpoint, dataset: DataSet) -> tuple[Evaluation, Scores]:
    """Return the metrics and the scores of the `checkpoint` of `trial` in `run`, on the test split of `dataset`."""
    task, config, flavour_counts = checkpoint.task, checkpoint.model.config, dataset.get_flavour_counts("test")
    auxiliary_metrics = AuxiliaryMetrics(config)
    scores = compute_fp32_scores(checkpoint, dataset, "test", auxiliary_metrics)
    quality: Quality | RegressionQuality
    if task.regression_target:
        quality = measure_regression_quality(scores)
    else:
        quality = measure_quality(scores, list_rejection_metrics(task, run.config.objective))
    binary_tasks = [get_binary_task(task, name) for name in list_backgrounds(scores) if len(task.classes) > 2]
    evaluation = Evaluation(
        run_path=run.path,
        trial_name=trial.name,
        is_run_finished=bool(run.selection),
        model=config.model,
        task=task.name,
        parameter_count=checkpoint.model.parameter_count,
        uses_truth=config.uses_truth,
        data_path=dataset.path,
        jet_counts={task.flavour_names[code]: flavour_counts[task.flavour_names[code]] for code in task.flavours},
        quality=quality,
        binary_tasks={
            binary_task.name: measure_quality(project_to_binary_task(scores, binary_task))
            for binary_task in binary_tasks
        },
        removed_counts=get_removed_counts(dataset, "test"),
        working_points={} if task.regression_target else measure_working_point_rejections(scores),
        auxiliary=auxiliary_metrics.measure_metrics(),
        is_weighted=scores.weights is not None,
    )
    return evaluation, scores
