"""A reference implementation of the paper's ECT on padded jets: the tests' oracle and the benchmarks' baseline.

Shape symbols: B jets, T tracks in total, L padded tracks per jet, K neighbours per track, C channels.
"""

import math
from itertools import pairwise

import torch
from torch import nn

from ectsearch.models.packed import HostBatch


def pad_tracks(per_track, mask):
    """Scatter `per_track` [T, C] into [B, L, C] where `mask` [B, L] is true, with 0 elsewhere."""
    padded = per_track.new_zeros(*mask.shape, per_track.shape[1])
    padded[mask] = per_track
    return padded


def build_dense_inputs(tagger, jets, length, dtype=torch.float32):
    """Compute the normalised inputs of `tagger` for `jets` in `dtype`, padded to L = `length` tracks per jet.

    Returns:
        The track features [B, L, sizes.tracks]; the points [B, L, 3], which are η, φ in radians and pT in GeV; the
        mask [B, L] of real tracks; and the jet features [B, sizes.jets].
    """
    jets = jets.truncate_tracks(tagger.config.max_tracks)
    batch = HostBatch.from_jets(jets, tagger.config).to("cpu")
    batch.columns.update({name: batch.columns[name].to(dtype) for name in tagger.config.columns})
    inputs = tagger.features(batch)
    points = torch.stack([inputs.geometry.eta, inputs.geometry.phi, inputs.geometry.pt], dim=1)
    mask = torch.arange(length) < torch.as_tensor(jets.track_counts)[:, None]
    return pad_tracks(inputs.tracks, mask), pad_tracks(points, mask), mask, inputs.jets


class NormedLinear(nn.Module):
    """A linear layer from `in_features` to `out_features`, then batch norm. See `DenseECT` for `exclude_padding`."""

    def __init__(self, in_features, out_features, exclude_padding):
        super().__init__()
        self.linear, self.norm = nn.Linear(in_features, out_features, bias=False), nn.BatchNorm1d(out_features)
        self.exclude_padding = exclude_padding

    def forward(self, values, mask):
        """Map `values` [..., in_features] to [..., out_features]. `mask` [...] is false for padding."""
        values = self.linear(values)
        if not self.exclude_padding:
            return self.norm(values.flatten(0, -2)).view_as(values)
        output = torch.zeros_like(values)
        output[mask] = self.norm(values[mask])
        return output


class EdgeConv(nn.Module):
    """EdgeConv from `in_channels` to `out_channels` on padded jets. See `DenseECT` for `exclude_padding`."""

    def __init__(self, in_channels, out_channels, exclude_padding):
        super().__init__()
        self.input_layer = NormedLinear(2 * in_channels, out_channels, exclude_padding)
        self.hidden_layers = nn.ModuleList(NormedLinear(out_channels, out_channels, exclude_padding) for _ in range(2))
        self.shortcut = NormedLinear(in_channels, out_channels, exclude_padding)

    def forward(self, tracks, mask, neighbours, edge_mask):
        """Map `tracks` [B, L, C] with `mask` [B, L] over the edges to `neighbours` with `edge_mask`, both [B, L, K]."""
        jet_count, length, k = neighbours.shape
        source_indices = (neighbours + length * torch.arange(jet_count, device=tracks.device)[:, None, None]).flatten()
        sources = tracks.flatten(0, 1).index_select(0, source_indices).view(jet_count, length, k, -1)
        targets = tracks[:, :, None].expand_as(sources)
        messages = torch.cat([targets, sources - targets], dim=-1)
        for layer in (self.input_layer, *self.hidden_layers):
            messages = layer(messages, edge_mask).relu_()
        mean = (messages * edge_mask[..., None]).sum(2) / edge_mask.sum(2, keepdim=True).clamp(min=1)
        return (mean + self.shortcut(tracks, mask)).relu_()


