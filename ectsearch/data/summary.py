"""Summarises a data set's contents and limitations."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from ectsearch.data.dataset import DataSet
from ectsearch.data.distributions import get_displaced_d0, select_collection
from ectsearch.data.schema import COLLECTION_INDEX, ERROR_COLUMNS, KEY_SEPARATOR, LABEL, Collection, Role

MIN_DISPLACED_TRACK_COUNT = 200
MAX_LISTED_FILE_COUNT = 5


def summarise_dataset(dataset: DataSet) -> dict[str, Any]:
    """Return the counts, schema, input files and notes of `dataset`, as JSON-serialisable values."""
    files = dataset.origin.get("files", [])
    splits = {
        split: {
            "jets": sum(sum(shard.flavour_counts) for shard in shards),
            "tracks": sum(shard.track_count for shard in shards),
            "flavours": dataset.get_flavour_counts(split),
        }
        for split, shards in dataset.splits.items()
    }
    drop_counts = [*(file["left_out"] for file in files), dataset.origin.get("duplicates", {})]
    total_drop_counts = {
        kind: dict(sum((Counter(counts.get(kind)) for counts in drop_counts), Counter()).most_common())
        for kind in ("jets", "tracks")
    }
    return {
        "path": str(dataset.path),
        "fingerprint": dataset.fingerprint,
        "splits": splits,
        "columns": dataset.columns,
        "most_tracks": dataset.max_track_count,
        "left_out": total_drop_counts,
        "notes": _build_notes(dataset, files) + _describe_omissions(dataset) + _check_d0_sign(dataset),
        "files": files,
        "classes": list(dataset.schema.classes),
        "collections": [_summarise_collection(dataset, collection) for collection in dataset.schema.collections],
        "features": _summarise_columns(dataset, "feature"),
        "targets": _summarise_columns(dataset, "target"),
        "weights": {
            split: {"sum": totals["sum"], "effective_jet_count": totals["sum"] ** 2 / (totals["sum_of_squares"] or 1)}
            for split, totals in dataset.origin.get("weights", {}).items()
        },
        "spectators": [column.name for column in dataset.schema.get_columns("spectator")],
        "references": _summarise_references(dataset),
    }


def _summarise_collection(dataset: DataSet, collection: Collection) -> dict[str, Any]:
    if len(dataset.schema.collections) == 1:
        item_counts = {split: sum(shard.track_count for shard in shards) for split, shards in dataset.splits.items()}
    else:
        item_counts = {
            split: counts[collection.name] for split, counts in dataset.origin.get("item_counts", {}).items()
        }
    quantities = [name for name in collection.quantities if f"track_{name}" in dataset.columns]
    return asdict(collection) | {"quantities": quantities, "item_counts": item_counts}


def _summarise_columns(dataset: DataSet, role: Role) -> list[dict[str, Any]]:
    unknown_counts = dataset.origin.get("unknown_category_counts", {})
    return [
        asdict(column)
        | {
            "categories": list(column.categories),
            "parity": column.parity and list(column.parity),
            "key": column.key,
            "unknown_category_count": unknown_counts.get(column.key, 0),
        }
        for column in dataset.schema.get_columns(role)
    ]


def _summarise_references(dataset: DataSet) -> dict[str, list[str]]:
    """Return the names of each reference tagger's scores."""
    score_names: dict[str, list[str]] = {}
    for column in dataset.schema.get_columns("reference"):
        tagger, _, score_name = column.name.partition(KEY_SEPARATOR)
        score_names.setdefault(tagger, []).append(score_name)
    return score_names


