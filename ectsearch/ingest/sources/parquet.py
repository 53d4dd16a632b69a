"""Read Parquet files. A struct field is named by its dotted path: `tracks.pt`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ectsearch.ingest.columns import Column
from ectsearch.ingest.sources.table import Table, compute_chunk_size

LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


@contextmanager
def open_tables(path: Path) -> Iterator[list[Table]]:
    """Open the Parquet file at `path` as a single table."""
    with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        yield [ParquetTable(file)]


class ParquetTable(Table):
    """The leaf columns of an open Parquet `file`, with one entry per row."""

    name = ""

    def __init__(self, file: pq.ParquetFile) -> None:
        self._file, self.entry_count = file, file.metadata.num_rows
        paths = [path for field in file.schema_arrow for path in _iter_leaf_paths(field.type, (field.name,))]
        self._paths = {".".join(path): path for path in paths}
        self.columns: Sequence[str] = list(self._paths)

    def iter_chunks(self, names: Sequence[str]) -> Iterator[dict[str, Column]]:
        metadata = self._file.metadata
        row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        chunk_size = compute_chunk_size(self.entry_count, sum(group.total_byte_size for group in row_groups))
        paths = {name: self._paths[name] for name in names}
        fields = sorted({path[0] for path in paths.values()})
        for batch in self._file.iter_batches(chunk_size, columns=fields, use_threads=False):
            yield {name: _convert_to_column(batch[path[0]], list(path[1:])) for name, path in paths.items()}


def _iter_leaf_paths(data_type: pa.DataType, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    if isinstance(data_type, pa.BaseExtensionType):
        yield from _iter_leaf_paths(data_type.storage_type, path)
    elif isinstance(data_type, LIST_TYPES):
        yield from _iter_leaf_paths(data_type.value_type, path)
    elif isinstance(data_type, pa.StructType):
        for field in data_type:
            yield from _iter_leaf_paths(field.type, (*path, field.name))
    else:
        yield path


def _convert_to_column(array: pa.Array, fields: list[str]) -> Column:
    lengths = []
    while True:
        if isinstance(array.type, pa.BaseExtensionType):
            array = array.storage
        elif isinstance(array.type, LIST_TYPES):
            lengths.append(pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64))
            array = array.flatten()
        elif fields:
            array = pc.struct_field(array, [fields.pop(0)])
        else:
            return Column(array.to_numpy(zero_copy_only=False), tuple(lengths))
