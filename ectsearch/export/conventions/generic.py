"""The convention that can express any model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ectsearch.data.schema import ERROR_COLUMNS, JET_COLUMNS, TRACK_COLUMNS
from ectsearch.export.conventions.base import JET_TENSOR_NAME, Arrays, Convention
from ectsearch.export.groups import MAIN_TASK, InputGroup, OutputGroup

SCORES_TENSOR_NAME = "scores"


class Generic(Convention):
    """One matrix per collection and per task, with the layout's own names, in GeV and mm."""

    name = "generic"
    opset = 15
    item_axis = 0
    available_jet_variables = JET_COLUMNS
    available_item_variables = (*TRACK_COLUMNS, *ERROR_COLUMNS)

    def list_variable_names(self, group: InputGroup) -> list[str]:
        prefix = "track_" if group.collection else "jet_"
        names = [variable.removeprefix(prefix) for variable in group.standard_variables]
        return names + [f"features.{column.name}" if column.name in names else column.name for column in group.features]

    def pack_input(self, group: InputGroup, values: np.ndarray) -> Arrays:
        return {self._get_input_name(group): values.T}

    def unpack_input(self, group: InputGroup, tensors: Mapping[str, Tensor]) -> tuple[Tensor, None]:
        return tensors[self._get_input_name(group)].T, None

    def pack_output(self, group: OutputGroup, values: Tensor) -> list[tuple[str, Tensor]]:
        return [(self._get_output_name(group), values)]

    def build_metadata(self) -> dict[str, Any]:
        return {"interface": self._describe_interface()}

    def build_config_files(self, stem: str) -> dict[str, Any]:
        return {f"{stem}.interface.json": self._describe_interface()}

    # No name in a layout ends in an underscore, so that suffix resolves any collision.
    def _get_input_name(self, group: InputGroup) -> str:
        if group.collection in (JET_TENSOR_NAME, SCORES_TENSOR_NAME):
            return f"{group.collection}_"
        return group.collection or JET_TENSOR_NAME

    def _get_output_name(self, group: OutputGroup) -> str:
        if group.task == MAIN_TASK:
            return SCORES_TENSOR_NAME
        is_reserved = group.task in (SCORES_TENSOR_NAME, *map(self._get_input_name, self.input_groups))
        return f"{group.task}__" if is_reserved else group.task

    def _describe_interface(self) -> dict[str, Any]:
        return {
            "units": {"momentum": "GeV", "length": "mm"},
            "classes": [] if self.config.regression_target else list(self.classes),
            "inputs": [self._describe_input(group) for group in self.input_groups],
            "outputs": [
                {"name": self._get_output_name(group), "collection": group.collection, "variables": group.channels}
                for group in self.output_groups
            ],
        }

    def _describe_input(self, group: InputGroup) -> dict[str, Any]:
        names = self.list_variable_names(group)
        features = dict(zip(names[len(group.standard_variables) :], group.features, strict=True))
        return {
            "name": self._get_input_name(group),
            "collection": group.collection,
            "variables": names,
            "categories": {name: list(column.categories) for name, column in features.items() if column.categories},
        }
