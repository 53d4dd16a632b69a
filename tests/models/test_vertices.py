"""The vertex finder on constructed jets and on the bundled sample."""

import numpy as np
import pytest

from ectsearch.data.dataset import DataSet
from ectsearch.models.vertices import VertexFinder
from ectsearch.training.augment import mirror_jets
from support.vertex_matching import build_geometry, count_vertices
from tests.helpers.models import make_random_jets, wrap_angle


def compute_vertex_features(jets):
    return VertexFinder()(build_geometry(jets)).numpy()


def make_jet_with_vertices(jet_phi):
    """Return a jet with 2 prompt tracks, 3 from a vertex at 5 mm on its axis, and 2 from one at 20 mm off its axis."""
    jets = make_random_jets([7])
    phi = jet_phi + np.array([0.05, -0.02, 0.1, -0.08, 0.03, 0.35, 0.2])
    eta = np.array([0.1, -0.1, 0.07, 0.02, -0.1, -0.2, 0.15])
    flight_distance, flight_phi = np.array([0, 0, 5, 5, 5, 20, 20]), jet_phi + np.array([0, 0, 0, 0, 0, 0.28, 0.28])
    columns = {
        "pt": np.full(7, 3.0),
        "eta": eta,
        "phi": wrap_angle(phi),
        "d0": flight_distance * np.sin(phi - flight_phi),
        "z0": -flight_distance * np.cos(phi - flight_phi) * np.sinh(eta),
        "d0_error": np.full(7, 0.01),
        "z0_error": np.full(7, 0.02),
    }
    jets.track.update({f"track_{name}": values.astype(np.float32) for name, values in columns.items()})
    return jets


@pytest.mark.parametrize("jet_phi", [0.0, 1.3, 3.1])
def test_finder_recovers_generated_vertices(jet_phi):
    np.testing.assert_allclose(compute_vertex_features(make_jet_with_vertices(jet_phi)), [[2, 20, 3]], rtol=0.01)


def test_tracks_crossing_behind_primary_vertex_form_no_vertex():
    jets = make_jet_with_vertices(0.0)
    for name in ("track_d0", "track_z0"):
        jets.track[name] *= -1
    assert not compute_vertex_features(jets).any()


def test_vertex_features_are_invariant_to_mirroring():
    jets = DataSet.open().read_sample("valid", 300)
    mirrored_jets = mirror_jets(jets, np.random.default_rng(0))
    assert 0.3 < (mirrored_jets.jet["jet_eta"] != jets.jet["jet_eta"]).mean() < 0.7
    np.testing.assert_allclose(compute_vertex_features(mirrored_jets), compute_vertex_features(jets), rtol=1e-4)


def test_efficiency_and_fake_rate_on_bundled_sample():
    jets = DataSet.open().read_sample("valid", 3000)
    findable_count, matched_count, found_count, fake_count = count_vertices(jets).sum(0)
    assert matched_count / findable_count > 0.48
    assert fake_count / found_count < 0.15
