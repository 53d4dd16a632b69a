"""The feature sets: named functions of the measured quantities, before normalisation."""

import torch
from torch import Tensor

from ectsearch.models.geometry import Geometry, add_in_quadrature, fit_crossing, sinh, soft_log, wrap_angle

Features = dict[str, Tensor]

IMPACT_SCALE = 0.03  # mm: smaller impact parameters are dominated by the resolution
FLIGHT_SCALE = 0.3  # mm
ANGLE_SCALE = 0.02  # radians: the approximate resolution of the jet axis as an estimate of the hadron's direction
LOG_EPSILON = 1e-8

_ANGLES, _IMPACT, _ERRORS = {"eta", "phi"}, {"d0", "z0"}, {"d0_error", "z0_error"}
# The quantities that a collection must have for each standard track or pair feature. Angles include the jet's.
TRACK_FEATURE_QUANTITIES = {
    "log_pt": {"pt"},
    "log_pt_fraction": {"pt"},
    "eta": {"eta"},
    "delta_eta": {"eta"},
    "delta_phi": {"phi"},
    "delta_r": _ANGLES,
    "relative_pt": {"pt", *_ANGLES},
    "charge": {"charge"},
    "d0": {"d0"},
    "z0": {"z0"},
    "ip3d": _IMPACT,
    "axis_flight_distance": _IMPACT | _ANGLES,
    "axis_flight_significance": _IMPACT | _ANGLES,
    "axis_miss_significance": _IMPACT | _ANGLES,
    "signed_d0": {"d0", "phi"},
    "signed_z0": {"z0", "eta"},
    "d0_significance": {"d0", *_ERRORS},
    "z0_significance": {"z0", *_ERRORS},
    "ip3d_significance": _IMPACT | _ERRORS,
    "log_d0_error": _ERRORS,
    "log_z0_error": _ERRORS,
}
PAIR_FEATURE_QUANTITIES = {
    "flight_distance": _IMPACT | _ANGLES,
    "flight_significance": _IMPACT | _ANGLES,
    "miss_significance": _IMPACT | _ANGLES,
    "mass": {"pt", *_ANGLES},
    "delta_r": _ANGLES,
    "ip3d": {"pt", *_IMPACT},
    "min_impact_significance": _IMPACT,
    "charge_product": {"charge"},
}


def _clamped_log(values: Tensor) -> Tensor:
    return values.clamp(min=1e-3).log()


def compute_paper_track_features(geometry: Geometry) -> Features:
    """Return the paper's track features of `geometry`, [T] each: log(pT / GeV), impact parameters in mm, significances.

    The significances are omitted if `geometry` has no measured errors.
    """
    ip3d = add_in_quadrature(geometry.d0, geometry.z0)
    features = {"log_pt": _clamped_log(geometry.pt), "d0": geometry.d0, "z0": geometry.z0, "ip3d": ip3d}
    if geometry.has_errors:
        features |= {
            "d0_significance": geometry.d0 / geometry.d0_error,
            "z0_significance": geometry.z0 / geometry.z0_error,
            "ip3d_significance": ip3d / add_in_quadrature(geometry.d0_error, geometry.z0_error),
        }
    return features


def compute_paper_jet_features(geometry: Geometry) -> Features:
    """Return the paper's jet features of `geometry`, [B] each, from pT and mass in GeV and φ in radians."""
    columns = geometry.columns
    return {
        "log_pt": _clamped_log(columns["jet_pt"]),
        "eta": columns["jet_eta"],
        "phi": wrap_angle(columns["jet_phi"]),
        "log_mass": (1 + columns["jet_mass"].clamp(min=0)).log(),
        "track_count": geometry.packing.counts,
    }


