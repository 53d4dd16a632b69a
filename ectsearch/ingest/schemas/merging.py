"""Merge the schemas of a data set's input files into one."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ectsearch.data.schema import ERROR_COLUMNS, JET_WEIGHT, VERTEX_COLUMNS, Schema
from ectsearch.errors import UserError
from ectsearch.ingest.layout.resolution import ResolvedLayout

SAME_INPUTS_HINT = "Prepare them separately, or use one --layout YAML that applies to both."


@dataclass(frozen=True)
class FileContents:
    """The schema and columns that a layout reads from one file.

    Attributes:
        schema: The schema before inference.
        columns: The keys of all stored columns.
        unspecified_transforms: The keys of the custom columns whose transform the layout does not set.
    """

    schema: Schema
    columns: frozenset[str]
    unspecified_transforms: frozenset[str]

    @staticmethod
    def from_layout(resolved_layout: ResolvedLayout) -> FileContents:
        """Return the contents that `resolved_layout` defines."""
        return FileContents(
            resolved_layout.schema,
            frozenset(resolved_layout.schema_columns),
            frozenset(resolved_layout.unspecified_transforms),
        )


def merge_schemas(contents_by_path: Mapping[Path, FileContents]) -> tuple[Schema, dict[str, str]]:
    """Return the collections and custom columns that all files of `contents_by_path` have.

    Returns:
        The common schema, and for each omitted entry (`COLLECTION` or `OWNER.NAME`) the path of a file that lacks it.

    Raises:
        UserError: If the files differ in their classes or standard quantities, or have no collection in common.
    """
    (first_path, first), *_ = contents_by_path.items()
    for path, contents in contents_by_path.items():
        if difference := _describe_difference(first.schema, contents.schema):
            raise UserError(f"{first_path} and {path} have different {difference}. {SAME_INPUTS_HINT}")
    entries_by_path = {path: _list_entries(contents.schema) for path, contents in contents_by_path.items()}
    all_entries = dict.fromkeys(entry for entries in entries_by_path.values() for entry in entries)
    omitted = {
        entry: str(path)
        for path, entries in reversed(entries_by_path.items())
        for entry in all_entries
        if entry not in entries
    }
    collections = tuple(collection for collection in first.schema.collections if collection.name not in omitted)
    if not collections:
        name = first.schema.collections[0].name
        raise UserError(
            f"No collection is in every file: {omitted[name]} has no {name}, but {first_path} does. {SAME_INPUTS_HINT}"
        )
    columns = tuple(column for column in first.schema.columns if column.qualified_name not in omitted)
    outermost_entries = {
        entry: path for entry, path in omitted.items() if "." not in entry or entry.partition(".")[0] not in omitted
    }
    return replace(first.schema, collections=collections, columns=columns), outermost_entries


def find_common_columns(contents_by_path: Mapping[Path, FileContents]) -> frozenset[str]:
    """Return the stored columns that all files of `contents_by_path` have.

    Raises:
        UserError: If only some files have track errors, reconstructed vertices or weights.
    """
    groups = {"track errors": ERROR_COLUMNS[0], "reconstructed vertices": VERTEX_COLUMNS[0], "weights": JET_WEIGHT}
    for description, name in groups.items():
        paths_by_presence = {name in contents.columns: path for path, contents in contents_by_path.items()}
        if len(paths_by_presence) > 1:
            raise UserError(
                f"{paths_by_presence[False]} has no {description}, but {paths_by_presence[True]} does. All files of a "
                "data set must have the same inputs. Prepare them separately, or use a --layout YAML without those "
                "inputs."
            )
    return frozenset.intersection(*(contents.columns for contents in contents_by_path.values()))


def _list_entries(schema: Schema) -> list[str]:
    collection_names = [collection.name for collection in schema.collections]
    return collection_names + [column.qualified_name for column in schema.columns]


def _describe_difference(first: Schema, second: Schema) -> str | None:
    """Describe the first property that both schemas define, but differently."""
    first_properties, second_properties = _get_properties(first), _get_properties(second)
    for name, first_values in first_properties.items():
        if (second_values := second_properties.get(name, first_values)) != first_values:
            texts = (", ".join(map(str, values)) or "none" for values in (first_values, second_values))
            return f"{name}: [{'] and ['.join(texts)}]"
    return None


def _get_properties(schema: Schema) -> dict[str, tuple[object, ...]]:
    properties: dict[str, tuple[object, ...]] = {"classes": schema.classes, "jet quantities": schema.jet_quantities}
    for collection in schema.collections:
        properties[f"quantities in {collection.name}"] = collection.quantities
    for column in schema.columns:
        properties[f"roles of {column.qualified_name}"] = (column.role,)
        properties[f"categories of {column.qualified_name}"] = column.categories
    return properties
