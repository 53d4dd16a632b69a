"""The summary and working point tables of the HTML report."""

from collections.abc import Sequence

from ectsearch.evaluation.estimates import TooFewJets
from ectsearch.evaluation.quality import MISTAG_RATES
from ectsearch.evaluation.working_points import measure_pass_rates
from ectsearch.report.blocks import NOT_APPLICABLE, TableBlock
from ectsearch.report.evaluated_models import EvaluatedModel
from ectsearch.report.evaluation_tables import WITHHELD_NOTE, format_percentages, format_summary_metrics
from ectsearch.report.run_tables import format_number


def build_summary_table(models: Sequence[EvaluatedModel]) -> TableBlock:
    """Build the table of test metrics, parameter counts and latencies of `models` with one signal or target."""
    metrics_per_model = [format_summary_metrics(model.evaluation.quality) for model in models]
    labels = list(dict.fromkeys(label for metrics in metrics_per_model for label in metrics))
    rows = [
        [
            model.name,
            f"{model.evaluation.model}, {model.evaluation.task}",
            *(metrics.get(label, NOT_APPLICABLE) for label in labels),
            f"{model.evaluation.parameter_count:,}",
            format_number(model.trial.cost.get("latency_us")),
        ]
        for model, metrics in zip(models, metrics_per_model, strict=True)
    ]
    task = models[0].test_scores.task
    classification_note = (
        f"AUC and F1 are for {task.classes[0]} versus the other flavours of the task. Rejections are at a fixed "
        f"{task.classes[0]} efficiency. {WITHHELD_NOTE} "
    )
    return TableBlock(
        "Summary",
        ["Model", "Network, task", *labels, "Parameters", "Latency (µs)"],
        rows,
        ("" if task.regression_target else classification_note)
        + "Latency is per jet, as measured by each run on its hardware and in its latency mode.",
    )


def build_working_point_table(model: EvaluatedModel) -> TableBlock:
    """Build the table of the working point cuts of `model`, with their pass rates on the test split."""
    cuts, signal, flavours = model.cuts, model.test_scores.task.classes[0], model.test_scores.task.flavour_names
    cuts_by_label: dict[str, float | TooFewJets] = {
        f"{percent}% {signal}": cut for percent, cut in cuts.at_efficiency.items()
    }
    for name, cut in cuts.at_mistag_rate.items():
        cuts_by_label[f"{100 * MISTAG_RATES[name]:g}% {cuts.background} ({name})"] = cut
    rows = []
    for label, cut in cuts_by_label.items():
        rates = {} if isinstance(cut, TooFewJets) else measure_pass_rates(model.test_scores, cut)
        rate_cells = dict(zip(rates, format_percentages(rates.values()), strict=True))
        cut_cell = str(cut) if isinstance(cut, TooFewJets) else f"{cut:.4f}"
        rows.append([label, cut_cell, *(rate_cells.get(flavour, NOT_APPLICABLE) for flavour in flavours)])
    rate_labels = [f"{name} {'efficiency' if name == signal else 'mistag rate'} (%)" for name in flavours]
    return TableBlock(
        "Working points",
        ["Target pass rate", f"Minimum D_{signal}", *rate_labels],
        rows,
        "Cuts are computed on the validation split. Efficiencies and mistag rates are measured on the test split.",
    )
