"""The CMS convention."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ectsearch.data.schema import ERROR_COLUMNS, FILL_VALUES
from ectsearch.export.conventions.base import JET_TENSOR_NAME, Arrays
from ectsearch.export.conventions.experiment import ExperimentConvention
from ectsearch.export.groups import MAIN_TASK, InputGroup, OutputGroup
from ectsearch.ingest.layout.spec import TRACKS

CLASS_ABBREVIATIONS = {"light": "udsg"}
TRACK_PREFIX = "PFCands"
JET_VARIABLES = {"Jet_pt": "jet_pt", "Jet_eta": "jet_eta", "Jet_phi": "jet_phi", "Jet_mass": "jet_mass"}
TRACK_VARIABLES = {
    "PFCands_pt": "track_pt",
    "PFCands_eta": "track_eta",
    "PFCands_phi": "track_phi",
    "PFCands_charge": "track_charge",
    "PFCands_d0": "track_d0",
    "PFCands_dz": "track_z0",
    "PFCands_d0Err": "track_d0_error",
    "PFCands_dzErr": "track_z0_error",
}
# CMSSW truncates the candidates to this count in their given order. No jet reaches it, so only the graph truncates.
MAX_CANDIDATE_COUNT = 1000
# The errors of a candidate without track information.
UNMEASURED_ERROR = -1
LOWER_BOUND = -1e32
IDENTITY_PREPROCESSING = {
    "median": 0,
    "norm_factor": 1,
    "replace_inf_value": 0,
    "lower_bound": LOWER_BOUND,
    "upper_bound": 1e32,
    "pad": 0,
}
# CMSSW replaces NaN and infinities, and 0 would be a valid value. The graph restores this one to NaN.
FEATURE_PREPROCESSING = IDENTITY_PREPROCESSING | {"replace_inf_value": LOWER_BOUND}


class Cms(ExperimentConvention):
    """The format that weaver exports and CMSSW's jet tag producers load."""

    name = "cms"
    opset = 15
    item_axis = 2
    layout_name = "pfnano"
    available_jet_variables = tuple(JET_VARIABLES)
    available_item_variables = tuple(TRACK_VARIABLES)

    def convert_to_variables(self, columns: Arrays) -> Arrays:
        columns_by_variable = JET_VARIABLES | TRACK_VARIABLES
        variables = {name: columns[column] for name, column in columns_by_variable.items() if column in columns}
        return variables | {"PFCands_d0": -columns["track_d0"]}

    def convert_to_columns(self, group: InputGroup, variables: Mapping[str, Tensor]) -> dict[str, Tensor]:
        columns = super().convert_to_columns(group, variables)
        if (
            group.collection == TRACKS
            and ERROR_COLUMNS[0] in columns
            and not self.selection.neutral_dropping_collections
        ):
            # With `keep_neutral`, the reader also keeps the charged candidates that have no track information.
            is_unmeasured = variables["PFCands_d0Err"] == UNMEASURED_ERROR
            for name in ("track_d0", "track_z0", *ERROR_COLUMNS):
                columns[name] = torch.where(is_unmeasured, float(FILL_VALUES[name]), columns[name])
        for feature in group.features:
            columns[feature.key] = torch.where(columns[feature.key] <= LOWER_BOUND, torch.nan, columns[feature.key])
        return columns

    def list_variable_names(self, group: InputGroup) -> list[str]:
        # CMSSW looks up the variables of all groups in one map, so a name must not occur in two groups.
        prefix = _get_variable_prefix(group)
        other_names = {column.name for other in self.input_groups if other is not group for column in other.features}
        return [
            *(variable.replace(TRACK_PREFIX, prefix) for variable in group.standard_variables),
            *(f"{prefix}_{column.name}" if column.name in other_names else column.name for column in group.features),
        ]

    def pack_input(self, group: InputGroup, values: np.ndarray) -> Arrays:
        features_name, mask_name = _get_tensor_names(group)
        return {features_name: values[None]} | ({mask_name: np.ones((1, 1, values.shape[1]))} if mask_name else {})

    def unpack_input(self, group: InputGroup, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        features_name, mask_name = _get_tensor_names(group)
        return tensors[features_name][0], tensors[mask_name][0][0] if mask_name else None

    def pack_output(self, group: OutputGroup, values: Tensor) -> list[tuple[str, Tensor]]:
        if group.task == MAIN_TASK:
            return [("output" if group.is_regression else "softmax", values)]
        return [(group.task, values.T[None] if group.collection else values)]

    def build_metadata(self) -> dict[str, Any]:
        channels_by_tensor = {group.task: group.channels for group in self.output_groups[1:]}
        return {"auxiliary_outputs": channels_by_tensor} if channels_by_tensor else {}

    def build_config_files(self, stem: str) -> dict[str, Any]:
        output_names = [f"prob{CLASS_ABBREVIATIONS.get(name, name)}" for name in self.classes]
        self.check_unique_names("outputs", output_names)
        preprocess_config: dict[str, Any] = {
            "output_names": list(self.classes) if self.config.regression_target else output_names,
            "input_names": [name for name, _ in self.input_tensors],
        }
        for group in self.input_groups:
            features_name, mask_name = _get_tensor_names(group)
            names, max_length = self.list_variable_names(group), MAX_CANDIDATE_COUNT if group.collection else 1
            preprocess_config[features_name] = _describe_input(names, len(group.standard_variables), max_length)
            if mask_name:
                preprocess_config[mask_name] = _describe_input([f"{_get_variable_prefix(group)}_mask"], 1, max_length)
        return {"preprocess.json": preprocess_config}


def _get_variable_prefix(group: InputGroup) -> str:
    return TRACK_PREFIX if group.collection == TRACKS else group.collection or "Jet"


def _get_tensor_names(group: InputGroup) -> tuple[str, str | None]:
    """Return the names of the feature tensor of `group` and of its mask, which the jet lacks."""
    if group.collection is None:
        return JET_TENSOR_NAME, None
    prefix = "pf" if group.collection == TRACKS else group.collection
    return f"{prefix}_features", f"{prefix}_mask"


def _describe_input(names: list[str], standard_count: int, max_length: int) -> dict[str, Any]:
    """Describe a tensor whose variables `names` are `standard_count` standard ones, followed by custom features."""
    var_infos = dict.fromkeys(names, FEATURE_PREPROCESSING) | dict.fromkeys(
        names[:standard_count], IDENTITY_PREPROCESSING
    )
    return {"var_names": names, "var_infos": var_infos, "min_length": 1, "max_length": max_length}
