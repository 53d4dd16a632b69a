"""Convert a chunk of file columns to jets and their associated items, in the schema's names and units."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ectsearch.data.jets import get_group_indices
from ectsearch.data.schema import JET_WEIGHT, KEY_SEPARATOR, TRUTH_TRACK_VERTEX, VERTEX_COLUMNS
from ectsearch.errors import UserError
from ectsearch.ingest.columns import Column, ListLengths, check_same_lengths
from ectsearch.ingest.decoding.association import find_nearest_jets, resolve_index_lists, resolve_indices
from ectsearch.ingest.decoding.primary_vertex import estimate_primary_vertex_z
from ectsearch.ingest.decoding.units import convert_to_schema_units
from ectsearch.ingest.decoding.vertices import compute_truth_columns, summarise_vertices
from ectsearch.ingest.layout.formulas import broadcast_inputs, evaluate_formula, list_columns
from ectsearch.ingest.layout.resolution import ResolvedLayout, get_group_name

# The prefixes of the quantities that keep the file's precision.
FULL_PRECISION_PREFIXES = ("event", JET_WEIGHT, f"spectators{KEY_SEPARATOR}")


@dataclass(frozen=True)
class QuantityGroup:
    """The jets, the items or links of one collection, or the vertices of a chunk.

    Attributes:
        values: One `[item_count]` array per quantity.
        lengths: The list lengths that all quantities have in common.
        column_name: The first of the group's file columns, which identifies it in error messages.
    """

    values: dict[str, np.ndarray]
    lengths: ListLengths
    column_name: str

    def is_nested_in(self, jets: QuantityGroup) -> bool:
        """Return whether there is one list per jet of `jets`. Raise `UserError` if the outer list lengths differ."""
        if len(self.lengths) != len(jets.lengths) + 1:
            return False
        check_same_lengths(self.column_name, self.lengths, jets.column_name, jets.lengths)
        return True


@dataclass(frozen=True)
class RawCollection:
    """The decoded items of one collection, before cleaning.

    Attributes:
        values: One `[item_count]` array per quantity. The items of different jets may be interleaved.
        jet_indices: `[item_count]`, the jet of each item.
        unassociated_count: The number of items that belong to no jet, and are therefore not in `values`.
    """

    values: dict[str, np.ndarray]
    jet_indices: np.ndarray
    unassociated_count: int = 0


@dataclass(frozen=True)
class RawJets:
    """Decoded jets before cleaning.

    Attributes:
        jet: One `[jet_count]` array per quantity.
        collections: The items by collection name, in stored order.
        jets_per_event: `[event_count]`, or None if the file has one entry per jet.
    """

    jet: dict[str, np.ndarray]
    collections: dict[str, RawCollection]
    jets_per_event: np.ndarray | None


def evaluate_group(resolved_layout: ResolvedLayout, name: str, chunk: Mapping[str, Column]) -> QuantityGroup:
    """Evaluate the formulas of the group `name` in `resolved_layout` on the file columns in `chunk`."""
    formulas, layout = resolved_layout.formulas[name], resolved_layout.layout
    column_names = list_columns(*formulas.values())
    if not column_names:
        description = name.rpartition(KEY_SEPARATOR)[2]
        raise UserError(
            f"the {description} formulas of the layout {layout.name} use no column. Set them to file columns."
        )
    columns, lengths = broadcast_inputs(formulas.values(), chunk)
    _check_custom_depths(resolved_layout, name, chunk, len(lengths))
    # Casting before evaluation makes the results independent of the file's float precision.
    float32_columns = {
        column: values.astype(np.float32, copy=False) if values.dtype.kind == "f" else values
        for column, values in columns.items()
    }
    item_count = len(next(iter(columns.values())))
    quantities = {}
    for quantity, formula in formulas.items():
        keeps_precision = name == "jet" and quantity.startswith(FULL_PRECISION_PREFIXES)
        values = evaluate_formula(formula, columns if keeps_precision else float32_columns)
        quantities[quantity] = convert_to_schema_units(quantity, np.broadcast_to(values, item_count), layout.units)
    return QuantityGroup(quantities, lengths, column_names[0])


def _check_custom_depths(resolved_layout: ResolvedLayout, name: str, chunk: Mapping[str, Column], depth: int) -> None:
    """Raise `UserError` if a custom column makes the `depth` of the group `name` exceed that of its pT."""
    formulas = resolved_layout.formulas[name]
    pt_columns = list_columns(formulas.get("jet_pt", 0.0), formulas.get("track_pt", 0.0))
    pt_depth = max((chunk[column].depth for column in pt_columns), default=depth)
    if depth <= pt_depth:
        return
    for quantity, formula in formulas.items():
        columns = list_columns(formula)
        if KEY_SEPARATOR in quantity and columns and len(broadcast_inputs([formula], chunk)[1]) > pt_depth:
            raise UserError(
                f"{quantity.replace(KEY_SEPARATOR, '.')} must have one value per {'jet' if name == 'jet' else 'item'}, "
                f"but its formula on {', '.join(columns)} gives a list. Move it to a collection in the layout "
                f"{resolved_layout.layout.name}, or select one element with an index such as [0]."
            )


def get_beam_spot_collections(resolved_layout: ResolvedLayout) -> list[str]:
    """Return the collections of `resolved_layout` with `z0_origin: detector`. The first gives the primary vertex."""
    sections = resolved_layout.layout.collection_sections
    return [name for name in resolved_layout.collection_names if sections[name].z0_origin == "detector"]


def get_detector_z0(resolved_layout: ResolvedLayout, collection: str, items: QuantityGroup) -> np.ndarray:
    """Return the z0 of the `items` of `collection`, `[item_count]` in mm, with NaN for the neutrals that it keeps."""
    if len(items.lengths) != 1:
        raise UserError(
            f"`z0_origin: detector` requires one list of {collection} per entry. Remove it from "
            f"{resolved_layout.layout.name}."
        )
    z0 = items.values["track_z0"]
    if resolved_layout.layout.collection_sections[collection].keep_neutral:
        for quantity in {"track_charge", "measured"} & set(items.values):
            z0 = np.where(items.values[quantity] == 0, np.float32("nan"), z0)
    return z0


def decode_chunk(resolved_layout: ResolvedLayout, chunk: Mapping[str, Column], *, has_beam_spot: bool) -> RawJets:
    """Evaluate a layout's formulas, and associate the items of each collection and the vertices with jets.

    Args:
        resolved_layout: The formulas for the file.
        chunk: Consecutive entries of `resolved_layout.file_columns`.
        has_beam_spot: Whether to subtract each event's estimated primary vertex position from `track_z0`.

    Raises:
        UserError: If the nesting of the columns does not match the layout.
    """
    layout = resolved_layout.layout
    groups = {name: evaluate_group(resolved_layout, name, chunk) for name in resolved_layout.formulas}
    jets = groups["jet"]
    if has_beam_spot:
        _subtract_primary_vertex(resolved_layout, groups)
    collections = {name: _decode_collection(resolved_layout, name, groups) for name in resolved_layout.collection_names}
    jet = dict(jets.values)
    if vertices := groups.get("vertex"):
        jet |= summarise_vertices(
            VERTEX_COLUMNS,
            _get_jet_indices(vertices, jets),
            vertices.values["vertex_flight"],
            vertices.values["tracks"],
            len(jet["jet_pt"]),
        )
    if truth_vertices := groups.get("truth_vertex"):
        if not truth_vertices.is_nested_in(jets):
            raise UserError(
                f"{truth_vertices.column_name} must have one list per jet. Check `truth.vertex_flight` in the layout "
                f"{layout.name}."
            )
        name, tracks = next((name, items) for name, items in collections.items() if TRUTH_TRACK_VERTEX in items.values)
        flight_column = Column(truth_vertices.values["truth_vertex_flight"], truth_vertices.lengths)
        vertex_indices = tracks.values[TRUTH_TRACK_VERTEX]
        jet_truth, track_truth = compute_truth_columns(vertex_indices, tracks.jet_indices, flight_column)
        jet |= jet_truth
        collections[name] = replace(tracks, values=tracks.values | track_truth)
    return RawJets(jet, collections, jets.lengths[0] if jets.lengths else None)


def _subtract_primary_vertex(resolved_layout: ResolvedLayout, groups: dict[str, QuantityGroup]) -> None:
    vertex_z = None
    for name in get_beam_spot_collections(resolved_layout):
        items = groups[get_group_name("track", name)]
        z0 = get_detector_z0(resolved_layout, name, items)
        if vertex_z is None:
            vertex_z = estimate_primary_vertex_z(z0, items.values["track_pt"], items.lengths[0])
        items.values["track_z0"] = z0 - np.repeat(vertex_z, items.lengths[0])


def _decode_collection(resolved_layout: ResolvedLayout, name: str, groups: dict[str, QuantityGroup]) -> RawCollection:
    layout, jets, items = resolved_layout.layout, groups["jet"], groups[get_group_name("track", name)]
    if len(jets.lengths) > 1 or not items.lengths:
        raise UserError(
            f"{jets.column_name} must have one value per jet, and {items.column_name} must be a list column. "
            f"Check the sections `jets` and `{name}` of the layout {layout.name}."
        )
    values = dict(items.values)
    jet_indices, item_indices = _associate_items(resolved_layout, name, groups)
    if "valid" not in values and not layout.get_association(name):
        return RawCollection(values, jet_indices)
    item_indices = np.arange(len(jet_indices)) if item_indices is None else item_indices
    is_valid = values.pop("valid").astype(bool) if "valid" in values else np.ones(items.lengths[-1].sum(), bool)
    is_valid_link = (jet_indices >= 0) & (item_indices >= 0) & np.append(is_valid, False)[item_indices]
    link_indices = np.flatnonzero(is_valid_link)
    jet_indices, item_indices = jet_indices[link_indices], item_indices[link_indices]
    is_unassociated = is_valid.copy()
    is_unassociated[item_indices] = False
    values = {quantity: column[item_indices] for quantity, column in values.items()}
    return RawCollection(values, jet_indices, int(np.count_nonzero(is_unassociated)))


def _associate_items(
    resolved_layout: ResolvedLayout, name: str, groups: dict[str, QuantityGroup]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the jet index and the item index of each link. The item indices are None if link i is item i."""
    layout, jets, items = resolved_layout.layout, groups["jet"], groups[get_group_name("track", name)]
    if (association := layout.get_association(name)) is None:
        return _get_jet_indices(items, jets), None
    if not len(jets.lengths) == len(items.lengths) == 1:
        raise UserError(
            f"`association` requires one entry per event, with one list of jets and one list of {name}. "
            f"Remove it from the layout {layout.name}."
        )
    items_per_event = items.lengths[0]
    if radius := association.delta_r:
        return find_nearest_jets(items.values, items_per_event, jets.values, jets.lengths[0], radius), None
    links = groups[get_group_name("link", name)]
    if not association.jet_index:
        if not links.is_nested_in(jets):
            raise UserError(
                f"{links.column_name} must have one list of indices per jet. Check the association of {name} in the "
                f"layout {layout.name}, or add its jet_index."
            )
        [local_indices] = links.values.values()
        return resolve_index_lists(local_indices, links.lengths, items_per_event)
    jet_indices = _get_jet_indices(links, jets)
    if "track_index" not in links.values:
        check_same_lengths(links.column_name, links.lengths, items.column_name, items.lengths)
        return jet_indices, None
    event_indices = get_group_indices(links.lengths[0])
    return jet_indices, resolve_indices(links.values["track_index"], event_indices, items_per_event, "track")


def _get_jet_indices(items: QuantityGroup, jets: QuantityGroup) -> np.ndarray:
    if "jet_index" in items.values and len(items.lengths) == len(jets.lengths) == 1:
        return resolve_indices(items.values["jet_index"], get_group_indices(items.lengths[0]), jets.lengths[0], "jet")
    if "jet_index" not in items.values and items.is_nested_in(jets):
        return get_group_indices(items.lengths[-1])
    raise UserError(
        f"cannot associate the values of {items.column_name} with jets. If the file has one entry per event, add "
        "`association: {delta_r: 0.4}` to the layout, or a `jet_index` column with one list per event. Each "
        "collection has its own association."
    )
