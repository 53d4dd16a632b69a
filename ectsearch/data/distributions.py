"""Statistics of the input columns that depend strongly on units and conventions, and weakly on the physics process."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ectsearch.data.jets import Jets
from ectsearch.data.schema import COLLECTION_INDEX, ERROR_COLUMNS, FILL_VALUES, Column, Schema

WINDOW_JET_COUNT = 1000
LENGTH_COLUMNS = ("track_d0", "track_z0", *ERROR_COLUMNS)
# The lower quartile of a length measures the detector's resolution. Among top pairs, TeV jets, single flavours and
# ALICE, ATLAS and CMS simulation it varies by a factor of 2.4; using cm instead of mm changes it by a factor of 10.
MAX_QUARTILE_RATIOS = {"jet_pt": 300.0, "track_pt": 300.0} | dict.fromkeys(LENGTH_COLUMNS, 4.0)
# Resolution improves with pT, so lengths are compared on the soft tracks that every sample has.
SOFT_TRACK_MAX_GEV = 10.0
# Smaller magnitudes are the rounding errors of unsmeared tracks.
MIN_MAGNITUDE = 1e-4
# Above the resolution, and below the d0 of most tracks from strange-hadron decays.
DISPLACED_D0_RANGE_MM = (0.1, 1.0)
# A custom feature's expected magnitudes are those between these training quantiles, extended by the factor.
FEATURE_RANGE_QUANTILES = (0.01, 0.99)
FEATURE_RANGE_FACTOR = 10.0


@dataclass(frozen=True)
class Quartile:
    """The lower quartile of a column's magnitudes, with a confidence interval of three standard deviations."""

    value: float
    low: float
    high: float


def select_collection(jets: Jets, schema: Schema, name: str) -> Jets:
    """Return `jets`, which have `schema`, with only the items of the collection `name`."""
    return jets.select_collection(schema.get_collection_index(name))


def get_column_values(jets: Jets, schema: Schema, column: Column) -> np.ndarray:
    """Return the values of the custom `column` of `schema` in `jets`: one per jet, or per item of its owner."""
    if column.is_per_jet:
        return jets.jet[column.key]
    if COLLECTION_INDEX not in jets.track:
        return jets.track[column.key]
    return jets.track[column.key][jets.track[COLLECTION_INDEX] == schema.get_collection_index(column.owner)]


def is_present(column: Column, values: np.ndarray) -> np.ndarray:
    """Return whether each of `values` is one of the categories of `column`, or else is finite and not its sentinel."""
    if column.categories:
        return np.isin(values, np.array(column.categories, values.dtype))
    return np.isfinite(values) & (values != (np.nan if column.sentinel is None else column.sentinel))


def split_windows(jets: Jets) -> Iterator[Jets]:
    """Split `jets` into windows of at most `WINDOW_JET_COUNT`, to detect a change of units within a file."""
    if len(jets):
        yield from jets.iter_batches(math.ceil(len(jets) / math.ceil(len(jets) / WINDOW_JET_COUNT)))


def measure_quartiles(jets: Jets) -> dict[str, Quartile]:
    """Return the lower quartile of each pT column (GeV) and length column (mm) of `jets` that has values."""
    is_soft = (jets.track["track_pt"] < SOFT_TRACK_MAX_GEV) & ~_has_filled_lengths(jets)
    columns = {name: jets.track[name][is_soft] for name in LENGTH_COLUMNS if name in jets.track}
    columns |= {"jet_pt": jets.jet["jet_pt"][np.isfinite(jets.jet["jet_pt"])], "track_pt": jets.track["track_pt"]}
    # A jet's tracks have a common offset in z, so the effective sample size of z0 is the number of jets.
    sample_sizes = {"track_z0": len(jets)}
    return {
        name: _measure_quartile(values, min(sample_sizes.get(name, len(values)), len(values)))
        for name, values in columns.items()
        if len(values)
    }


def _has_filled_lengths(jets: Jets) -> np.ndarray:
    """Return whether each item has fill values instead of impact parameters, as a neutral particle does."""
    names = ["track_d0", "track_z0", *(ERROR_COLUMNS if ERROR_COLUMNS[0] in jets.track else ["track_charge"])]
    is_filled = np.ones(len(jets.track["track_pt"]), bool)
    for name in filter(jets.track.__contains__, names):
        is_filled &= jets.track[name] == FILL_VALUES[name]
    return is_filled


def iter_collection_quartiles(jets: Jets, schema: Schema) -> Iterator[tuple[str, str, Quartile]]:
    """Yield the results of `measure_quartiles` for each collection of `schema`, without the quantities that it lacks.

    Yields:
        A unique name, the standard column, and the quartile. The name is the column's for the jet and the first
        collection, and otherwise `COLLECTION.QUANTITY`.
    """
    for index, collection in enumerate(schema.collections):
        for column, quartile in measure_quartiles(select_collection(jets, schema, collection.name)).items():
            quantity = column.removeprefix("track_")
            if quantity in collection.quantities or (column == "jet_pt" and index == 0):
                yield f"{collection.name}.{quantity}" if index else column, column, quartile


def measure_feature(column: Column, values: np.ndarray) -> dict[str, float]:
    """Return the statistics of the non-empty `values` of the custom feature `column`, which a checkpoint stores.

    The keys are `missing_fraction`, `zero_fraction`, and for a continuous feature with non-zero values, `low` and
    `high`, the bounds of the expected magnitudes.
    """
    present_values = values[is_present(column, values)]
    magnitudes = np.abs(present_values[present_values != 0])
    statistics = {
        "missing_fraction": 1 - len(present_values) / len(values),
        "zero_fraction": (len(present_values) - len(magnitudes)) / len(values),
    }
    if len(magnitudes) and not column.categories:
        low, high = np.quantile(magnitudes.astype(np.float64), FEATURE_RANGE_QUANTILES).tolist()
        statistics |= {"low": low / FEATURE_RANGE_FACTOR, "high": high * FEATURE_RANGE_FACTOR}
    return statistics


def _measure_quartile(values: np.ndarray, independent_count: int) -> Quartile:
    magnitudes, count = np.sort(np.abs(values)), len(values)
    margin = 3 * count * math.sqrt(0.25 * 0.75 / independent_count)
    low_rank, high_rank = math.floor(count / 4 - margin), math.ceil(count / 4 + margin)
    value = max(float(magnitudes[count // 4]), MIN_MAGNITUDE)
    low = float(magnitudes[low_rank]) if low_rank >= 0 else 0.0
    high = max(float(magnitudes[high_rank]), MIN_MAGNITUDE) if high_rank < count else math.inf
    return Quartile(value, low, high)


def get_displaced_d0(jets: Jets) -> tuple[np.ndarray, np.ndarray]:
    """Return the d0 (mm) of the displaced tracks in `jets`, and whether each crosses its jet's axis downstream.

    Tracks from decays in flight cross it downstream.
    """
    d0 = jets.track["track_d0"]
    is_displaced = (np.abs(d0) > DISPLACED_D0_RANGE_MM[0]) & (np.abs(d0) < DISPLACED_D0_RANGE_MM[1])
    delta_phi = jets.track["track_phi"] - np.repeat(jets.jet["jet_phi"], jets.track_counts)
    return d0[is_displaced], d0[is_displaced] * np.sin(delta_phi[is_displaced]) > 0
