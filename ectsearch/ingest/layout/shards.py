"""Build the layout that reads a prepared shard of any schema as an input file."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from ectsearch.data.dataset import DataSet
from ectsearch.data.schema import (
    COLLECTION_INDEX,
    JET_COLUMNS,
    JET_WEIGHT,
    KEY_SEPARATOR,
    LABEL,
    PAPER_SCHEMA,
    SOURCE_KEY,
    TRACK_COLUMNS,
    Column,
    Schema,
)
from ectsearch.errors import UserError
from ectsearch.ingest.layout.spec import PARITY_FACTORS, TRACKS, Layout, load_built_in_layout

SHARD_LAYOUT_NAME = "ectsearch"


def find_shard_layout(path: Path, columns: Collection[str], model_schema: Schema | None) -> Layout | None:
    """Return the layout of the file `path` with `columns` if it is a shard, or None to detect the layout as usual.

    A shard's schema is in its data set's manifest. A shard that was moved is assumed to have `model_schema`.

    Raises:
        UserError: If the file has collections or custom columns, and no schema describes them.
    """
    if not {*JET_COLUMNS, *TRACK_COLUMNS} <= set(columns):
        return None
    if dataset := DataSet.find_by_file(path):
        records = dataset.origin.get("layouts", [])
        unchecked = {name for record in records for name in record["layout"]["units"].get("unchecked", [])}
        return build_shard_layout(dataset.schema, columns, sorted(unchecked))
    has_collections = COLLECTION_INDEX in columns
    if model_schema and has_collections == (len(model_schema.collections) > 1):
        has_model_columns = any(column.key in columns for column in model_schema.columns)
        if has_collections or has_model_columns or (SOURCE_KEY in columns and model_schema != PAPER_SCHEMA):
            return build_shard_layout(model_schema, columns)
    if has_collections or (SOURCE_KEY in columns and not model_schema and KEY_SEPARATOR in " ".join(columns)):
        raise UserError(
            "the file is a shard with several collections or custom columns, and its data set's manifest is not in "
            "the same directory. Read the shard in its data set's directory."
        )
    return None


def build_shard_layout(schema: Schema, columns: Collection[str], unchecked: Collection[str] = ()) -> Layout:
    """Return the layout of a shard that has `schema` and `columns`, with `unchecked` as its `units.unchecked`."""
    content = load_built_in_layout(SHARD_LAYOUT_NAME).model_dump(exclude_unset=True)
    content["units"]["unchecked"] = list(unchecked)
    content["jets"] = {name: f"jet_{name}" for name in schema.jet_quantities} | _describe_owner(schema, "jets")
    content["jets"]["weight"] = JET_WEIGHT if JET_WEIGHT in columns else None
    classes = {name: index for index, name in enumerate(schema.classes)}
    content["label"] = {"column": LABEL, "classes": classes} if len(classes) > 1 else None
    sections: dict[str, dict[str, Any]] = {}
    for index, collection in enumerate(schema.collections):
        sections[collection.name] = {
            **{name: f"track_{name}" for name in collection.quantities},
            **_describe_owner(schema, collection.name),
            "valid": f"{COLLECTION_INDEX} == {index}" if len(schema.collections) > 1 else None,
            "keep_neutral": True,  # `prepare` has already dropped the neutrals that its layout excludes
            "max_count": collection.max_count,
        }
    content[TRACKS], content["collections"] = sections.pop(TRACKS, None), sections
    content["spectators"] = {column.name: _describe_column(column) for column in schema.get_columns("spectator")}
    content["references"] = {}
    for column in schema.get_columns("reference"):
        tagger, _, score = column.name.partition(KEY_SEPARATOR)
        content["references"].setdefault(tagger, {"optional": True})[score] = column.key
    return Layout.model_validate(content)


def _describe_owner(schema: Schema, owner: str) -> dict[str, Any]:
    return {
        "features": {column.name: _describe_column(column) for column in schema.get_columns("feature", owner)},
        "targets": {column.name: _describe_column(column) for column in schema.get_columns("target", owner)},
    }


def _describe_column(column: Column) -> dict[str, Any]:
    entry: dict[str, Any] = {"value": column.key, "optional": True}
    if column.role != "spectator":
        entry |= {"categories": list(column.categories)} if column.categories else {"transform": column.transform}
    if column.role == "feature":
        entry["parity"] = next((name for name, factors in PARITY_FACTORS.items() if factors == column.parity), None)
    return entry
