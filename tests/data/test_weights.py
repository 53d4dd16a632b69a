"""Training weights that equalise the flavours' kinematic spectra."""

import numpy as np
import pytest

from ectsearch.data.dataset import DataSet
from ectsearch.data.jets import Jets
from ectsearch.data.schema import JET_WEIGHT, LABEL
from ectsearch.data.weights import WEIGHT_RANGE, Spectra, compute_spectrum_weights, get_mean_jet_weight


def generate_jets(jet_count, pt_scales=(80, 50, 30), eta_widths=(0.9, 1.1, 1.4), seed=0):
    generator = np.random.default_rng(seed)
    flavour = generator.choice(3, jet_count, p=[0.3, 0.1, 0.6]).astype(np.int8)
    pt = 20 + generator.exponential(np.array(pt_scales)[flavour])
    eta = generator.normal(0, np.array(eta_widths)[flavour])
    jet = {"jet_pt": pt.astype(np.float32), "jet_eta": eta.astype(np.float32), LABEL: flavour}
    return Jets(np.zeros(jet_count, int), jet, {})


def build_spectra(jets):
    spectra = Spectra()
    spectra.add_jets(jets)
    return spectra.to_manifest()


def compute_kolmogorov_distance(jets, weights, name, flavours):
    """Return the Kolmogorov distance between two `flavours` in the weighted distribution of the column `name`."""
    order = np.argsort(np.abs(jets.jet[name]))
    first, second = (np.cumsum((weights * (jets.jet[LABEL] == code))[order], dtype=float) for code in flavours)
    return np.abs(first / first[-1] - second / second[-1]).max()


@pytest.mark.parametrize("name", ["jet_pt", "jet_eta"])
def test_weights_equalise_spectra_of_independent_sample(name):
    jets = generate_jets(200_000, seed=1)
    weights = compute_spectrum_weights(build_spectra(generate_jets(200_000)), jets, [0, 1, 2])
    assert compute_kolmogorov_distance(jets, np.ones(len(jets)), name, (0, 2)) > 0.2
    assert compute_kolmogorov_distance(jets, weights, name, (0, 2)) < 0.025
    assert compute_kolmogorov_distance(jets, weights, name, (0, 1)) < 0.025


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_weights_equalise_weighted_spectra(scale):
    jets = generate_jets(50_000, pt_scales=(50, 50, 50), eta_widths=(1, 1, 1))
    jet_weights = np.where(jets.jet[LABEL] == 0, jets.jet["jet_pt"] / 20, 1).astype(np.float64)
    jets.jet[JET_WEIGHT] = scale * jet_weights
    spectra = build_spectra(jets)
    weights = jet_weights * compute_spectrum_weights(spectra, jets, [0, 1, 2])
    assert compute_kolmogorov_distance(jets, jet_weights, "jet_pt", (0, 2)) > 0.2
    assert compute_kolmogorov_distance(jets, weights, "jet_pt", (0, 2)) < 0.04
    expected_totals = np.bincount(jets.jet[LABEL], jet_weights)
    np.testing.assert_allclose(np.bincount(jets.jet[LABEL], weights), expected_totals, rtol=1e-3)
    assert get_mean_jet_weight(spectra, [1, 2]) / scale == pytest.approx(1)


@pytest.mark.parametrize("jet_count", [5, 500, 50_000])
@pytest.mark.parametrize("pt_scales", [(80, 50, 30), (2000, 50, 2)])
def test_weights_are_bounded_and_preserve_flavour_totals(jet_count, pt_scales):
    jets = generate_jets(jet_count, pt_scales)
    weights = compute_spectrum_weights(build_spectra(jets), jets, [0, 1, 2])
    assert weights.dtype == np.float32
    assert np.float32(WEIGHT_RANGE[0]) <= weights.min() <= weights.max() <= WEIGHT_RANGE[1]
    np.testing.assert_allclose(np.bincount(jets.jet[LABEL], weights), np.bincount(jets.jet[LABEL]), rtol=1e-3)


@pytest.mark.parametrize("jet_count", [100, 3000, 100_000])
def test_equal_spectra_give_unit_weights(jet_count):
    jets = generate_jets(jet_count, (50, 50, 50), (1, 1, 1))
    np.testing.assert_allclose(compute_spectrum_weights(build_spectra(jets), jets, [0, 1, 2]), 1, rtol=1e-6)


def test_flavours_outside_task_do_not_affect_weights():
    jets = generate_jets(20_000, (50, 50, 10), (1, 1, 2))
    np.testing.assert_allclose(compute_spectrum_weights(build_spectra(jets), jets, [0, 1]), 1, rtol=1e-6)


def test_jets_outside_training_range_get_weights():
    weights = compute_spectrum_weights(DataSet.open().spectra, generate_jets(100, (1e5, 1e5, 1e5), (5, 5, 5)), [0, 2])
    np.testing.assert_allclose(weights, 1, atol=0.2)
