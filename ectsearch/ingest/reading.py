"""Read an input file as a stream of cleaned jets."""

import logging
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ectsearch.data.jets import Jets, get_group_indices
from ectsearch.data.schema import (
    COLLECTION_INDEX,
    ERROR_COLUMNS,
    JET_COLUMNS,
    KEY_SEPARATOR,
    TRACK_COLUMNS,
    VERTEX_COLUMNS,
    Schema,
)
from ectsearch.errors import UserError
from ectsearch.ingest.columns import Column
from ectsearch.ingest.decoding.cleaning import DropCounts, clean_jets
from ectsearch.ingest.decoding.decoder import (
    QuantityGroup,
    RawJets,
    decode_chunk,
    evaluate_group,
    get_beam_spot_collections,
    get_detector_z0,
)
from ectsearch.ingest.decoding.primary_vertex import estimate_primary_vertex_z
from ectsearch.ingest.decoding.units import check_units
from ectsearch.ingest.hashing import hash_jets, sum_groups
from ectsearch.ingest.layout.detection import build_missing_columns_error, detect_layout
from ectsearch.ingest.layout.formulas import list_columns
from ectsearch.ingest.layout.resolution import ResolvedLayout, get_group_name, resolve_layout
from ectsearch.ingest.layout.shards import SHARD_LAYOUT_NAME, find_shard_layout
from ectsearch.ingest.layout.spec import TRACKS, Layout, LayoutRecord
from ectsearch.ingest.sources import EmptyFileError, open_tables, read_chunks
from ectsearch.ingest.sources.table import Table

logger = logging.getLogger(__name__)

BEAM_SPOT_EVENT_COUNT = 100
MIN_BEAM_SPOT_MM = 1.0


@dataclass(frozen=True)
class Chunk:
    """The jets of consecutive entries of a file.

    Attributes:
        jets: All jets after cleaning, including the invalid jets.
        is_valid: `[jet_count]`, the mask of the valid jets.
        raw_jets: The same jets before cleaning.
        entry_indices: `[jet_count]`, the index of each jet's entry in the file.
    """

    jets: Jets
    is_valid: np.ndarray
    raw_jets: RawJets
    entry_indices: np.ndarray

    def compute_event_keys(self) -> np.ndarray:
        """Return `[jet_count]` keys that are equal within an event. Without event information, each jet is an event."""
        if (event_numbers := self.raw_jets.jet.get("event")) is not None:
            return event_numbers.astype(np.int64).view(np.uint64)
        keys, jets_per_event = hash_jets(self.jets), self.raw_jets.jets_per_event
        return keys if jets_per_event is None else np.repeat(sum_groups(keys, jets_per_event), jets_per_event)


