"""Invariances of the models, and degenerate batches."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ectsearch.data.jets import Jets
from tests.helpers.models import (
    MODEL_VARIANTS,
    RICH_SETTINGS,
    build_small_tagger,
    compute_logits,
    make_random_jets,
    wrap_angle,
)

TRACK_COUNTS = [0, 1, 4, 60, 5, 9, 2, 17]
parametrize_variants = pytest.mark.parametrize("settings", MODEL_VARIANTS.values(), ids=MODEL_VARIANTS)


def assert_close_logits(actual, expected):
    assert actual.isfinite().all()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@parametrize_variants
@pytest.mark.slow
def test_logits_are_invariant_to_track_order(settings):
    tagger, jets = build_small_tagger(**settings, max_tracks=60), make_random_jets(TRACK_COUNTS)
    jet_of_track = np.repeat(np.arange(len(jets)), jets.track_counts)
    order = np.lexsort((np.random.default_rng(0).random(len(jet_of_track)), jet_of_track))
    shuffled = replace(jets, track={name: values[order] for name, values in jets.track.items()})
    assert_close_logits(compute_logits(tagger, shuffled), compute_logits(tagger, jets))


@parametrize_variants
def test_logits_are_independent_of_other_jets_in_batch(settings):
    tagger, jets = build_small_tagger(**settings), make_random_jets(TRACK_COUNTS)
    assert_close_logits(
        torch.cat([compute_logits(tagger, single_jet) for single_jet in jets.iter_batches(1)]),
        compute_logits(tagger, jets),
    )


@parametrize_variants
def test_outlier_track_does_not_affect_other_jets_in_its_row(settings):
    tagger, jets = build_small_tagger(**settings), make_random_jets([3, 4, 5])
    expected = compute_logits(tagger, jets)
    jets.track["track_d0"][0] = 1e12
    assert_close_logits(compute_logits(tagger, jets)[1:], expected[1:])


def test_tracks_beyond_max_tracks_are_ignored():
    tagger, jets = build_small_tagger(), make_random_jets([60])
    truncated = Jets(np.array([40]), jets.jet, {name: values[:40] for name, values in jets.track.items()})
    assert_close_logits(compute_logits(tagger, truncated), compute_logits(tagger, jets))


@pytest.mark.parametrize("model", ["ect", "particlenet", "part"])
def test_rich_features_are_invariant_to_rotation_about_beam_axis(model):
    tagger, jets = build_small_tagger(model=model, **RICH_SETTINGS), make_random_jets(TRACK_COUNTS)
    rotated = replace(
        jets,
        jet=jets.jet | {"jet_phi": wrap_angle(jets.jet["jet_phi"] + 1.7)},
        track=jets.track | {"track_phi": wrap_angle(jets.track["track_phi"] + 1.7)},
    )
    assert_close_logits(compute_logits(tagger, rotated), compute_logits(tagger, jets))


@pytest.mark.slow
@parametrize_variants
@pytest.mark.parametrize("track_counts", [[0, 0], [1], [1, 1, 0]])
def test_gradients_are_finite_for_batch_without_edges(settings, track_counts):
    tagger = build_small_tagger(**settings).train()
    compute_logits(tagger, make_random_jets(track_counts)).square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in tagger.parameters())


def test_feature_that_was_constant_in_training_does_not_affect_logits():
    tagger, jets = build_small_tagger(), make_random_jets(TRACK_COUNTS)
    massless = replace(jets, jet=jets.jet | {"jet_mass": np.zeros(len(jets), np.float32)})
    tagger.features.fit(massless)
    assert_close_logits(compute_logits(tagger, jets), compute_logits(tagger, massless))
