"""Plots of the discriminant distribution and of the pass rates at working point cuts."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from ectsearch.evaluation.objective import list_rejection_metrics
from ectsearch.evaluation.uncertainty import compute_wilson_interval, select_weights
from ectsearch.report.blocks import FigureBlock
from ectsearch.report.evaluated_models import EvaluatedModel
from ectsearch.report.plots.canvas import REFERENCE_LINE_STYLE, Canvas, LineStyle, get_flavour_colours, set_log_scale
from ectsearch.report.plots.inputs import compute_central_edges, draw_density
from ectsearch.report.plots.pt_bins import compute_pt_edges, get_marker_positions, get_marker_styles, set_pt_axis

PLOTTED_EFFICIENCY_PERCENTS = (60, 70, 77, 85)


def _list_present_flavours(models: Sequence[EvaluatedModel]) -> list[str]:
    present_flavours = {flavour for model in models for flavour in model.test_scores.list_flavours()}
    return [flavour for flavour in models[0].test_scores.task.flavour_names if flavour in present_flavours]


def plot_discriminants(models: Sequence[EvaluatedModel]) -> FigureBlock:
    """Plot the test distribution of the discriminant per flavour, with one panel for each of `models`."""
    task = models[0].test_scores.task
    signal, colours = task.classes[0], get_flavour_colours(task.flavour_names)
    legend: dict[str, LineStyle] = {f"{name} jets": {"color": colours[name]} for name in _list_present_flavours(models)}
    canvas = Canvas(len(models), legend, titles=[model.name for model in models])
    for panel, model in zip(canvas.panels, models, strict=True):
        scores, discriminant = model.test_scores, model.test_scores.discriminant
        edges = compute_central_edges(discriminant)
        for flavour in scores.list_flavours():
            is_flavour = scores.get_flavour_mask(flavour)
            weights = select_weights(scores.weights, is_flavour)
            draw_density(panel, discriminant[is_flavour], edges, legend[f"{flavour} jets"], weights)
        panel.set(ylabel="Density", xlim=(edges[0], edges[-1]))
        panel.set_xlabel("$D_b$" if signal == "b" else f"D_{signal}", parse_math=signal == "b")
        set_log_scale(panel)
        panel.set_ylim(top=4 * panel.get_ylim()[1])
        transform = panel.get_xaxis_transform()
        for percent in PLOTTED_EFFICIENCY_PERCENTS:
            cut, label = model.cuts.at_efficiency[percent], f"{percent}%"
            panel.axvline(cut, **REFERENCE_LINE_STYLE)
            panel.text(
                cut, 0.96, label, size="x-small", clip_on=True, transform=transform, rotation=90, ha="right", va="top"
            )
    return canvas.render_block(
        "Discriminant",
        f"D_{signal} of the test jets. Vertical lines are the cuts for the labelled {signal} efficiencies on the "
        "validation split.",
    )


def plot_rates_by_pt(models: Sequence[EvaluatedModel]) -> FigureBlock:
    """Plot the signal efficiency and the rejections of `models`, which share a data set, in bins of jet pT."""
    pt_per_model = [model.read_test_pt() for model in models]
    edges, styles = compute_pt_edges(max(pt_per_model, key=len)), get_marker_styles(models)
    signal = models[0].test_scores.task.classes[0]
    standard_metrics = {
        metric.background: metric for model in models for metric in list_rejection_metrics(model.test_scores.task)
    }
    metrics = [standard_metrics[flavour] for flavour in _list_present_flavours(models) if flavour != signal]
    canvas = Canvas(2 * len(metrics), styles, max_column_count=2)
    for metric, efficiency_panel, rejection_panel in zip(metrics, canvas.panels[::2], canvas.panels[1::2], strict=True):
        percent = metric.efficiency_percent
        for index, (model, pt) in enumerate(zip(models, pt_per_model, strict=True)):
            scores = model.test_scores
            if metric.background not in scores.list_flavours():
                continue
            is_tagged = scores.discriminant >= model.cuts.at_efficiency[percent]
            positions = get_marker_positions(edges, index, len(models))
            for panel, flavour in ((efficiency_panel, signal), (rejection_panel, metric.background)):
                mask = scores.get_flavour_mask(flavour)
                rates = _compute_binned_rates(pt[mask], is_tagged[mask], select_weights(scores.weights, mask), edges)
                _draw_rates(panel, edges, positions, *rates, styles[model.name], is_inverse=flavour != signal)
        efficiency_panel.axhline(percent / 100, **REFERENCE_LINE_STYLE)
        efficiency_panel.set_ylabel(f"{signal} efficiency, {percent:g}% cut", parse_math=False)
        rejection_panel.set_ylabel(f"{metric.background} rejection, {percent:g}% cut", parse_math=False)
        rejection_panel.set_ylim(0, None)
    for panel in canvas.panels:
        set_pt_axis(panel, edges)
    return canvas.render_block(
        "Efficiency and rejection vs. jet pT",
        f"The cut on D_{signal} is independent of pT. It is computed on the validation split and applied to the test "
        "split. Error bars are 68% Wilson intervals. An arrow marks a lower limit in a bin where no background jet "
        "passes.",
    )


def _compute_binned_rates(
    pt: np.ndarray, is_tagged: np.ndarray, weights: np.ndarray | None, edges: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the pass rate and the effective jet count of each bin of `edges`. Both are 0 for an empty bin."""
    weights = np.ones(len(pt)) if weights is None else weights
    # `np.histogram` subtracts cumulative sums, which loses the small weights of a steeply falling spectrum.
    bin_indices = np.digitize(pt, edges[1:-1])
    passing_sums, sums, square_sums = (
        np.bincount(bin_indices, terms, len(edges) - 1) for terms in (weights * is_tagged, weights, weights**2)
    )
    return passing_sums / np.where(sums > 0, sums, 1), sums**2 / np.where(sums > 0, square_sums, 1)


def _draw_rates(
    panel: Axes,
    edges: np.ndarray,
    positions: np.ndarray,
    rates: np.ndarray,
    effective_counts: np.ndarray,
    style: LineStyle,
    is_inverse: bool,
) -> None:
    """Draw the pass rate of each non-empty bin at `positions`, or the rejection if `is_inverse` is set."""
    has_jets = effective_counts > 0
    values, positions = rates[has_jets], positions[has_jets]
    low, high = compute_wilson_interval(values, effective_counts[has_jets])
    is_limit = is_inverse & (values == 0)
    if is_inverse:
        values, low, high = 1 / np.where(is_limit, high, values), 1 / high, 1 / np.where(is_limit, high / 1.2, low)
    x_errors = [positions - edges[:-1][has_jets], edges[1:][has_jets] - positions]
    y_errors = np.abs([values - low, high - values])
    panel.errorbar(positions, values, y_errors, x_errors, lolims=is_limit, elinewidth=1, **style)
