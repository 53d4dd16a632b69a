"""The Edge Convolution Transformer: EdgeConv among neighbours in (η, φ), then attention across the jet."""

from itertools import pairwise

import torch
from torch import nn

from ectsearch.models.config import ModelConfig
from ectsearch.models.inputs import Inputs, InputSizes
from ectsearch.models.layers.attention import Transformer
from ectsearch.models.layers.edge_conv import EdgeConv
from ectsearch.models.layers.embedding import Embedding
from ectsearch.models.layers.linear import Linear
from ectsearch.models.network import Encoding, Network


class ECT(Network):
    """A track embedding, three EdgeConv blocks on one k-nearest-neighbour graph in ΔR, and a transformer.

    The encodings are [B, width] per jet and [T, width] per track.
    """

    def __init__(self, config: ModelConfig, sizes: InputSizes) -> None:
        super().__init__(config, sizes)
        width, heads = config.width, config.heads
        self.embed = Embedding(sizes.tracks, width, "relu", use_layer_norm=False)
        channel_pairs = pairwise([width, width // 2, width, 2 * width])
        self.edge_convs = nn.ModuleList(EdgeConv(*channels, sizes.pairs) for channels in channel_pairs)
        self.project = Linear(2 * width, width)
        self.distance_slope = nn.Parameter(torch.ones(heads)) if config.attention_bias == "distance" else None
        self.transformer = Transformer(width, heads, config.depth, config.class_depth, config.dropout, normformer=False)

    def forward(self, inputs: Inputs) -> Encoding:
        edges = inputs.packing.edges(inputs.geometry.angular_distances)
        tracks = self.embed(inputs.tracks)
        for edge_conv in self.edge_convs:
            tracks = edge_conv(tracks, edges, inputs)
        bias = None if self.distance_slope is None else -inputs.geometry.pair_delta_r[:, None] * self.distance_slope
        return Encoding(*self.transformer(self.project(tracks), inputs.packing, bias))
