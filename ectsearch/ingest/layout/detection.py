"""Detect the layout of a file, and the table that contains its jets."""

import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from difflib import get_close_matches
from functools import partial

from ectsearch.data.schema import Schema
from ectsearch.errors import UserError
from ectsearch.ingest.layout.column_groups import select_jet_table
from ectsearch.ingest.layout.resolution import ResolvedLayout, resolve_layout
from ectsearch.ingest.layout.spec import BUILT_IN_NAMES, Layout, LayoutRecord, load_built_in_layout
from ectsearch.ingest.layout.template import format_yaml_string, render_layout_template
from ectsearch.ingest.sources import build_empty_file_error, read_chunks, select_tables
from ectsearch.ingest.sources.table import Table

MAX_LISTED_COLUMNS = 300
# Below this fraction of missing columns, a file is reported as an incomplete instance of the closest layout.
MAX_MISSING_FRACTION = 0.4


def detect_layout(
    tables: Sequence[Table], layout: Layout | None, records: Sequence[LayoutRecord] = (), schema: Schema | None = None
) -> tuple[Table, Layout]:
    """Return the table that contains the jets, and the layout to read it with.

    Args:
        tables: All tables of the file.
        layout: The user's layout. If it is given, no other layout is tried.
        records: The layouts of a model's training data, which take precedence over the built-in layouts.
        schema: A model's schema. The file may lack the other inputs of `layout` and of `records`.

    Raises:
        EmptyFileError: If the table has no entries.
        UserError: If no table matches, or several do.
    """
    if layout and layout.tree and tables[0].name:
        tree_names = ", ".join(table.name for table in tables)
        tables = select_tables(tables, layout.tree)
        if not tables:
            raise UserError(f"the file has no tree {layout.tree}, only {tree_names}. Correct `tree` in {layout.name}.")
    partial_matches = []
    for candidate, is_eligible in _iter_candidates(layout, records):
        resolve = partial(resolve_layout, candidate, schema=None if candidate.name in BUILT_IN_NAMES else schema)
        named_tables = select_tables(tables, candidate.tree) if candidate.tree else []
        # The tree that a model's layout names takes precedence, but a file to score may use another name.
        for candidate_tables in (named_tables, tables):
            resolutions = [(table, resolve(table.columns)) for table in candidate_tables]
            if matches := [table for table, result in resolutions if not result.missing_columns and is_eligible(table)]:
                return _get_single_table(matches, candidate), candidate
        partial_matches += [resolved for _, resolved in resolutions if resolved.missing_columns]
    # An incomplete file in a model's custom layout may be even closer to a built-in layout by coincidence.
    custom_matches = [match for match in partial_matches if match.layout.name not in BUILT_IN_NAMES]
    partial_matches = [
        match for match in custom_matches if _get_missing_fraction(match) < MAX_MISSING_FRACTION
    ] or partial_matches
    # Reversed, so that a tie between a base layout and its variant selects the base layout.
    closest_match = min(reversed(partial_matches), key=_get_missing_fraction)
    if layout:
        raise build_missing_columns_error(closest_match)
    if _get_missing_fraction(closest_match) < MAX_MISSING_FRACTION:
        raise build_missing_columns_error(closest_match, () if records else tables)
    raise UserError(
        f"the file matches no built-in layout ({', '.join(sorted(BUILT_IN_NAMES))}). {_suggest_layout(tables)}"
    )


def _get_single_table(matches: Sequence[Table], layout: Layout) -> Table:
    if len(matches) > 1:
        names = [table.name for table in matches]
        glob = _get_tree_glob(names)
        raise UserError(
            f"several trees contain jets: {', '.join(names)}. Select one with a --layout YAML that has "
            f"`tree: {names[0]}`"
            + (f" and `extends: {layout.name}`." if layout.name in BUILT_IN_NAMES else ".")
            + f" To read all of them, use `tree: {format_yaml_string(glob)}`."
        )
    if not matches[0].entry_count:
        raise build_empty_file_error(f"the tree {matches[0].name} has no entries")
    return matches[0]


