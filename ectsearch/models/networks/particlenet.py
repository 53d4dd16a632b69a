"""ParticleNet (Qu and Gouskos, arXiv:1902.08570): neighbours in (η, φ) first, then in the learned features."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from ectsearch.models.config import ModelConfig
from ectsearch.models.inputs import Inputs, InputSizes
from ectsearch.models.layers.edge_conv import EdgeConv
from ectsearch.models.layers.precision import disable_autocast, disable_autocast_in_eval
from ectsearch.models.network import Encoding, Network
from ectsearch.models.normalised import BatchNorm
from ectsearch.models.packing import Packing


def _compute_feature_distances(tracks: Tensor, packing: Packing) -> Tensor:
    """Return [R, L, L]: squared distances between `tracks` [T, C], minus a constant per target that ranking ignores."""
    with disable_autocast(tracks):
        rows = packing.to_rows(tracks.detach().to(torch.promote_types(tracks.dtype, torch.float32)))
        return rows.square().sum(2)[:, None] - 2 * rows @ rows.transpose(1, 2)


class ParticleNet(Network):
    """`depth` EdgeConv blocks, each on a new k-nearest-neighbour graph, followed by mean pooling and a linear layer.

    The blocks have `width // 2`, `width` and then `2 * width` channels. The encodings are [B, 2 * width] per jet, and
    [T, channels of the last block] per track.
    """

    def __init__(self, config: ModelConfig, sizes: InputSizes) -> None:
        super().__init__(config, sizes)
        widths = [config.width * 2 ** min(index, 2) // 2 for index in range(config.depth)]
        self.track_width, self.jet_width = widths[-1], 2 * config.width
        self.norm = BatchNorm(sizes.tracks)
        channel_pairs = pairwise([sizes.tracks, *widths])
        self.edge_convs = nn.ModuleList(EdgeConv(*channels, sizes.pairs) for channels in channel_pairs)
        self.jet_head = nn.Sequential(nn.Linear(widths[-1], self.jet_width), nn.ReLU(), nn.Dropout(config.dropout))

    def forward(self, inputs: Inputs) -> Encoding:
        packing = inputs.packing
        first_conv, *other_convs = self.edge_convs
        with disable_autocast_in_eval(inputs.tracks, self.training):
            tracks = self.norm(inputs.tracks, packing.real_tracks)
            tracks = first_conv(tracks, packing.edges(inputs.geometry.angular_distances), inputs)
        for edge_conv in other_convs:
            tracks = edge_conv(tracks, packing.edges(partial(_compute_feature_distances, tracks, packing)), inputs)
        return Encoding(self.jet_head(packing.jet_mean(tracks)), tracks)
