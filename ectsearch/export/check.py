"""Validation of an exported graph: compares ONNX Runtime with the packed PyTorch model."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ectsearch.data.jets import Jets, get_group_indices
from ectsearch.data.schema import VERTEX_TASK
from ectsearch.errors import UserError
from ectsearch.evaluation.scoring import Scorer
from ectsearch.export.conventions.base import Arrays, Convention, get_collection_mask
from ectsearch.export.groups import MAIN_TASK, OutputGroup
from ectsearch.export.runtime import RUNTIME_ERRORS, open_session
from ectsearch.export.synthetic_jets import synthesize_jets
from ectsearch.models.config import ModelConfig

TOLERANCE = 1e-4
# `vertex_index` is discontinuous, so rounding changes it in a few jets.
MAX_VERTEX_MISMATCH_FRACTION = 0.01
_ITEM_INDEX = "track_input_index"
_TRACING_HINT = (
    "No file was written. A custom network must not count or loop over tracks in Python: see docs/export.md."
)


@dataclass(frozen=True)
class GraphComparison:
    """The result of a successful comparison. Each list has one entry per jet, with the synthetic jets first.

    Attributes:
        inputs: The graph's input tensors.
        expected_outputs: PyTorch's values of the graph's output tensors.
        regression_scales: For the output tensors of regressions, the magnitudes that a difference is divided by.
        max_difference: The maximum difference between the outputs of ONNX Runtime and PyTorch.
    """

    inputs: list[Arrays]
    expected_outputs: list[Arrays]
    regression_scales: list[Arrays]
    max_difference: float


def check_graph(graph: bytes, convention: Convention, scorer: Scorer, sample: Jets) -> GraphComparison:
    """Compare `graph` with its PyTorch model on `sample` and on synthetic jets, with the items shuffled.

    Args:
        graph: The serialized ONNX model.
        convention: The convention that `graph` was built with.
        scorer: The PyTorch model that `graph` was built from.
        sample: Jets of the data set. They also supply the items of the synthetic jets.

    Raises:
        UserError: If PyTorch's output is not finite, ONNX Runtime fails, or an output differs by more than
            `TOLERANCE`. For a regression, that limit is relative to the value's magnitude plus the median magnitude.
    """
    rng, config = np.random.default_rng(0), scorer.model.config
    sample = sample.select_columns(config.columns)
    jets = Jets.concatenate([synthesize_jets(config, sample, rng), sample])
    order = _draw_item_order(jets, config, rng)
    shuffled_jets = replace(jets, track={name: values[order] for name, values in jets.track.items()})
    inputs = convention.build_inputs(shuffled_jets)
    predictions = _compute_predictions(convention, scorer, jets, order)
    if not np.isfinite(predictions[MAIN_TASK]).all():
        raise UserError("The model outputs NaN in PyTorch, so no file was written. Export another --trial.")
    expected = _pack_outputs(convention, shuffled_jets, predictions)
    regressions = [group.task for group in convention.output_groups if group.is_regression]
    scales = _pack_outputs(
        convention, shuffled_jets, {task: _compute_scales(predictions[task]) for task in regressions}
    )
    try:
        session, names = open_session(graph), list(expected[0])
        actual = [dict(zip(names, session.run(names, jet), strict=True)) for jet in inputs]
    except RUNTIME_ERRORS as error:
        raise UserError(f"ONNX Runtime cannot run the export of {config.model} ({error}). {_TRACING_HINT}") from error
    differences = np.array([_compute_differences(*tensors) for tensors in zip(actual, expected, scales, strict=True)])
    is_compared = ~_find_vertex_rounding(convention, names, differences)
    if len(mismatch_indices := np.flatnonzero(~(differences <= TOLERANCE).all(1) & is_compared)):
        first_index = mismatch_indices[0]
        raise UserError(
            f"The export of {config.model} differs from PyTorch by {differences[first_index].max():.2g} on a jet of "
            f"{jets.track_counts[first_index]} tracks, and by more than {TOLERANCE:g} on {len(mismatch_indices)} of "
            f"{len(jets)} jets. {_TRACING_HINT}"
        )
    indices = np.flatnonzero(is_compared)
    inputs, expected, scales = ([per_jet[index] for index in indices] for per_jet in (inputs, expected, scales))
    return GraphComparison(inputs, expected, scales, float(differences[indices].max()))


def _draw_item_order(jets: Jets, config: ModelConfig, rng: np.random.Generator) -> np.ndarray:
    """Return a random order of the items of each jet, except where the graph relies on the caller's order.

    That is in a collection without pT, and among items with the same pT and η.
    """
    kinematics = np.stack([jets.track["track_pt"], jets.track["track_eta"]], axis=1)
    _, unique_indices = np.unique(kinematics, axis=0, return_inverse=True)
    sort_keys = rng.random(len(kinematics))[unique_indices]
    for index, collection in config.collections.items():
        if "pt" not in collection.quantities:
            sort_keys[get_collection_mask(jets, index)] = 0
    return np.lexsort((sort_keys, get_group_indices(jets.track_counts)))


def _compute_predictions(convention: Convention, scorer: Scorer, jets: Jets, order: np.ndarray) -> Arrays:
    """Return PyTorch's outputs by task. A per-item task has a row for each item of its collection, in `order`."""
    config = scorer.model.config
    selected = replace(jets, track=jets.track | {_ITEM_INDEX: np.arange(len(order))})
    selected = convention.selection.filter_tracks(selected)
    if len(convention.output_groups) == 1:
        return {MAIN_TASK: scorer(selected)}
    scores, predictions = scorer.predict_all(selected)
    outputs = {MAIN_TASK: scores}
    for group in convention.output_groups[1:]:
        outputs[group.task] = predictions[group.task]
        if group.collection:
            index = config.schema.get_collection_index(group.collection)
            values = np.full((len(order), len(group.channels)), np.nan, np.float32)
            values[selected.track[_ITEM_INDEX][get_collection_mask(selected, index)]] = predictions[group.task]
            outputs[group.task] = values[order[get_collection_mask(jets, index)[order]]]
    return outputs


