"""The interface that every file format implements."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from ectsearch.errors import UserError
from ectsearch.ingest.columns import Column

CHUNK_BYTES = 6_000_000
MAX_CHUNK_ENTRIES = 32_768


class Table(Protocol):
    """Named columns with one value or one list per entry.

    Attributes:
        name: The name of the TTree or RNTuple. Empty for formats with one table per file.
        entry_count: The number of entries.
        columns: The column names.
    """

    name: str
    entry_count: int
    columns: Sequence[str]

    def list_sources(self, names: Sequence[str]) -> list[Path]:
        """Return the external files that store values of the columns `names`."""
        return []

    def iter_chunks(self, names: Sequence[str]) -> Iterator[dict[str, Column]]:
        """Yield the columns `names` in chunks of consecutive entries."""
        ...


class ChainedTable(Table):
    """The entries of `tables` in sequence, under `name`. Tables without entries are ignored."""

    def __init__(self, name: str, tables: Sequence[Table]) -> None:
        self.name, self.entry_count = name, sum(table.entry_count for table in tables)
        self._tables = [table for table in tables if table.entry_count] or tables
        # The union, so that a column that only some tables have is an error and is not silently omitted.
        self.columns = list(dict.fromkeys(column for table in self._tables for column in table.columns))

    def iter_chunks(self, names: Sequence[str]) -> Iterator[dict[str, Column]]:
        for table in self._tables:
            if missing_columns := sorted(set(names).difference(table.columns)):
                raise UserError(
                    f"the tree {table.name} matches `tree: {self.name}`, but lacks {', '.join(missing_columns)}. "
                    "Use a glob that matches only trees with the same columns."
                )
        for table in self._tables:
            yield from table.iter_chunks(names)


def compute_chunk_size(entry_count: int, total_bytes: int) -> int:
    """Return the number of entries per chunk, if `entry_count` entries occupy `total_bytes`."""
    return max(1, min(MAX_CHUNK_ENTRIES, CHUNK_BYTES * entry_count // max(total_bytes, 1)))
