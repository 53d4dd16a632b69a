"""The sections of the HTML report and the order of their blocks."""

from collections.abc import Sequence
from itertools import combinations

from ectsearch.evaluation.metrics import format_discriminant
from ectsearch.report.blocks import Block, Section, TextBlock, merge_model_tables
from ectsearch.report.differences import build_difference_table
from ectsearch.report.evaluated_models import EvaluatedModel, EvaluatedRun, format_dataset_name
from ectsearch.report.evaluation_tables import build_detail_tables, format_error_note, format_jet_counts
from ectsearch.report.model_tables import build_summary_table, build_working_point_table
from ectsearch.report.plots.cuts import plot_discriminants, plot_rates_by_pt
from ectsearch.report.plots.inputs import plot_inputs
from ectsearch.report.plots.regression import plot_residuals, plot_response_by_pt
from ectsearch.report.plots.roc import plot_mistag_rates, plot_rejections
from ectsearch.report.plots.search import plot_importance, plot_search
from ectsearch.report.plots.training import plot_training_curves
from ectsearch.report.run_tables import build_finalist_table, build_provenance_table, build_trial_table


def build_sections(evaluated_runs: Sequence[EvaluatedRun]) -> list[Section]:
    """Build the sections for `evaluated_runs`: results per group, details per run, and inputs per data set.

    A group has the runs that can be compared: those with the same data set, and the same signal or regression target.
    """
    run_groups: dict[tuple[str, str], list[EvaluatedRun]] = {}
    for evaluated_run in evaluated_runs:
        winner = evaluated_run.winner
        run_groups.setdefault((winner.dataset.fingerprint, _format_task_kind(winner)), []).append(evaluated_run)
    datasets = {fingerprint: group[0].winner.dataset for (fingerprint, _), group in run_groups.items()}.values()
    has_several_kinds = len({kind for _, kind in run_groups}) > 1
    return [
        *(
            Section(
                f"Results on {format_dataset_name(group[0].winner.dataset)}{f': {kind}' * has_several_kinds}",
                _build_result_blocks(group, has_other_groups=len(run_groups) > 1),
            )
            for (_, kind), group in run_groups.items()
        ),
        *map(_build_run_section, evaluated_runs),
        *(Section(f"Inputs in {format_dataset_name(dataset)}", [*plot_inputs(dataset)]) for dataset in datasets),
    ]


def _format_task_kind(model: EvaluatedModel) -> str:
    task = model.test_scores.task
    return f"{task.classes[0]} {'regression' if task.regression_target else 'tagging'}"


def _build_warnings(model: EvaluatedModel) -> list[TextBlock]:
    return [TextBlock(f"{model.base_name}: {warning}.", is_warning=True) for warning in model.evaluation.warnings]


def _format_introduction(models: Sequence[EvaluatedModel], has_other_groups: bool) -> str:
    task, jet_counts = models[0].test_scores.task, models[0].dataset.get_flavour_counts("test")
    sentences = [
        f"Measured on the test split ({format_jet_counts(jet_counts)} jets), which was not used to select models or "
        f"cuts. {format_error_note(models[0].evaluation)} Each is one standard deviation."
    ]
    if not task.regression_target:
        tasks = dict.fromkeys(model.test_scores.task for model in models)
        formulas = [f"{format_discriminant(other.classes)} for the task {other.name}" for other in tasks]
        sentences.append(f"The discriminant D_{task.classes[0]} is {', and '.join(formulas)}.")
    if has_other_groups:
        sentences.append(
            "Runs with another data set, signal or target are in separate sections, and are not compared with these."
        )
    return " ".join(sentences)


def _build_result_blocks(evaluated_runs: Sequence[EvaluatedRun], has_other_groups: bool) -> list[Block]:
    winners = [evaluated_run.winner for evaluated_run in evaluated_runs]
    # With several runs, finalists appear only in the run sections, because more curves would make the plots unreadable.
    models = winners if len(evaluated_runs) > 1 else [*winners, *evaluated_runs[0].other_finalists]
    blocks: list[Block] = [warning for model in models for warning in _build_warnings(model)]
    blocks += [TextBlock(_format_introduction(models, has_other_groups)), build_summary_table(models)]
    if len(winners) > 1:
        blocks.append(build_difference_table("Differences between the runs' winners", combinations(winners, 2)))
    if models[0].test_scores.task.regression_target:
        blocks += [plot_response_by_pt(models), plot_residuals(models)]
    else:
        blocks += [plot(models) for plot in (plot_rejections, plot_mistag_rates, plot_rates_by_pt, plot_discriminants)]
        blocks += merge_model_tables({model.name: build_working_point_table(model) for model in models})
    for tables in zip(*(build_detail_tables(model.evaluation) for model in models), strict=True):
        blocks += merge_model_tables({model.name: table for model, table in zip(models, tables, strict=True)})
    return [*blocks, plot_training_curves(models)]


def _build_run_section(evaluated_run: EvaluatedRun) -> Section:
    winner = evaluated_run.winner
    blocks: list[Block] = [*_build_warnings(winner)]
    if winner.trial.table == "finalists":
        blocks.append(build_finalist_table(evaluated_run))
    if evaluated_run.other_finalists:
        model_pairs = [(winner, finalist) for finalist in evaluated_run.other_finalists]
        blocks.append(build_difference_table("Differences between the winner and the other finalists", model_pairs))
    if evaluated_run.run.config.kind == "tune":
        trials = evaluated_run.run.read_trials()
        blocks += [
            plot_search(evaluated_run, trials),
            plot_importance(evaluated_run, trials),
            build_trial_table(evaluated_run, trials),
        ]
    blocks.append(build_provenance_table(evaluated_run))
    return Section(f"Run {winner.name}", blocks)