class TransformerBlock(nn.Module):
    """A pre-norm transformer block with `width` channels and `heads` attention heads."""

    def __init__(self, width, heads):
        super().__init__()
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, heads, batch_first=True)
        self.up_projection, self.down_projection = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, tracks, mask, token=None):
        """Update `tracks` [B, L, C] with `mask` [B, L] by self-attention, or `token` [B, 1, C] by class attention."""
        if token is None:
            tokens, keys = tracks, self.attention_norm(tracks)
            queries, mask = keys, mask | ~mask.any(1, keepdim=True)
        else:
            tokens = queries = token
            keys, mask = self.attention_norm(torch.cat([token, tracks], 1)), nn.functional.pad(mask, (1, 0), value=True)
        tokens = tokens + self.attention(queries, keys, keys, key_padding_mask=~mask, need_weights=False)[0]
        return tokens + self.down_projection(self.up_projection(self.feed_forward_norm(tokens)).relu_())


def get_packed_name(name):
    """Return the packed model's `state_dict` key for the `DenseECT` key `name`."""
    name = name.replace("attention.in_proj_", "qkv.").replace("attention.out_proj", "output_projection")
    if name.startswith(("blocks", "class_", "norm")):
        return f"network.transformer.{name}"
    return name if name.startswith(("jet_embed", "classifier")) else f"network.{name}"


class DenseECT(nn.Module):
    """ECT on padded jets.

    Args:
        tagger: The packed model whose dimensions and weights are copied.
        exclude_padding: Whether batch norm statistics exclude padding, as the packed model's do. This is slower, so
            the benchmarks disable it.
    """

    def __init__(self, tagger, exclude_padding):
        super().__init__()
        config, sizes, width = tagger.config, tagger.features.sizes, tagger.config.width
        self.k = config.k
        self.embed = nn.Sequential()
        for layer_sizes in pairwise([sizes.tracks, width, 4 * width, width]):
            self.embed.extend([nn.Linear(*layer_sizes), nn.ReLU(inplace=True)])
        channel_pairs = pairwise([width, width // 2, width, 2 * width])
        self.edge_convs = nn.ModuleList(EdgeConv(*channels, exclude_padding) for channels in channel_pairs)
        self.project = nn.Linear(2 * width, width)
        self.blocks = nn.ModuleList(TransformerBlock(width, config.heads) for _ in range(config.depth))
        self.class_blocks = nn.ModuleList(TransformerBlock(width, config.heads) for _ in range(config.class_depth))
        self.class_token, self.norm = nn.Parameter(torch.zeros(width)), nn.LayerNorm(width)
        self.jet_embed = nn.Sequential(
            nn.Linear(sizes.jets, width), nn.ReLU(), nn.Dropout(config.jet_dropout), nn.Linear(width, width)
        )
        self.classifier = nn.Linear(width, config.classes)
        weights = tagger.state_dict()
        self.to(tagger.classifier.weight.dtype).load_state_dict(
            {name: weights[get_packed_name(name)] for name in self.state_dict()}
        )

    def forward(self, tracks, points, mask, jets):
        """Return the logits [B, classes] for the outputs of `build_dense_inputs`."""
        length = mask.shape[1]
        delta = points[:, :, None, :2] - points[:, None, :, :2]
        distances = delta[..., 0].square() + ((delta[..., 1] + math.pi) % (2 * math.pi) - math.pi).square()
        is_candidate = mask[:, :, None] & mask[:, None] & ~torch.eye(length, dtype=torch.bool, device=mask.device)
        distances = distances.masked_fill(~is_candidate, torch.inf)
        neighbour_distances, neighbours = distances.topk(min(self.k, length - 1), largest=False)
        tracks = self.embed(tracks)
        for edge_conv in self.edge_convs:
            tracks = edge_conv(tracks, mask, neighbours, neighbour_distances.isfinite())
        tracks = self.project(tracks)
        for block in self.blocks:
            tracks = block(tracks, mask)
        token = self.class_token.expand(len(tracks), 1, -1)
        for block in self.class_blocks:
            token = block(tracks, mask, token)
        return self.classifier(self.norm(token[:, 0]) + self.jet_embed(jets))
