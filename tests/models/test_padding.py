"""Padding a host batch to a repeating shape does not change any result."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ectsearch.evaluation.scoring import Scorer
from ectsearch.models.indices import assign_row_slots
from ectsearch.models.normalised import NormedLinear
from ectsearch.models.packed import HostBatch
from tests.helpers.models import MODEL_VARIANTS, build_small_tagger, make_random_jets

parametrize_variants = pytest.mark.parametrize("model_settings", MODEL_VARIANTS.values(), ids=MODEL_VARIANTS)


def pad_to_grid(batch):
    return batch.pad_to(batch.shape.round_up()).to("cpu")


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 24), min_size=1, max_size=200))
@pytest.mark.slow
def test_row_slots_are_unique_and_no_jet_spans_two_rows(track_counts):
    first_slots, row_count = assign_row_slots(np.array(track_counts), 24)
    slots = [
        slot
        for first_slot, count in zip(first_slots, track_counts, strict=True)
        for slot in range(first_slot, first_slot + count)
    ]
    assert len(set(slots)) == sum(track_counts)
    assert max(slots, default=0) < row_count * 24
    assert all(first_slot % 24 + count <= 24 for first_slot, count in zip(first_slots, track_counts, strict=True))


@parametrize_variants
@pytest.mark.parametrize("track_counts", [[0, 1, 5, 4, 3], [7, 0, 30, 1, 4, 16]], ids=["fully-connected", "k-nearest"])
@pytest.mark.slow
def test_padding_does_not_change_outputs_gradients_or_statistics(model_settings, track_counts):
    unpadded_tagger = build_small_tagger(**model_settings).double().train()
    padded_tagger = copy.deepcopy(unpadded_tagger)
    batch = HostBatch.from_jets(make_random_jets(track_counts, dtype=np.float64), unpadded_tagger.config)
    expected = unpadded_tagger(batch.to("cpu"))
    actual = padded_tagger(pad_to_grid(batch))[: len(track_counts)]
    torch.testing.assert_close(actual, expected)
    expected.square().sum().backward()
    actual.square().sum().backward()
    torch.testing.assert_close(
        [parameter.grad for parameter in padded_tagger.parameters()],
        [parameter.grad for parameter in unpadded_tagger.parameters()],
    )
    torch.testing.assert_close(padded_tagger.state_dict(), unpadded_tagger.state_dict())


def test_rounding_gives_few_shapes_and_at_most_10_percent_padding():
    config, rng = build_small_tagger().config, np.random.default_rng(0)
    shapes = [HostBatch.from_jets(make_random_jets(rng.integers(2, 12, 256)), config).shape for _ in range(50)]
    for name in ("track_count", "edge_count", "pair_count", "row_count"):
        sizes = [(getattr(shape, name), getattr(shape.round_up(), name)) for shape in shapes]
        assert len({rounded for _, rounded in sizes}) <= 8
        assert all(size <= rounded <= 1.1 * size for size, rounded in sizes)


@pytest.mark.slow
@parametrize_variants
@settings(derandomize=True, deadline=None, max_examples=8)
@given(st.lists(st.integers(0, 45), min_size=1, max_size=12))
def test_scorer_with_padding_and_fused_layers_matches_forward(model_settings, track_counts):
    tagger, jets = build_small_tagger(**model_settings).eval(), make_random_jets(track_counts)
    expected = tagger(HostBatch.from_jets(jets, tagger.config).to("cpu"))[: len(track_counts)].softmax(1).detach()
    np.testing.assert_allclose(Scorer(tagger, "fp32")(jets), expected, atol=1e-5)


def test_padding_does_not_overflow_with_large_weights():
    tagger = build_small_tagger(model="particlenet", depth=4).train()
    for layer in tagger.modules():
        if isinstance(layer, NormedLinear):
            layer.linear.weight.data *= 1e5
    tagger(pad_to_grid(HostBatch.from_jets(make_random_jets([7, 3, 9]), tagger.config)))[:3].sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in tagger.parameters())
