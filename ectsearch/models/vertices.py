"""Secondary vertex finding from track parameters: connected components of displaced tracks that intersect."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ectsearch.models.geometry import Geometry

# The criteria for linking two tracks. Significances are in standard deviations.
MIN_IMPACT_SIGNIFICANCE = 3.0
MIN_FLIGHT_SIGNIFICANCE = 2.0
MAX_MISS_SIGNIFICANCE = 3.0
MAX_PAIR_MASS = 5.5  # GeV: the upper limit for the decay products of a b hadron
# Squaring the adjacency matrix 3 times connects tracks that are up to 2³ links apart.
SQUARING_COUNT = 3


@dataclass(frozen=True)
class FoundVertices:
    """The secondary vertices of a batch.

    Attributes:
        same_vertex_mask: [R, L, L] 1 where two tracks belong to the same vertex, and 0 elsewhere.
        track_count: [T, 1] the number of tracks in each track's vertex, or 0 if it belongs to none.
        flight_distance: [T, 1] the distance of that vertex from the primary vertex, in mm.
    """

    same_vertex_mask: Tensor
    track_count: Tensor
    flight_distance: Tensor


class VertexFinder(nn.Module):
    """A secondary vertex finder without parameters, which runs inside the model and its ONNX graph."""

    def find_vertices(self, geometry: Geometry) -> FoundVertices:
        """Group the tracks of each jet in `geometry` into secondary vertices."""
        packing, crossing = geometry.packing, geometry.crossing
        is_linked = (
            (torch.minimum(*packing.pair_ends(geometry.impact_significance)) > MIN_IMPACT_SIGNIFICANCE)
            & (crossing.flight_significance > MIN_FLIGHT_SIGNIFICANCE)
            & (crossing.miss_significance.abs() < MAX_MISS_SIGNIFICANCE)
            & (geometry.pair_mass_squared < MAX_PAIR_MASS**2)
        ).to(crossing.flight_distance.dtype)
        # Convert the transverse flight distance to three dimensions with the pair's mean polar angle.
        distance = crossing.flight_distance * (1 + (0.5 * geometry.add_pairwise(geometry.cot_theta)).square()).sqrt()
        weight = is_linked * crossing.flight_significance.square()
        matrices = packing.square(torch.stack([is_linked, weight, weight * distance], dim=1))
        same_vertex_mask = matrices[:, 0]
        for _ in range(SQUARING_COUNT):
            same_vertex_mask = (same_vertex_mask + same_vertex_mask @ same_vertex_mask).clamp(max=1)
        # [T, 2]: the sums of `weight` and of `weight * distance` over the links of each track's vertex.
        sums = packing.from_rows(same_vertex_mask @ matrices[:, 1:].sum(-1).transpose(1, 2))
        track_count = packing.from_rows(same_vertex_mask.sum(-1, keepdim=True))
        return FoundVertices(same_vertex_mask, track_count, sums[:, 1:] / sums[:, :1].clamp(min=1))

    def forward(self, geometry: Geometry) -> Tensor:
        """Return [B, 3] for `geometry`: vertex count, maximum flight distance in mm, maximum tracks per vertex."""
        packing, vertices = geometry.packing, self.find_vertices(geometry)
        vertex_count = packing.jet_sum(vertices.track_count.clamp(max=1) / vertices.track_count.clamp(min=1)).round()
        floor = torch.zeros_like(vertex_count).repeat(1, 2)
        maxima = packing.jet_max(torch.cat([vertices.flight_distance, vertices.track_count], 1), floor)
        return torch.cat([vertex_count, maxima], dim=1)
