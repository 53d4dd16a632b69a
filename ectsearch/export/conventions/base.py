"""The base class of conventions, which define a graph's inputs, outputs and metadata."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ectsearch.data.jets import Jets
from ectsearch.data.schema import COLLECTION_INDEX, JET_COLUMNS, is_track_column
from ectsearch.errors import UserError
from ectsearch.export.conventions.formulas import evaluate_column
from ectsearch.export.groups import MAIN_TASK, InputGroup, OutputGroup
from ectsearch.ingest.layout.formulas import Formula, list_columns
from ectsearch.ingest.layout.spec import Layout
from ectsearch.ingest.track_selection import TrackSelection, get_track_selection
from ectsearch.models.config import ModelConfig

type Arrays = dict[str, np.ndarray]

JET_TENSOR_NAME = "jet_features"


class Convention(ABC):
    """An ONNX interface for one model. The graph takes only the variables that the model uses.

    Args:
        config: The model's configuration, which determines the required columns.
        classes: The model's class names in output order, or the name of its regression target.
        model_name: The name in the graph's metadata and, for ATLAS, the prefix of its outputs.
        selection: The item cuts of the training data. Default: only those that the schema implies.
        auxiliary_outputs: The outputs to add to those of the main task.

    Attributes:
        name: The value of `--for`.
        opset: The ONNX opset version.
        item_axis: The dynamic axis of each tensor that has one entry per item of a collection.
        available_jet_variables: The standard per-jet variables, in tensor order.
        available_item_variables: The standard per-item variables, in tensor order.
        jet_group: The per-jet inputs.
        item_groups: The inputs of each input collection, by its index in the schema.
        output_groups: The outputs of the main task, followed by `auxiliary_outputs`.

    Raises:
        UserError: If the convention cannot express the model.
    """

    name: ClassVar[str]
    opset: ClassVar[int]
    item_axis: ClassVar[int]
    available_jet_variables: ClassVar[tuple[str, ...]]
    available_item_variables: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        config: ModelConfig,
        classes: Sequence[str],
        model_name: str,
        selection: TrackSelection | None = None,
        auxiliary_outputs: Sequence[OutputGroup] = (),
    ) -> None:
        self.config, self.classes, self.model_name = config, classes, model_name
        self.selection = selection or get_track_selection(None, config.columns, schema=config.schema)
        self.jet_group, self.item_groups = self._build_input_groups()
        is_regression = bool(config.regression_target)
        channels = list(classes) if is_regression else [f"p_{name}" for name in classes]
        self.output_groups = [OutputGroup(MAIN_TASK, channels, None, is_regression), *auxiliary_outputs]
        self.check_unique_names("tensors", (name for name, _ in (*self.input_tensors, *self.output_tensors)))

    def _build_input_groups(self) -> tuple[InputGroup, dict[int, InputGroup]]:
        config, standard_formulas = self.config, self.get_standard_formulas()

        def build_group(collection: str | None, columns: list[str], variables: Iterable[str]) -> InputGroup:
            features = [column for column in config.custom_features if column.owner == (collection or "jets")]
            formulas = {column: standard_formulas.get(column, column) for column in columns}
            return InputGroup(collection, formulas, list(variables), features)

        def list_used_variables(candidates: Iterable[str], columns: Iterable[str]) -> list[str]:
            used_names = list_columns(*(standard_formulas[column] for column in columns))
            return [name for name in candidates if name in used_names]

        item_groups = {}
        for index, collection in config.collections.items():
            columns = [f"track_{quantity}" for quantity in collection.quantities]
            variables = list_used_variables(self.available_item_variables, columns)
            item_groups[index] = build_group(collection.name, columns, variables)
        jet_columns = [f"jet_{quantity}" for quantity in config.schema.jet_quantities]
        item_columns = [column for group in item_groups.values() for column in group.formulas]
        variables = list_used_variables(self.available_jet_variables, [*jet_columns, *item_columns])
        # No convention has names for the vertex summaries, so they keep their schema names.
        non_vertex_columns = {*JET_COLUMNS, *(feature.key for feature in config.custom_features)}
        vertex_columns = [
            name for name in config.columns if name not in non_vertex_columns and not is_track_column(name)
        ]
        return build_group(None, jet_columns + vertex_columns, variables + vertex_columns), item_groups

    @property
    def input_groups(self) -> list[InputGroup]:
        """The inputs of the jet, followed by those of each input collection."""
        return [self.jet_group, *self.item_groups.values()]

    @cached_property
    def input_tensors(self) -> list[tuple[str, str | None]]:
        """The name of each input tensor in order, with its collection, or None if it is per jet."""
        return [
            (name, group.collection)
            for group in self.input_groups
            for name in self.pack_input(group, np.zeros((len(group.keys), 1)))
        ]

    @cached_property
    def output_tensors(self) -> list[tuple[str, str | None]]:
        """The name of each output tensor in order, with its collection, or None if it is per jet."""
        return [
            (name, group.collection)
            for group in self.output_groups
            for name, _ in self.pack_output(group, torch.zeros(1, len(group.channels)))
        ]

    def check_unique_names(self, kind: str, names: Iterable[str]) -> None:
        """Raise `UserError` if `names` has a duplicate. `kind` is the plural noun for them in the message."""
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            raise UserError(
                f"--for {self.name} would give two {kind} the name {duplicates[0]}. Use --for generic, or rename the "
                "class, target or collection in the layout."
            )

    def convert_to_columns(self, group: InputGroup, variables: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the schema columns of `group`, in GeV and mm, from its own and the jet's `variables` by key."""
        columns = {}
        for column, formula in group.formulas.items():
            values, scale = evaluate_column(formula, variables), self.get_unit_scale(column)
            columns[column] = values if scale == 1 else values * scale
        return columns | {feature.key: variables[feature.key] for feature in group.features}

    def build_inputs(self, jets: Jets) -> list[Arrays]:
        """Return the float32 input tensors that a caller would pass for each of `jets`."""
        jets = jets.select_columns(self.config.columns)
        standard_columns = {*self.get_standard_formulas(), *self.jet_group.formulas}
        scales = {name: self.get_unit_scale(name) if name in standard_columns else 1 for name in jets.columns}
        inputs = []
        for jet in jets.iter_batches(1):
            columns = {name: values.astype(float) / scales[name] for name, values in (jet.jet | jet.track).items()}
            variables = columns | self.convert_to_variables(columns)
            tensors = self.pack_input(self.jet_group, np.stack([variables[key] for key in self.jet_group.keys]))
            for index, group in self.item_groups.items():
                values = np.stack([variables[key] for key in group.keys])
                tensors |= self.pack_input(group, values[:, get_collection_mask(jet, index)])
            inputs.append({name: np.ascontiguousarray(values, np.float32) for name, values in tensors.items()})
        return inputs

    def get_standard_formulas(self) -> dict[str, Formula]:
        """Return the formula of each standard jet and track column, on the available variables."""
        return {name: name for name in (*self.available_jet_variables, *self.available_item_variables)}

    def get_unit_scale(self, column: str) -> float:
        """Return the factor that converts the standard `column` from the convention's unit to the schema's unit."""
        return 1.0

    def convert_to_variables(self, columns: Arrays) -> Arrays:
        """Invert the standard formulas for the `columns` of one jet, which are already in the convention's units."""
        return columns

    def check_feature_names(self, layouts: Sequence[Layout]) -> None:  # noqa: B027
        """Raise `UserError` if a feature of the training `layouts` would be mistaken for a standard variable."""

    @abstractmethod
    def list_variable_names(self, group: InputGroup) -> list[str]:
        """Return the names that a caller sees for `group.keys`."""

    @abstractmethod
    def pack_input(self, group: InputGroup, values: np.ndarray) -> Arrays:
        """Arrange the `values` of `group`, `[len(group.keys), item_count or 1]`, as input tensors by name."""

    @abstractmethod
    def unpack_input(self, group: InputGroup, tensors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor | None]:
        """Invert `pack_input` on all input `tensors`. Also return the mask `[item_count]`, or None if there is none."""

    @abstractmethod
    def pack_output(self, group: OutputGroup, values: Tensor) -> list[tuple[str, Tensor]]:
        """Arrange the `values` of `group`, `[item_count or 1, len(group.channels)]`, as named output tensors."""

    def build_metadata(self) -> dict[str, Any]:
        """Return the JSON values to store in the ONNX metadata, by key."""
        return {}

    def build_config_files(self, stem: str) -> dict[str, Any]:
        """Return the JSON values to write to the directory of the model `stem`.onnx, by file name."""
        return {}


def get_collection_mask(jets: Jets, collection_index: int) -> np.ndarray:
    """Return whether each item of `jets` belongs to the collection at `collection_index`, `[track_count]`."""
    if COLLECTION_INDEX not in jets.track:
        return np.ones(jets.offsets[-1], bool)
    return jets.track[COLLECTION_INDEX] == collection_index