def _describe_omissions(dataset: DataSet) -> list[str]:
    """Return notes on the input files, layout entries and values that the data set or its models do not use."""
    notes = []
    if empty_files := dataset.origin.get("empty_files"):
        notes.append(describe_empty_files(empty_files))
    entries_by_path: dict[str, list[str]] = {}
    for entry, path in dataset.origin.get("omitted_entries", {}).items():
        entries_by_path.setdefault(path, []).append(entry)
    notes += [f"Not stored, because absent from {path}: {', '.join(names)}." for path, names in entries_by_path.items()]
    for column in dataset.schema.columns:
        if count := dataset.origin.get("unknown_category_counts", {}).get(column.key):
            effect = "the model reads them as no category" if column.role == "feature" else "they add no loss"
            notes.append(f"Values of {column.qualified_name} outside its categories: {count:,}; {effect}.")
    features = dataset.schema.get_columns("feature")
    if names := [column.qualified_name for column in features if column.parity is None]:
        notes.append(
            f"The training split does not show these features to be even: {', '.join(names)}. A model that reads them "
            "trains without `mirror`. Set their `parity` in the layout to enable it."
        )
    return notes


def describe_empty_files(paths: Sequence[str]) -> str:
    """Return the note on the skipped input files `paths`, which have no entries."""
    names = ", ".join(paths[:MAX_LISTED_FILE_COUNT]) + (", ..." if len(paths) > MAX_LISTED_FILE_COUNT else "")
    return f"Skipped {len(paths):,} input file{'s' * (len(paths) > 1)} without entries: {names}."


def _build_notes(dataset: DataSet, files: list[dict[str, Any]]) -> list[str]:
    notes = []
    if ERROR_COLUMNS[0] not in dataset.columns and dataset.schema.has_quantities("d0", "z0"):
        cause = "they are all 0" if any(file["errors_are_zero"] for file in files) else "the input has none"
        notes.append(f"No track errors ({cause}): models use impact parameters without their significances.")
    for flavour in dataset.schema.classes:
        if split_names := [split for split in dataset.splits if not dataset.get_flavour_counts(split)[flavour]]:
            notes.append(f"No {flavour} jets in {', '.join(split_names)}: tasks that need them are unavailable.")
    constants = {name: value for file in files for name, value in file["constants"].items()}
    notes += [f"The input has no {name}: it is set to {value:g}." for name, value in constants.items()]
    if any(file["has_beam_spot"] for file in files):
        notes.append("The input has a beam spot: z0 is measured from a primary vertex found among each event's tracks.")
    if dataset.origin.get("split_automatically") and not all(
        file["has_events"] for file in files if file["split"] == "train"
    ):
        notes.append("The input does not identify events, so it is split by jet.")
    return notes


def _check_d0_sign(dataset: DataSet) -> list[str]:
    """Return a warning if d0 seems to have another sign convention than the schema.

    b hadrons decay downstream along their jet, which in the schema's convention gives d0 the sign of Δφ.
    """
    schema, tracks = dataset.schema, dataset.schema.collections[0]
    if "b" not in schema.classes or "phi" not in schema.jet_quantities or not {"phi", "d0"} <= set(tracks.quantities):
        return []
    names = [name for name in (LABEL, "jet_phi", "track_phi", "track_d0", COLLECTION_INDEX) if name in dataset.columns]
    jets = select_collection(dataset.read_sample("train", 5000, names), schema, tracks.name)
    d0, is_downstream = get_displaced_d0(jets.take(np.flatnonzero(jets.jet[LABEL] == schema.classes.index("b"))))
    if len(d0) < MIN_DISPLACED_TRACK_COUNT:
        return []
    if (positive_fraction := np.mean(d0 > 0)) > 0.65:
        return [
            f"Warning: {positive_fraction:.0%} of the displaced tracks in b jets have a positive d0, which "
            "suggests a lifetime sign. Vertex finding needs the geometric sign: give that column in a --layout YAML."
        ]
    if (downstream_fraction := np.mean(is_downstream)) < 0.38:
        return [
            f"Warning: only {downstream_fraction:.0%} of the displaced tracks in b jets cross their jet downstream, "
            "so d0 seems to have the opposite sign convention. Negate it in a --layout YAML and prepare again."
        ]
    return []
