"""Translate a model's `keep` conditions to schema columns, so that they apply to any layout and in an ONNX graph."""

import operator
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from ectsearch.data.dataset import DataSet
from ectsearch.data.jets import Jets, get_group_indices, get_indices_within_groups
from ectsearch.data.schema import COLLECTION_INDEX, PAPER_SCHEMA, Schema
from ectsearch.data.training_inputs import TrainingInputs
from ectsearch.ingest.decoding.units import ANGLE_COLUMNS, convert_to_schema_units
from ectsearch.ingest.layout.formulas import (
    Formula,
    Operation,
    evaluate_formula,
    is_list_operation,
    list_columns,
    negate_values,
    split_conditions,
)
from ectsearch.ingest.layout.resolution import ResolvedLayout, resolve_layout
from ectsearch.ingest.layout.spec import TRACKS, LayoutRecord

type Condition = tuple[str, Formula]  # a collection's name, and a formula that its items satisfy


@dataclass(frozen=True)
class TrackSelection:
    """The conditions that a model's training constituents satisfy. Collections are given by their schema index.

    Attributes:
        conditions_by_collection: Formulas on schema columns.
        unresolved_conditions: Descriptions of the conditions that the model's columns cannot express.
        neutral_dropping_collections: The collections that have no items with zero charge.
        max_counts: The number of leading items per jet that a collection keeps, after the conditions.
    """

    conditions_by_collection: Mapping[int, tuple[Formula, ...]] = field(default_factory=dict)
    unresolved_conditions: tuple[str, ...] = ()
    neutral_dropping_collections: tuple[int, ...] = (0,)
    max_counts: Mapping[int, int] = field(default_factory=dict)

    @property
    def conditions(self) -> tuple[Formula, ...]:
        """The conditions of the first collection."""
        return self.conditions_by_collection.get(0, ())

    def filter_tracks(self, jets: Jets) -> Jets:
        """Return `jets` with only the selected items."""
        is_selected = np.ones(jets.offsets[-1], bool)
        for index in self.neutral_dropping_collections:
            is_selected &= (jets.track["track_charge"] != 0) | ~_find_members(jets, index)
        for index, conditions in self.conditions_by_collection.items():
            is_selected &= _evaluate_conditions(conditions, jets) | ~_find_members(jets, index)
        for index, max_count in self.max_counts.items():
            item_indices = np.flatnonzero(is_selected & _find_members(jets, index))
            item_counts = np.bincount(get_group_indices(jets.track_counts)[item_indices])
            is_selected[item_indices] = get_indices_within_groups(item_counts) < max_count
        return jets.filter_tracks(is_selected)


def _find_members(jets: Jets, collection_index: int) -> np.ndarray:
    if COLLECTION_INDEX in jets.track:
        return jets.track[COLLECTION_INDEX] == collection_index
    return np.full(jets.offsets[-1], collection_index == 0)


def _evaluate_conditions(conditions: Collection[Formula], jets: Jets) -> np.ndarray:
    columns = {
        name: jets.track[name] if name in jets.track else np.repeat(jets.jet[name], jets.track_counts)
        for name in list_columns(*conditions)
    }
    is_selected = np.ones(jets.offsets[-1], bool)
    with np.errstate(all="ignore"):
        for condition in conditions:
            is_selected &= evaluate_formula(condition, columns) != 0
    return is_selected


def list_conditions(resolved_layout: ResolvedLayout) -> list[Condition]:
    """Return the `keep` conditions of the collections of `resolved_layout`, as formulas on file columns."""
    conditions: list[Condition] = []
    for name in resolved_layout.collection_names:
        if (formula := resolved_layout.get_track_formulas(name).get("keep")) is not None:
            conditions += [(name, condition) for condition in split_conditions(formula)]
    return conditions


def list_applied_conditions(dataset: DataSet) -> list[Condition]:
    """Return the conditions that all items of `dataset` satisfy, as formulas on the columns of its input files."""
    return _intersect_conditions(list(map(list_conditions, _resolve_records(dataset.origin.get("layouts", [])))))


