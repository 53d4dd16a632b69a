"""Plots of the residuals of regressions of one target."""

from collections.abc import Sequence

import numpy as np

from ectsearch.evaluation.estimates import MIN_PASSING_JET_COUNT
from ectsearch.evaluation.regression import measure_residuals
from ectsearch.evaluation.uncertainty import select_weights
from ectsearch.report.blocks import FigureBlock
from ectsearch.report.evaluated_models import EvaluatedModel
from ectsearch.report.evaluation_tables import format_residual
from ectsearch.report.plots.canvas import REFERENCE_LINE_STYLE, Canvas, get_model_style, set_log_scale
from ectsearch.report.plots.inputs import compute_central_edges, draw_density
from ectsearch.report.plots.pt_bins import compute_pt_edges, get_marker_positions, get_marker_styles, set_pt_axis


def plot_response_by_pt(models: Sequence[EvaluatedModel]) -> FigureBlock:
    """Plot the response and the resolution of `models`, which share their test jets, in bins of jet pT."""
    samples = [model.test_scores.get_regression_sample() for model in models]
    pt, is_relative = models[0].read_test_pt(), samples[0].is_relative
    edges, styles = compute_pt_edges(pt[samples[0].is_included]), get_marker_styles(models)
    canvas = Canvas(2, styles)
    response_panel, resolution_panel = canvas.panels
    ideal_response = float(is_relative)
    for index, (model, sample) in enumerate(zip(models, samples, strict=True)):
        bin_indices, residuals = np.digitize(pt[sample.is_included], edges[1:-1]), sample.residuals
        filled_bins = np.flatnonzero(np.bincount(bin_indices) >= MIN_PASSING_JET_COUNT)
        masks = [bin_indices == bin_index for bin_index in filled_bins]
        metrics_per_bin = [measure_residuals(residuals[mask], select_weights(sample.weights, mask)) for mask in masks]
        positions = get_marker_positions(edges, index, len(models))[filled_bins]
        x_errors = [positions - edges[filled_bins], edges[filled_bins + 1] - positions]
        for panel, name, offset in ((response_panel, "bias", ideal_response), (resolution_panel, "resolution", 0.0)):
            values = [metrics[name].value + offset for metrics in metrics_per_bin]
            errors = [metrics[name].error for metrics in metrics_per_bin]
            panel.errorbar(positions, values, errors, x_errors, elinewidth=1, **styles[model.name])
    response_panel.axhline(ideal_response, **REFERENCE_LINE_STYLE)
    response_panel.set_ylabel("Median response" if is_relative else "Median residual")
    resolution_panel.set(ylabel="Relative resolution" if is_relative else "Resolution", ylim=(0, None))
    for panel in canvas.panels:
        set_pt_axis(panel, edges)
    return canvas.render_block(
        "Response and resolution vs. jet pT",
        f"The residual is {format_residual(is_relative)}.{' The response is prediction / target.' * is_relative} The "
        f"resolution is half of the residual's central 68% interval. Bins with fewer than {MIN_PASSING_JET_COUNT} jets "
        "are omitted.",
    )


def plot_residuals(models: Sequence[EvaluatedModel]) -> FigureBlock:
    """Plot the distribution of the test residuals of `models`."""
    samples = [model.test_scores.get_regression_sample() for model in models]
    styles = {model.name: get_model_style(index) for index, model in enumerate(models)}
    canvas = Canvas(1, styles)
    [panel], edges = canvas.panels, compute_central_edges(np.concatenate([sample.residuals for sample in samples]))
    for model, sample in zip(models, samples, strict=True):
        draw_density(panel, sample.residuals, edges, styles[model.name], sample.weights)
    panel.axvline(0, **REFERENCE_LINE_STYLE)
    label = format_residual(samples[0].is_relative)
    panel.set(xlabel=label, ylabel="Density", xlim=(edges[0], edges[-1]))
    set_log_scale(panel)
    return canvas.render_block("Residuals", f"Residuals of {samples[0].column.name} for the test jets that have it.")
