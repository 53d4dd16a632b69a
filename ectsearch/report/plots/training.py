"""Plots of the training and validation metrics per epoch."""

from collections.abc import Sequence

import numpy as np

from ectsearch.report.blocks import FigureBlock
from ectsearch.report.evaluated_models import EvaluatedModel
from ectsearch.report.evaluation_tables import METRIC_LABELS
from ectsearch.report.plots.canvas import Canvas, LineStyle, get_model_style, set_integer_x_ticks

VALIDATION_STYLE: LineStyle = {"marker": "."}
TRAINING_STYLE: LineStyle = {"linestyle": "--", "linewidth": 1.0, "marker": "x", "markersize": 3}
BEST_EPOCH_STYLE: LineStyle = {"linestyle": "none", "marker": "o", "markersize": 9, "markerfacecolor": "none"}


def plot_training_curves(models: Sequence[EvaluatedModel]) -> FigureBlock:
    """Plot the basic and auxiliary metrics of `models` per epoch, and mark the epoch whose weights were saved."""
    model_styles = {model.name: get_model_style(index) for index, model in enumerate(models)}
    curve_styles = {"validation": VALIDATION_STYLE, "training": TRAINING_STYLE, "best epoch": BEST_EPOCH_STYLE}
    legend = model_styles | {label: style | {"color": "black"} for label, style in curve_styles.items()}
    labels = {name: METRIC_LABELS[name] for name in models[0].evaluation.quality.basic_metrics}
    labels |= {name: name for model in models for name in model.evaluation.auxiliary if name in model.trial.history[0]}
    canvas = Canvas(len(labels), legend, max_column_count=2)
    for panel, (metric_name, label) in zip(canvas.panels, labels.items(), strict=True):
        for model in models:
            trial, style = model.trial, model_styles[model.name]
            epochs = np.arange(1, trial.epoch_count + 1)
            validation_values = [metrics.get(metric_name, np.nan) for metrics in trial.history]
            training_values = [metrics.get(f"train_{metric_name}", np.nan) for metrics in trial.history]
            best_index = int(np.argmax(trial.objective_values))
            panel.plot(epochs, validation_values, **style | VALIDATION_STYLE)
            panel.plot(epochs, training_values, **style | TRAINING_STYLE)
            panel.plot(epochs[best_index], validation_values[best_index], **style | BEST_EPOCH_STYLE)
        panel.set_xlabel("Epoch")
        panel.set_ylabel(label, parse_math=False)
        set_integer_x_ticks(panel)
    return canvas.render_block(
        "Training curves",
        "Measured on the data set that each model was trained on. Training metrics are computed over the last batches "
        "of each epoch, during weight updates and with dropout enabled.",
    )
