"""A prepared data set: shuffled Parquet shards for each split, and the manifest that describes them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ectsearch.data.jets import Jets
from ectsearch.data.schema import PAPER_SCHEMA, Schema, deserialize_schema
from ectsearch.errors import UserError
from ectsearch.storage.atomic import write_json
from ectsearch.storage.formats.base import VERSION_KEY, FormatError, parse_json_object, translate_format_errors
from ectsearch.storage.formats.dataset import MANIFEST_FORMAT, MANIFEST_SCHEMA, SHARD_SCHEMA
from ectsearch.storage.paths import fetch_if_remote, raise_if_unreachable, resolve_path

MANIFEST_FILE_NAME = "manifest.json"
DIGEST_KEY = b"ectsearch.digest"
SAMPLE_DIRECTORY = Path(__file__).parent / "sample"


@dataclass(frozen=True)
class Shard:
    """One Parquet file: a random sample of its split, small enough to shuffle in memory.

    Attributes:
        file_name: The file's name in the data set's directory.
        track_count: The total number of tracks.
        flavour_counts: The number of jets for each of `FLAVOURS`.
        digest: A content hash, which the file's metadata also contains. None in format 1.
    """

    file_name: str
    track_count: int
    flavour_counts: list[int]
    digest: str | None = None


@dataclass(frozen=True)
class DataSet:
    """The manifest of a prepared data set, with methods that read its shards.

    Attributes:
        path: The data set's directory, local or on S3.
        fingerprint: A hash of all stored values.
        columns: The names of the stored columns.
        splits: The shards of each split.
        max_track_count: The largest track count of a jet in the training split.
        spectra: The training split's (pT, |η|) histogram for each flavour, used by `ectsearch.data.weights`.
        origin: The input files, layouts and seed, and the counts of removed jets and tracks.
        format_version: The version of the stored files. Format 1 has no source keys, and its splits may overlap.
        schema: The classes, collections and custom columns.
    """

    path: Path
    fingerprint: str
    columns: list[str]
    splits: dict[str, list[Shard]]
    max_track_count: int
    spectra: dict[str, Any]
    origin: dict[str, Any]
    format_version: int = MANIFEST_FORMAT.version
    schema: Schema = PAPER_SCHEMA

    @staticmethod
    def open(path: Path | None = None) -> "DataSet":
        """Open the data set at `path`, or the bundled sample if `path` is None."""
        path = resolve_path(path or SAMPLE_DIRECTORY)
        try:
            manifest = parse_json_object((path / MANIFEST_FILE_NAME).read_bytes())
            version = manifest[VERSION_KEY]
        except (OSError, FormatError, KeyError) as error:
            raise_if_unreachable(path, error)
            raise UserError(
                f"{path} is not a data set: it has no readable {MANIFEST_FILE_NAME}. "
                "Create one with `ectsearch prepare`."
            ) from error
        with translate_format_errors(path / MANIFEST_FILE_NAME, "Prepare the data set again."):
            fields = MANIFEST_SCHEMA.deserialize(MANIFEST_FORMAT.upgrade(manifest, path))
            splits = {split: _deserialize_shards(split, shards) for split, shards in fields.pop("splits").items()}
            schema = deserialize_schema(fields.pop("schema"))
        return DataSet(path=path, splits=splits, schema=schema, format_version=version, **fields)

    @staticmethod
    def find_by_file(file: Path) -> "DataSet | None":
        """Return the data set whose manifest or shard is `file`, or None if there is none."""
        try:
            dataset = DataSet.open(file.parent)
        except UserError:
            return None
        return dataset if file.name in dataset.file_names else None

    @property
    def file_names(self) -> set[str]:
        """The names of the manifest and of all shards."""
        return {MANIFEST_FILE_NAME, *(shard.file_name for shards in self.splits.values() for shard in shards)}

    def write_manifest(self) -> None:
        """Write the manifest atomically."""
        splits = {
            split: [SHARD_SCHEMA.serialize(vars(shard)) for shard in shards] for split, shards in self.splits.items()
        }
        manifest = MANIFEST_SCHEMA.serialize(vars(self) | {"splits": splits, "schema": self.schema.to_record()})
        write_json(self.path / MANIFEST_FILE_NAME, manifest | {VERSION_KEY: self.format_version})

    def get_flavour_counts(self, split: str) -> dict[str, int]:
        """Return the number of jets in `split` by flavour name."""
        shards = self.splits[split]
        return {
            name: sum(shard.flavour_counts[code] for shard in shards) for code, name in enumerate(self.schema.classes)
        }

    def read_shard(self, shard: Shard, columns: Sequence[str] | None = None) -> pa.Table:
        """Read `columns` (default: all) of `shard`. Raise `UserError` if the file is unreadable or was replaced."""
        path = self.path / shard.file_name
        try:
            with pq.ParquetFile(fetch_if_remote(path)) as file:
                self._check_unchanged(shard, (file.metadata.metadata or {}).get(DIGEST_KEY, b"").decode())
                return file.read(self.columns if columns is None else columns, use_threads=False)
        except (OSError, pa.ArrowInvalid) as error:
            raise UserError(f"Cannot read {path} ({error}). Prepare the data set again.") from error

    def _check_unchanged(self, shard: Shard, stored_digest: str) -> None:
        """Raise `UserError` if `shard` was replaced by a file of the same name after the manifest was read."""
        if stored_digest != shard.digest if shard.digest else DataSet.open(self.path).fingerprint != self.fingerprint:
            raise UserError(
                f"{self.path} was replaced while in use: {shard.file_name} no longer belongs to the data set "
                f"{self.fingerprint}. Prepare it again with the original files, layout and --seed, or start a new run."
            )

    def iter_chunks(self, split: str, columns: Sequence[str] | None = None) -> Iterator[Jets]:
        """Yield the jets of each shard of `split` in stored order, with `columns` (default: all)."""
        for shard in self.splits[split]:
            yield Jets.from_arrow(self.read_shard(shard, columns))

    def read_sample(self, split: str, max_jet_count: int, columns: Sequence[str] | None = None) -> Jets:
        """Read `columns` of the first `max_jet_count` jets of `split`, which are a reproducible random sample."""
        chunks = []
        for chunk in self.iter_chunks(split, columns):
            chunks.append(chunk)
            if sum(map(len, chunks)) >= max_jet_count:
                break
        return Jets.concatenate(chunks).slice(0, max_jet_count)


def _deserialize_shards(split: str, shards: Any) -> list[Shard]:
    if not isinstance(shards, list):
        raise FormatError(f"its split {split} is not a list of shards")
    return [Shard(**SHARD_SCHEMA.deserialize(shard)) for shard in shards]
