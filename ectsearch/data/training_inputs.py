"""The layouts and statistics of a model's training inputs, which its checkpoint stores."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ectsearch.data.distributions import (
    get_column_values,
    get_displaced_d0,
    iter_collection_quartiles,
    measure_feature,
    select_collection,
)
from ectsearch.data.loader import JetLoader
from ectsearch.data.schema import COLLECTION_INDEX, ERROR_COLUMNS, JET_COLUMNS, LABEL, TRACK_COLUMNS

SAMPLE_JET_COUNT = 10_000


@dataclass(frozen=True)
class TrainingInputs:
    """The layouts and input statistics of a training data set, as plain values, which load without running code.

    Attributes:
        layouts: The serialised `LayoutRecord` of each layout.
        unstored_layouts: The number of tracks that each layout's selection dropped, by name. Only for a data set of
            format 1, which names its layouts without storing them.
        quartiles: The lower quartile of the magnitudes, in GeV or mm, by the name from `iter_collection_quartiles`.
        downstream_fraction: The fraction of the first collection's displaced tracks that cross their jet downstream.
        invalid_fractions: The fraction of tracks dropped for an invalid value, by column.
        constant_columns: The columns that a layout set to a constant.
        feature_statistics: The result of `measure_feature` for each custom feature, by key.
    """

    layouts: list[dict[str, Any]]
    unstored_layouts: dict[str, int]
    quartiles: dict[str, float]
    downstream_fraction: float
    invalid_fractions: dict[str, float]
    constant_columns: list[str] = field(default_factory=list)
    feature_statistics: dict[str, dict[str, float]] = field(default_factory=dict)


# Memoises `_measure_distributions`, which every saved checkpoint needs, by data fingerprint and task.
_cached_distributions: dict[tuple[str, str], dict[str, Any]] = {}


def describe_inputs(loader: JetLoader) -> TrainingInputs:
    """Return the layouts and input statistics of the training split that `loader` reads."""
    origin, key = loader.dataset.origin, (loader.dataset.fingerprint, loader.task.name)
    if key not in _cached_distributions:
        _cached_distributions[key] = _measure_distributions(loader)
    files = origin.get("files", [])
    unstored_layouts, invalid_counts = Counter[str](), Counter[str]()
    for file in files:
        drop_counts = file["left_out"]["tracks"]
        if "layouts" not in origin:
            unstored_layouts[file["layout"]] += drop_counts.get("fails the layout's selection", 0)
        # Format 1 does not record in which column a value was invalid.
        upper_bound = drop_counts.get("NaN or infinite", 0) + drop_counts.get("zero or negative error", 0)
        invalid_counts.update(file.get("invalid_values", dict.fromkeys((*TRACK_COLUMNS, *ERROR_COLUMNS), upper_bound)))
    track_count = sum(file["tracks"] for file in files)
    invalid_fractions = {name: count / (count + track_count) for name, count in invalid_counts.items() if count}
    constants = sorted({name for file in files for name in file["constants"]})
    return TrainingInputs(
        layouts=origin.get("layouts", []),
        unstored_layouts=dict(unstored_layouts),
        invalid_fractions=invalid_fractions,
        constant_columns=constants,
        **_cached_distributions[key],
    )


def _measure_distributions(loader: JetLoader) -> dict[str, Any]:
    """Return the fields of `TrainingInputs` that are measured on a sample of the training split."""
    schema = loader.dataset.schema
    features = schema.get_columns("feature")
    names = (
        *JET_COLUMNS,
        *TRACK_COLUMNS,
        *ERROR_COLUMNS,
        LABEL,
        COLLECTION_INDEX,
        *(column.key for column in features),
    )
    jets = loader.read_sample("train", SAMPLE_JET_COUNT, [name for name in names if name in loader.dataset.columns])
    _, is_downstream = get_displaced_d0(select_collection(jets, schema, schema.collections[0].name))
    return {
        "quartiles": {name: quartile.value for name, _, quartile in iter_collection_quartiles(jets, schema)},
        # The prior keeps a small sample near 0.5, where the sign of d0 is not checked.
        "downstream_fraction": (int(is_downstream.sum()) + 50) / (len(is_downstream) + 100),
        "feature_statistics": {
            column.key: measure_feature(column, values)
            for column in features
            if len(values := get_column_values(jets, schema, column))
        },
    }
