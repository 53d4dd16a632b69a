"""Replaces input values that did not vary in training, and would reach untrained weights through derived features."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from ectsearch.data.jets import Jets
from ectsearch.data.schema import (
    COLLECTION_INDEX,
    ERROR_COLUMNS,
    FILL_VALUES,
    JET_QUANTITIES,
    TRACK_COLUMNS,
    TRACK_QUANTITIES,
)
from ectsearch.models.config import ModelConfig
from ectsearch.models.geometry import NOMINAL_D0_ERROR, NOMINAL_Z0_ERROR
from ectsearch.models.packing import Packing

# Excluded because features use differences of angles, which vary even if the track angle is constant.
_ANGLE_COLUMNS = ("track_eta", "track_phi")
_DEFAULT_VALUES = FILL_VALUES | {"track_d0_error": NOMINAL_D0_ERROR, "track_z0_error": NOMINAL_Z0_ERROR}


def get_collection_mask(columns: dict[str, Tensor], indices: Iterable[int]) -> Tensor:
    """Return [T]: 1 for the items in `columns` that belong to the collections at `indices`, and 0 for the others."""
    first_mask, *other_masks = ((columns[COLLECTION_INDEX] == index).to(columns["track_pt"].dtype) for index in indices)
    return sum(other_masks, first_mask)


def reset_unmapped_quantities(columns: dict[str, Tensor], packing: Packing, config: ModelConfig) -> dict[str, Tensor]:
    """Return `columns` with a default for each quantity that the training schema of `config` lacks.

    New data may map more quantities than the training data did, and their values would reach untrained weights.
    """
    columns = dict(columns)
    for name in (f"jet_{quantity}" for quantity in JET_QUANTITIES if quantity not in config.schema.jet_quantities):
        columns[name] = torch.zeros_like(columns[name]) + float(_DEFAULT_VALUES[name])
    for quantity in TRACK_QUANTITIES:
        name = f"track_{quantity}"
        indices = [index for index, collection in config.collections.items() if quantity not in collection.quantities]
        if indices and name in columns:
            default = _DEFAULT_VALUES[name]
            values = (
                packing.to_tracks(columns[default])
                if isinstance(default, str)
                else torch.full_like(columns[name], default)
            )
            if len(indices) < len(config.collections):
                values = torch.where(get_collection_mask(columns, indices) > 0, values, columns[name])
            columns[name] = values
    return columns


class ConstantColumns(nn.Module):
    """Replace each track column among `columns` that was constant in training by its training value.

    Attributes:
        names: The track columns that are checked.
        values: [len(names)] the constant value of each column, or infinity if the column varied.
        constants: The finite `values` by name. With this host copy, a column that varied adds no tensor operation.
    """

    values: Tensor

    def __init__(self, columns: Sequence[str]) -> None:
        super().__init__()
        self.names = [
            name for name in columns if name in (*TRACK_COLUMNS, *ERROR_COLUMNS) and name not in _ANGLE_COLUMNS
        ]
        self.register_buffer("values", torch.full((len(self.names),), math.inf))
        self.constants: dict[str, float] = {}
        self.register_load_state_dict_post_hook(ConstantColumns._update_constants)

    def fit(self, jets: Jets) -> None:
        """Record which track columns are constant in `jets`."""
        columns = (jets.track[name] for name in self.names)
        values = [float(column[0]) if len(column) and (column == column[0]).all() else math.inf for column in columns]
        self.values.copy_(torch.tensor(values))
        self._update_constants()

    def _update_constants(self, *_: object) -> None:
        named_values = zip(self.names, self.values.tolist(), strict=True)
        self.constants = {name: value for name, value in named_values if math.isfinite(value)}

    def forward(self, columns: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return `columns`, [B] or [T] each, with the constant track columns set to their training values."""
        return columns | {name: torch.full_like(columns[name], value) for name, value in self.constants.items()}
