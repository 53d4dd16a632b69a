"""Plots of the input distributions per flavour."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import NullLocator

from ectsearch.data import schema
from ectsearch.data.dataset import DataSet
from ectsearch.data.jets import Jets
from ectsearch.data.schema import Collection, Column
from ectsearch.evaluation.regression import is_present
from ectsearch.evaluation.uncertainty import select_weights
from ectsearch.report.blocks import FigureBlock
from ectsearch.report.plots.canvas import Canvas, LineStyle, get_flavour_colours, set_log_scale

MAX_PLOTTED_JET_COUNT = 50_000
BIN_COUNT = 30
TAIL_FRACTION = 0.005  # Excluded at each end of a distribution, so that outliers do not determine the axis range.
HISTOGRAM_STYLE: LineStyle = {"linewidth": 1.5}
SPLIT_STYLES: dict[str, LineStyle] = {"train": {"linestyle": "-"}, "valid": {"linestyle": "--", "linewidth": 1.0}}

type Binning = Callable[[np.ndarray], np.ndarray]  # Maps values to bin edges.
type Samples = Mapping[tuple[str, str], Jets]  # Keyed by flavour and split.


def compute_central_edges(values: np.ndarray) -> np.ndarray:
    """Return the edges of `BIN_COUNT` equal-width bins that cover `values` except `TAIL_FRACTION` at each end."""
    low, high = _compute_central_range(values)
    padding = 0.5 * max(1, abs(low)) if low == high else 0
    return np.linspace(low - padding, high + padding, BIN_COUNT + 1)


def _compute_integer_edges(values: np.ndarray) -> np.ndarray:
    low, high = _compute_central_range(values)
    return np.arange(low - 0.5, high + 1)


def _compute_central_range(values: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(values, [TAIL_FRACTION, 1 - TAIL_FRACTION], method="nearest") if len(values) else (0, 1)
    return float(low), float(high)


def _create_symmetric_binning(limit: float) -> Binning:
    """Return a fixed binning from `-limit` to `limit`.

    Impact parameters need it: their tails (strange hadrons, conversions) are far wider than b and c decay lengths.
    """
    return lambda _: np.linspace(-limit, limit, BIN_COUNT + 2)


def _compute_feature_edges(values: np.ndarray) -> np.ndarray:
    """Return one bin per integer for small counts and flags, and otherwise the central edges."""
    is_small_integer = len(values) and np.ptp(values) <= 2 * BIN_COUNT and (values == values.round()).all()
    return np.arange(values.min() - 0.5, values.max() + 1) if is_small_integer else compute_central_edges(values)


@dataclass(frozen=True)
class Quantity:
    """A plotted input.

    Attributes:
        label: Label of the x axis, in mathtext.
        get_values: Returns one value per jet or per item, which is NaN if it is missing.
        compute_edges: Returns the bin edges for the values.
        is_log_scale: Whether the y axis is logarithmic.
        tick_labels: The names of a categorical input's values 0, 1 and so on.
    """

    label: str
    get_values: Callable[[Jets], np.ndarray]
    compute_edges: Binning = compute_central_edges
    is_log_scale: bool = False
    tick_labels: tuple[str, ...] = ()


JET_QUANTITIES = {
    "pt": Quantity("Jet $p_T$ [GeV]", lambda jets: jets.jet["jet_pt"], is_log_scale=True),
    "eta": Quantity("Jet η", lambda jets: jets.jet["jet_eta"]),
    "phi": Quantity("Jet φ", lambda jets: jets.jet["jet_phi"]),
    "mass": Quantity("Jet mass [GeV]", lambda jets: jets.jet["jet_mass"]),
}


def _escape_mathtext(text: str) -> str:
    return text.replace("$", r"\$")


def _build_count_quantity(collection: Collection, index: int) -> Quantity:
    label = f"{'Tracks' if collection.name == 'tracks' else _escape_mathtext(collection.name)} per jet"
    return Quantity(label, lambda jets: jets.select_collection(index).track_counts, _compute_integer_edges)


def _build_feature_quantity(column: Column) -> Quantity:
    def get_values(jets: Jets) -> np.ndarray:
        values = (jets.jet | jets.track)[column.key]
        if not column.categories:
            return np.where(is_present(column, values), values, np.nan)
        is_category = values[:, None] == np.array(column.categories, np.float32)
        return np.where(is_category.any(1), is_category.argmax(1), np.nan)

    label, tick_labels = _escape_mathtext(column.name), tuple(f"{category:g}" for category in column.categories)
    if tick_labels:
        return Quantity(label, get_values, lambda _: np.arange(len(tick_labels) + 1) - 0.5, True, tick_labels)
    return Quantity(label, get_values, _compute_feature_edges, column.transform != "none")


def _create_impact_parameter_getter(name: str, is_significance: bool = False) -> Callable[[Jets], np.ndarray]:
    def get_values(jets: Jets) -> np.ndarray:
        # An item without a measurement, in a list of charged and neutral candidates, has fill values in these columns.
        columns = [column for column in ("track_d0", "track_z0", *schema.ERROR_COLUMNS) if column in jets.track]
        is_unmeasured = np.all([jets.track[column] == schema.FILL_VALUES[column] for column in columns], axis=0)
        values = jets.track[f"track_{name}"] / (jets.track[f"track_{name}_error"] if is_significance else 1)
        return np.where(is_unmeasured, np.nan, values)

    return get_values


def _list_standard_quantities(collection: Collection, has_errors: bool) -> list[Quantity]:
    """Return the standard quantities that `collection` has. Each error is plotted as a significance."""
    prefix = "Track " if collection.name == "tracks" else ""
    quantities = {
        "pt": Quantity(f"{prefix}$p_T$ [GeV]", lambda jets: jets.track["track_pt"], is_log_scale=True),
        "eta": Quantity(f"{prefix}η", lambda jets: jets.track["track_eta"]),
        "phi": Quantity(f"{prefix}φ", lambda jets: jets.track["track_phi"]),
        "charge": Quantity(f"{prefix}charge", lambda jets: jets.track["track_charge"], _compute_integer_edges),
    }
    for name, symbol, limit in (("d0", "$d_0$", 2), ("z0", "$z_0$", 3)):
        get_values = _create_impact_parameter_getter(name)
        quantities[name] = Quantity(f"{prefix}{symbol} [mm]", get_values, _create_symmetric_binning(limit), True)
        if has_errors:
            label, get_values = f"{prefix}{symbol} / σ({symbol})", _create_impact_parameter_getter(name, True)
            quantities[f"{name}_error"] = Quantity(label, get_values, _create_symmetric_binning(40), True)
    return [
        quantities[name] for name in schema.TRACK_QUANTITIES if name in collection.quantities and name in quantities
    ]


def plot_inputs(dataset: DataSet) -> list[FigureBlock]:
    """Plot the inputs of the jets and of each collection, in the training and validation splits of `dataset`."""
    samples, colours = _read_samples(dataset), get_flavour_colours(dataset.schema.classes)
    has_errors = schema.ERROR_COLUMNS[0] in dataset.columns
    caption = (
        f"Up to {MAX_PLOTTED_JET_COUNT:,} {'weighted' if schema.JET_WEIGHT in dataset.columns else 'unweighted'} jets "
        "per split. Each histogram is normalised to unit area, including the values outside the axis range. Missing "
        "values are excluded."
    )
    collections = dataset.schema.collections
    quantities = [JET_QUANTITIES[name] for name in dataset.schema.jet_quantities]
    quantities += [_build_count_quantity(collection, index) for index, collection in enumerate(collections)]
    quantities += map(_build_feature_quantity, dataset.schema.get_columns("feature", "jets"))
    blocks = [_draw_distributions(quantities, samples, colours, is_per_jet=True).render_block("Jet inputs", caption)]
    for index, collection in enumerate(collections):
        quantities = _list_standard_quantities(collection, has_errors)
        quantities += map(_build_feature_quantity, dataset.schema.get_columns("feature", collection.name))
        if not quantities:
            continue
        collection_samples = {key: jets.select_collection(index) for key, jets in samples.items()}
        canvas = _draw_distributions(quantities, collection_samples, colours, is_per_jet=False)
        title = "Track inputs" if collection.name == "tracks" else f"Inputs of {collection.name}"
        lacks_errors = "d0" in collection.quantities and not has_errors
        note = " Significances are omitted because this data set has no track errors." if lacks_errors else ""
        blocks.append(canvas.render_block(title, caption + note))
    return blocks


def _read_samples(dataset: DataSet) -> Samples:
    optional_columns = (*schema.ERROR_COLUMNS, schema.COLLECTION_INDEX, schema.JET_WEIGHT)
    columns = [schema.LABEL, *schema.JET_COLUMNS, *schema.TRACK_COLUMNS]
    columns += [name for name in optional_columns if name in dataset.columns]
    columns += [column.key for column in dataset.schema.get_columns("feature")]
    samples = {}
    for split in SPLIT_STYLES:
        if dataset.splits[split]:
            jets = dataset.read_sample(split, MAX_PLOTTED_JET_COUNT, columns)
            labels = jets.jet[schema.LABEL]
            for label in np.unique(labels):
                samples[dataset.schema.classes[label], split] = jets.take(np.flatnonzero(labels == label))
    return samples


def _draw_distributions(
    quantities: Sequence[Quantity], samples: Samples, colours: Mapping[str, str], is_per_jet: bool
) -> Canvas:
    """Draw one panel for each of `quantities`, with one histogram for each of `samples` in its flavour's colour."""
    legend: dict[str, LineStyle] = {f"{flavour} jets": {"color": colours[flavour]} for flavour, _ in samples}
    legend |= {f"{split} split": style | {"color": "black"} for split, style in SPLIT_STYLES.items()}
    canvas = Canvas(len(quantities), legend)
    weights_by_sample = {
        key: np.repeat(jets.jet[schema.JET_WEIGHT], 1 if is_per_jet else jets.track_counts)
        for key, jets in samples.items()
        if schema.JET_WEIGHT in jets.jet
    }
    for panel, quantity in zip(canvas.panels, quantities, strict=True):
        values_by_sample = {key: quantity.get_values(jets) for key, jets in samples.items()}
        all_values = np.concatenate(list(values_by_sample.values()))
        all_values = all_values[np.isfinite(all_values)]
        edges = quantity.compute_edges(all_values)
        for (flavour, split), values in values_by_sample.items():
            is_finite, style = np.isfinite(values), SPLIT_STYLES[split] | {"color": colours[flavour]}
            weights = select_weights(weights_by_sample.get((flavour, split)), is_finite)
            draw_density(panel, values[is_finite], edges, style, weights)
        panel.set(xlabel=quantity.label, ylabel="Density", xlim=(edges[0], edges[-1]))
        if tick_labels := quantity.tick_labels:
            panel.set_xticks(range(len(tick_labels)), tick_labels, rotation=90 if len(tick_labels) > 8 else 0)
            panel.xaxis.set_minor_locator(NullLocator())
        if quantity.is_log_scale and np.histogram(all_values, edges)[0].any():
            set_log_scale(panel)
        else:
            panel.set_ylim(bottom=0)
    return canvas


def draw_density(
    panel: Axes, values: np.ndarray, edges: np.ndarray, style: LineStyle, weights: np.ndarray | None = None
) -> None:
    """Draw a histogram of `values` with `weights` on `panel` in `style`, normalised with the values outside `edges`."""
    total = len(values) if weights is None else weights.sum()
    density = np.histogram(values, edges, weights=weights)[0] / (total or 1) / np.diff(edges)
    # `mplhep.histplot` reads `rcParams["backend"]`, which would select a backend for the caller's process.
    panel.stairs(density, edges, baseline=None, **HISTOGRAM_STYLE | style)
