"""Content blocks of a report. All strings are plain text, which the HTML template escapes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

NOT_APPLICABLE = "–"


@dataclass(frozen=True)
class TableBlock:
    """A table with a `title`, a `header` that may be empty, `rows` of formatted cells, and a `note` below it."""

    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""


@dataclass(frozen=True)
class FigureBlock:
    """A figure with a `title` and a `caption`, rendered as `png` and `pdf` file contents."""

    title: str
    caption: str
    png: bytes
    pdf: bytes


@dataclass(frozen=True)
class TextBlock:
    """A paragraph of `text` with an optional `title`, highlighted if `is_warning` is set."""

    text: str
    title: str = ""
    is_warning: bool = False


type Block = TableBlock | FigureBlock | TextBlock


@dataclass(frozen=True)
class Section:
    """A top-level section with a `title` and `blocks` in display order."""

    title: str
    blocks: list[Block]


def merge_model_tables(tables_by_model: Mapping[str, TableBlock]) -> list[TableBlock]:
    """Concatenate the tables of `tables_by_model` that have equal headers, adding a model column. Omit empty tables."""
    merged_tables: dict[tuple[str, ...], TableBlock] = {}
    for model_name, table in tables_by_model.items():
        empty_table = replace(table, header=["Model", *table.header], rows=[])
        merged_table = merged_tables.setdefault(tuple(table.header), empty_table)
        merged_table.rows.extend([model_name, *row] for row in table.rows)
    return [table for table in merged_tables.values() if table.rows]
