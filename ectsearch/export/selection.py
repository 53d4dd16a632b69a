"""Item selection inside an ONNX graph, equivalent to the cleaning and truncation of items read from a file."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ectsearch.data.schema import COLLECTION_INDEX, ERROR_COLUMNS, FILL_VALUES, is_track_column
from ectsearch.export.conventions.formulas import evaluate_condition
from ectsearch.export.single_jet import get_top_indices
from ectsearch.ingest.decoding.cleaning import get_valid_range
from ectsearch.ingest.track_selection import TrackSelection
from ectsearch.models.config import ModelConfig

# A relative pT change of η times this factor is below float32 resolution, but breaks ties in float64.
TIE_BREAK_FACTOR = 2.0**-29
IMPACT_COLUMNS = ("track_d0", "track_z0", *ERROR_COLUMNS)


@dataclass(frozen=True)
class SelectedItems:
    """The selected items of one collection, in the model's order. If there is none, there is one padding item.

    Attributes:
        columns: The collection's own columns, each `[max(count, 1)]`.
        count: The number of selected items, `[1]`.
        indices: The input row of each item, `[max(count, 1)]`. The padding item follows the last input row.
        padded_input_count: The number of input rows plus one, as a traced size.
    """

    columns: dict[str, Tensor]
    count: Tensor
    indices: Tensor
    padded_input_count: int


def select_items(
    columns: dict[str, Tensor],
    jet_columns: dict[str, Tensor],
    mask: Tensor | None,
    collection_index: int,
    config: ModelConfig,
    selection: TrackSelection,
) -> SelectedItems:
    """Select the valid items of one collection that have the highest pT, or the first ones if it has no pT.

    Args:
        columns: The collection's standard and custom columns, each `[item_count]`.
        jet_columns: The jet's columns, each `[1]`.
        mask: `[item_count]`, 0 for items to exclude.
        collection_index: The collection's index in the schema.
        config: The model's configuration.
        selection: The item cuts of the training data.
    """
    conditions = selection.conditions_by_collection.get(collection_index, ())
    masks = [evaluate_condition(condition, jet_columns | columns) != 0 for condition in conditions]
    if mask is not None:
        masks.append(mask != 0)
    if "track_charge" in columns:
        if collection_index in selection.neutral_dropping_collections:
            masks.append(columns["track_charge"] != 0)
        else:
            columns = columns | _fill_invalid_impact_parameters(columns)
    table = torch.stack(list(columns.values()))
    # Custom features never invalidate an item: the model handles their missing values.
    if standard_columns := {name: values for name, values in columns.items() if name in FILL_VALUES}:
        is_valid = _is_in_range(standard_columns)
    else:
        is_valid = torch.ones_like(table[0]) > 0
    for item_mask in masks:
        is_valid = is_valid & item_mask
    max_count = min(config.max_tracks, selection.max_counts.get(collection_index, config.max_tracks))
    count = is_valid.float().sum(0, keepdim=True).clamp(max=max_count)
    # The padding item ranks below all valid items and above all invalid items. TopK ranks ties by index.
    sort_keys = torch.where(is_valid, _compute_sort_keys(columns), -1.0)
    sort_keys = torch.cat([sort_keys, torch.zeros(1, dtype=sort_keys.dtype)])
    indices = get_top_indices(sort_keys, count, largest=True)
    table = torch.cat([table, torch.ones(len(columns), 1)], dim=1).index_select(1, indices)
    return SelectedItems({name: table[row] for row, name in enumerate(columns)}, count, indices, sort_keys.shape[0])


def _is_in_range(columns: dict[str, Tensor]) -> Tensor:
    table = torch.stack(list(columns.values()))
    low, high = torch.tensor([get_valid_range(name) for name in columns]).T[:, :, None]
    return ((table > low) & (table < high)).float().sum(0) == len(columns)


def _fill_invalid_impact_parameters(columns: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the `IMPACT_COLUMNS` of `columns`, with `FILL_VALUES` for each neutral item in which one is invalid."""
    if not (impact_columns := {name: columns[name] for name in IMPACT_COLUMNS if name in columns}):
        return {}
    is_unchanged = _is_in_range(impact_columns) | (columns["track_charge"] != 0)
    return {
        name: torch.where(is_unchanged, values, float(FILL_VALUES[name])) for name, values in impact_columns.items()
    }


def _compute_sort_keys(columns: dict[str, Tensor]) -> Tensor:
    """Return `[item_count]` keys that are positive for valid items, and largest for the leading item."""
    if "track_pt" not in columns:
        return torch.ones_like(next(iter(columns.values())))
    if "track_eta" not in columns:
        return columns["track_pt"]
    return columns["track_pt"].double() * (1 - TIE_BREAK_FACTOR * columns["track_eta"].double())


def concatenate_collections(
    selections: dict[int, SelectedItems], jet_columns: dict[str, Tensor], config: ModelConfig
) -> tuple[dict[str, Tensor], Tensor]:
    """Concatenate the `selections` of all input collections, by schema index, into the list that a model reads.

    Returns:
        All item columns of `config`, each `[T]`, and the number of items, `[1]`. If that number is 0, the columns
        contain one padding item.
    """
    names = [name for name in config.columns if is_track_column(name)]
    filled_collections = [_fill_columns(selected, index, names, jet_columns) for index, selected in selections.items()]
    counts = [selected.count for selected in selections.values()]
    if len(filled_collections) == 1:
        return filled_collections[0], counts[0]
    table = torch.cat([torch.stack(list(columns.values())) for columns in filled_collections], dim=1)
    # Remove the padding item of each empty collection. TopK ranks ties by index, which preserves the order.
    is_real = torch.cat([selected.count.clamp(max=1).expand_as(selected.indices) for selected in selections.values()])
    count = sum(counts[1:], counts[0])
    table = table.index_select(1, get_top_indices(is_real, count, largest=True))
    return {name: table[row] for row, name in enumerate(names)}, count


def _fill_columns(
    selected: SelectedItems, collection_index: int, names: list[str], jet_columns: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Return the columns `names` of `selected`, with the stored fill value in those that its collection lacks."""
    fill_values = FILL_VALUES | {COLLECTION_INDEX: collection_index}
    zeros = torch.zeros_like(selected.indices, dtype=torch.float32)
    columns = {}
    for name in names:
        if name in selected.columns:
            columns[name] = selected.columns[name]
        elif isinstance(fill_value := fill_values.get(name, 0), str):
            columns[name] = zeros + jet_columns[fill_value]
        else:
            columns[name] = zeros + fill_value if fill_value else zeros
    return columns
