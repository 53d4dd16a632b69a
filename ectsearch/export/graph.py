"""Conversion of a model to an ONNX graph that maps the raw inputs of one jet to its outputs."""

import copy
import io
import json
import warnings

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from ectsearch.data.jets import Jets
from ectsearch.data.schema import COLLECTION_INDEX, FILL_VALUES, JET_COLUMNS, is_track_column
from ectsearch.errors import UserError
from ectsearch.export.conventions.base import Arrays, Convention
from ectsearch.export.groups import InputGroup
from ectsearch.export.operators import ExportOperatorMode
from ectsearch.export.selection import SelectedItems, concatenate_collections, select_items
from ectsearch.export.single_jet import SingleJetPacking
from ectsearch.models.config import ModelConfig
from ectsearch.models.packing import Batch
from ectsearch.models.tagger import Tagger

EXAMPLE_ITEM_COUNT = 5


class RawInputTagger(nn.Module):
    """The traced module: wraps `model` with the unit conversion, item selection and outputs of `convention`."""

    def __init__(self, model: Tagger, convention: Convention) -> None:
        super().__init__()
        self.model, self.convention = model, convention

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Map the graph's `inputs` for one jet to the graph's outputs."""
        convention, config = self.convention, self.model.config
        tensors = {name: values for (name, _), values in zip(convention.input_tensors, inputs, strict=True)}
        jet_variables, _ = self._unpack_variables(convention.jet_group, tensors)
        jet_columns = convention.convert_to_columns(convention.jet_group, jet_variables)
        jet_columns |= {name: torch.tensor([FILL_VALUES[name]]) for name in JET_COLUMNS if name not in jet_columns}
        selections = {}
        for index, group in convention.item_groups.items():
            variables, mask = self._unpack_variables(group, tensors)
            columns = convention.convert_to_columns(group, jet_variables | variables)
            selections[index] = select_items(columns, jet_columns, mask, index, config, convention.selection)
        item_columns, item_count = concatenate_collections(selections, jet_columns, config)
        predictions: dict[str, Tensor]
        with ExportOperatorMode():
            node_count = None if config.node_collection is None else selections[config.node_collection].count
            packing = SingleJetPacking(item_count, item_columns["track_pt"], config.k, node_count)
            batch = Batch(jet_columns | item_columns, packing)
            if len(convention.output_groups) == 1:
                scores, predictions = self.model.convert_to_scores(self.model(batch)), {}
            else:
                scores, predictions = self.model.predict_all(batch)
        outputs = convention.pack_output(convention.output_groups[0], scores)
        for output_group in convention.output_groups[1:]:
            values = predictions[output_group.task]
            if output_group.collection:
                index = config.schema.get_collection_index(output_group.collection)
                values = _restore_input_order(values, selections, index)
            outputs += convention.pack_output(output_group, values)
        return tuple(values for _, values in outputs)

    def _unpack_variables(
        self, group: InputGroup, tensors: dict[str, Tensor]
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        values, mask = self.convention.unpack_input(group, tensors)
        return {key: values[row] for row, key in enumerate(group.keys)}, mask


def _restore_input_order(values: Tensor, selections: dict[int, SelectedItems], collection_index: int) -> Tensor:
    """Return the rows of `values` [T, C] for each input row of one collection, and NaN for its unselected items."""
    selected = selections[collection_index]
    # An extra row receives the output of the padding item, and ensures that no index exceeds `values`.
    nan_row = torch.full((1, int(values.shape[1])), torch.nan)
    offset = sum((other.count for index, other in selections.items() if index < collection_index), torch.zeros(1))
    rows = torch.cat([values, nan_row]).index_select(0, torch.arange(selected.indices.shape[0]) + offset.long())
    outputs = nan_row.expand(selected.padded_input_count, -1)
    return outputs.scatter(0, selected.indices[:, None].expand_as(rows), rows)[:-1]


@torch.inference_mode(False)
def build_onnx_graph(model: Tagger, convention: Convention) -> onnx.ModelProto:
    """Trace `model` with the inputs, outputs and metadata of `convention`.

    A copy is traced, so the device and training mode of `model` do not change.

    Raises:
        UserError: If the model uses an operator that the convention's opset lacks.
    """
    module = RawInputTagger(copy.deepcopy(model).to("cpu", torch.float32), convention).eval().requires_grad_(False)
    (example_inputs,) = convention.build_inputs(build_example_jet(model.config))
    dynamic_axes = {
        name: {convention.item_axis: f"n_{collection}"}
        for name, collection in (*convention.input_tensors, *convention.output_tensors)
        if collection
    }
    buffer = io.BytesIO()
    # Use the tracing exporter, as Salt and weaver do: torch.export requires opset 18 or later, and CMS requires 15.
    # The tracer warns for each channel count that becomes a constant. `check_graph` detects a constant track count.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module,
            tuple(map(torch.from_numpy, example_inputs.values())),
            buffer,  # type: ignore[arg-type]
            input_names=list(example_inputs),
            output_names=[name for name, _ in convention.output_tensors],
            dynamic_axes=dynamic_axes,
            opset_version=convention.opset,
            dynamo=False,
            autograd_inlining=False,
            # Keep unsupported operators and report them below. A failing exporter would print the entire graph.
            operator_export_type=torch.onnx.OperatorExportTypes.ONNX_FALLTHROUGH,
        )
    graph = onnx.load_from_string(buffer.getvalue())
    if unsupported_operators := sorted({node.op_type for node in graph.graph.node if node.domain}):
        raise UserError(
            f"{model.config.model} cannot be written as ONNX at opset {convention.opset}, because it uses "
            f"{', '.join(unsupported_operators)}. Build the network from other operators."
        )
    _restore_unused_inputs(graph, example_inputs)
    graph.doc_string = convention.model_name
    onnx.helper.set_model_props(graph, {key: json.dumps(value) for key, value in convention.build_metadata().items()})
    return graph


def _restore_unused_inputs(graph: onnx.ModelProto, example_inputs: Arrays) -> None:
    """Declare the inputs that the exporter removed as unused, because the caller still passes them."""
    declared_names = {tensor.name for tensor in graph.graph.input}
    for index, (name, values) in enumerate(example_inputs.items()):
        if name not in declared_names:
            value_info = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, values.shape)
            graph.graph.input.insert(index, value_info)


def build_example_jet(config: ModelConfig) -> Jets:
    """Return one jet with the columns of `config`, and `EXAMPLE_ITEM_COUNT` valid items in each input collection."""
    values = np.tile(np.linspace(2, 1, EXAMPLE_ITEM_COUNT, dtype=np.float32), len(config.collections))
    jet_columns = {name: np.ones(1, np.float32) for name in config.columns if not is_track_column(name)}
    item_columns = {name: values for name in config.columns if is_track_column(name)}
    if COLLECTION_INDEX in item_columns:
        item_columns[COLLECTION_INDEX] = np.repeat(list(config.collections), EXAMPLE_ITEM_COUNT).astype(np.int8)
    return Jets(np.array([len(values)]), jet_columns, item_columns)
