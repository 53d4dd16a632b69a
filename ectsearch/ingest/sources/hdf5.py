"""Read HDF5 files. A column is a dataset or a field of a compound dataset, named by its dotted path: `jets.pt`."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401 (the import registers the LZ4, Zstandard, Blosc and other filters)
import numpy as np

from ectsearch.errors import UserError
from ectsearch.ingest.columns import Column
from ectsearch.ingest.sources.table import Table, compute_chunk_size


@contextmanager
def open_tables(path: Path) -> Iterator[list[Table]]:
    """Open the HDF5 file at `path` as a single table."""
    with _open_file(path) as file:
        yield [Hdf5Table(file)]


def _open_file(path: Path) -> h5py.File:
    try:
        return h5py.File(path, "r")
    except OSError as error:
        if "already open for write" in str(error):
            raise UserError(
                f"{path.name} is marked as open for writing. Close the program that is writing it, or run "
                "`h5clear -s` on it if that program has exited."
            ) from error
        if "unable to lock" not in str(error):
            raise
        raise UserError(
            f"HDF5 cannot lock {path.name}. Close the program that is writing it, or set HDF5_USE_FILE_LOCKING=FALSE "
            "if its file system does not support locks."
        ) from error


def _find_source(virtual_file: Path, name: str, description: str) -> Path:
    """Find the source file `name` of `virtual_file`, using the search order of the HDF5 library."""
    source = Path(name)
    relative_path = Path(source.name) if source.is_absolute() else source
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(virtual_file.parent)).split(os.pathsep)
    directories = [*map(Path, filter(None, prefixes)), virtual_file.parent, Path(), virtual_file.resolve().parent]
    candidates = [source] * source.is_absolute() + [directory / relative_path for directory in directories]
    if path := next(filter(Path.is_file, candidates), None):
        return path
    raise UserError(f"{description} maps {name}, which is missing. Restore it, or pass the other source files instead.")


def _iter_sources(dataset: h5py.Dataset, ancestors: tuple[tuple[Path, str], ...] = ()) -> Iterator[Path]:
    """Yield the source files of a virtual `dataset`, recursively.

    An unavailable source raises `UserError`, because HDF5 would silently read it as fill values.
    """
    path, description = Path(dataset.file.filename), f"the virtual dataset {dataset.name}"
    if not dataset.is_virtual or (identity := (path.resolve(), dataset.name)) in ancestors:
        return
    mappings = dict.fromkeys((source.file_name, source.dset_name) for source in dataset.virtual_sources())
    for file_name, dataset_name in mappings:
        if "%b" in file_name + dataset_name:  # an unlimited mapping, which ends at its first missing source
            continue
        source = path if file_name == "." else _find_source(path, file_name.replace("%%", "%"), description)
        yield source
        try:
            with _open_file(source) as file:
                yield from _iter_sources(file[dataset_name], (*ancestors, identity))
        except (OSError, KeyError) as error:
            raise UserError(
                f"{description} maps {dataset_name} in {source}, which is unreadable ({error}). Restore it."
            ) from error


def _iter_datasets(
    group: h5py.Group, prefix: str, ancestors: Sequence[h5py.Group]
) -> Iterator[tuple[str, h5py.Dataset]]:
    """Yield each dataset below `group` with its path. Unlike `visititems`, this follows soft and external links."""
    for name, item in group.items():  # `item` is None for a dangling link
        if isinstance(item, h5py.Dataset):
            yield f"{prefix}{name}", item
        elif isinstance(item, h5py.Group) and item not in ancestors:
            yield from _iter_datasets(item, f"{prefix}{name}/", [*ancestors, item])


def _iter_field_paths(dtype: np.dtype) -> Iterator[tuple[str, ...]]:
    """Yield the path of each leaf field of `dtype`. A type that is not compound has one empty path."""
    if isinstance(element_dtype := h5py.check_vlen_dtype(dtype.base), np.dtype):
        yield from _iter_field_paths(element_dtype)
    elif names := dtype.base.names:
        yield from ((name, *path) for name in names for path in _iter_field_paths(dtype.base[name]))
    else:
        yield ()


class Hdf5Table(Table):
    """All non-scalar datasets of an open HDF5 `file`, with one entry per row."""

    name = ""

    def __init__(self, file: h5py.File) -> None:
        self.entry_count = 0
        self._file = file
        self._locations: dict[str, tuple[str, tuple[str, ...]]] = {}  # column name -> dataset path and field path
        self._sources_by_path: dict[str, list[Path]] = {}
        for path, dataset in _iter_datasets(file, "", [file["/"]]):
            if dataset.ndim:
                self._register_dataset(path, dataset)
        self.columns: Sequence[str] = list(self._locations)

    def _register_dataset(self, path: str, dataset: h5py.Dataset) -> None:
        self.entry_count = max(self.entry_count, len(dataset))
        try:
            dtype = dataset.dtype
        except TypeError:  # a type without a NumPy equivalent, which must not prevent reading the other datasets
            return
        for fields in _iter_field_paths(dtype):
            self._locations[".".join([*path.split("/"), *fields])] = (path, fields)

    def list_sources(self, names: Sequence[str]) -> list[Path]:
        paths = sorted({self._locations[name][0] for name in names})
        for path in paths:
            if path not in self._sources_by_path:
                dataset = self._file[path]
                linked_paths = [] if dataset.file == self._file else [Path(dataset.file.filename)]
                self._sources_by_path[path] = [*linked_paths, *_iter_sources(dataset)]
        return list(dict.fromkeys(source for path in paths for source in self._sources_by_path[path]))

    def iter_chunks(self, names: Sequence[str]) -> Iterator[dict[str, Column]]:
        self.list_sources(names)  # raises if a source is unavailable
        locations = {name: self._locations[name] for name in names}
        datasets = {path: self._file[path] for path, _ in locations.values()}
        row_counts = {path: len(dataset) for path, dataset in datasets.items()}
        if len(set(row_counts.values())) > 1:
            details = ", ".join(f"{path} has {row_count:,} rows" for path, row_count in row_counts.items())
            raise UserError(f"the HDF5 datasets have different lengths: {details}. Rewrite the file.")
        entry_count = max(row_counts.values())
        chunk_size = compute_chunk_size(entry_count, sum(dataset.nbytes for dataset in datasets.values()))
        # Align with the storage chunks, so that none is decompressed twice.
        storage_chunk_size = max((dataset.chunks or (1,))[0] for dataset in datasets.values())
        chunk_size = math.ceil(chunk_size / storage_chunk_size) * storage_chunk_size
        for start in range(0, entry_count, chunk_size):
            # Read all fields: NumPy selects fields faster than HDF5 does.
            blocks = {path: _read_rows(dataset, start, start + chunk_size) for path, dataset in datasets.items()}
            yield {name: _convert_to_column(blocks[path], list(fields)) for name, (path, fields) in locations.items()}


def _read_rows(dataset: h5py.Dataset, start: int, stop: int) -> np.ndarray:
    try:
        return dataset[start:stop]
    except OSError as error:
        properties = dataset.id.get_create_plist()
        for index in range(properties.get_nfilters()):
            if not h5py.h5z.filter_avail(filter_id := properties.get_filter(index)[0]):
                raise UserError(
                    f"the dataset {dataset.name} requires the HDF5 filter {filter_id}, which is not installed. Set "
                    "HDF5_PLUGIN_PATH to the directory of its plugin, or write the file with another compression."
                ) from error
        raise


def _convert_to_column(values: np.ndarray, fields: list[str]) -> Column:
    lengths: list[np.ndarray] = []
    while True:
        lengths += [np.full(math.prod(values.shape[:axis]), values.shape[axis]) for axis in range(1, values.ndim)]
        values = values.reshape(-1)
        if isinstance(element_dtype := h5py.check_vlen_dtype(values.dtype), np.dtype):
            lengths.append(np.fromiter(map(len, values), np.int64, len(values)))
            non_empty_lists = list(values[lengths[-1] > 0])
            values = np.concatenate(non_empty_lists) if non_empty_lists else np.empty(0, element_dtype)
        elif fields:
            values = values[fields.pop(0)]
        else:
            return Column(np.ascontiguousarray(values, values.dtype.newbyteorder("=")), tuple(lengths))
