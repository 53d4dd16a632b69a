"""Matches the vertex finder's output to generator truth.

A true vertex is findable if it is a secondary vertex with at least two of the jet's tracks. It is matched if two of
those tracks belong to the same found vertex. A found vertex is fake if no two of its tracks come from the same true
secondary vertex.
"""

import torch

from ectsearch.data.schema import ERROR_COLUMNS, TRUTH_TRACK_VERTEX
from ectsearch.models.config import ModelConfig
from ectsearch.models.geometry import Geometry
from ectsearch.models.packed import HostBatch
from ectsearch.models.vertices import VertexFinder


def build_geometry(jets):
    """Pack `jets` and return their geometry, with measured track errors if they have those columns."""
    return Geometry(HostBatch.from_jets(jets, ModelConfig()).to("cpu"), ERROR_COLUMNS[0] in jets.track)


def count_vertices(jets):
    """Return [len(jets), 4]: the numbers of findable, matched, found and fake vertices in each of `jets`."""
    geometry = build_geometry(jets)
    packing = geometry.packing
    found_mask = VertexFinder().find_vertices(geometry).same_vertex_mask
    first_vertex, second_vertex = packing.pair_ends(geometry.columns[TRUTH_TRACK_VERTEX])
    true_mask = packing.square(((first_vertex == second_vertex) & (first_vertex > 0)).float()[:, None])[:, 0]
    is_track_matched = (true_mask * found_mask).sum(2, keepdim=True) > 1

    def compute_track_weights(same_vertex_mask):
        """Return two weights [R, L, 1] that sum to the number of all vertices and of those with a matched track."""
        track_counts = same_vertex_mask.sum(2, keepdim=True)
        weights = (track_counts > 1) / track_counts.clamp(min=1)
        return weights, weights * (same_vertex_mask @ is_track_matched.float() > 0)

    findable, matched = compute_track_weights(true_mask)
    found, genuine = compute_track_weights(found_mask)
    per_track = packing.from_rows(torch.cat([findable, matched, found, found - genuine], dim=2))
    return packing.jet_sum(per_track).round().numpy()
