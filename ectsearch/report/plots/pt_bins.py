"""The bins, markers and x axis that all plots versus jet pT share."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from ectsearch.report.evaluated_models import EvaluatedModel
from ectsearch.report.plots.canvas import MARKERS, LineStyle, get_model_style, set_log_scale

JETS_PER_PT_BIN = 3000
MIN_PT_BIN_COUNT, MAX_PT_BIN_COUNT = 4, 10


def compute_pt_edges(pt: np.ndarray) -> np.ndarray:
    """Return the edges of equally populated bins, or of one bin around `pt` if it is constant."""
    bin_count = int(np.clip(len(pt) // JETS_PER_PT_BIN, MIN_PT_BIN_COUNT, MAX_PT_BIN_COUNT))
    edges = np.unique(np.quantile(pt, np.linspace(0, 1, bin_count + 1)))
    return edges if len(edges) > 1 else edges * [0.9, 1.1]


def get_marker_styles(models: Sequence[EvaluatedModel]) -> dict[str, LineStyle]:
    """Return the marker style of each of `models` by name."""
    return {
        model.name: get_model_style(index) | {"marker": MARKERS[index % len(MARKERS)], "linestyle": "none"}
        for index, model in enumerate(models)
    }


def get_marker_positions(edges: np.ndarray, model_index: int, model_count: int) -> np.ndarray:
    """Return one x position per bin of `edges`, offset for `model_index` of `model_count` to separate error bars."""
    return edges[:-1] * (edges[1:] / edges[:-1]) ** (0.3 + 0.4 * (model_index + 1) / (model_count + 1))


def set_pt_axis(panel: Axes, edges: np.ndarray) -> None:
    """Make the x axis of `panel` a logarithmic pT axis that spans `edges`."""
    panel.set(xlabel="Jet $p_T$ [GeV]", xlim=(edges[0], edges[-1]))
    set_log_scale(panel, "x")
