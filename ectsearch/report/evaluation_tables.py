"""Labels and tables for the evaluation of one model, shared by the terminal output and the HTML report."""

from collections.abc import Iterable

from ectsearch.data.tasks import get_task
from ectsearch.evaluation.estimates import MIN_PASSING_JET_COUNT, Estimate, Measurement
from ectsearch.evaluation.objective import RejectionMetric, parse_objective
from ectsearch.evaluation.quality import MISTAG_RATES, Quality, RegressionQuality
from ectsearch.report.blocks import TableBlock
from ectsearch.runs.evaluate import Evaluation
from ectsearch.runs.run import SearchConfig

METRIC_LABELS = {
    "loss": "Loss",
    "accuracy": "Accuracy",
    "auc": "AUC",
    "f1": "F1",
    "r2": "R²",
    "bias": "Bias",
    "resolution": "Resolution",
}
MISTAG_RATE_LABELS = [f"{name.capitalize()} ({100 * rate:g}%)" for name, rate in MISTAG_RATES.items()]
WITHHELD_NOTE = f"A value is withheld if fewer than {MIN_PASSING_JET_COUNT} background jets pass its cut."


def format_rejection_label(metric: RejectionMetric) -> str:
    """Return the display name of `metric`, such as `c rejection at 70%`."""
    return f"{metric.background} rejection at {metric.efficiency_percent:g}%"


def format_objective_label(config: SearchConfig) -> str:
    """Return the display name of the objective of `config`."""
    metric = parse_objective(config.objective, get_task(config.task, config.schema))
    return format_rejection_label(metric) if metric else METRIC_LABELS[config.objective]


def format_residual(is_relative: bool) -> str:
    """Return the formula of a regression's residual, which is divided by the target if `is_relative`."""
    return "prediction / target − 1" if is_relative else "prediction − target"


def format_error_note(evaluation: Evaluation) -> str:
    """Return the sentence that describes the weights and the errors of `evaluation`."""
    if evaluation.is_weighted:
        return "Jets are weighted, and errors are statistical, from effective sample sizes."
    return "Errors are statistical."


def format_percentages(fractions: Iterable[Measurement]) -> list[str]:
    """Format `fractions` in percent, without a percent sign."""
    return [str(fraction.scale_by(100) if isinstance(fraction, Estimate) else fraction) for fraction in fractions]


def format_jet_counts(counts_by_flavour: dict[str, int]) -> str:
    """Format `counts_by_flavour` as a list such as `1,000 b, 990 c`."""
    return ", ".join(f"{jet_count:,} {flavour}" for flavour, jet_count in counts_by_flavour.items())


def format_summary_metrics(quality: Quality | RegressionQuality) -> dict[str, str]:
    """Return the formatted basic metrics and rejections of `quality`, keyed by display name."""
    basic_metrics = {METRIC_LABELS[name]: str(estimate) for name, estimate in quality.basic_metrics.items()}
    rejections = {format_rejection_label(metric): str(rejection) for metric, rejection in quality.rejections.items()}
    return basic_metrics | rejections


def build_detail_tables(evaluation: Evaluation) -> list[TableBlock]:
    """Build the tables that follow the summary of `evaluation`. An inapplicable table has no rows."""
    quality = evaluation.quality
    if isinstance(quality, RegressionQuality):
        return [_build_regression_table(quality), _build_auxiliary_table(evaluation)]
    return [
        _build_rejection_table(evaluation, quality.classes[0]),
        _build_efficiency_table(quality),
        _build_confusion_table(quality),
        _build_binary_metrics_table(evaluation, quality),
        _build_binary_efficiency_table(evaluation, quality.classes[0]),
        _build_auxiliary_table(evaluation),
    ]


def _build_regression_table(quality: RegressionQuality) -> TableBlock:
    target, residual = quality.target, format_residual(quality.is_relative)
    return TableBlock(
        "Regression",
        ["Target", "Transform", "Residual", "Excluded jets without a target"],
        [[target.name, target.transform, residual, f"{quality.missing_target_count:,}"]],
        "Loss and R² are computed after the transform. The bias is the median residual, and the resolution is half of "
        "its central 68% interval.",
    )


def _build_auxiliary_table(evaluation: Evaluation) -> TableBlock:
    rows = []
    for key, estimate in evaluation.auxiliary.items():
        task_name, _, metric_name = key.rpartition("_")
        rows.append([task_name, METRIC_LABELS[metric_name], str(estimate)])
    note = "F1 counts pairs of tracks that share a displaced vertex." if "vertex_f1" in evaluation.auxiliary else ""
    return TableBlock("Auxiliary tasks", ["Task", "Metric", "Value"], rows, note)


def _build_rejection_table(evaluation: Evaluation, signal: str) -> TableBlock:
    cells_by_percent: dict[float, list[str]] = {}
    for metric, rejection in evaluation.working_points.items():
        cells_by_percent.setdefault(metric.efficiency_percent, []).append(str(rejection))
    backgrounds = dict.fromkeys(metric.background for metric in evaluation.working_points)
    return TableBlock(
        f"Rejection at a fixed {signal} efficiency",
        [f"{signal} efficiency", *(f"{background} rejection" for background in backgrounds)],
        [[f"{percent:g}%", *cells] for percent, cells in cells_by_percent.items()],
    )


def _build_efficiency_table(quality: Quality) -> TableBlock:
    signal = quality.classes[0]
    return TableBlock(
        f"{signal} efficiency (%) at a fixed mistag rate",
        ["Background", *MISTAG_RATE_LABELS],
        [[background, *format_percentages(row.values())] for background, row in quality.efficiencies.items()],
        f"Cuts are applied to D_{signal}. Errors include the error of the cut. {WITHHELD_NOTE}",
    )


def _build_confusion_table(quality: Quality) -> TableBlock:
    classes, fractions = quality.classes, quality.confusion_fractions
    return TableBlock(
        "Confusion matrix (% of the true class)",
        ["True class", *(f"Predicted {name}" for name in classes)],
        [[name, *format_percentages(row)] for name, row in zip(classes, fractions, strict=True)],
    )


def _build_binary_metrics_table(evaluation: Evaluation, quality: Quality) -> TableBlock:
    signal, background = quality.classes[:2]
    return TableBlock(
        "Binary tasks: metrics of the multi-class model",
        ["Task", *(METRIC_LABELS[name] for name in quality.basic_metrics)],
        [[name, *map(str, binary.basic_metrics.values())] for name, binary in evaluation.binary_tasks.items()],
        f"Each task uses only the jets and probabilities of its flavours: {signal}-vs-{background} ranks {signal} and "
        f"{background} jets by p_{signal} / p_{background}.",
    )


def _build_binary_efficiency_table(evaluation: Evaluation, signal: str) -> TableBlock:
    rows = []
    for name, quality in evaluation.binary_tasks.items():
        *_, efficiencies = quality.efficiencies.values()  # The last background is the union of all.
        rows.append([name, *format_percentages(efficiencies.values())])
    title = f"Binary tasks: {signal} efficiency (%) at a fixed mistag rate"
    return TableBlock(title, ["Task", *MISTAG_RATE_LABELS], rows)
