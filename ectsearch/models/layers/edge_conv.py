"""EdgeConv (Wang et al., arXiv:1801.07829) as ParticleNet uses it, on a flat edge list."""

import torch
from torch import Tensor, nn

from ectsearch.models.inputs import Inputs
from ectsearch.models.layers.linear import WeightAndBias, apply_activation, apply_linear
from ectsearch.models.normalised import NormedLinear
from ectsearch.models.packing import Edges


class EdgeConv(nn.Module):
    """A three-layer perceptron on (x_i, x_j - x_i) and the pair features, averaged over neighbours j, plus a shortcut.

    Args:
        in_channels: Input channels per track.
        out_channels: Output channels of each layer.
        pair_feature_count: Features per track pair, or 0 if there are none.
    """

    def __init__(self, in_channels: int, out_channels: int, pair_feature_count: int) -> None:
        super().__init__()
        self.in_channels = in_channels
        self.input_layer = NormedLinear(2 * in_channels, out_channels)
        self.pair_projection = nn.Linear(pair_feature_count, out_channels, bias=False) if pair_feature_count else None
        self.hidden_layers = nn.ModuleList(NormedLinear(out_channels, out_channels) for _ in range(2))
        self.shortcut = NormedLinear(in_channels, out_channels) if in_channels != out_channels else None

    def forward(self, tracks: Tensor, edges: Edges, inputs: Inputs) -> Tensor:
        """Map `tracks` [T, in_channels] to [T, out_channels] over `edges`, with the pair features of `inputs`."""
        messages = self._apply_input_layer(tracks, edges, inputs.pairs)
        for layer in self.hidden_layers:
            messages = layer(messages, edges.real, "relu")
        shortcut = tracks if self.shortcut is None else self.shortcut(tracks, inputs.packing.real_tracks)
        return (edges.mean(messages) + shortcut).relu_()

    def _apply_input_layer(self, tracks: Tensor, edges: Edges, pairs: Tensor | None) -> Tensor:
        messages = edges.join(apply_linear(tracks, self._get_track_weights))
        if pairs is not None:
            messages = messages.add_(apply_linear(edges.of_pairs(pairs), self._get_pair_weights))
        if self.training:
            return self.input_layer.norm.forward_in_place(messages, edges.real, "relu")
        return apply_activation(messages, "relu")

    def _fold_norm_in_eval(self, weight: Tensor) -> WeightAndBias:
        return (weight, None) if self.training else self.input_layer.norm.fold_into_linear(weight)

    def _get_track_weights(self) -> WeightAndBias:
        """Return the weight [2 * out_channels, in_channels] and bias that give the argument of `Edges.join`.

        `A x_i + B (x_j - x_i) = (A - B) x_i + B x_j`, which takes two products per track instead of one per edge.
        """
        weight, shift = self._fold_norm_in_eval(self.input_layer.linear.weight)
        target_weight, difference_weight = weight[:, : self.in_channels], weight[:, self.in_channels :]
        bias = None if shift is None else torch.cat([shift, torch.zeros_like(shift)])
        return torch.cat([target_weight - difference_weight, difference_weight]), bias

    def _get_pair_weights(self) -> WeightAndBias:
        assert self.pair_projection is not None
        return self._fold_norm_in_eval(self.pair_projection.weight)[0], None