class JetFile:
    """An open input file, as returned by `open_jet_file`.

    Attributes:
        table: The table that contains the jets.
        layout: The layout that the file is read with.
        resolved_layout: The formulas of `layout` for this file.
        drop_counts: The numbers of jets and tracks dropped so far.
        has_events: Whether the file identifies events. The value is final after the first chunk.
        errors_are_zero: Whether all errors of a collection are 0. If so, its errors are omitted.
        has_beam_spot: Whether each event's estimated primary vertex position is subtracted from z0.
    """

    def __init__(self, table: Table, resolved_layout: ResolvedLayout, prefetch_executor: Executor) -> None:
        self.table = table
        self.layout = resolved_layout.layout
        self.resolved_layout = resolved_layout
        self._prefetch_executor = prefetch_executor
        self.drop_counts = DropCounts()
        self.has_events = "event" in resolved_layout.formulas["jet"]
        zero_error_collections = list(filter(self._detect_zero_errors, resolved_layout.collection_names))
        self.errors_are_zero = bool(zero_error_collections)
        for collection in zero_error_collections:
            for name in ERROR_COLUMNS:
                del resolved_layout.get_track_formulas(collection)[name]
        self.has_beam_spot = self._detect_beam_spot()

    @property
    def constants(self) -> dict[str, float]:
        """The standard columns of jets and tracks that the layout sets to a constant, with their values."""
        formulas = self.resolved_layout.formulas["jet"] | self.resolved_layout.get_track_formulas(TRACKS)
        names = (*JET_COLUMNS, *TRACK_COLUMNS)
        return {name: value for name, value in formulas.items() if name in names and isinstance(value, float)}

    def iter_chunks(self) -> Iterator[Chunk]:
        """Yield non-empty chunks in file order. Raise `UserError` for corrupt data or implausible units."""
        is_file_start, entry_count = True, 0
        for columns in self._prefetch_chunks():
            with np.errstate(all="ignore"):  # `clean_jets` counts NaN and overflow
                raw_jets = decode_chunk(self.resolved_layout, columns, has_beam_spot=self.has_beam_spot)
                jets, is_valid = clean_jets(raw_jets, self.resolved_layout, self.drop_counts)
            self.has_events |= raw_jets.jets_per_event is not None
            check_units(jets, self.layout, is_file_start=is_file_start)
            is_file_start &= not is_valid.any()
            jets_per_entry = np.ones(len(jets), int) if raw_jets.jets_per_event is None else raw_jets.jets_per_event
            if len(jets):
                yield Chunk(jets, is_valid, raw_jets, entry_count + get_group_indices(jets_per_entry))
            entry_count += len(jets_per_entry)

    def _prefetch_chunks(self) -> Iterator[dict[str, Column]]:
        """Yield each chunk while a background thread decompresses the next."""
        chunks = read_chunks(self.table, self.resolved_layout.file_columns)
        future = self._prefetch_executor.submit(lambda: next(chunks, None))
        while (columns := future.result()) is not None:
            future = self._prefetch_executor.submit(lambda: next(chunks, None))
            yield columns

    def _iter_track_quantities(self, collection: str, *names: str) -> Iterator[QuantityGroup]:
        all_formulas = self.resolved_layout.get_track_formulas(collection)
        formulas = {name: formula for name, formula in all_formulas.items() if name in names}
        resolved_layout = replace(self.resolved_layout, formulas={"track": formulas})
        for columns in read_chunks(self.table, resolved_layout.file_columns):
            with np.errstate(all="ignore"):
                items = evaluate_group(resolved_layout, "track", columns)
            yield items

    def _detect_zero_errors(self, collection: str) -> bool:
        formulas = self.resolved_layout.get_track_formulas(collection)
        if not list_columns(*(formulas.get(name, 0.0) for name in ERROR_COLUMNS)):
            return False
        has_zero = False
        for items in self._iter_track_quantities(collection, *ERROR_COLUMNS, "valid"):
            errors = np.maximum(*(items.values[name] for name in ERROR_COLUMNS))
            errors = errors[items.values["valid"] != 0] if "valid" in items.values else errors
            if (errors > 0).any():
                return False
            has_zero |= bool((errors == 0).any())
        return has_zero

    def _detect_beam_spot(self) -> bool:
        # Without a beam spot, z0 is already exact, and subtracting an estimated vertex would only add error.
        if not (collections := get_beam_spot_collections(self.resolved_layout)):
            return False
        vertex_z: list[float] = []
        for items in self._iter_track_quantities(collections[0], "track_z0", "track_pt", "track_charge", "measured"):
            z0 = get_detector_z0(self.resolved_layout, collections[0], items)
            estimates = estimate_primary_vertex_z(z0, items.values["track_pt"], items.lengths[0])
            vertex_z.extend(estimates[items.lengths[0] > 0])
            if len(vertex_z) >= BEAM_SPOT_EVENT_COUNT:
                break
        return bool(vertex_z) and bool(np.median(np.abs(vertex_z[:BEAM_SPOT_EVENT_COUNT])) > MIN_BEAM_SPOT_MM)


