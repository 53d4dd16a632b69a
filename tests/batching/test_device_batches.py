"""Batches built on a device, compared with batches built on the host."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ectsearch.batching.capacity import ShapePlanner
from ectsearch.batching.indices import build_device_indices
from ectsearch.batching.store import JetStore
from ectsearch.evaluation.device_scoring import DeviceScorer
from ectsearch.evaluation.scoring import Scorer
from ectsearch.models.config import ModelConfig
from ectsearch.models.indices import build_indices
from ectsearch.models.normalised import NormedLinear
from ectsearch.models.packed import HostBatch
from tests.helpers.cuda_rules import emulate_cuda
from tests.helpers.models import MODEL_VARIANTS, build_small_tagger, make_random_jets

CPU = torch.device("cpu")
TRACK_COUNTS = st.lists(st.integers(0, 12) | st.integers(0, 130), min_size=1, max_size=60).map(np.array)


def build_batch(jets, config):
    (shape,) = ShapePlanner(jets.track_counts, len(jets), config).get_shapes(jets.track_counts[None])
    return JetStore.from_jets(jets, CPU).build_batch(torch.arange(len(jets)), shape, config.max_tracks)


@pytest.mark.slow
@settings(derandomize=True, deadline=None)
@given(TRACK_COUNTS, TRACK_COUNTS, st.sampled_from([1, 4, 16, 200]))
def test_indices_match_host_for_any_planner_sample(track_counts, sample_track_counts, k):
    planner = ShapePlanner(sample_track_counts, len(track_counts), ModelConfig(k=k, max_tracks=130))
    (shape,) = planner.get_shapes(track_counts[None])
    indices = {name: values.numpy() for name, values in build_device_indices(torch.tensor(track_counts), shape).items()}
    exact_shape, expected = build_indices(track_counts, k)
    assert exact_shape.is_fully_connected or not shape.is_fully_connected
    for name in expected.keys() - {"slot_of_track", "track_of_slot", "jet_of_slot"}:
        np.testing.assert_array_equal(indices[name][: len(expected[name])], expected[name], err_msg=name)
    for name in ("jet", "track", "pair", "edge"):
        assert indices[f"real_{name}s"].sum() == getattr(exact_shape, f"{name}_count") < getattr(shape, f"{name}_count")
    slots, jet_indices = indices["slot_of_track"][: exact_shape.track_count], expected["jet_of_track"]
    np.testing.assert_array_equal(indices["track_of_slot"][slots], np.arange(exact_shape.track_count))
    np.testing.assert_array_equal(indices["jet_of_slot"][slots], jet_indices)
    assert (indices["jet_of_slot"] >= 0).sum() == exact_shape.track_count
    assert len(set(zip(jet_indices, slots // shape.row_length, strict=True))) == np.count_nonzero(track_counts)
    assert (indices["jet_of_slot"][-shape.row_length :] < 0).all()


def test_rare_long_jets_do_not_enlarge_common_shape():
    rng = np.random.default_rng(0)
    track_counts = rng.poisson(7, 256_000).clip(max=15)
    track_counts[rng.choice(len(track_counts), 10)] = 128
    planner = ShapePlanner(track_counts, 256, ModelConfig(max_tracks=128))
    shapes, common_shape = planner.get_shapes(track_counts.reshape(-1, 256)), planner.common_shape
    assert (common_shape.row_length, common_shape.is_fully_connected) == (16, True)
    assert common_shape.track_count < 1.15 * 7 * 256
    assert 980 <= shapes.count(common_shape) <= 990
    assert len(set(shapes)) <= 5


@pytest.mark.parametrize("variant", MODEL_VARIANTS.values(), ids=MODEL_VARIANTS)
@pytest.mark.parametrize(
    "track_counts", [[0, 1, 5, 4, 3], [7, 0, 45, 1, 4, 16]], ids=["fully connected", "k nearest neighbours"]
)
@pytest.mark.slow
def test_padding_does_not_change_outputs_gradients_or_statistics(variant, track_counts):
    host_tagger = build_small_tagger(**variant).double().train()
    device_tagger, jets = copy.deepcopy(host_tagger), make_random_jets(track_counts, dtype=np.float64)
    expected = host_tagger(HostBatch.from_jets(jets, host_tagger.config).to("cpu"))
    with emulate_cuda():
        logits = device_tagger(build_batch(jets, host_tagger.config))[: len(track_counts)]
        logits.square().sum().backward()
    expected.square().sum().backward()
    torch.testing.assert_close(logits, expected)
    gradients, expected_gradients = (
        [parameter.grad for parameter in tagger.parameters()] for tagger in (device_tagger, host_tagger)
    )
    torch.testing.assert_close(gradients, expected_gradients)
    torch.testing.assert_close(device_tagger.state_dict(), host_tagger.state_dict())


def test_padding_does_not_overflow_with_large_weights():
    tagger = build_small_tagger(model="particlenet", depth=4).train()
    for layer in tagger.modules():
        if isinstance(layer, NormedLinear):
            layer.linear.weight.data *= 1e5
    tagger(build_batch(make_random_jets([7, 3, 9]), tagger.config))[:3].sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in tagger.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ect-rich", "particlenet", "part"])
def test_reused_scorer_matches_host_for_any_input_size(name, monkeypatch):
    monkeypatch.setattr("ectsearch.evaluation.device_scoring.MAX_BATCH_SIZE", 64)
    monkeypatch.setattr("ectsearch.batching.step_table.MAX_STEP_COUNT", 2)
    tagger = build_small_tagger(**MODEL_VARIANTS[name])
    scorer = DeviceScorer(tagger, "fp32", cuda_graphs=True)
    for track_counts in ([0, 0], [3], np.arange(300) % 9, [45, 2, 30], [0]):
        jets = make_random_jets(track_counts)
        np.testing.assert_allclose(scorer.score_jets(jets), Scorer(tagger, "fp32")(jets), atol=1e-5)
