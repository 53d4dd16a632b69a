"""Single-jet latency in ONNX Runtime, measured with a fake clock."""

import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch

from ectsearch.data.schema import TRUTH_VERTEX_COLUMNS, Collection
from ectsearch.evaluation.scoring import Scorer
from ectsearch.export.latency import measure_single_jet_latency
from ectsearch.models.config import ModelConfig
from ectsearch.models.tagger import Tagger
from tests.helpers.models import build_small_tagger, compute_logits, make_random_jets
from tests.helpers.rich import RICH_SCHEMA, build_rich_model, load_rich_jets

pytestmark = pytest.mark.slow

SECONDS_PER_TRACK = 0.01


@pytest.fixture(autouse=True)
def recorded_outputs(monkeypatch):
    """Record ONNX Runtime's outputs, and advance a fake CPU clock by `SECONDS_PER_TRACK` per input track."""
    clock, outputs, original_run = SimpleNamespace(seconds=0.0), [], onnxruntime.InferenceSession.run

    def run_session(session, output_names, inputs):
        clock.seconds += SECONDS_PER_TRACK * len(list(inputs.values())[1])
        outputs.append(original_run(session, output_names, inputs))
        return outputs[-1]

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", run_session)
    monkeypatch.setattr(time, "thread_time", lambda: clock.seconds)
    return outputs


def test_latency_is_mean_time_per_jet_of_exported_model(recorded_outputs):
    model, jets = build_small_tagger(model="particlenet", depth=1), make_random_jets([20, 30])

    latency = measure_single_jet_latency(model, jets)

    assert latency.microseconds == pytest.approx(25 * SECONDS_PER_TRACK * 1e6)
    np.testing.assert_allclose(recorded_outputs[:2], compute_logits(model, jets).softmax(1).detach(), atol=5e-6)


def test_measurement_preserves_model_and_random_state(capfd):
    model = Tagger(ModelConfig(width=16, depth=1, classes=2, dropout=0.2, vertices="truth")).train()
    jets = make_random_jets([0, 3, 9])
    jets.jet.update(dict.fromkeys(TRUTH_VERTEX_COLUMNS, np.ones(3, np.float32)))
    weights, rng_state = {name: values.clone() for name, values in model.state_dict().items()}, torch.get_rng_state()

    assert measure_single_jet_latency(model, jets).microseconds > 0

    assert all(module.training for module in model.modules())
    assert all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert capfd.readouterr() == ("", "")


def test_model_that_atlas_cannot_express_is_measured_with_all_items(recorded_outputs):
    # ATLAS would give the collection `jet` the name of the jet's tensor.
    schema = replace(RICH_SCHEMA, collections=(Collection("tracks"), Collection("jet", ("pt",))), columns=())
    model = build_rich_model("tests.export.custom_networks:DeepSet", schema, auxiliary_tasks=(), crossings=False)
    jets = load_rich_jets().take(np.arange(2))
    jets.track["track_charge"][0] = 0
    is_other_item = jets.track["track_collection"] == 1
    for name in ("eta", "phi"):
        jets.track[f"track_{name}"][is_other_item] = jets.jet[f"jet_{name}"].repeat(jets.track_counts)[is_other_item]

    measure_single_jet_latency(model, jets)

    np.testing.assert_allclose(np.reshape(recorded_outputs[:2], (2, 4)), Scorer(model, "fp32")(jets), atol=5e-6)
