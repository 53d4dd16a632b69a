"""Open ROOT, HDF5 and Parquet files as tables of columns."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path

from ectsearch.errors import UserError
from ectsearch.ingest.columns import Column
from ectsearch.ingest.sources.table import ChainedTable, Table

SUFFIXES = (".root", ".h5", ".hdf5", ".parquet", ".pq")
HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
MODULES_BY_MAGIC_NUMBER = {b"root": "root", HDF5_SIGNATURE[:4]: "hdf5", b"PAR1": "parquet"}


class EmptyFileError(UserError):
    """An intact file has no entries, like the output of a job that selected no event."""


def build_empty_file_error(cause: str) -> EmptyFileError:
    """Return the error for an empty file, with a `cause` such as "the tree jets has no entries"."""
    return EmptyFileError(f"the file contains no jets: {cause}. Check the job that wrote it, or use another file.")


@contextmanager
def open_tables(path: Path) -> Iterator[list[Table]]:
    """Yield the tables of `path`, whose format is detected from its content.

    Raises:
        EmptyFileError: If the file is intact, but has no table with an entry.
        UserError: If the file is unreadable.
    """
    with ExitStack() as stack:
        with _translate_read_errors():
            module_name = _detect_format(path)
        # Imported lazily: the library of each format takes up to half a second to load.
        module = import_module(f"{__name__}.{module_name}")
        with _translate_read_errors():
            tables = stack.enter_context(module.open_tables(path))
        if not any(table.entry_count for table in tables):
            cause = "has no entries" if tables else "has no TTree or RNTuple"
            raise build_empty_file_error(f"it {cause}")
        yield tables


def _detect_format(path: Path) -> str:
    """Return the name of the module that reads `path`."""
    if not (size := path.stat().st_size):
        raise EOFError("it has 0 bytes")
    with path.open("rb") as stream:
        if module_name := MODULES_BY_MAGIC_NUMBER.get(stream.read(4)):
            return module_name
        # An HDF5 file can start with a user block, whose size is a power of two of at least 512 bytes.
        for exponent in range(9, size.bit_length()):
            stream.seek(1 << exponent)
            if stream.read(len(HDF5_SIGNATURE)) == HDF5_SIGNATURE:
                return "hdf5"
    raise UserError("not a ROOT, HDF5 or Parquet file. Use a file in one of those formats.")


def select_tables(tables: Sequence[Table], pattern: str) -> list[Table]:
    """Return at most one table: the one named `pattern`, or else the concatenation of all that match it as a glob.

    Matching tables are concatenated in natural order (`DF_2` before `DF_10`), under the name `pattern`.
    """
    if exact_matches := [table for table in tables if table.name == pattern]:
        return exact_matches
    matches = sorted((table for table in tables if fnmatchcase(table.name, pattern)), key=_get_natural_sort_key)
    return [ChainedTable(pattern, matches)] if matches else []


def _get_natural_sort_key(table: Table) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", table.name))]


def read_chunks(table: Table, names: Sequence[str]) -> Iterator[dict[str, Column]]:
    """Yield the columns `names` of `table` in chunks.

    Raises:
        EmptyFileError: If the columns have no entries, although other trees or datasets of the file have some.
        UserError: If a column is corrupt or not numeric.
    """
    is_empty = True
    with _translate_read_errors():
        for chunk in table.iter_chunks(names):
            is_empty = False
            for name, column in chunk.items():
                if column.values.dtype.kind not in "biuf":
                    raise UserError(f"the column {name} is not numeric. Use a numeric column in the layout.")
            yield chunk
    if is_empty and names:
        raise build_empty_file_error(f"the column {names[0]} has no entries")


@contextmanager
def _translate_read_errors() -> Iterator[None]:
    try:
        yield
    except UserError, MemoryError:
        raise
    except PermissionError as error:
        raise UserError("permission denied. Change the file's permissions, or use a readable copy.") from error
    except Exception as error:  # the libraries and their codecs have no narrower common exception for corrupt data
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(f"the file is truncated or corrupt ({cause}). Copy, download or write it again.") from error