def _compute_scales(values: np.ndarray) -> np.ndarray:
    """Return the magnitudes of `values` plus their median, so that a value near 0 has a tolerance too."""
    magnitudes = np.abs(values)
    finite_magnitudes = magnitudes[np.isfinite(magnitudes)]
    median = np.median(finite_magnitudes) if len(finite_magnitudes) else 0
    return np.maximum(magnitudes + median, np.finfo(np.float32).tiny)


def _pack_outputs(convention: Convention, jets: Jets, values_by_task: Arrays) -> list[Arrays]:
    """Return the output tensors of each of `jets` for the tasks of `values_by_task`, which has the rows of all jets."""
    tensors: list[Arrays] = [{} for _ in range(len(jets))]
    for group in convention.output_groups:
        if group.task in values_by_task:
            rows_by_jet = torch.from_numpy(values_by_task[group.task]).split(_count_rows(convention, group, jets))
            for jet_tensors, rows in zip(tensors, rows_by_jet, strict=True):
                jet_tensors |= {name: values.numpy() for name, values in convention.pack_output(group, rows)}
    return tensors


def _count_rows(convention: Convention, group: OutputGroup, jets: Jets) -> list[int]:
    if group.collection is None:
        return [1] * len(jets)
    mask = get_collection_mask(jets, convention.config.schema.get_collection_index(group.collection))
    return jets.filter_tracks(mask).track_counts.tolist()


def _compute_differences(actual: Arrays, expected: Arrays, scales: Arrays) -> list[float]:
    """Return the maximum difference in each output tensor of one jet. NaN is equal only to NaN."""
    max_differences = []
    for name, values in expected.items():
        if actual[name].shape != values.shape:
            max_differences.append(np.inf)
            continue
        differences = np.abs(actual[name] - values) / scales.get(name, 1)
        is_dropped = np.isnan(actual[name]) & np.isnan(values)
        max_differences.append(float(np.where(is_dropped, 0, differences).max(initial=0)))
    return max_differences


def _find_vertex_rounding(convention: Convention, names: list[str], differences: np.ndarray) -> np.ndarray:
    """Return the `[jet_count]` mask of the jets in which only the vertex outputs differ, and by finite values.

    The mask is all false if their fraction exceeds `MAX_VERTEX_MISMATCH_FRACTION`. `differences` is
    `[jet_count, len(names)]`, with one column for each output tensor.
    """
    vertex_names = [
        name
        for group in convention.output_groups
        if group.task == VERTEX_TASK
        for name, _ in convention.pack_output(group, torch.zeros(1, len(group.channels)))
    ]
    is_mismatch = differences > TOLERANCE
    has_other_mismatch = is_mismatch[:, ~np.isin(names, vertex_names)].any(1) | ~np.isfinite(differences).all(1)
    is_affected = is_mismatch.any(1) & ~has_other_mismatch
    return is_affected & (is_affected.mean() <= MAX_VERTEX_MISMATCH_FRACTION)
