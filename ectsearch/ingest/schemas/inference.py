"""Infer the sentinel, transform and parity of custom columns from a sample of the training split."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ectsearch.data.distributions import get_column_values, is_present
from ectsearch.data.jets import Jets
from ectsearch.data.schema import Column, Schema, Transform
from ectsearch.ingest.schemas.parity import ParityTest

SAMPLE_JET_COUNT = 16_384
CONVENTIONAL_SENTINELS = (
    *(sign * (10.0**exponent - 1) for exponent in range(2, 8) for sign in (-1, 1)),
    *(-(10.0**exponent) for exponent in range(7)),
    -9.0,
)
# A sentinel is this many times more frequent than any other value within a factor of 2 of it.
MIN_PEAK_RATIO = 10
# A smaller magnitude, as of -1, may also be an ordinary discrete value.
MIN_UNAMBIGUOUS_SENTINEL = 99.0
MAX_DISCRETE_VALUE_COUNT = 20
# The largest deviation from the median, over the median deviation, is about 7 for a normal distribution and 25 for an
# exponential one.
MAX_LIGHT_TAIL_RATIO = 30.0
# The ratio of the 99th to the 1st percentile above which a regression's relative error matters, not its absolute one.
MAX_LINEAR_TARGET_RATIO = 4.0


def infer_schema(schema: Schema, sample: Jets, unspecified_transforms: Collection[str]) -> Schema:
    """Return `schema` with the properties of its features and targets that the layout does not set.

    Args:
        schema: The schema that the layout defines. A feature's parity is None if the layout does not set it.
        sample: A random sample of the training split, with all stored columns.
        unspecified_transforms: The keys of the columns whose transform is to be chosen.
    """
    columns = []
    parity_tests: dict[str, ParityTest] = {}
    for column in schema.columns:
        if column.role in ("feature", "target"):
            values = get_column_values(sample, schema, column)
            if not column.categories:
                column = _infer_encoding(column, values, choose_transform=column.key in unspecified_transforms)
            if column.parity is None or column.role == "target":  # a layout cannot set a target's parity
                if column.owner not in parity_tests:
                    parity_tests[column.owner] = ParityTest(sample, schema, column.owner)
                is_even = parity_tests[column.owner].is_even(values, is_present(column, values))
                column = replace(column, parity=(1, 1) if is_even else None)
        columns.append(column)
    return replace(schema, columns=tuple(columns))


def _infer_encoding(column: Column, values: np.ndarray, *, choose_transform: bool) -> Column:
    column = replace(column, sentinel=_find_sentinel(values[np.isfinite(values)]))
    present_values = values[is_present(column, values)].astype(np.float64)
    column = replace(column, has_missing=len(present_values) < len(values))
    if not present_values.any():
        return column
    transform = _choose_transform(column, present_values) if choose_transform else column.transform
    scale = 1.0 if transform == "none" else float(f"{np.median(np.abs(present_values[present_values != 0])):.3g}")
    return replace(column, transform=transform, scale=scale, median=float(np.median(present_values)))


def _find_sentinel(values: np.ndarray) -> float | None:
    """Return the sentinel for a missing value among the finite `values`: the largest in magnitude, or None."""
    distinct_values, counts = np.unique(values.astype(np.float64), return_counts=True)
    sentinels = [
        value
        for value in distinct_values[np.isin(distinct_values, CONVENTIONAL_SENTINELS)].tolist()
        if _is_sentinel(value, distinct_values, counts)
    ]
    if len(distinct_values) > MAX_DISCRETE_VALUE_COUNT:
        # Any repeated extreme that is far from the rest, such as the largest float, or -999 in another unit.
        inner_range = distinct_values[-2] - distinct_values[1]
        for index, neighbour_index in ((0, 1), (-1, -2)):
            value = float(distinct_values[index])
            if value and counts[index] > 1 and abs(value - distinct_values[neighbour_index]) > 2 * inner_range:
                sentinels.append(value)
    return max(sentinels, key=abs, default=None)


def _is_sentinel(value: float, distinct_values: np.ndarray, counts: np.ndarray) -> bool:
    is_other = distinct_values != value
    count, ratios = counts[~is_other].sum(), distinct_values / value
    if count <= MIN_PEAK_RATIO * counts[is_other & (ratios >= 0.5) & (ratios <= 2)].max(initial=0):
        return False
    if abs(value) >= MIN_UNAMBIGUOUS_SENTINEL:
        return True
    other_values = distinct_values[is_other]
    if len(other_values) > 2 and other_values.min() >= 0:  # a charge has only two other values
        return True
    # A signed quantity that saturates has a peak at both bounds.
    opposite_count = counts[distinct_values == -value].sum()
    return bool(len(other_values) > MAX_DISCRETE_VALUE_COUNT and count > MIN_PEAK_RATIO * opposite_count)


def _choose_transform(column: Column, values: np.ndarray) -> Transform:
    is_positive = values.min() > 0
    if is_positive and column.role == "target":
        low, high = np.quantile(values, [0.01, 0.99])
        if high > MAX_LINEAR_TARGET_RATIO * low:
            return "log"
    deviations = np.abs(values - np.median(values))
    if deviations.any() and deviations.max() > MAX_LIGHT_TAIL_RATIO * np.median(deviations[deviations > 0]):
        return "log" if is_positive else "soft_log"
    return "none"
