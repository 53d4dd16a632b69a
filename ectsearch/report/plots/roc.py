"""Plots of mistag rate and rejection versus signal efficiency, for models with the same data set and signal."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes

from ectsearch.evaluation.binary_tasks import get_binary_task, project_to_binary_task
from ectsearch.evaluation.estimates import MIN_PASSING_JET_COUNT, Estimate
from ectsearch.evaluation.quality import MISTAG_RATES
from ectsearch.evaluation.roc import RocCurve, list_backgrounds
from ectsearch.report.blocks import FigureBlock
from ectsearch.report.evaluated_models import EvaluatedModel
from ectsearch.report.plots.canvas import (
    REFERENCE_LINE_STYLE,
    Canvas,
    LineStyle,
    draw_placeholder,
    get_model_style,
    set_log_scale,
)

EFFICIENCY_GRID = np.linspace(0, 1, 201)[1:-1]
MIN_REJECTION_PLOT_EFFICIENCY = 0.5
CURVE_END_NOTE = f"Curves end where fewer than {MIN_PASSING_JET_COUNT} background jets pass the cut."


@dataclass(frozen=True)
class ErrorBand:
    """A curve of `values`, which are NaN where withheld, with `errors` of one standard deviation."""

    values: np.ndarray
    errors: np.ndarray

    def divide_by(self, reference: ErrorBand) -> ErrorBand:
        """Return the ratio to `reference`. The errors of `reference` are not propagated."""
        return ErrorBand(self.values / reference.values, self.errors / reference.values)

    def draw_curve(self, panel: Axes, efficiencies: np.ndarray, style: LineStyle) -> None:
        """Draw the curve and its band versus `efficiencies` on `panel` in `style`."""
        low, high = np.maximum(self.values - self.errors, self.values / 10), self.values + self.errors
        panel.fill_between(efficiencies, low, high, color=style["color"], alpha=0.2, linewidth=0)
        panel.plot(efficiencies, self.values, **style)


def _compute_mistag_band(curve: RocCurve, efficiencies: np.ndarray) -> ErrorBand:
    rates, errors = curve.compute_mistag_rates(efficiencies)
    return ErrorBand(np.where(curve.count_mistagged_jets(efficiencies) < MIN_PASSING_JET_COUNT, np.nan, rates), errors)


def _group_by_background(models: Sequence[EvaluatedModel]) -> dict[str, list[EvaluatedModel]]:
    """Return the `models` whose task includes each background, omitting backgrounds without a model."""
    groups: dict[str, list[EvaluatedModel]] = {name: [] for name in models[0].test_scores.task.flavour_names}
    for model in models:
        for background in list_backgrounds(model.test_scores):
            groups.setdefault(background, []).append(model)
    return {background: group for background, group in groups.items() if group}


def plot_mistag_rates(models: Sequence[EvaluatedModel]) -> FigureBlock:
    """Plot the mistag rate versus the signal efficiency of `models`, with one panel per binary task."""
    styles = {model.name: get_model_style(index) for index, model in enumerate(models)}
    models_by_background, task = _group_by_background(models), models[0].test_scores.task
    signal = task.classes[0]
    canvas = Canvas(len(models_by_background), styles)
    for panel, (background, panel_models) in zip(canvas.panels, models_by_background.items(), strict=True):
        for model in panel_models:
            style = styles[model.name]
            scores = project_to_binary_task(model.test_scores, get_binary_task(task, background))
            curve = RocCurve.from_scores(scores, background)
            _compute_mistag_band(curve, EFFICIENCY_GRID).draw_curve(panel, EFFICIENCY_GRID, style)
            for rate in MISTAG_RATES.values():
                if isinstance(efficiency := curve.measure_efficiency(rate), Estimate):
                    panel.errorbar(efficiency.value, rate, xerr=efficiency.error, marker="o", color=style["color"])
        for name, rate in MISTAG_RATES.items():
            panel.axhline(rate, **REFERENCE_LINE_STYLE)
            colour = REFERENCE_LINE_STYLE["color"]
            panel.text(0.04, rate * 1.1, name.capitalize(), color=colour, size="small", va="bottom")
        min_rate = min(0.5 * MISTAG_RATES["tight"], MIN_PASSING_JET_COUNT / len(curve.background))
        panel.set(xlim=(0, 1), ylim=(min_rate, 1))
        panel.set_xlabel(f"{signal} efficiency", parse_math=False)
        panel.set_ylabel(f"{background} mistag rate", parse_math=False)
        set_log_scale(panel)
    return canvas.render_block(
        f"Mistag rate vs. {signal} efficiency",
        "One panel per binary task, with the loose, medium and tight working points. A multi-class model ranks jets "
        f"by p_{signal} divided by the probability of the panel's background. {CURVE_END_NOTE} Bands are one "
        "standard deviation.",
    )


def plot_rejections(models: Sequence[EvaluatedModel]) -> FigureBlock:
    """Plot the rejection versus the signal efficiency of `models` per background, with ratios if there are several."""
    styles = {model.name: get_model_style(index) for index, model in enumerate(models)}
    signal, flavours = models[0].test_scores.task.classes[0], models[0].test_scores.task.flavour_names
    models_by_background = {name: group for name, group in _group_by_background(models).items() if name in flavours}
    efficiencies = EFFICIENCY_GRID[EFFICIENCY_GRID >= MIN_REJECTION_PLOT_EFFICIENCY]
    canvas = Canvas(len(models_by_background), styles, has_ratio_panels=len(models) > 1)
    for index, (background, panel_models) in enumerate(models_by_background.items()):
        panel, bands = canvas.panels[index], {}
        for model in panel_models:
            mistag_band = _compute_mistag_band(RocCurve.from_scores(model.test_scores, background), efficiencies)
            bands[model.name] = ErrorBand(1 / mistag_band.values, mistag_band.errors / mistag_band.values**2)
            bands[model.name].draw_curve(panel, efficiencies, styles[model.name])
        panel.set_xlim(MIN_REJECTION_PLOT_EFFICIENCY, 1)
        panel.set_ylabel(f"{background} rejection", parse_math=False)
        if all(np.isnan(band.values).all() for band in bands.values()):
            draw_placeholder(panel, "too few test jets")
        else:
            set_log_scale(panel)
        if canvas.ratio_panels:
            ratio_panel, reference_band = canvas.ratio_panels[index], bands[panel_models[0].name]
            for name, band in bands.items():
                band.divide_by(reference_band).draw_curve(ratio_panel, efficiencies, styles[name])
            ratio_panel.set_ylabel("Ratio", loc="center")
        (canvas.ratio_panels or canvas.panels)[index].set_xlabel(f"{signal} efficiency", parse_math=False)
    caption = (
        f"Cuts are applied to D_{signal}. Bands are one standard deviation and include the error of the cut. "
        f"{CURVE_END_NOTE}"
    )
    if canvas.ratio_panels:
        caption += (
            " Ratios are relative to the first model of each panel, and each band shows only the error of its model. "
            "The models are tested on the same jets, so their errors are correlated: compare them by the paired "
            "differences, not by the overlap of their bands."
        )
    return canvas.render_block(f"Rejection vs. {signal} efficiency", caption)