@contextmanager
def open_jet_file(
    path: Path,
    layout: Layout | None,
    *,
    labels: bool,
    truth: bool,
    records: Sequence[LayoutRecord] = (),
    schema: Schema | None = None,
) -> Iterator[JetFile]:
    """Open an input file and resolve its layout.

    Args:
        path: A ROOT, HDF5 or Parquet file.
        layout: The layout to use, or None to detect it.
        labels: Whether to read the label, the jet selection, the weight, the targets and the references.
        truth: Whether to read the truth vertices.
        records: The layouts of a model's training data, which detection tries before the built-in layouts.
        schema: A model's schema. Only its collections and features are read, and it determines their indices.

    Raises:
        UserError: If the file is unreadable or matches no layout. Every `UserError`, including one raised in the
            `with` block, is prefixed with `path`.
    """
    try:
        with open_tables(path) as tables, ThreadPoolExecutor(1) as prefetch_executor:
            if len(tables) == 1 and (layout is None or layout.name == SHARD_LAYOUT_NAME):
                layout = find_shard_layout(path, tables[0].columns, schema) or layout
            table, layout = detect_layout(tables, layout, records, schema)
            resolved_layout = resolve_layout(layout, table.columns, labels=labels, truth=truth, schema=schema)
            if resolved_layout.missing_columns:
                raise build_missing_columns_error(resolved_layout, [table] if labels else ())
            yield JetFile(table, resolved_layout, prefetch_executor)
    except UserError as error:
        error_class = EmptyFileError if isinstance(error, EmptyFileError) else UserError
        raise error_class(f"{path}: {error}") from error


def check_required_columns(
    file: JetFile, path: Path, columns: Collection[str], collections: Collection[str] | None = None
) -> None:
    """Raise `UserError` if `file` lacks a model input. Warn if one is a constant.

    Args:
        file: The open file. If it was opened with the model's schema, each collection's quantities are checked too.
        path: The file's name in warnings.
        columns: The schema columns that the model reads.
        collections: The names of the collections that the model reads. Default: all of its schema.
    """
    resolved_layout = file.resolved_layout
    for name in resolved_layout.indexed_collection_names if collections is None else collections:
        if name not in resolved_layout.collection_names:
            raise _build_missing_input_error(file, f"the collection {name}", [get_group_name("track", name)])
    if missing_inputs := [name for name in columns if name not in resolved_layout.schema_columns]:
        raise _build_missing_group_error(file, missing_inputs)
    for owner, missing_inputs in _iter_unmapped_columns(resolved_layout, columns):
        if missing_inputs and (collections is None or owner in ("jets", *collections)):
            raise _build_missing_input_error(file, f"{', '.join(missing_inputs)} for {owner}", missing_inputs)
    for name, value in file.constants.items():
        if name in columns:
            logger.warning("%s has no %s, which is a model input. It is set to %g.", path, name, value)


def _iter_unmapped_columns(
    resolved_layout: ResolvedLayout, columns: Collection[str]
) -> Iterator[tuple[str, list[str]]]:
    """Yield each owner with those of `columns` that it has in the model's schema, but that would have fill values."""
    if schema := resolved_layout.model_schema:
        jet_columns = [f"jet_{name}" for name in schema.jet_quantities]
        yield "jets", [name for name in jet_columns if name in columns and name not in resolved_layout.formulas["jet"]]
        for collection in schema.collections:
            formulas = resolved_layout.get_track_formulas(collection.name)
            track_columns = [f"track_{name}" for name in collection.quantities]
            yield collection.name, [name for name in track_columns if name in columns and name not in formulas]


def _build_missing_group_error(file: JetFile, missing_inputs: list[str]) -> UserError:
    if missing_inputs[0] in ERROR_COLUMNS:
        description, hint = "track errors", "train the model on data without them"
    elif missing_inputs[0] in VERTEX_COLUMNS:
        description, hint = "reconstructed vertices", "use a model that does not read vertices from the file"
    elif KEY_SEPARATOR in missing_inputs[0] or missing_inputs[0] == COLLECTION_INDEX:
        description, hint = "custom features", "train the model with them in exclude_inputs"
    else:
        description, hint = "truth vertices", "use a model trained without --truth-vertices"
    names = ", ".join(missing_inputs).replace(KEY_SEPARATOR, ".")
    return _build_missing_input_error(file, f"{description} ({names})", missing_inputs, hint)


def _build_missing_input_error(
    file: JetFile, description: str, missing_inputs: list[str], hint: str = "set a --layout that defines them"
) -> UserError:
    missing_by_quantity = file.resolved_layout.missing_optional_columns
    if file.errors_are_zero and missing_inputs[0] in ERROR_COLUMNS:
        cause = "the file's errors are all 0"
    elif missing_columns := {column for name in missing_inputs for column in missing_by_quantity.get(name, ())}:
        cause = f"the file has no {', '.join(sorted(missing_columns))}"
    else:
        cause = f"the layout {file.layout.name} does not define them"
    return UserError(f"the model needs {description}, but {cause}. Use a file that has them, or {hint}.")
