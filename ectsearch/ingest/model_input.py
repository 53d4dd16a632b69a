"""Read files with a model's layout and track selection, and check them against its training inputs."""

import logging
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from ectsearch.data.dataset import DataSet
from ectsearch.data.jets import Jets
from ectsearch.data.mismatch import (
    MismatchReporter,
    find_distribution_mismatches,
    find_invalid_columns,
    find_substituted_columns,
)
from ectsearch.data.schema import ERROR_COLUMNS, PAPER_SCHEMA, Schema
from ectsearch.data.summary import describe_empty_files
from ectsearch.data.training_inputs import TrainingInputs
from ectsearch.errors import UserError
from ectsearch.ingest.decoding.cleaning import SELECTION_REASON, DropCounts
from ectsearch.ingest.input_files import Paths, find_files
from ectsearch.ingest.layout.spec import BUILT_IN_NAMES, Layout, LayoutRecord, load_layout
from ectsearch.ingest.reading import JetFile, check_required_columns, open_jet_file
from ectsearch.ingest.sources import EmptyFileError
from ectsearch.ingest.track_selection import (
    TrackSelection,
    get_track_selection,
    list_applied_conditions,
    list_conditions,
)

logger = logging.getLogger(__name__)

MISMATCH_HINT = "Correct the file, set a matching --layout, or add --allow-mismatch to score the file unchanged."


class ModelInputReader:
    """Reads unlabelled jets for inference.

    Args:
        inputs: The description of the model's training inputs, or None to skip the comparison with them.
        columns: The schema columns that the model reads.
        layout: A built-in layout name or a YAML path. It replaces the model's layout, but not its track selection.
        schema: The model's schema, which determines the collection indices.
        collections: The names of the collections that the model reads. Default: all of `schema`.
        truth: Whether to read the truth vertices.
        allow_mismatch: Whether to warn, instead of raising `UserError`, if a file differs from the training inputs.

    Attributes:
        drop_counts: The numbers of invalid jets and dropped tracks in the files read so far.
    """

    def __init__(
        self,
        inputs: TrainingInputs | None,
        columns: Collection[str],
        layout: str | Path | None = None,
        *,
        schema: Schema = PAPER_SCHEMA,
        collections: Collection[str] | None = None,
        truth: bool = False,
        allow_mismatch: bool = False,
    ) -> None:
        self.drop_counts = DropCounts()
        self._inputs = inputs
        self._columns = columns
        self._collections = (
            [collection.name for collection in schema.collections] if collections is None else collections
        )
        self._schema = _remove_excluded_inputs(schema, columns, self._collections)
        self._layout: Layout | None = None if layout is None else load_layout(layout)
        self._reads_truth = truth
        self._allow_mismatch = allow_mismatch
        self._layout_records = [LayoutRecord.model_validate(record) for record in inputs.layouts] if inputs else []
        self._reporter = MismatchReporter(allow_mismatch, hint=MISMATCH_HINT)

    def read_files(self, files: Paths) -> Iterator[Jets]:
        """Yield chunks with every jet of `files`, in file order. An invalid jet has a NaN `jet_pt` and no tracks."""
        paths = find_files(files)
        errors_by_path: dict[str, EmptyFileError] = {}
        for path in paths:
            try:
                yield from self._read_path(path)
            except EmptyFileError as error:
                errors_by_path[str(path)] = error
        if errors_by_path:
            if errors_by_path.keys() == set(map(str, paths)):
                raise next(iter(errors_by_path.values()))
            logger.warning("%s", describe_empty_files(list(errors_by_path)))
        counts_by_title = {"Jets with null scores": self.drop_counts.jets, "Dropped tracks": self.drop_counts.tracks}
        for title, counts in counts_by_title.items():
            if reasons := "; ".join(f"{count:,} {reason}" for reason, count in (+counts).most_common()):
                logger.warning("%s: %s.", title, reasons)

    def _read_path(self, path: Path) -> Iterator[Jets]:
        dataset = DataSet.find_by_file(path)
        records = () if dataset else self._layout_records  # a shard already has the schema's columns
        with open_jet_file(
            path, self._layout, labels=False, truth=self._reads_truth, records=records, schema=self._schema
        ) as file:
            check_required_columns(file, path, self._columns, self._collections)
            yield from self._read_file(file, path, self._get_selection(file, dataset))

    def _get_selection(self, file: JetFile, dataset: DataSet | None) -> TrackSelection:
        applied_conditions = list_conditions(file.resolved_layout)
        if dataset:
            applied_conditions += list_applied_conditions(dataset)
        selection = get_track_selection(
            self._inputs, self._columns, applied_conditions, self._schema, self._collections
        )
        if self._layout or dataset or not self._inputs:
            return selection
        if names := [name for name in self._inputs.unstored_layouts if name not in BUILT_IN_NAMES]:
            cause = f"the model's data set was prepared with the layout {names[0]}, and does not store it"
            if selection.unresolved_conditions and not self._allow_mismatch:
                raise UserError(f"{cause}. Add --layout {names[0]}, or another layout that selects the same tracks.")
            logger.warning("Reading with the layout %s: %s.", file.layout.name, cause)
            return selection
        if selection.unresolved_conditions:
            raise UserError(
                f"the layout {file.layout.name} cannot apply {selection.unresolved_conditions[0]}, which was applied "
                "to the training tracks. Set a --layout whose tracks.keep applies that selection to this file."
            )
        return selection

    def _read_file(self, file: JetFile, path: Path, selection: TrackSelection) -> Iterator[Jets]:
        inputs, report_mismatches = self._inputs, self._reporter.report_mismatches
        compared_columns = set(self._columns) - set(file.layout.units.unchecked)
        if inputs:
            report_mismatches(find_substituted_columns(file.constants, inputs, self._columns), path)
        track_count = 0
        for chunk in file.iter_chunks():
            jets = selection.filter_tracks(chunk.jets)
            track_count += int(chunk.jets.track_counts.sum())
            self.drop_counts.tracks[SELECTION_REASON] += int(chunk.jets.track_counts.sum() - jets.track_counts.sum())
            if inputs:
                report_mismatches(find_distribution_mismatches(jets, inputs, compared_columns, self._schema), path)
            yield jets
        report_mismatches(find_invalid_columns(file.drop_counts.invalid_values, track_count, inputs), path)
        self.drop_counts.jets.update(file.drop_counts.jets)
        self.drop_counts.tracks.update(file.drop_counts.tracks)


def _remove_excluded_inputs(schema: Schema, columns: Collection[str], collections: Collection[str]) -> Schema:
    """Return `schema` with only the custom `columns` and the `collections`, so that a file may lack the others.

    An excluded collection keeps its index, under a name that no layout defines. One that is the source of the error
    columns is still read, because the model receives those columns.
    """
    has_errors = {collection.name: "d0_error" in collection.quantities for collection in schema.collections}
    lacks_errors = ERROR_COLUMNS[0] in columns and not any(has_errors[name] for name in collections)
    read_names = {*collections, *(name for name in has_errors if lacks_errors and has_errors[name])}
    return replace(
        schema,
        collections=tuple(
            collection if collection.name in read_names else replace(collection, name=f"excluded_{collection.name}")
            for collection in schema.collections
        ),
        columns=tuple(column for column in schema.columns if column.key in columns),
    )