def _get_tree_glob(names: Sequence[str]) -> str:
    """Return a glob that matches all `names`: `DF_0/jets` and `DF_1/jets` give `DF_*/jets`."""
    patterns = {re.sub(r"\d+", "*", name) for name in names}
    if len(patterns) == 1:
        return patterns.pop()
    base_names = {name.rpartition("/")[2] for name in names}
    return f"*{base_names.pop()}" if len(base_names) == 1 else "*"


def _iter_candidates(
    layout: Layout | None, records: Sequence[LayoutRecord]
) -> Iterator[tuple[Layout, Callable[[Table], bool]]]:
    """Yield each layout to try, with a predicate that a table must satisfy in addition to having its columns."""
    if layout:
        yield layout, lambda _: True
        return
    for record in records:
        yield record.layout, partial(_is_compatible, record=record)
    # Falling back to a built-in layout that the model's layout overrides would silently ignore the overrides.
    overridden_names = {record.built_in for record in records}
    for name in BUILT_IN_NAMES:
        if name not in overridden_names:
            yield load_built_in_layout(name), partial(_has_built_in_layout, name=name)


def _is_compatible(table: Table, record: LayoutRecord) -> bool:
    # Variants such as alice and zenodo have the same column names but different conventions.
    return record.built_in is None or find_built_in_layout(table) in (None, record.built_in)


def _has_built_in_layout(table: Table, name: str) -> bool:
    return find_built_in_layout(table) == name


def find_built_in_layout(table: Table) -> str | None:
    """Return the name of the first built-in layout that matches `table`, or None."""
    for layout in map(load_built_in_layout, BUILT_IN_NAMES):
        if not resolve_layout(layout, table.columns).missing_columns and _has_signature(table, layout):
            return layout.name
    return None


def build_missing_columns_error(resolved_layout: ResolvedLayout, tables: Sequence[Table] = ()) -> UserError:
    """Return an error that lists the missing columns of `resolved_layout`, and similar names in the file.

    If the layout is built in, the error also has a layout template for the file's `tables`, if they are given.
    """
    unused_names = sorted(set(resolved_layout.available_columns) - set(resolved_layout.file_columns))
    similar_names = dict.fromkeys(
        match
        for name in resolved_layout.missing_columns
        for match in get_close_matches(name, unused_names, n=1, cutoff=0.8)
    )
    hint = f" Similar names in the file: {', '.join(similar_names)}." if similar_names else ""
    has_template = bool(tables) and resolved_layout.layout.name in BUILT_IN_NAMES
    return UserError(
        f"the file lacks {', '.join(resolved_layout.missing_columns)}, which the layout {resolved_layout.layout.name} "
        f"requires.{hint} Add those columns to the file, or set the correct names in a --layout YAML."
        + (f" {_suggest_layout(tables)}" if has_template else "")
    )


def _get_missing_fraction(resolved_layout: ResolvedLayout) -> float:
    return len(resolved_layout.missing_columns) / max(len(resolved_layout.file_columns), 1)


def _has_signature(table: Table, layout: Layout) -> bool:
    if any(name in table.columns for name in layout.signature.lacks):
        return False
    if not layout.signature.floats:
        return True
    first_chunk = next(read_chunks(table, layout.signature.floats), {})
    return all(column.values.dtype.kind == "f" for column in first_chunk.values())


def _suggest_layout(tables: Sequence[Table]) -> str:
    """Return the columns of the table that most probably contains jets, followed by a layout template for it."""
    table = select_jet_table(tables)
    # Trees whose names differ only in a number, such as DF_0/jets and DF_1/jets, are parts of one table.
    glob = _get_tree_glob([table.name])
    parts = [other for other in tables if _get_tree_glob([other.name]) == glob]
    has_parts = len(parts) > 1 and all(part.columns == table.columns for part in parts)
    column_list = ", ".join(table.columns[:MAX_LISTED_COLUMNS])
    if len(table.columns) > MAX_LISTED_COLUMNS:
        column_list += f" and {len(table.columns) - MAX_LISTED_COLUMNS} more"
    return (
        "Its columns are:\n\n"
        f"{textwrap.fill(column_list, 116, initial_indent='  ', subsequent_indent='  ', break_long_words=False)}\n\n"
        "Save this template as layout.yaml, check each name, unit and label code, and add --layout layout.yaml:\n\n"
        f"{render_layout_template(table, glob if has_parts else table.name)}"
    )
