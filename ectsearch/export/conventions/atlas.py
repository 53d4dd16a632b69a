"""The ATLAS convention."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from ectsearch.export.conventions.base import JET_TENSOR_NAME, Arrays
from ectsearch.export.conventions.experiment import ExperimentConvention
from ectsearch.export.groups import MAIN_TASK, InputGroup, OutputGroup

CLASS_ABBREVIATIONS = {"light": "u"}
# Athena derives the selection and sort order of a sequence from its name. These suffixes are Salt's defaults.
TRACK_SEQUENCE_SUFFIX = "r22default_sd0sort"
ELECTRON_SEQUENCE_SUFFIX = "r22default"


class Atlas(ExperimentConvention):
    """The format that Salt exports and Athena's flavour tagging loads."""

    name = "atlas"
    opset = 20
    item_axis = 0
    layout_name = "jetset"
    available_jet_variables = ("jets.pt", "jets.eta", "jets.phi", "jets.mass")
    available_item_variables = (
        "tracks.pt",
        "tracks.deta",
        "tracks.dphi",
        "tracks.theta",
        "tracks.qOverP",
        "tracks.d0",
        "tracks.z0SinTheta",
        "tracks.d0Uncertainty",
        "tracks.z0SinThetaUncertainty",
    )

    def convert_to_variables(self, columns: Arrays) -> Arrays:
        pt, eta = columns["track_pt"], columns["track_eta"]
        sin_theta = 1 / np.cosh(eta)
        variables = {f"jets.{name}": columns[f"jet_{name}"] for name in ("pt", "eta", "phi", "mass")} | {
            "tracks.pt": pt,
            "tracks.deta": eta - columns["jet_eta"],
            "tracks.dphi": (columns["track_phi"] - columns["jet_phi"] + np.pi) % (2 * np.pi) - np.pi,
            "tracks.theta": 2 * np.arctan(np.exp(-eta)),
            "tracks.qOverP": columns["track_charge"] * sin_theta / pt,
            "tracks.d0": -columns["track_d0"],
            "tracks.z0SinTheta": columns["track_z0"] * sin_theta,
        }
        if "track_d0_error" in columns:
            variables["tracks.d0Uncertainty"] = columns["track_d0_error"]
            variables["tracks.z0SinThetaUncertainty"] = columns["track_z0_error"] * sin_theta
        return variables

    def list_variable_names(self, group: InputGroup) -> list[str]:
        standard_names = [variable.rpartition(".")[2] for variable in group.standard_variables]
        return standard_names + [feature.name for feature in group.features]

    def pack_input(self, group: InputGroup, values: np.ndarray) -> Arrays:
        return {_get_tensor_name(group): values.T}

    def unpack_input(self, group: InputGroup, tensors: Mapping[str, Tensor]) -> tuple[Tensor, None]:
        return tensors[_get_tensor_name(group)].T, None

    def pack_output(self, group: OutputGroup, values: Tensor) -> list[tuple[str, Tensor]]:
        suffixes = group.channels
        if group.task == MAIN_TASK and not group.is_regression:
            suffixes = [f"p{CLASS_ABBREVIATIONS.get(name, name)}" for name in self.classes]
        by_channel = values.T if group.collection else values[0]
        return [(f"{self.model_name}_{suffix}", by_channel[index]) for index, suffix in enumerate(suffixes)]

    def build_metadata(self) -> dict[str, Any]:
        gnn_config = {
            "onnx_model_version": "v1",
            "model_name": self.model_name,
            "output_names": [name for name, _ in self.output_tensors],
            "inputs": [self._build_input_node(self.jet_group)],
            "input_sequences": [self._build_input_node(group) for group in self.item_groups.values()],
            # Empty in Salt's exports too.
            "layers": [],
            "nodes": [],
        }
        return {"gnn_config": gnn_config}

    def _build_input_node(self, group: InputGroup) -> dict[str, Any]:
        variables = [{"name": name, "offset": 0.0, "scale": 1.0} for name in self.list_variable_names(group)]
        return {"name": _get_node_name(group.collection), "variables": variables}


def _get_tensor_name(group: InputGroup) -> str:
    if group.collection is None:
        return JET_TENSOR_NAME
    return f"{_get_base_name(group.collection).removesuffix('s')}_features"


def _get_base_name(collection: str) -> str:
    """Remove the selection suffix of a track or flow `collection`, as Salt does: `tracks_loose` gives `tracks`."""
    return collection.partition("_")[0] if collection.startswith(("tracks", "flows")) else collection


def _get_node_name(collection: str | None) -> str:
    """Return Salt's name in `gnn_config` for `collection`, or for the jet if it is None."""
    if collection is None:
        return "jet_var"
    if collection == "flow":
        return f"flows_{TRACK_SEQUENCE_SUFFIX}"
    if "tracks" in collection or "flows" in collection:
        return f"{_get_base_name(collection)}_{TRACK_SEQUENCE_SUFFIX}"
    return f"{collection}_{ELECTRON_SEQUENCE_SUFFIX if 'electrons' in collection else 'var'}"
