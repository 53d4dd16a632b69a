"""The text output of `ectsearch evaluate`."""

import textwrap

from ectsearch.report.blocks import TableBlock
from ectsearch.report.evaluation_tables import (
    build_detail_tables,
    format_error_note,
    format_jet_counts,
    format_summary_metrics,
)
from ectsearch.report.text_table import format_table
from ectsearch.runs.evaluate import Evaluation


def format_evaluation(evaluation: Evaluation) -> str:
    """Format `evaluation` as an introduction followed by plain-text tables."""
    introduction = (
        f"{evaluation.run_path}, {evaluation.trial_name}: {evaluation.model} with {evaluation.parameter_count:,} "
        f"parameters, task {evaluation.task}\n"
        f"Test jets: {format_jet_counts(evaluation.jet_counts)}. {format_error_note(evaluation)}"
    )
    metrics = format_summary_metrics(evaluation.quality)
    if evaluation.latency_us:
        metrics["Latency (µs per jet)"] = f"{evaluation.latency_us} on {evaluation.latency_device}"
    tables = [TableBlock("", [], [list(row) for row in metrics.items()])]
    tables += build_detail_tables(evaluation)
    return "\n\n".join([introduction, *(_format_block(table) for table in tables if table.rows)])


def _format_block(table: TableBlock) -> str:
    body = textwrap.indent(format_table(table.header, table.rows, alignments="<"), "  ")
    return "\n".join(filter(None, [table.title, body, table.note]))
