"""Adapts a data set to a model that was trained on another one, and checks that they are compatible."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ectsearch.data.dataset import DataSet, Shard
from ectsearch.data.jets import Jets
from ectsearch.data.mismatch import Mismatch, MismatchReporter, find_distribution_mismatches, find_substituted_columns
from ectsearch.data.schema import COLLECTION_INDEX, JET_OWNERS, TRUTH_TRACK_VERTEX, Collection
from ectsearch.data.training_inputs import SAMPLE_JET_COUNT, TrainingInputs
from ectsearch.errors import UserError
from ectsearch.ingest.schemas.reindexing import reindex_collections
from ectsearch.ingest.track_selection import get_track_selection, list_applied_conditions
from ectsearch.models.config import ModelConfig
from ectsearch.runs.overlap import ReducedDataSet
from ectsearch.runs.run import Run
from ectsearch.training.checkpoint import Checkpoint


@dataclass(frozen=True)
class _ReindexedDataSet(ReducedDataSet):
    """A view of shards that have `stored_collections`, with the collections and indices of `schema`."""

    stored_collections: tuple[Collection, ...] = ()

    def read_shard(self, shard: Shard, columns: Sequence[str] | None = None) -> pa.Table:
        names = list(self.columns if columns is None else columns)
        stored_names = {*names, "track_pt"} - {COLLECTION_INDEX}
        stored_names.update([COLLECTION_INDEX] if len(self.stored_collections) > 1 else [])
        jets = Jets.from_arrow(super().read_shard(shard, sorted(stored_names)))
        return reindex_collections(jets, self.stored_collections, self.schema.collections).to_arrow().select(names)


def adapt_dataset(run: Run, checkpoint: Checkpoint, dataset: DataSet, allow_mismatch: bool) -> DataSet:
    """Apply the checks of `predict` to `dataset`, and return a view of it with the collections of `checkpoint`.

    The data set that `run` trained on is returned unchanged.

    Raises:
        UserError: `dataset` lacks an input of the model, or its values differ so much that the scores would be wrong.
            With `allow_mismatch`, the latter is logged as a warning.
    """
    if dataset.fingerprint == run.config.data_fingerprint:
        return dataset
    config = checkpoint.model.config
    if missing_inputs := list(_find_missing_inputs(config, dataset)):
        raise UserError(
            f"--data {dataset.path} lacks inputs of the model: {', '.join(missing_inputs)}. Prepare it with the layout "
            "of the training data."
        )
    dataset = _match_collections(dataset, config.schema.collections)
    if checkpoint.inputs is not None:
        hint = "Prepare it as in training, or add --allow-mismatch."
        reporter = MismatchReporter(allow_mismatch, hint, prefix=f"--data {dataset.path}: ")
        reporter.report_mismatches(_find_mismatches(checkpoint.inputs, config, dataset), dataset.path)
    return dataset


def _find_missing_inputs(config: ModelConfig, dataset: DataSet) -> Iterator[str]:
    """Yield the layout keys of the inputs of `config` that `dataset` has no values or only fill values for."""
    schema = dataset.schema
    yield from (f"jets.{name}" for name in config.schema.jet_quantities if name not in schema.jet_quantities)
    quantities_by_collection = {collection.name: collection.quantities for collection in schema.collections}
    for collection in config.collections.values():
        if (quantities := quantities_by_collection.get(collection.name)) is None:
            yield collection.name
        else:
            yield from (f"{collection.name}.{name}" for name in collection.quantities if name not in quantities)
    for column in config.custom_features:
        if column.key not in dataset.columns and column.owner in ("jets", *quantities_by_collection):
            yield f"{column.owner}.features.{column.name}"


def _match_collections(dataset: DataSet, collections: tuple[Collection, ...]) -> DataSet:
    names, stored_collections = [collection.name for collection in collections], dataset.schema.collections
    if names == [collection.name for collection in stored_collections]:
        return dataset
    custom_columns = tuple(column for column in dataset.schema.columns if column.owner in (*JET_OWNERS, *names))
    removed_keys = {COLLECTION_INDEX, *(column.key for column in set(dataset.schema.columns) - set(custom_columns))}
    if names[0] != stored_collections[0].name:  # the truth vertices belong to the first collection
        removed_keys.add(TRUTH_TRACK_VERTEX)
    columns = [key for key in dataset.columns if key not in removed_keys] + [COLLECTION_INDEX] * (len(names) > 1)
    schema = replace(dataset.schema, collections=collections, columns=custom_columns)
    changes: dict[str, Any] = {"columns": columns, "schema": schema, "stored_collections": stored_collections}
    return _ReindexedDataSet(**vars(dataset) | changes)


def _find_mismatches(inputs: TrainingInputs, config: ModelConfig, dataset: DataSet) -> Iterator[Mismatch]:
    columns = config.columns
    files = dataset.origin.get("files", [])
    collections = [collection.name for collection in config.collections.values()]
    selection = get_track_selection(inputs, columns, list_applied_conditions(dataset), config.schema, collections)
    # A layout that was not stored can be compared only by name.
    has_same_layouts = inputs.unstored_layouts.keys() == {file["layout"] for file in files}
    if (conditions := selection.unresolved_conditions) and not has_same_layouts:
        yield "tracks.keep", f"its layout does not apply {conditions[0]}, which the training tracks passed"
    for file in files:
        yield from find_substituted_columns(file["constants"], inputs, columns)
    if set(columns) <= set(dataset.columns):  # otherwise scoring raises an error that names the missing column
        # `prepare` has checked that all splits have the same units.
        jets = selection.filter_tracks(dataset.read_sample("train", SAMPLE_JET_COUNT))
        if COLLECTION_INDEX in jets.track:
            jets = jets.filter_tracks(np.isin(jets.track[COLLECTION_INDEX], list(config.collections)))
        yield from find_distribution_mismatches(jets, inputs, columns, config.schema)
