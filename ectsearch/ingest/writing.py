"""Write the shards and the manifest of a data set, and create its directory atomically."""

import hashlib
import json
import math
import os
import shutil
import tempfile
import uuid
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ectsearch.data.dataset import DIGEST_KEY, MANIFEST_FILE_NAME, DataSet, Shard
from ectsearch.data.jets import Jets, rebatch_jets
from ectsearch.data.schema import LABEL, PAPER_SCHEMA, SOURCE_KEY, Schema
from ectsearch.data.weights import Spectra
from ectsearch.errors import UserError
from ectsearch.ingest.schemas.counting import ContentCounter
from ectsearch.ingest.schemas.inference import SAMPLE_JET_COUNT, infer_schema
from ectsearch.storage.paths import is_s3_path, resolve_path

MAX_JETS_PER_SHARD = 16_384
WRITER_THREAD_COUNT = 2
# Measured floats compress poorly, and streamed training would decompress them in every epoch.
FAST_ENCODING: dict[str, Any] = {"compression": "none", "use_dictionary": False, "write_batch_size": 1 << 16}


class DataSetWriter:
    """Writes a data set.

    Args:
        directory: The existing output directory.
        encoding: The keyword arguments for `pyarrow.parquet.write_table`.
        schema: The schema that the layout defines. `write_manifest` completes it.
    """

    def __init__(
        self, directory: Path, encoding: dict[str, Any] = FAST_ENCODING, schema: Schema = PAPER_SCHEMA
    ) -> None:
        self._schema = schema
        self._content_counter = ContentCounter(schema)
        self._directory = directory
        self._encoding = encoding
        self._shards_by_split: dict[str, list[Shard]] = {}
        self._columns: list[str] = []
        self._digest = hashlib.sha256()
        self._spectra = Spectra(len(schema.classes))
        self._max_track_count = 0

    def write_split(self, split: str, chunks: Iterable[Jets], max_jet_count: int) -> int:
        """Write one split as shards of nearly equal size.

        Args:
            split: The name of the split.
            chunks: The shuffled jets.
            max_jet_count: An upper bound on the number of jets in `chunks`, which determines the shard size.

        Returns:
            The number of shards.
        """
        shards = self._shards_by_split[split] = []
        shard_size = math.ceil(max_jet_count / math.ceil(max_jet_count / MAX_JETS_PER_SHARD))
        futures: deque[Future[None]] = deque()
        with ThreadPoolExecutor(WRITER_THREAD_COUNT) as executor:
            for index, jets in enumerate(rebatch_jets(chunks, shard_size)):
                shards.append(self._record_shard(split, f"{split}-{index:05d}.parquet", jets))
                futures.append(executor.submit(self._write_shard, shards[-1], jets))
                if len(futures) > WRITER_THREAD_COUNT:
                    futures.popleft().result()
            for future in futures:
                future.result()
        return len(shards)

    def write_manifest(self, origin: dict[str, Any], unspecified_transforms: Collection[str] = ()) -> None:
        """Infer the handling of the custom columns from the training split, and write the manifest.

        Args:
            origin: The description of the inputs.
            unspecified_transforms: The keys of the custom columns whose transform the layout does not set.
        """
        dataset = DataSet(
            path=self._directory,
            fingerprint=self._digest.hexdigest()[:16],
            columns=self._columns,
            splits=self._shards_by_split,
            max_track_count=self._max_track_count,
            spectra=self._spectra.to_manifest(),
            origin=origin | self._content_counter.to_manifest(),
        )
        schema = self._schema
        if schema.get_columns("feature") or schema.get_columns("target"):
            schema = infer_schema(schema, dataset.read_sample("train", SAMPLE_JET_COUNT), unspecified_transforms)
        digest = self._digest.copy()
        if schema != PAPER_SCHEMA:  # stored runs refer to fingerprints that were computed without a schema
            digest.update(json.dumps(schema.to_record()).encode())
        replace(dataset, fingerprint=digest.hexdigest()[:16], schema=schema).write_manifest()

    def _write_shard(self, shard: Shard, jets: Jets) -> None:
        table = jets.to_arrow().replace_schema_metadata({DIGEST_KEY: shard.digest})
        with pa.OSFile(str(self._directory / shard.file_name), "wb") as file:
            pq.write_table(table, file, write_statistics=False, **self._encoding)
            os.fsync(file.fileno())

    def _record_shard(self, split: str, file_name: str, jets: Jets) -> Shard:
        # The fingerprint depends on the jets, not on their input files.
        jets = jets.select_columns(set(jets.columns) - {SOURCE_KEY})
        self._columns = list(jets.columns)
        self._digest.update(" ".join([file_name, *jets.columns]).encode())
        for values in (jets.track_counts, *jets.jet.values(), *jets.track.values()):
            self._digest.update(values.data)
        self._content_counter.add_jets(split, jets)
        if split == "train":
            self._spectra.add_jets(jets)
            self._max_track_count = max(self._max_track_count, int(jets.track_counts.max()))
        flavour_counts = np.bincount(jets.jet[LABEL], minlength=len(self._schema.classes)).tolist()
        return Shard(file_name, int(jets.track_counts.sum()), flavour_counts, self._digest.hexdigest()[:16])


