"""Particle Transformer (Qu, Li and Qian, arXiv:2202.03772): attention biased by features of each pair."""

import torch

from ectsearch.models.config import ModelConfig
from ectsearch.models.features import compute_splitting_features
from ectsearch.models.inputs import Inputs, InputSizes, stack_features
from ectsearch.models.layers.attention import PairBias, Transformer
from ectsearch.models.layers.embedding import Embedding
from ectsearch.models.network import Encoding, Network
from ectsearch.models.normalised import BatchNorm

SPLITTING_FEATURE_COUNT = 4


class ParT(Network):
    """A track embedding and a transformer whose attention bias is learned from pair features.

    The encodings are [B, width] per jet and [T, width] per track.
    """

    def __init__(self, config: ModelConfig, sizes: InputSizes) -> None:
        super().__init__(config, sizes)
        width, heads = config.width, config.heads
        self.norm = BatchNorm(sizes.tracks)
        self.embed = Embedding(sizes.tracks, width, "gelu", use_layer_norm=True)
        self.pair_bias = PairBias(SPLITTING_FEATURE_COUNT + sizes.pairs, [width // 2] * 3, heads)
        self.transformer = Transformer(width, heads, config.depth, config.class_depth, config.dropout, normformer=True)

    def forward(self, inputs: Inputs) -> Encoding:
        packing = inputs.packing
        pairs = stack_features(compute_splitting_features(inputs.geometry))
        if inputs.pairs is not None:
            pairs = torch.cat([pairs, inputs.pairs], dim=1)
        tracks = self.embed(self.norm(inputs.tracks, packing.real_tracks))
        return Encoding(*self.transformer(tracks, packing, self.pair_bias(pairs, packing)))
