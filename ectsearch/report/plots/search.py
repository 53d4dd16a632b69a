"""Plots of a search: its history, Pareto front and parameter importance. All metrics are validation metrics."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from ectsearch.evaluation.estimates import MIN_PASSING_JET_COUNT
from ectsearch.report.blocks import FigureBlock, TextBlock
from ectsearch.report.evaluated_models import EvaluatedRun
from ectsearch.report.evaluation_tables import format_objective_label
from ectsearch.report.importance import (
    MIN_R_SQUARED,
    get_required_trial_count,
    get_varied_parameters,
    measure_importance,
)
from ectsearch.report.plots.canvas import (
    COLOURS,
    REFERENCE_LINE_STYLE,
    Canvas,
    LineStyle,
    set_integer_x_ticks,
    set_log_scale,
)
from ectsearch.runs.trials import Trial, get_best_trials, get_pareto_front

STATE_STYLES: dict[str, LineStyle] = {
    "complete": {"color": COLOURS[0], "marker": "o", "linestyle": "none"},
    "pruned": {"color": COLOURS[4], "marker": "o", "linestyle": "none", "markerfacecolor": "none"},
    "running": {"color": COLOURS[2], "marker": ">", "linestyle": "none"},
    "failed": {"color": "black", "marker": "x", "linestyle": "none"},
}
BEST_VALUE_STYLE: LineStyle = {"color": COLOURS[1], "drawstyle": "steps-post", "zorder": 1}
WINNER_STYLE: LineStyle = {
    "color": COLOURS[1],
    "marker": "*",
    "markersize": 15,
    "markerfacecolor": "none",
    "linestyle": "none",
}


def plot_search(evaluated_run: EvaluatedRun, trials: Sequence[Trial]) -> FigureBlock:
    """Plot the objective of the `trials` of `evaluated_run` versus trial ID, epoch and latency."""
    config, winner = evaluated_run.run.config, evaluated_run.winner
    selectable_trials = get_best_trials(trials)
    # The winner has no search trial if it is the paper's configuration.
    winner_name = winner.trial.candidate_name or winner.trial.name
    winner_trial = next((trial for trial in selectable_trials if trial.name == winner_name), None)
    legend = {state: style for state, style in STATE_STYLES.items() if any(trial.state == state for trial in trials)}
    legend["running best, Pareto front"] = BEST_VALUE_STYLE
    if winner_trial:
        legend["winner's trial"] = WINNER_STYLE
    canvas = Canvas(3, legend, titles=[winner.name, "", ""])
    history_panel, curve_panel, pareto_panel = canvas.panels

    _draw_history(history_panel, trials)
    _draw_learning_curves(curve_panel, trials)
    _draw_pareto_front(pareto_panel, selectable_trials)
    if winner_trial:
        history_panel.plot(winner_trial.id, winner_trial.value, **WINNER_STYLE)
        pareto_panel.plot(winner_trial.cost["latency_us"], winner_trial.value, **WINNER_STYLE)
    if config.max_latency_us:
        pareto_panel.axvline(config.max_latency_us, **REFERENCE_LINE_STYLE)

    history_panel.set_xlabel("Trial")
    curve_panel.set_xlabel("Epoch")
    pareto_panel.set_xlabel(f"Latency [µs per jet, {'batch size 1' if config.latency == 'single' else 'batched'}]")
    set_integer_x_ticks(history_panel)
    set_integer_x_ticks(curve_panel)
    set_log_scale(pareto_panel, "x")
    for panel in canvas.panels:
        panel.set_ylabel(f"Validation {format_objective_label(config)}", parse_math=False)

    caption = (
        "Left: the best epoch of each trial; trials below the dotted line failed or completed no epoch. Middle: "
        "learning curves. Right: the Pareto front connects the trials that no faster trial outperforms. A pruned "
        "trial stopped early, so its value underestimates its result after full training."
    )
    if config.max_latency_us:
        caption += " The vertical line is the latency budget."
    if any(trial.is_objective_withheld for trial in trials):
        caption += (
            f" Rejections computed from fewer than {MIN_PASSING_JET_COUNT} mistagged jets are plotted only to show "
            "the ranking."
        )
    return canvas.render_block("Search history and Pareto front", caption)


def _draw_history(panel: Axes, trials: Sequence[Trial]) -> None:
    for state, style in STATE_STYLES.items():
        state_trials = [trial for trial in trials if trial.state == state]
        values_by_id = {trial.id: trial.value for trial in state_trials if trial.epoch_count and state != "failed"}
        ids_without_value = [trial.id for trial in state_trials if trial.id not in values_by_id]
        panel.plot(list(values_by_id), list(values_by_id.values()), **style)
        panel.plot(ids_without_value, [0.06] * len(ids_without_value), transform=panel.get_xaxis_transform(), **style)
    running_best = np.fmax.accumulate([trial.value if trial.is_selectable else np.nan for trial in trials])
    panel.plot([trial.id for trial in trials], running_best, **BEST_VALUE_STYLE)
    panel.margins(y=0.1)
    if any(trial.state == "failed" or not trial.epoch_count for trial in trials):
        low, high = panel.get_ylim()
        panel.axhline(low, **REFERENCE_LINE_STYLE)
        panel.set_ylim(low - 0.14 * (high - low), high)
    panel.set_xlim(trials[0].id - 0.8, trials[-1].id + 0.8)


def _draw_learning_curves(panel: Axes, trials: Sequence[Trial]) -> None:
    for trial in trials:
        if values := trial.objective_values:
            style: LineStyle = STATE_STYLES[trial.state] | {"linestyle": "-", "linewidth": 0.8, "markevery": [-1]}
            panel.plot(np.arange(1, trial.epoch_count + 1), values, **style)


def _draw_pareto_front(panel: Axes, trials: Sequence[Trial]) -> None:
    groups = [([trial for trial in trials if trial.state == state], style) for state, style in STATE_STYLES.items()]
    for group, style in [*groups, (get_pareto_front(trials)[::-1], BEST_VALUE_STYLE)]:
        panel.plot([trial.cost["latency_us"] for trial in group], [trial.value for trial in group], **style)
    panel.margins(0.1)


def plot_importance(evaluated_run: EvaluatedRun, trials: Sequence[Trial]) -> FigureBlock | TextBlock:
    """Plot the parameter importance for the `trials` of `evaluated_run`, or state why it cannot be estimated."""
    title = "Parameter importance"
    trials = [trial for trial in trials if trial.is_selectable]
    parameters = get_varied_parameters(trials, evaluated_run.run.config.settings)
    required_count = get_required_trial_count(len(parameters))
    if len(trials) < required_count:
        return TextBlock(f"Not estimated: {len(trials)} trials have a result; {required_count} are required.", title)
    if not parameters:
        return TextBlock("Not estimated: no parameter varies among the trials.", title)
    importance = measure_importance(parameters, [trial.value for trial in trials])
    if importance.r_squared < MIN_R_SQUARED:
        return TextBlock(
            f"Not estimated: the parameters of the {len(trials)} trials do not predict their ranks (cross-validated "
            f"R² = {importance.r_squared:.2f}; {MIN_R_SQUARED:g} is required). More trials may increase R².",
            title,
        )
    canvas = Canvas(1, {}, titles=[evaluated_run.winner.name])
    panel, decreases = canvas.panels[0], importance.r_squared_decreases.values()
    positions = -np.arange(len(decreases))
    values, errors = [decrease.value for decrease in decreases], [decrease.error for decrease in decreases]
    panel.barh(positions, values, 0.4, xerr=errors, color=COLOURS[0])
    for position, name in zip(positions, importance.r_squared_decreases, strict=True):
        panel.text(0.03, position + 0.22, name, transform=panel.get_yaxis_transform(), va="bottom", parse_math=False)
    panel.yaxis.set_major_locator(NullLocator())
    panel.set(xlabel="Decrease in R² when shuffled", ylim=(positions[-1] - 0.6, 0.9))
    return canvas.render_block(
        title,
        f"A random forest predicts the ranks of {len(trials)} trials from their parameters, with a cross-validated R² "
        f"of {importance.r_squared:.2f}. Each bar is the decrease in R² when one parameter is shuffled. The result "
        "applies only to the searched ranges, and pruning favours parameters that accelerate the first epochs.",
    )
