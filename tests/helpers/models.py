"""Random jets with given track counts, and small models with perturbed parameters."""

import numpy as np
import torch

from ectsearch.data.jets import Jets
from ectsearch.models.config import ModelConfig
from ectsearch.models.packed import HostBatch
from ectsearch.models.tagger import Tagger

RICH_SETTINGS = {"features": "rich", "crossings": True}
MODEL_VARIANTS = {
    "ect": {},
    "ect-distance": {"attention_bias": "distance"},
    "ect-rich": RICH_SETTINGS,
    "particlenet": {"model": "particlenet", "depth": 3},
    "particlenet-rich": {"model": "particlenet", **RICH_SETTINGS},
    "part": {"model": "part"},
    "part-rich": {"model": "part", **RICH_SETTINGS},
}


def wrap_angle(phi):
    return (phi + np.pi) % (2 * np.pi) - np.pi


def make_random_jets(track_counts, seed=0, dtype=np.float32):
    """Return unlabelled jets with `track_counts` tracks each. Some are near φ = ±π, so that their tracks wrap."""
    rng, track_counts = np.random.default_rng(seed), np.asarray(track_counts, np.int64)
    jet_count, track_count = len(track_counts), track_counts.sum()
    jet_of_track = np.repeat(np.arange(jet_count), track_counts)
    eta, phi = rng.uniform(-2, 2, jet_count), rng.choice([-3.1, 0.3, 3.13], jet_count)
    pt = 1 + rng.exponential(5, track_count)
    jet_columns = {
        "jet_pt": rng.uniform(20, 200, jet_count),
        "jet_eta": eta,
        "jet_phi": phi,
        "jet_mass": rng.uniform(0, 20, jet_count),
    }
    track_columns = {
        "track_pt": pt[np.lexsort((-pt, jet_of_track))],
        "track_eta": eta[jet_of_track] + rng.normal(0, 0.1, track_count),
        "track_phi": wrap_angle(phi[jet_of_track] + rng.normal(0, 0.1, track_count)),
        "track_charge": rng.choice([-1, 1], track_count),
        "track_d0": rng.normal(0, 0.2, track_count),
        "track_z0": rng.normal(0, 0.3, track_count),
        "track_d0_error": rng.uniform(0.01, 0.08, track_count),
        "track_z0_error": rng.uniform(0.04, 0.14, track_count),
    }
    return Jets(
        track_counts,
        {name: values.astype(dtype) for name, values in jet_columns.items()},
        {name: values.astype(dtype) for name, values in track_columns.items()},
    )


def perturb_parameters(module):
    """Add noise to the 1-D parameters and buffers of `module`, whose initial values of 0 or 1 would hide errors."""
    torch.manual_seed(1)
    with torch.no_grad():
        for name, values in module.state_dict().items():
            if values.ndim == 1 and "scaler" not in name:
                values.add_(0.2 * torch.rand_like(values))
    return module


def build_small_tagger(**settings):
    """Return a seeded, fitted and perturbed tagger in eval mode. `settings` override its `ModelConfig`."""
    torch.manual_seed(0)
    tagger = Tagger(ModelConfig(**{"width": 16, "heads": 2, "depth": 2, "k": 4, "jet_dropout": 0.0} | settings))
    tagger.features.fit(make_random_jets(np.arange(64) % 12))
    return perturb_parameters(tagger).eval()


def compute_logits(tagger, jets):
    """Return the logits [len(jets), classes] of `tagger` for `jets`."""
    return tagger(HostBatch.from_jets(jets, tagger.config).to("cpu"))[: len(jets)]
