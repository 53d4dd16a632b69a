"""Records the jets that a run has used, and removes them from the splits on which it is evaluated."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ectsearch.data.dataset import DataSet, Shard
from ectsearch.data.jets import Jets
from ectsearch.data.schema import LABEL, SOURCE_KEY, SPLITS
from ectsearch.errors import UserError
from ectsearch.ingest.identity import IDENTITY_COLUMNS, compute_identity_keys, find_keys
from ectsearch.runs.run import Run
from ectsearch.storage.atomic import write_atomically
from ectsearch.storage.paths import fetch_if_remote, is_s3_path

USED_SPLITS = SPLITS[:2]
RECORD_SCHEMA = pa.schema([("split", pa.int8()), ("key", pa.uint64())])  # `split` is an index into SPLITS


@dataclass(frozen=True)
class ReducedDataSet(DataSet):
    """A view of a data set whose shards and counts omit the removed jets.

    Attributes:
        row_masks: Whether each jet of a shard is kept, by file name. Unchanged shards have no mask.
        removed_counts: The number of removed jets, by split and then by the split in which a run used them.
    """

    row_masks: dict[str, np.ndarray] = field(default_factory=dict, compare=False)
    removed_counts: dict[str, Counter[str]] = field(default_factory=dict)

    def read_shard(self, shard: Shard, columns: Sequence[str] | None = None) -> pa.Table:
        table = super().read_shard(shard, columns)
        return table.filter(self.row_masks[shard.file_name]) if shard.file_name in self.row_masks else table


def get_removed_counts(dataset: DataSet, split: str) -> dict[str, int]:
    """Return the number of jets removed from the `split` of `dataset`, by the split in which a run used them."""
    counts = dataset.removed_counts.get(split, Counter()) if isinstance(dataset, ReducedDataSet) else Counter()
    return {name: counts[name] for name in USED_SPLITS}


def record_used_jets(run: Run, dataset: DataSet) -> None:
    """Store the keys of the training and validation jets of `dataset` in `run`, unless it has them already.

    The record stays valid if `dataset` is moved, deleted or prepared again.
    """
    if run.used_jets_path.exists():
        return
    # An S3 object is written in one request.
    with nullcontext(io.BytesIO()) if is_s3_path(run.path) else write_atomically(run.used_jets_path) as target:
        with pq.ParquetWriter(target, RECORD_SCHEMA, compression="none", use_dictionary=["split"]) as writer:
            for splits, keys in _compute_used_keys(dataset):
                writer.write_table(pa.table([splits, keys], schema=RECORD_SCHEMA))
        if isinstance(target, io.BytesIO):
            run.used_jets_path.write_bytes(target.getbuffer())


def _read_identities(dataset: DataSet, split: str) -> Iterator[Jets]:
    return dataset.iter_chunks(split, [*IDENTITY_COLUMNS, LABEL, *[SOURCE_KEY] * (dataset.format_version > 1)])


def _compute_used_keys(dataset: DataSet) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for index, split in enumerate(USED_SPLITS):
        for jets in _read_identities(dataset, split):
            keys = np.sort(compute_identity_keys(jets), axis=None)  # sorted keys are faster to look up
            yield np.full(len(keys), index, np.int8), keys


def _read_used_keys(run: Run, dataset: DataSet) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    if dataset.fingerprint == run.config.data_fingerprint:
        if dataset.format_version == 1:  # in later formats, `prepare` has made the splits disjoint
            yield from _compute_used_keys(dataset)
    elif run.used_jets_path.exists():
        try:
            with pq.ParquetFile(fetch_if_remote(run.used_jets_path), pre_buffer=False) as file:
                for batch in file.iter_batches(use_threads=False):
                    yield batch["split"].to_numpy(), batch["key"].to_numpy()
        except (OSError, pa.ArrowInvalid) as error:
            raise UserError(
                f"{run.used_jets_path} is corrupt ({error}). Delete it, and repeat the run's `tune` or `train` command."
            ) from error
    else:
        try:
            training_dataset = run.open_dataset()
        except UserError as error:
            raise UserError(
                f"{run.path} has no record of its training jets, and its data set {run.data_path} is missing or "
                f"changed, so --data {dataset.path} cannot be checked for them. Repeat the run's `tune` or `train` "
                "command with --data naming the original data set: that writes the record without training."
            ) from error
        yield from _compute_used_keys(training_dataset)


def remove_used_jets(dataset: DataSet, runs: Sequence[Run], splits: Sequence[str] = ("test",)) -> DataSet:
    """Return `dataset` without the jets in `splits` that any of `runs` has used.

    Training jets are removed from every split; validation jets only from the test split.

    Raises:
        UserError: A run's jets cannot be determined, or no jet remains in a split.
    """
    if dataset.format_version > 1 and all(run.config.data_fingerprint == dataset.fingerprint for run in runs):
        return dataset
    shard_keys = {split: list(map(compute_identity_keys, _read_identities(dataset, split))) for split in splits}
    sorted_keys = np.unique(np.concatenate([keys.ravel() for shards in shard_keys.values() for keys in shards]))
    # For each key, the index of the earliest split in which a run used it.
    first_use = np.full(len(sorted_keys), len(USED_SPLITS), np.int8)
    for run in runs:
        for used_splits, keys in _read_used_keys(run, dataset):
            is_found, indices = find_keys(sorted_keys, keys)
            np.minimum.at(first_use, indices[is_found], used_splits[is_found])
    reduced = ReducedDataSet(**vars(replace(dataset, splits=dict(dataset.splits))))
    for split in splits:
        first_uses = [first_use[np.searchsorted(sorted_keys, keys)].min(axis=1) for keys in shard_keys[split]]
        _reduce_split(reduced, split, first_uses)
    return reduced if reduced.row_masks else dataset


def _reduce_split(dataset: ReducedDataSet, split: str, first_uses: list[np.ndarray]) -> None:
    shards, counts = [], Counter[str]()
    for shard, first_use in zip(dataset.splits[split], first_uses, strict=True):
        is_kept = first_use >= SPLITS.index(split)
        if not is_kept.all():
            counts.update({name: int(np.sum(first_use[~is_kept] == index)) for index, name in enumerate(USED_SPLITS)})
            dataset.row_masks[shard.file_name] = is_kept
            jets = Jets.from_arrow(dataset.read_shard(shard, [LABEL, "track_pt"]))
            flavour_counts = np.bincount(jets.jet[LABEL], minlength=len(dataset.schema.classes)).tolist()
            shard = replace(shard, track_count=int(jets.track_counts.sum()), flavour_counts=flavour_counts)
        if is_kept.any():
            shards.append(shard)
    if not shards:
        raise UserError(
            f"All {counts.total():,} {split} jets of {dataset.path} were used in training. Give --data a data set "
            "with other jets."
        )
    dataset.splits[split], dataset.removed_counts[split] = shards, counts
