"""Track geometry in the straight-line approximation near the primary vertex."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ectsearch.models.packing import Batch

# Defaults for data without track errors, in mm: typical of an LHC tracker at a pT of a few GeV.
NOMINAL_D0_ERROR, NOMINAL_Z0_ERROR = 0.03, 0.075
# The width in mm of a weak Gaussian prior on the flight distance. It keeps the fit of parallel tracks finite.
FLIGHT_PRIOR_WIDTH = 200.0
TIE_BREAK_DISTANCE = 1e-6


def wrap_angle(angle: Tensor) -> Tensor:
    """Wrap `angle` (radians, any shape) into [-π, π], with no rounding error for values already in that range."""
    return angle - 2 * math.pi * torch.round(angle / (2 * math.pi))


def add_in_quadrature(first: Tensor, second: Tensor) -> Tensor:
    """Return the elementwise square root of the sum of the squares of `first` and `second`."""
    return (first * first + second * second).sqrt()


def sinh(values: Tensor) -> Tensor:
    """Return the elementwise sinh of `values`, computed from `exp`, which is vectorised while `torch.sinh` is not."""
    exponential = values.exp()
    return 0.5 * (exponential - exponential.reciprocal())


def soft_log(values: Tensor) -> Tensor:
    """Return the elementwise `sign(values) * log(1 + |values|)`.

    Like asinh, it is linear near 0 and logarithmic in the tails, but it is several times cheaper.
    """
    return values.sign() * (values.abs() + 1).log()


@dataclass(frozen=True)
class Crossing:
    """The least-squares intersections of N pairs of lines.

    Attributes:
        flight_distance: [N] transverse distance from the primary vertex in mm, negative if the lines cross behind it.
        flight_significance: [N] `flight_distance` divided by its error.
        miss_significance: [N] residual separation of the lines in standard deviations, with a sign.

    No attribute changes if the two lines are swapped.
    """

    flight_distance: Tensor
    flight_significance: Tensor
    miss_significance: Tensor


def fit_crossing(offset: Tensor, slope: Tensor, z_offset: Tensor, z_slope: Tensor) -> Crossing:
    """Fit the flight distance that minimises the separation `offset + slope * flight_distance` of two lines.

    Args:
        offset: [N] transverse separation at the primary vertex, in standard deviations.
        slope: [N] change of the transverse separation, in standard deviations per mm of flight distance.
        z_offset: [N] longitudinal separation at the primary vertex, in standard deviations.
        z_slope: [N] change of the longitudinal separation, in standard deviations per mm of flight distance.
    """
    inverse_variance = slope * slope + z_slope * z_slope + FLIGHT_PRIOR_WIDTH**-2
    error = inverse_variance.rsqrt()
    significance = -(offset * slope + z_offset * z_slope) * error
    return Crossing(significance * error, significance, (offset * z_slope - z_offset * slope) * error)


class Geometry:
    """The track parameters of `batch`, and lazily computed quantities that several features use.

    Args:
        batch: The raw columns and their packing.
        track_errors: Whether to read the error columns. If false, the nominal errors are used.

    Attributes:
        pt: [T] transverse momentum in GeV.
        eta: [T] pseudorapidity.
        phi: [T] azimuth in radians.
        charge: [T] charge in units of e.
        d0: [T] transverse impact parameter in mm.
        z0: [T] longitudinal impact parameter in mm.
        d0_error: [T] standard deviation of `d0` in mm.
        z0_error: [T] standard deviation of `z0` in mm.
        has_errors: Whether the errors are measured rather than nominal.
    """

    def __init__(self, batch: Batch, track_errors: bool, has_ties: bool = False) -> None:
        self._has_ties = has_ties  # whether some items lack angles, and so have equal distances
        self.columns, self.packing = batch.columns, batch.packing
        self.pt, self.eta, self.phi, self.charge, self.d0, self.z0 = (
            batch.columns[f"track_{name}"] for name in ("pt", "eta", "phi", "charge", "d0", "z0")
        )
        self.has_errors = track_errors
        self.d0_error = batch.columns["track_d0_error"] if track_errors else torch.full_like(self.d0, NOMINAL_D0_ERROR)
        self.z0_error = batch.columns["track_z0_error"] if track_errors else torch.full_like(self.z0, NOMINAL_Z0_ERROR)

    def broadcast_jet_column(self, column: str) -> Tensor:
        """Return [T]: the value of the jet-level `column` for each track's jet."""
        return self.packing.to_tracks(self.columns[column])

    def subtract_pairwise(self, per_track: Tensor) -> Tensor:
        """Return [P]: the difference of `per_track` [T] in each pair. Its sign depends on the order of the pair."""
        return torch.sub(*self.packing.pair_ends(per_track))

    def add_pairwise(self, per_track: Tensor) -> Tensor:
        """Return [P]: the sum of `per_track` [T] in each pair."""
        return torch.add(*self.packing.pair_ends(per_track))

    def multiply_pairwise(self, per_track: Tensor) -> Tensor:
        """Return [P]: the product of `per_track` [T] in each pair."""
        return torch.mul(*self.packing.pair_ends(per_track))

    @cached_property
    def cot_theta(self) -> Tensor:
        """[T] cotangent of the polar angle."""
        return sinh(self.eta)

    @cached_property
    def impact_significance(self) -> Tensor:
        """[T] quadrature sum of the d0 and z0 significances, in standard deviations."""
        return add_in_quadrature(self.d0 / self.d0_error, self.z0 / self.z0_error)

    @cached_property
    def pair_delta_eta(self) -> Tensor:
        """[P] Δη."""
        return self.subtract_pairwise(self.eta)

    @cached_property
    def pair_delta_phi(self) -> Tensor:
        """[P] Δφ in radians, in [-π, π]."""
        return wrap_angle(self.subtract_pairwise(self.phi))

    @cached_property
    def pair_delta_r(self) -> Tensor:
        """[P] ΔR, the quadrature sum of Δη and Δφ."""
        return add_in_quadrature(self.pair_delta_eta, self.pair_delta_phi)

    @cached_property
    def pair_chord_length(self) -> Tensor:
        """[P] `2 sin(Δφ / 2)`: the signed distance between the transverse unit vectors of the two tracks."""
        return 2 * (0.5 * self.pair_delta_phi).sin()

    @cached_property
    def pair_mass_squared(self) -> Tensor:
        """[P] squared invariant mass of two massless tracks in GeV², without cancellation error at small angles."""
        return self.multiply_pairwise(self.pt) * (
            (2 * (0.5 * self.pair_delta_eta).sinh()).square() + self.pair_chord_length.square()
        )

    @cached_property
    def crossing(self) -> Crossing:
        """The intersection of the two tracks of each pair, [P] per attribute."""
        inverse_d0_error = self.add_pairwise(self.d0_error.square()).rsqrt()
        inverse_z0_error = self.add_pairwise(self.z0_error.square()).rsqrt()
        return fit_crossing(
            -self.subtract_pairwise(self.d0) * inverse_d0_error,
            self.pair_chord_length * inverse_d0_error,
            self.subtract_pairwise(self.z0) * inverse_z0_error,
            self.subtract_pairwise(self.cot_theta) * inverse_z0_error,
        )

    def angular_distances(self) -> Tensor:
        """Return [R, L, L]: ΔR between the tracks of each jet. Pass this method to `Packing.edges`."""
        distances = self.packing.square(self.pair_delta_r[:, None])[:, 0]
        # `topk` resolves ties differently in each batch and runtime, so prefer the earlier item of a jet.
        return distances + TIE_BREAK_DISTANCE * torch.ones_like(distances).cumsum(2) if self._has_ties else distances
