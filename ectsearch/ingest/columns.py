"""Nested columns as flat arrays, independent of the file format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ectsearch.errors import UserError

# One array of list lengths per nesting level, outermost first.
type ListLengths = tuple[np.ndarray, ...]


@dataclass(frozen=True)
class Column:
    """Consecutive entries of one column, as flat `values` and the list `lengths` of each nesting level."""

    values: np.ndarray
    lengths: ListLengths = ()

    @property
    def depth(self) -> int:
        """The number of nesting levels: 0 for one value per entry."""
        return len(self.lengths)

    @property
    def entry_count(self) -> int:
        """The number of entries."""
        return len(self.lengths[0] if self.lengths else self.values)


def broadcast_columns[Key](
    columns: Mapping[Key, Column], describe_key: Callable[[Key], str] = str
) -> tuple[dict[Key, np.ndarray], ListLengths]:
    """Repeat the values of `columns` to match the most deeply nested column.

    Args:
        columns: At least one column.
        describe_key: Converts a key of `columns` to its name in error messages.

    Returns:
        The flat values by key, and the list lengths of the most deeply nested column.

    Raises:
        UserError: If two columns have different list lengths at the same nesting level.
    """
    deepest_key = max(columns, key=lambda key: columns[key].depth)
    lengths = columns[deepest_key].lengths
    flat_columns = {}
    for key, column in columns.items():
        check_same_lengths(describe_key(key), column.lengths, describe_key(deepest_key), lengths)
        flat_columns[key] = _repeat_values(column, lengths)
    return flat_columns, lengths


def _repeat_values(column: Column, lengths: ListLengths) -> np.ndarray:
    values = column.values
    for level_lengths in lengths[column.depth :]:
        values = np.repeat(values, level_lengths)
    return values


def check_same_lengths(name: str, lengths: ListLengths, other_name: str, other_lengths: ListLengths) -> None:
    """Raise `UserError`, citing `name` and `other_name`, if `lengths` and `other_lengths` differ at a common level."""
    for level_lengths, other_level_lengths in zip(lengths, other_lengths, strict=False):
        if not np.array_equal(level_lengths, other_level_lengths):
            index = np.argmax(level_lengths != other_level_lengths)
            raise UserError(
                f"{name} and {other_name} have different list lengths ({level_lengths[index]} and "
                f"{other_level_lengths[index]}). Rewrite the file, or use columns of the same collection in the layout."
            )


def get_group_starts(counts: np.ndarray) -> np.ndarray:
    """Return the index of each group's first item: `counts` [2, 0, 3] gives [0, 2, 2]."""
    return np.cumsum(counts) - counts


def get_list_lengths(column: Column) -> Column:
    """Return the length of each innermost list of `column`. Raise `ValueError` if it has one value per entry."""
    if not column.depth:
        raise ValueError("it indexes or reduces a value that is not a list. Use a list column, or one index fewer")
    return Column(column.lengths[-1], column.lengths[:-1])


def _locate_lists(column: Column, *indices: Column) -> tuple[list[np.ndarray], ListLengths]:
    """Broadcast the start and the length of each innermost list of `column` with `indices`."""
    list_lengths = get_list_lengths(column)
    for index in indices:
        if index.values.dtype.kind == "b":
            raise ValueError("its index is a condition. Use `where`, as in sum(where(condition, values, 0))")
        if not all(map(np.array_equal, index.lengths, list_lengths.lengths, strict=False)):
            raise ValueError("the index and the outer lists have different lengths. Use columns of one collection")
    operands = [Column(get_group_starts(list_lengths.values), list_lengths.lengths), list_lengths, *indices]
    flat_columns, lengths = broadcast_columns(dict(enumerate(operands)), lambda _: "a slice bound")
    return list(flat_columns.values()), lengths


def take_elements(column: Column, indices: Column) -> Column:
    """Return the elements at `indices` of the innermost lists of `column`, as floats, or NaN if out of range.

    A negative index is out of range. `indices` may have one value per list, or further nesting levels, which the
    result then has too.
    """
    (starts, counts, local_indices), lengths = _locate_lists(column, indices)
    is_in_range = (local_indices >= 0) & (local_indices < counts)
    values = np.full(len(starts), np.nan, column.values.dtype if column.values.dtype.kind == "f" else np.float64)
    values[is_in_range] = column.values[starts[is_in_range] + local_indices[is_in_range].astype(np.int64)]
    return Column(values, lengths)


def take_from_end(column: Column, offsets: Column) -> Column:
    """Return the elements at the index `-offsets` of the innermost lists of `column`, or NaN if out of range."""
    (_, counts, flat_offsets), lengths = _locate_lists(column, offsets)
    return take_elements(column, Column(counts - flat_offsets, lengths))


def slice_lists(column: Column, starts: Column, stops: Column) -> Column:
    """Return one list per pair of `starts` and `stops`, with that range of an innermost list of `column`.

    A range is clipped to its list. It is empty if a bound is negative or NaN.
    """
    (list_starts, counts, local_starts, local_stops), lengths = _locate_lists(column, starts, stops)
    is_valid = (local_starts >= 0) & (local_stops >= local_starts)
    local_starts = np.where(is_valid, np.minimum(local_starts, counts), 0).astype(np.int64)
    slice_lengths = np.where(is_valid, np.minimum(local_stops, counts), 0).astype(np.int64) - local_starts
    offsets = np.repeat(list_starts + local_starts - get_group_starts(slice_lengths), slice_lengths)
    return Column(column.values[offsets + np.arange(len(offsets))], (*lengths, slice_lengths))


def _reduce_lists(column: Column, function: np.ufunc, empty_value: float) -> Column:
    counts = get_list_lengths(column)
    is_non_empty = counts.values > 0
    starts = get_group_starts(counts.values)[is_non_empty]
    values = np.full(len(is_non_empty), empty_value, np.float64)
    values[is_non_empty] = function.reduceat(column.values.astype(np.float64), starts)
    return Column(values, counts.lengths)


def sum_lists(column: Column) -> Column:
    """Return the sum of each innermost list of `column`: 0 for an empty list."""
    return _reduce_lists(column, np.add, 0)


def average_lists(column: Column) -> Column:
    """Return the mean of each innermost list of `column`: NaN for an empty list."""
    sums = _reduce_lists(column, np.add, np.nan)
    return Column(sums.values / np.maximum(column.lengths[-1], 1), sums.lengths)


def count_nonzero_elements(column: Column) -> Column:
    """Return the number of elements of each innermost list of `column` that are neither 0 nor NaN."""
    return sum_lists(Column((column.values != 0) & ~np.isnan(column.values), column.lengths))


def find_list_minima(column: Column) -> Column:
    """Return the minimum of each innermost list of `column`, ignoring NaN: NaN for an empty list."""
    return _reduce_lists(column, np.fmin, np.nan)


def find_list_maxima(column: Column) -> Column:
    """Return the maximum of each innermost list of `column`, ignoring NaN: NaN for an empty list."""
    return _reduce_lists(column, np.fmax, np.nan)


def find_maximum_indices(column: Column) -> Column:
    """Return the index of the first maximum of each innermost list of `column`, ignoring NaN: NaN for an empty list."""
    is_maximum = column.values == _repeat_values(find_list_maxima(column), column.lengths)
    counts = column.lengths[-1]
    local_indices = np.arange(len(is_maximum)) - np.repeat(get_group_starts(counts), counts)
    return find_list_minima(Column(np.where(is_maximum, local_indices, np.nan), column.lengths))