def compute_rich_track_features(geometry: Geometry) -> Features:
    """Return the dimensionless `rich` track features of `geometry`, [T] each, relative to the jet axis.

    Tails are compressed logarithmically, so that a 0.1 mm displacement stays resolved next to a 10 mm one.
    """
    jet_eta = geometry.broadcast_jet_column("jet_eta")
    delta_eta = geometry.eta - jet_eta
    delta_phi = wrap_angle(geometry.phi - geometry.broadcast_jet_column("jet_phi"))
    delta_r = add_in_quadrature(delta_eta, delta_phi)
    z0_sin_theta = geometry.z0 * (1 + geometry.cot_theta.square()).rsqrt()
    # Lifetime signs: a signed impact parameter is positive if the track crosses the jet axis in front of the primary
    # vertex. tanh smooths the signs, because the axis has a finite resolution.
    d0_sign, z0_sign = (delta_phi / ANGLE_SCALE).tanh(), (-delta_eta / ANGLE_SCALE).tanh()
    d0_significance, z0_significance = geometry.d0 / geometry.d0_error, geometry.z0 / geometry.z0_error
    axis_crossing = fit_crossing(
        -d0_significance,
        delta_phi.sin() / geometry.d0_error,
        z0_significance,
        (geometry.cot_theta - sinh(jet_eta)) / geometry.z0_error,
    )
    log_pt = _clamped_log(geometry.pt)
    features = {
        "log_pt": log_pt,
        "log_pt_fraction": log_pt - _clamped_log(geometry.broadcast_jet_column("jet_pt")),
        "delta_eta": soft_log(delta_eta / ANGLE_SCALE),
        "delta_phi": soft_log(delta_phi / ANGLE_SCALE),
        "delta_r": (delta_r + ANGLE_SCALE).log(),
        "relative_pt": (geometry.pt * delta_r + 0.1).log(),
        "eta": geometry.eta,
        "charge": geometry.charge,
        "d0": soft_log(geometry.d0 / IMPACT_SCALE),
        "z0": soft_log(z0_sin_theta / IMPACT_SCALE),
        "ip3d": soft_log(add_in_quadrature(geometry.d0, z0_sin_theta) / IMPACT_SCALE),
        "axis_flight_distance": soft_log(axis_crossing.flight_distance / FLIGHT_SCALE),
        "axis_flight_significance": soft_log(axis_crossing.flight_significance),
        "axis_miss_significance": soft_log(axis_crossing.miss_significance.abs()),
        # Without measured errors, these two are the impact parameters in units of the nominal resolution.
        "signed_d0": soft_log(d0_significance) * d0_sign,
        "signed_z0": soft_log(z0_significance) * z0_sign,
    }
    if geometry.has_errors:
        features |= {
            "d0_significance": soft_log(d0_significance),
            "z0_significance": soft_log(z0_significance),
            "ip3d_significance": soft_log(geometry.impact_significance),
            "log_d0_error": geometry.d0_error.log(),
            "log_z0_error": geometry.z0_error.log(),
        }
    return features


def compute_rich_jet_features(geometry: Geometry) -> Features:
    """Return the `rich` jet features of `geometry`, [B] each: the paper's features with |η| and without φ.

    Omitting φ makes the scores invariant under rotations about the beam axis.
    """
    features = compute_paper_jet_features(geometry)
    del features["phi"]
    return features | {"eta": features["eta"].abs()}


def compute_crossing_features(geometry: Geometry) -> Features:
    """Return the vertex features of each track pair in `geometry`, [P] each, dimensionless and of order 1."""
    crossing = geometry.crossing
    pair_pt = geometry.add_pairwise(geometry.pt)
    # The impact parameter of the summed momentum, in mm. It is small if the pair points back to the primary vertex.
    weighted_d0 = geometry.add_pairwise(geometry.pt * geometry.d0)
    weighted_z0 = geometry.add_pairwise(geometry.pt * geometry.z0)
    pair_ip3d = add_in_quadrature(weighted_d0, weighted_z0) / pair_pt
    return {
        "flight_distance": 0.5 * soft_log(crossing.flight_distance / FLIGHT_SCALE),
        "flight_significance": soft_log(crossing.flight_significance),
        "miss_significance": soft_log(crossing.miss_significance.abs()),
        "mass": (geometry.pair_mass_squared + 0.08).log() * 0.5,
        "delta_r": (geometry.pair_delta_r + ANGLE_SCALE).log() + 2,
        "ip3d": 0.5 * soft_log(pair_ip3d / IMPACT_SCALE),
        "min_impact_significance": soft_log(torch.minimum(*geometry.packing.pair_ends(geometry.impact_significance))),
        "charge_product": geometry.multiply_pairwise(geometry.charge),
    }


def compute_splitting_features(geometry: Geometry) -> Features:
    """Return ParT's four pair features of `geometry`, [P] each: the logarithms of kT / GeV, z, ΔR and m² / GeV²."""
    min_pt = torch.minimum(*geometry.packing.pair_ends(geometry.pt))
    features = {
        "kt": min_pt * geometry.pair_delta_r,
        "z": min_pt / geometry.add_pairwise(geometry.pt),
        "delta_r": geometry.pair_delta_r,
        "mass_squared": geometry.pair_mass_squared,
    }
    return {f"log_{name}": values.clamp(min=LOG_EPSILON).log() for name, values in features.items()}
