"""Single-jet latency of the exported graph, from raw inputs to scores."""

from contextlib import suppress
from dataclasses import replace

import torch

from ectsearch.data.jets import Jets
from ectsearch.errors import UserError
from ectsearch.evaluation.latency import SINGLE_MODE_JET_COUNT, Latency, measure_latency, repeat_jets
from ectsearch.export.conventions.atlas import Atlas
from ectsearch.export.conventions.base import Convention, get_collection_mask
from ectsearch.export.conventions.generic import Generic
from ectsearch.export.graph import build_onnx_graph
from ectsearch.export.runtime import open_session
from ectsearch.ingest.track_selection import get_track_selection
from ectsearch.models.config import ModelConfig
from ectsearch.models.tagger import Tagger


def measure_single_jet_latency(model: Tagger, jets: Jets, budget: float | None = None) -> Latency:
    """Measure the latency of `model` in ONNX Runtime, on one thread with batch size 1.

    Args:
        model: The model to export in the ATLAS convention, or in the generic one if that cannot express it.
        jets: The jets to time. Only the first `SINGLE_MODE_JET_COUNT` are used.
        budget: The latency budget in µs per jet. A result slightly above it is measured again.
    """
    convention = _build_convention(model.config, jets)
    session = open_session(build_onnx_graph(model, convention).SerializeToString())
    inputs = convention.build_inputs(repeat_jets(jets, SINGLE_MODE_JET_COUNT))
    cpu = torch.device("cpu")
    return measure_latency(lambda: [session.run(None, jet) for jet in inputs], len(inputs), cpu, budget)


def _build_convention(config: ModelConfig, jets: Jets) -> Convention:
    output_names = [str(index) for index in range(config.classes)]
    selection = get_track_selection(None, config.columns, schema=config.schema)
    # If the prepared `jets` have items of zero charge in the first collection, the graph must not drop them either.
    if not jets.track["track_charge"][get_collection_mask(jets, 0)].all():
        selection = replace(selection, neutral_dropping_collections=())
    with suppress(UserError):
        return Atlas(config, output_names, "latency", selection)
    return Generic(config, output_names, "latency", selection)