def get_track_selection(
    inputs: TrainingInputs | None,
    columns: Collection[str],
    applied_conditions: Collection[Condition] = (),
    schema: Schema | None = None,
    collections: Collection[str] | None = None,
) -> TrackSelection:
    """Translate the conditions that all training constituents satisfy to schema columns.

    Args:
        inputs: The description of the model's training inputs. None gives a selection without conditions.
        columns: The schema columns that the translated conditions may use.
        applied_conditions: Conditions on file columns to omit, because the data already satisfies them.
        schema: The model's schema. Default: that of the first layout of `inputs`, or else the paper's.
        collections: The names of the collections that the model reads. Default: all of `schema`.
    """
    resolved_layouts = _resolve_records(inputs.layouts) if inputs else []
    schema = schema or (resolved_layouts[0].schema if resolved_layouts else PAPER_SCHEMA)
    indices = {collection.name: index for index, collection in enumerate(schema.collections)}
    collections = list(indices) if collections is None else collections
    unstored_layouts = inputs.unstored_layouts if inputs else {}
    descriptions = [f"the tracks.keep of {name}" for name, count in unstored_layouts.items() if count]
    conditions_by_layout = []
    for resolved_layout in resolved_layouts:
        translated_conditions: list[Condition] = []
        for name, condition in list_conditions(resolved_layout):
            if name not in collections or (name, condition) in applied_conditions:
                continue
            substitutions = dict(_iter_substitutions(resolved_layout, name, columns))
            if (formula := _substitute_columns(condition, substitutions)) is None:
                descriptions.append(f"the cut on {', '.join(list_columns(condition))} in {resolved_layout.layout.name}")
            else:
                translated_conditions.append((name, formula))
        conditions_by_layout.append(translated_conditions)
    conditions: dict[int, tuple[Formula, ...]] = {}
    for name, formula in _intersect_conditions(conditions_by_layout):
        conditions[indices[name]] = (*conditions.get(indices[name], ()), formula)
    first_collection = schema.collections[0]
    drops_neutrals = first_collection.name == TRACKS and "charge" in first_collection.quantities
    drops_neutrals = drops_neutrals and all(layout.drops_neutrals(TRACKS) for layout in resolved_layouts)
    max_counts = {
        index: count for index, collection in enumerate(schema.collections) if (count := collection.max_count)
    }
    return TrackSelection(conditions, tuple(dict.fromkeys(descriptions)), (0,) if drops_neutrals else (), max_counts)


def _resolve_records(records: list[dict[str, object]]) -> list[ResolvedLayout]:
    return [resolve_layout(record.layout, record.columns) for record in map(LayoutRecord.model_validate, records)]


def _intersect_conditions(groups: list[list[Condition]]) -> list[Condition]:
    return [condition for condition in groups[0] if all(condition in group for group in groups)] if groups else []


def _iter_substitutions(
    resolved_layout: ResolvedLayout, collection: str, columns: Collection[str]
) -> Iterator[tuple[Formula, Formula]]:
    """Yield formulas on file columns, each with an equivalent formula on one of the schema `columns`."""
    layout = resolved_layout.layout
    # Decoding wraps the angles and may shift z0. Neither operation is invertible.
    is_z0_shifted = layout.collection_sections[collection].z0_origin == "detector"
    non_invertible_columns = {*ANGLE_COLUMNS, *(["track_z0"] if is_z0_shifted else [])}
    for name, formula in (resolved_layout.formulas["jet"] | resolved_layout.get_track_formulas(collection)).items():
        if name in columns and name not in non_invertible_columns and list_columns(formula):
            scale = float(f"{1 / convert_to_schema_units(name, np.ones(1), layout.units)[0]:.0e}")
            yield from _invert_formula(formula, name if scale == 1 else Operation(operator.mul, (name, scale)))


def _invert_formula(formula: Formula, equivalent: Formula) -> Iterator[tuple[Formula, Formula]]:
    """Yield `formula` and `equivalent`, then the pair after inverting each outer negation or constant factor."""
    yield formula, equivalent
    match formula:
        case Operation(function, (operand,)) if function is negate_values:
            yield from _invert_formula(operand, Operation(negate_values, (equivalent,)))
        case Operation(operator.mul, (operand, float(factor)) | (float(factor), operand)) if factor:
            yield from _invert_formula(operand, Operation(np.divide, (equivalent, factor)))
        case Operation(np.divide, (operand, float(divisor))) if divisor:
            yield from _invert_formula(operand, Operation(operator.mul, (equivalent, divisor)))


def _substitute_columns(formula: Formula, substitutions: dict[Formula, Formula]) -> Formula | None:
    """Apply `substitutions` to `formula`. Return None if a file column would remain."""
    if formula in substitutions:
        return substitutions[formula]
    if isinstance(formula, str) or is_list_operation(formula):
        return None
    if not isinstance(formula, Operation):
        return formula
    results = [_substitute_columns(operand, substitutions) for operand in formula.operands]
    operands = tuple(operand for operand in results if operand is not None)
    return Operation(formula.function, operands) if len(operands) == len(results) else None