@contextmanager
def create_dataset_directory(output_directory: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a staging directory, which becomes `output_directory` if the `with` block raises no exception.

    Args:
        output_directory: A local or S3 path.
        overwrite: Whether to replace an existing local data set. Other files are never replaced.

    Raises:
        UserError: If `output_directory` cannot be replaced or written.
    """
    if is_s3_path(output_directory):
        with _stage_upload(resolve_path(output_directory)) as staging_directory:
            yield staging_directory
        return
    output_directory = output_directory.resolve()
    existing_parent = next((parent for parent in output_directory.parents if parent.is_dir()), output_directory)
    temporary_directory = existing_parent / f".{uuid.uuid4().hex[:12]}.partial"
    staging_directory, backup_directory = temporary_directory / "new", temporary_directory / "old"
    try:
        _check_replaceable(output_directory, overwrite)
        staging_directory.mkdir(parents=True)
        yield staging_directory
        _check_replaceable(output_directory, overwrite)  # another process may have written there in the meantime
        if output_directory.exists():
            output_directory.rename(backup_directory)
        output_directory.parent.mkdir(parents=True, exist_ok=True)
        staging_directory.rename(output_directory)
    except OSError as error:
        raise UserError(
            f"Cannot write {output_directory}: {error.strerror or error}. Fix the cause, or set a different --out."
        ) from error
    finally:
        if backup_directory.exists() and staging_directory.exists():  # interrupted between the two renames
            backup_directory.rename(output_directory)
        shutil.rmtree(temporary_directory, ignore_errors=True)


@contextmanager
def _stage_upload(output_directory: Path) -> Iterator[Path]:
    """Yield a local directory, and upload its files to `output_directory` afterwards.

    S3 has no atomic directory rename, so nothing is replaced, and the manifest is uploaded last as the commit marker.
    """
    if any(output_directory.iterdir()):
        raise UserError(f"{output_directory} is not empty, and nothing on S3 is overwritten. Set a different --out.")
    with tempfile.TemporaryDirectory() as staging_directory:
        yield Path(staging_directory)
        files = sorted(Path(staging_directory).iterdir(), key=lambda file: file.name == MANIFEST_FILE_NAME)
        for file in filter(Path.is_file, files):
            (output_directory / file.name).write_bytes(file.read_bytes())


def _check_replaceable(directory: Path, overwrite: bool) -> None:
    if directory == Path.cwd():
        raise UserError(f"{directory} is the working directory. Set a different --out, such as {directory / 'data'}.")
    if not directory.exists() or (directory.is_dir() and not any(directory.iterdir())):
        return
    if not (directory / MANIFEST_FILE_NAME).is_file():
        raise UserError(f"{directory} exists and is not a data set, so it is never overwritten. Set a different --out.")
    if not overwrite:
        raise UserError(f"{directory} already contains a data set. Set a different --out, or add --overwrite.")
    dataset_names = DataSet.open(directory).file_names
    if other_names := sorted(path.name for path in directory.iterdir() if path.name not in dataset_names):
        raise UserError(
            f"{directory} contains {other_names[0]}, which --overwrite would delete. Move it, or set a different --out."
        )
