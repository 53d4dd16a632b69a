"""Convert input files to a shuffled, split Parquet data set."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from ectsearch.data.dataset import DataSet
from ectsearch.data.jets import Jets
from ectsearch.data.schema import SOURCE_KEY, SPLITS, Schema
from ectsearch.errors import UserError
from ectsearch.ingest.decoding.units import LengthConsistencyCheck
from ectsearch.ingest.duplicates import DuplicateFilter
from ectsearch.ingest.hashing import hash_jets, mix_keys
from ectsearch.ingest.identity import hash_files
from ectsearch.ingest.input_files import Paths, find_files
from ectsearch.ingest.layout.detection import find_built_in_layout
from ectsearch.ingest.layout.spec import Layout, LayoutRecord, load_layout
from ectsearch.ingest.reading import JetFile, open_jet_file
from ectsearch.ingest.schemas.merging import FileContents, find_common_columns, merge_schemas
from ectsearch.ingest.shuffling import Shuffler
from ectsearch.ingest.sources import EmptyFileError
from ectsearch.ingest.splitting import split_by_event
from ectsearch.ingest.writing import DataSetWriter, create_dataset_directory


def prepare(
    files: Paths,
    out: Path | str,
    *,
    valid: Paths = (),
    test: Paths = (),
    layout: str | Path | None = None,
    seed: int = 0,
    overwrite: bool = False,
) -> DataSet:
    """Convert ROOT, HDF5 or Parquet files to a shuffled Parquet data set.

    Args:
        files: The input files, directories or globs.
        out: The output directory, local or on S3.
        valid: The files of the validation split. Default: 10% of the events in `files`.
        test: The files of the test split. Default: 10% of the events in `files`.
        layout: A built-in layout name, or the path of a layout YAML, a weaver data config or a Salt config. Default:
            detected from each file's columns.
        seed: The seed of the split and the shuffle.
        overwrite: Whether to replace an existing data set at `out`.

    Returns:
        The new data set.

    Raises:
        UserError: If an input is invalid or `out` cannot be written.
    """
    if not files:
        raise UserError("`files` is empty. Pass at least one input file.")
    paths_by_split = _find_split_files(dict(zip(SPLITS, (files, valid, test), strict=True)))
    held_out_splits = [split for split in SPLITS if not paths_by_split[split]]
    user_layout = None if layout is None else load_layout(layout, paths_by_split["train"])
    with create_dataset_directory(Path(out), overwrite=overwrite) as directory:
        reader = _InputReader([path for paths in paths_by_split.values() for path in paths], user_layout)
        paths_by_split = {split: reader.remove_empty_files(paths) for split, paths in paths_by_split.items()}
        shufflers = {split: Shuffler(directory / f"{split}.partitions", seed) for split in SPLITS}
        duplicate_filter = DuplicateFilter()
        with _create_progress_bar("Reading") as progress_bar:
            for split, jets in _read_splits(reader, paths_by_split, held_out_splits, seed):
                shufflers[split].add_jets(jets)
                duplicate_filter.add_jets(split, jets)
                progress_bar.update(len(jets))
        for split, shuffler in shufflers.items():
            if not shuffler.jet_count:
                raise _build_empty_split_error(split, paths_by_split, reader.file_records)
        assert reader.contents is not None
        writer = DataSetWriter(directory, schema=reader.contents.schema)
        jet_count = sum(shuffler.jet_count for shuffler in shufflers.values())
        with _create_progress_bar("Writing", jet_count) as progress_bar:
            for split, shuffler in shufflers.items():
                chunks = _report_progress(shuffler.iter_shuffled_chunks(), progress_bar)
                if not writer.write_split(split, duplicate_filter.filter_chunks(split, chunks), shuffler.jet_count):
                    path = (paths_by_split[split] or paths_by_split["train"])[0]
                    raise UserError(
                        f"Every {split} jet of {path} is also in another split. Set --valid and --test to files with "
                        "different jets, or omit them to split automatically."
                    )
        origin: dict[str, Any] = {
            "seed": seed,
            "split_automatically": held_out_splits,
            "files": reader.file_records,
            "layouts": reader.layout_records,
            "duplicates": duplicate_filter.drop_counts.to_json(),
        }
        omissions = {"omitted_entries": reader.omitted_entries, "empty_files": list(map(str, reader.empty_file_errors))}
        origin |= {key: entries for key, entries in omissions.items() if entries}
        writer.write_manifest(origin, reader.contents.unspecified_transforms)
    return DataSet.open(Path(out))


def _create_progress_bar(title: str, jet_count: int | None = None) -> tqdm:
    return tqdm(desc=title, total=jet_count, unit=" jets", unit_scale=True, disable=None, leave=False)


def _report_progress(chunks: Iterator[Jets], progress_bar: tqdm) -> Iterator[Jets]:
    for jets in chunks:
        progress_bar.update(len(jets))
        yield jets


def _find_split_files(patterns_by_split: dict[str, Paths]) -> dict[str, list[Path]]:
    """Return the distinct files of each split. Raise `UserError` if a file is in two splits."""
    paths_by_split: dict[str, list[Path]] = {split: [] for split in patterns_by_split}
    splits_by_path: dict[Path, str] = {}
    for split, patterns in patterns_by_split.items():
        for path in find_files(patterns):
            if (previous_split := splits_by_path.get(path.resolve())) is None:
                splits_by_path[path.resolve()] = split
                paths_by_split[split].append(path)
            elif previous_split != split:
                raise UserError(
                    f"{path} is in both the {previous_split} and the {split} split, which would bias all metrics. "
                    "Assign each file to one split, or omit --valid and --test to split automatically."
                )
    return paths_by_split


class _InputReader:
    """Reads the input files of one data set, which must have the same standard inputs and different jets.

    Attributes:
        contents: The schema and columns that all files have. For a single file, None until it is read.
        omitted_entries: For each collection or custom column that only some files have, a file that lacks it.
        empty_file_errors: The error of each file that has no entries.
    """

    def __init__(self, paths: Sequence[Path], layout: Layout | None) -> None:
        self.file_records: list[dict[str, Any]] = []
        self.layout_records: list[dict[str, Any]] = []
        self._layout = layout
        self._length_check = LengthConsistencyCheck()
        self._paths_by_checksum: dict[int, Path] = {}
        self.contents: FileContents | None = None
        self.omitted_entries: dict[str, str] = {}
        self.empty_file_errors: dict[Path, EmptyFileError] = {}
        self._reduced_schema: Schema | None = None
        if len(paths) > 1:
            self._merge_contents(paths)

    def _merge_contents(self, paths: Sequence[Path]) -> None:
        """Open every file, so that an error in the last file is reported before the others are read."""
        contents_by_path = self._read_contents(paths)
        schema, self.omitted_entries = merge_schemas(contents_by_path)
        if any(contents.schema.collections != schema.collections for contents in contents_by_path.values()):
            self._reduced_schema = schema  # an omitted collection changes the indices of the others, and the columns
            contents_by_path = self._read_contents(paths)
        unspecified_transforms = next(iter(contents_by_path.values())).unspecified_transforms
        self.contents = FileContents(schema, find_common_columns(contents_by_path), unspecified_transforms)

    def _read_contents(self, paths: Sequence[Path]) -> dict[Path, FileContents]:
        contents_by_path = {}
        for path in paths:
            try:
                with self._open_file(path) as file:
                    contents_by_path[path] = FileContents.from_layout(file.resolved_layout)
            except EmptyFileError as error:
                self.empty_file_errors[path] = error
        if not contents_by_path:
            raise self.empty_file_errors[paths[0]]
        return contents_by_path

    def _open_file(self, path: Path) -> AbstractContextManager[JetFile]:
        return open_jet_file(path, self._layout, labels=True, truth=True, schema=self._reduced_schema)

    def remove_empty_files(self, paths: Sequence[Path]) -> list[Path]:
        """Return those of `paths` that have entries. Raise `EmptyFileError` if there are paths, but all are empty."""
        non_empty_paths = [path for path in paths if path not in self.empty_file_errors]
        if paths and not non_empty_paths:
            raise self.empty_file_errors[paths[0]]
        return non_empty_paths

    def read_file(self, path: Path, split: str) -> Iterator[tuple[Jets, np.ndarray]]:
        """Yield the valid jets of `path` in chunks, with their event keys. Record the file under `split`."""
        jet_count = track_count = checksum = 0
        with self._open_file(path) as file:
            contents = self.contents = self.contents or FileContents.from_layout(file.resolved_layout)
            file_key = hash_files([path, *file.table.list_sources(file.resolved_layout.file_columns)], file.table.name)
            for chunk in file.iter_chunks():
                jets = chunk.jets.select_columns(contents.columns)
                event_keys = chunk.compute_event_keys()
                jets.jet[SOURCE_KEY] = mix_keys(chunk.entry_indices.astype(np.uint64), file_key)
                self._length_check.add_jets(jets, file.layout, str(path))
                if not chunk.is_valid.all():
                    jets, event_keys = jets.take(np.flatnonzero(chunk.is_valid)), event_keys[chunk.is_valid]
                jet_count += len(jets)
                track_count += int(jets.track_counts.sum())
                checksum = (checksum + int(hash_jets(jets).sum())) % 2**64
                yield jets, event_keys
            if jet_count and (previous_path := self._paths_by_checksum.setdefault(checksum, path)) != path:
                raise UserError(f"the file contains the same jets as {previous_path}. Omit one of the two files.")
            self.file_records.append(_build_file_record(path, split, file, jet_count, track_count))
            self.layout_records += [
                record for record in _list_layout_records(path, file) if record not in self.layout_records
            ]


def _list_layout_records(path: Path, file: JetFile) -> list[dict[str, Any]]:
    # A shard inherits the layouts of its data set, because their selections were applied to its tracks.
    if file.layout.name == "ectsearch" and (dataset := DataSet.find_by_file(path)) and "layouts" in dataset.origin:
        return dataset.origin["layouts"]
    built_in_name = find_built_in_layout(file.table)
    record = LayoutRecord(layout=file.layout, columns=file.resolved_layout.file_columns, built_in=built_in_name)
    return [record.model_dump(mode="json", exclude_defaults=True)]


def _read_splits(
    reader: _InputReader, paths_by_split: dict[str, list[Path]], held_out_splits: list[str], seed: int
) -> Iterator[tuple[str, Jets]]:
    for split, paths in paths_by_split.items():
        chunks = (chunk for path in paths for chunk in reader.read_file(path, split))
        if split == "train" and held_out_splits:
            yield from split_by_event(chunks, held_out_splits, seed)
        else:
            yield from ((split, jets) for jets, _ in chunks)


def _build_file_record(path: Path, split: str, file: JetFile, jet_count: int, track_count: int) -> dict[str, Any]:
    return {
        "path": str(path),
        "split": split,
        "layout": file.layout.name,
        "jets": jet_count,
        "tracks": track_count,
        "left_out": file.drop_counts.to_json(),
        "invalid_values": dict(file.drop_counts.invalid_values),
        "has_events": file.has_events,
        "errors_are_zero": file.errors_are_zero,
        "has_beam_spot": file.has_beam_spot,
        "constants": file.constants,
    }


def _build_empty_split_error(
    split: str, paths_by_split: dict[str, list[Path]], file_records: list[dict[str, Any]]
) -> UserError:
    source_split = split if paths_by_split[split] else "train"
    records = [record for record in file_records if record["split"] == source_split]
    path = records[0]["path"]
    if any(record["jets"] for record in records):
        return UserError(
            f"{path}: too few distinct events to fill the {split} split. Add input files, check that the layout's "
            "`jets.event` differs between events, or set --valid and --test. Jets from one split of an existing data "
            "set require a --seed that differs from that data set's seed."
        )
    if reasons := ", ".join(f"{count:,} for {reason}" for reason, count in records[0]["left_out"]["jets"].items()):
        return UserError(f"{path}: all jets were dropped ({reasons}). Check the layout's label codes.")
    return UserError(f"{path}: the file contains no jets. Use a different file.")
