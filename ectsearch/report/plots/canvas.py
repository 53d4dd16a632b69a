"""Figure style and layout. Layout is computed here, because matplotlib's layout engines draw each figure twice."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import matplotlib.style
import mplhep
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import TABLEAU_COLORS, hsv_to_rgb, to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter, NullLocator

from ectsearch.report.blocks import FigureBlock

type LineStyle = dict[str, Any]  # Keyword arguments of `Line2D`.

FLAVOUR_COLOURS = {"b": "#d62728", "c": "#2ca02c", "light": "#1f77b4"}
# Petroff's colour sequence, which is distinguishable with colour vision deficiency (arXiv:2107.02270).
COLOURS = ("#3f90da", "#bd1f01", "#ffa90e", "#832db6", "#717581", "#a96b59", "#92dadd", "#e76300", "#b9ac70")
MARKERS = "osD^v"
REFERENCE_LINE_STYLE: LineStyle = {"color": "0.45", "linewidth": 0.8, "linestyle": ":"}

# Dimensions in inches.
PANEL_WIDTH, PANEL_HEIGHT, RATIO_PANEL_HEIGHT = 3.3, 2.6, 0.9
LEFT_MARGIN, RIGHT_MARGIN, BOTTOM_MARGIN, TOP_MARGIN = 0.8, 0.2, 0.55, 0.15
LEGEND_ROW_HEIGHT, LEGEND_HANDLE_WIDTH, CHARACTER_WIDTH, TITLE_LINE_HEIGHT = 0.24, 0.7, 0.085, 0.17

MAX_TITLE_LINE_LENGTH = 44
PNG_DPI = 130

# Scales mplhep's ROOT style down to the panel size.
_STYLE_OVERRIDES = {
    "font.size": 11,
    "font.family": ["TeX Gyre Heros", "DejaVu Sans"],
    "axes.linewidth": 1,
    "axes.titlesize": "small",
    "axes.titley": 1.0,
    "axes.unicode_minus": True,
    "axes.formatter.useoffset": False,
    "lines.linewidth": 1.5,
    "lines.markersize": 4.5,
    "legend.fontsize": 10,
    "legend.handlelength": 2.2,
    **{f"{axis}tick.{key}": size for axis in "xy" for key, size in {"major.size": 6, "minor.size": 3}.items()},
}


def use_report_style() -> AbstractContextManager[None]:
    """Return the context in which figures must be created and rendered. It restores `rcParams` on exit."""
    return matplotlib.style.context(["default", mplhep.style.ROOT, _STYLE_OVERRIDES])


def get_model_style(index: int) -> LineStyle:
    """Return the line style of the model at `index`. The dash pattern changes when the colours are exhausted."""
    return {"color": COLOURS[index % len(COLOURS)], "linestyle": ("-", "-.", ":")[index // len(COLOURS) % 3]}


def get_flavour_colours(flavours: Sequence[str]) -> dict[str, str]:
    """Return a distinct colour for each of `flavours`. `FLAVOUR_COLOURS` applies if there are at most ten."""
    if len(flavours) > len(TABLEAU_COLORS):
        # Neighbouring hues alternate in brightness.
        hsv_colours = [(index / len(flavours), 0.85, 0.6 if index % 2 else 0.9) for index in range(len(flavours))]
        return {name: to_hex(hsv_to_rgb(colour).tolist()) for name, colour in zip(flavours, hsv_colours, strict=True)}
    reserved_colours = {FLAVOUR_COLOURS.get(name) for name in flavours}
    unused_colours = (colour for colour in map(to_hex, TABLEAU_COLORS) if colour not in reserved_colours)
    return {name: FLAVOUR_COLOURS.get(name) or next(unused_colours) for name in flavours}


class Canvas:
    """A figure with a grid of panels below one legend.

    Legend labels and titles can contain user input, so `$` and a leading `_` have no special meaning in them.

    Args:
        panel_count: Number of panels.
        legend: Line styles by label.
        max_column_count: Maximum number of panels per row.
        has_ratio_panels: Whether to add a ratio panel below each panel.
        titles: One title per panel, or empty.

    Attributes:
        figure: The matplotlib figure, which is not registered with pyplot.
        panels: Axes in row-major order.
        ratio_panels: Axes that share the x axes of `panels`, or empty.
    """

    def __init__(
        self,
        panel_count: int,
        legend: Mapping[str, LineStyle],
        max_column_count: int = 3,
        has_ratio_panels: bool = False,
        titles: Sequence[str] = (),
    ) -> None:
        column_count = min(max_column_count, panel_count)
        row_count = math.ceil(panel_count / column_count)
        titles = [textwrap.fill(title, MAX_TITLE_LINE_LENGTH) for title in titles]
        title_height = TITLE_LINE_HEIGHT * max((title.count("\n") + 1 for title in titles), default=0)
        ratio_height = RATIO_PANEL_HEIGHT if has_ratio_panels else 0.0
        cell_width = LEFT_MARGIN + PANEL_WIDTH + RIGHT_MARGIN
        cell_height = BOTTOM_MARGIN + ratio_height + PANEL_HEIGHT + TOP_MARGIN + title_height
        legend_entry_width = LEGEND_HANDLE_WIDTH + CHARACTER_WIDTH * max(map(len, legend), default=0)
        width = max(column_count * cell_width, LEFT_MARGIN + legend_entry_width)
        legend_column_count = max(1, int((width - LEFT_MARGIN) / legend_entry_width))
        height = row_count * cell_height + LEGEND_ROW_HEIGHT * math.ceil(len(legend) / legend_column_count) + 0.05
        self.figure = Figure((width, height))
        self.panels: list[Axes] = []
        self.ratio_panels: list[Axes] = []

        def add_axes(left: float, bottom: float, axes_height: float, sharex: Axes | None = None) -> Axes:
            rectangle = (left / width, bottom / height, PANEL_WIDTH / width, axes_height / height)
            return self.figure.add_axes(rectangle, sharex=sharex)

        for index in range(panel_count):
            row_index, column_index = divmod(index, column_count)
            left = LEFT_MARGIN + column_index * cell_width
            bottom = BOTTOM_MARGIN + (row_count - 1 - row_index) * cell_height
            self.panels.append(panel := add_axes(left, bottom + ratio_height, PANEL_HEIGHT))
            if has_ratio_panels:
                self.ratio_panels.append(add_axes(left, bottom, RATIO_PANEL_HEIGHT - 0.08, panel))
                panel.tick_params(labelbottom=False)
            if titles:
                panel.set_title(titles[index], parse_math=False, loc="left")
        if legend:
            handles = [Line2D([], [], **style) for style in legend.values()]
            anchor = ((LEFT_MARGIN - 0.15) / width, 1.0)
            # The labels are set afterwards, so that matplotlib does not interpret them.
            legend_artist = self.figure.legend(
                handles, ["?"] * len(handles), loc="upper left", bbox_to_anchor=anchor, ncols=legend_column_count
            )
            for text, label in zip(legend_artist.get_texts(), legend, strict=True):
                text.set(text=label, parse_math=False)

    def render_block(self, title: str, caption: str) -> FigureBlock:
        """Render the figure as PNG and PDF, and return it as a block with `title` and `caption`."""
        png, pdf = io.BytesIO(), io.BytesIO()
        self.figure.savefig(png, format="png", dpi=PNG_DPI, metadata={"Software": None})
        self.figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        return FigureBlock(title, caption, png.getvalue(), pdf.getvalue())


def set_log_scale(panel: Axes, axis_name: Literal["x", "y"] = "y") -> None:
    """Make the axis `axis_name` of `panel` logarithmic. Call it after plotting, because the ticks depend on the range.

    A narrow range has labels at 1, 2 and 5 times each power of ten, and a wide range only at powers of ten.
    """
    panel.set(**{f"{axis_name}scale": "log"})
    axis = panel.xaxis if axis_name == "x" else panel.yaxis
    decade_count = np.ptp(np.log10(panel.get_xlim() if axis_name == "x" else panel.get_ylim()))
    if decade_count < 2.5:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if decade_count > 0.8 else "all"))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axis.set_minor_formatter(NullFormatter())


def set_integer_x_ticks(panel: Axes) -> None:
    """Restrict the x ticks of `panel` to integers, without minor ticks."""
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    panel.xaxis.set_minor_locator(NullLocator())


def draw_placeholder(panel: Axes, text: str) -> None:
    """Draw `text` at the centre of a `panel` that has no data."""
    panel.text(0.5, 0.5, text, transform=panel.transAxes, ha="center", va="center", color="0.4")
