"""Custom networks: one that can be exported, and three that cannot."""

import torch
from torch import nn

from ectsearch.models.network import Encoding, Network


class DeepSet(Network):
    def __init__(self, config, sizes):
        super().__init__(config, sizes)
        self.embed = nn.Linear(sizes.tracks + sizes.jets, config.width)

    def pool_tracks(self, tracks, packing):
        return packing.jet_max(tracks, packing.jet_mean(tracks))

    def forward(self, inputs):
        tracks = self.embed(torch.cat([inputs.tracks, inputs.packing.to_tracks(inputs.jets)], dim=1)).asinh()
        return Encoding(self.pool_tracks(tracks, inputs.packing), tracks)


class PythonBranchNetwork(DeepSet):
    def pool_tracks(self, tracks, packing):
        return packing.jet_mean(tracks) * (1 if len(tracks) > 10 else -1)


class ConstantTrackCountNetwork(DeepSet):
    def pool_tracks(self, tracks, packing):
        return packing.jet_mean(tracks + torch.zeros(len(tracks), 1))


class UnsupportedOperatorNetwork(DeepSet):
    def pool_tracks(self, tracks, packing):
        return packing.jet_mean(tracks.abs().add(1).digamma())
