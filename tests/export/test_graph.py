"""Each model on single jets in ONNX Runtime, compared with the same model on packed jets in PyTorch."""

import functools
import itertools

import numpy as np
import pytest
import torch

from ectsearch.data.jets import Jets
from ectsearch.data.schema import FLAVOURS
from ectsearch.export.conventions import CONVENTIONS
from ectsearch.export.graph import build_onnx_graph
from ectsearch.export.runtime import open_session, predict_probabilities
from tests.helpers.models import MODEL_VARIANTS, build_small_tagger, compute_logits, make_random_jets

pytestmark = pytest.mark.slow

TRACK_COUNTS = [0, 1, 2, 4, 5, 6, 17, 40, 60]
SETTINGS = MODEL_VARIANTS | {
    "one-neighbour": {"model": "particlenet", "k": 1, "max_tracks": 5},
    "more-neighbours-than-tracks": {"k": 64, "depth": 1, "heads": 1},
    "no-errors": {"model": "particlenet", "track_errors": False, "features": "rich"},
    "no-jet-inputs": {"model": "particlenet", "jet_inputs": False},
    "binary-without-vertices": {"model": "particlenet", "classes": 2, "vertices": "none"},
}
# Variants that use every operator or change the inputs are tested for both experiments, the others in one convention.
EXPERIMENTS = ("atlas", "cms")
VARIANTS_FOR_BOTH_EXPERIMENTS = ("ect-rich", "particlenet-rich", "part-rich", "no-errors", "no-jet-inputs")
CASES = sorted(
    {*itertools.product(VARIANTS_FOR_BOTH_EXPERIMENTS, EXPERIMENTS), *zip(SETTINGS, itertools.cycle(CONVENTIONS))}
)


@functools.cache
def export_variant(variant, convention_name):
    model = build_small_tagger(**SETTINGS[variant])
    convention = CONVENTIONS[convention_name](model.config, FLAVOURS[: model.config.classes], "test")
    return model, convention, open_session(build_onnx_graph(model, convention).SerializeToString())


def test_export_works_in_inference_mode():
    model, convention, _ = export_variant("no-errors", "cms")
    with torch.inference_mode():
        assert build_onnx_graph(model, convention).graph.node


def predict_packed(model, jets):
    with torch.no_grad():
        return compute_logits(model, jets).softmax(1).numpy()


def reorder_tracks(jets, order):
    return Jets(jets.track_counts, jets.jet, {name: values[order] for name, values in jets.track.items()})


@pytest.mark.parametrize(("variant", "convention_name"), CASES)
def test_graph_matches_packed_model(variant, convention_name):
    model, convention, session = export_variant(variant, convention_name)
    jets = make_random_jets(TRACK_COUNTS)
    expected = predict_packed(model, jets)
    np.testing.assert_allclose(predict_probabilities(session, convention.build_inputs(jets)), expected, atol=5e-6)
    assert expected.std(0).min() > 1e-4


@pytest.mark.parametrize("convention_name", EXPERIMENTS)
def test_truncation_is_independent_of_track_order_with_pt_ties(convention_name):
    model, convention, session = export_variant("particlenet-rich", convention_name)
    jet = make_random_jets([60])
    jet.track["track_pt"][30:50] = jet.track["track_pt"][30]
    # The order that `prepare` and `predict` produce.
    jet = reorder_tracks(jet, np.lexsort((jet.track["track_eta"], -jet.track["track_pt"])))
    shuffled = Jets.concatenate([reorder_tracks(jet, np.random.default_rng(seed).permutation(60)) for seed in range(4)])
    actual = predict_probabilities(session, convention.build_inputs(shuffled))
    np.testing.assert_allclose(actual, predict_packed(model, jet).repeat(4, 0), atol=5e-6)


@pytest.mark.parametrize("track_count", [0, 1, 7])
@pytest.mark.parametrize("padding", [0.0, np.nan, 500.0])
def test_masked_tracks_do_not_affect_scores(track_count, padding):
    model, convention, session = export_variant("part-rich", "cms")
    jet = make_random_jets([track_count])
    (inputs,) = convention.build_inputs(jet)
    pad_widths = ((0, 0), (0, 0), (3, 50))
    inputs["pf_features"] = np.pad(inputs["pf_features"], pad_widths, constant_values=padding)
    inputs["pf_mask"] = np.pad(inputs["pf_mask"], pad_widths)
    np.testing.assert_allclose(predict_probabilities(session, [inputs]), predict_packed(model, jet), atol=5e-6)


@pytest.mark.parametrize("convention_name", EXPERIMENTS)
@pytest.mark.parametrize(
    ("column", "value"),
    [("charge", 0), ("d0_error", -10), ("z0_error", 0), ("d0", np.nan), ("z0", np.inf), ("eta", -11), ("pt", -1)],
)
def test_invalid_track_is_excluded_as_in_prepare(convention_name, column, value):
    model, convention, session = export_variant("ect-rich", convention_name)
    jet = make_random_jets([6])
    jet_without_track = Jets(np.array([5]), jet.jet, {name: values[1:] for name, values in jet.track.items()})
    jet.track[f"track_{column}"][0] = value
    np.testing.assert_allclose(
        predict_probabilities(session, convention.build_inputs(jet)),
        predict_packed(model, jet_without_track),
        atol=5e-6,
    )
