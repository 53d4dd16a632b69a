"""Tables of the trials, finalists and provenance of a run."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ectsearch.evaluation.estimates import Measurement
from ectsearch.evaluation.flat_metrics import read_measurements
from ectsearch.report.blocks import NOT_APPLICABLE, TableBlock
from ectsearch.report.evaluated_models import EvaluatedRun, format_candidate_name, format_dataset_name
from ectsearch.report.evaluation_tables import (
    METRIC_LABELS,
    format_objective_label,
    format_rejection_label,
    format_summary_metrics,
)
from ectsearch.runs.finalists import rank_candidates
from ectsearch.runs.trials import Trial, rank_trials

MAX_LISTED_TRIAL_COUNT = 30


def format_number(value: float | None, format_spec: str = ".4g") -> str:
    """Format `value` with `format_spec`, or return `NOT_APPLICABLE` if it is None."""
    return NOT_APPLICABLE if value is None else format(value, format_spec)


def _format_metric(metric: Measurement | float | None) -> str:
    return str(metric) if isinstance(metric, Measurement) else format_number(metric, "#.4g")


def _format_settings(settings: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name}={format_number(value) if isinstance(value, float) else value}" for name, value in settings.items()
    )


def build_trial_table(evaluated_run: EvaluatedRun, trials: Sequence[Trial]) -> TableBlock:
    """Build the leaderboard of the `trials` of `evaluated_run`, limited to `MAX_LISTED_TRIAL_COUNT` rows."""
    objective = evaluated_run.run.config.objective
    secondary_name = "resolution" if objective == "r2" else "f1"
    metric_labels = format_objective_label(evaluated_run.run.config), METRIC_LABELS[secondary_name]
    header = ["Trial", "State", "Epochs", *metric_labels, "Latency (µs)", "Parameters", "Hyperparameters"]
    rows = [
        [
            str(trial.id),
            f"{trial.state}: {trial.reason}" if trial.reason else trial.state,
            str(trial.epoch_count),
            _format_metric(read_measurements(trial.metrics).get(objective)),
            format_number(trial.metrics.get(secondary_name), ".4f"),
            format_number(trial.cost.get("latency_us")),
            format_number(trial.cost.get("parameters"), ",.0f"),
            _format_settings(trial.params),
        ]
        for trial in rank_trials(trials)[:MAX_LISTED_TRIAL_COUNT]
    ]
    note = "Validation metrics, sorted by the objective."
    if len(trials) > MAX_LISTED_TRIAL_COUNT:
        note += f" Showing {MAX_LISTED_TRIAL_COUNT} of {len(trials)} trials; `ectsearch trials` lists all of them."
    return TableBlock("Trials", header, rows, note)


def build_finalist_table(evaluated_run: EvaluatedRun) -> TableBlock:
    """Build the table of validation and test metrics for each finalist candidate of `evaluated_run`."""
    run, winner = evaluated_run.run, evaluated_run.winner
    models_by_candidate = {model.trial.candidate_name: model for model in [winner, *evaluated_run.other_finalists]}
    objective_label = format_objective_label(run.config)
    available_labels = format_summary_metrics(winner.evaluation.quality).keys()
    metric_labels = [METRIC_LABELS[name] for name in ("auc", "bias", "resolution")]
    rejection_labels = map(format_rejection_label, winner.evaluation.quality.rejections)
    requested_labels = dict.fromkeys([objective_label, *metric_labels, *rejection_labels])
    test_labels = [label for label in requested_labels if label in available_labels]
    rows = []
    for candidate in rank_candidates(run.read_finalists()):
        model = models_by_candidate[candidate.name]
        test_metrics = format_summary_metrics(model.evaluation.quality)
        rows.append(
            [
                format_candidate_name(candidate.name) + model.tags + (" (winner)" if model is winner else ""),
                str(len(candidate.trials)),
                "too few jets" if candidate.is_objective_withheld else format_number(candidate.mean_value, "#.4g"),
                format_number(None if candidate.is_objective_withheld else candidate.standard_deviation, ".2g"),
                format_number(candidate.latency_us),
                f"{model.evaluation.parameter_count:,}",
                *(test_metrics[label] for label in test_labels),
            ]
        )
    budget_clause = " among the candidates within the latency budget" if run.config.max_latency_us else ""
    header = ["Candidate", "Seeds", f"Mean validation {objective_label}", "Std. dev.", "Latency (µs)", "Parameters"]
    return TableBlock(
        "Finalists",
        [*header, *(f"Test {label}" for label in test_labels)],
        rows,
        f"The winner has the best validation mean{budget_clause}. The standard deviation is over seeds. Test metrics "
        "are those of each candidate's best seed on validation, and were not used to select the winner.",
    )


def build_provenance_table(evaluated_run: EvaluatedRun) -> TableBlock:
    """Build the table of the configuration, data sets and software versions of `evaluated_run`."""
    run, config, winner = evaluated_run.run, evaluated_run.run.config, evaluated_run.winner
    fields = {
        "Directory": run.path,
        "Run ID": run.id,
        "Command": f"{config.kind} {config.model}",
        "Task": config.task,
        "Recipe": config.recipe,
        "Seed": config.seed,
        "Maximum epochs": config.max_epochs,
        "Objective": format_objective_label(config) + (" and latency" if config.pareto else ""),
        "Latency budget (µs)": config.max_latency_us,
        "Search space": json.dumps(config.space) if config.space else None,
        "Training data set": f"{run.data_path or 'the bundled sample'} (fingerprint {config.data_fingerprint})",
        "Test data set": f"{format_dataset_name(winner.dataset)} (fingerprint {winner.dataset.fingerprint})",
        "Winner": f"{winner.trial.name}, {run.get_model_path(winner.trial).relative_to(run.path)}",
        "Winner settings": _format_settings(run.get_trial_settings(winner.trial)),
        "Winner MLflow run ID": winner.trial.mlflow_run_id,
        **run.provenance,
    }
    return TableBlock("Provenance", [], [[name, str(value)] for name, value in fields.items() if value is not None])
