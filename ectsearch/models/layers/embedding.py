"""The track embedding of the transformer networks."""

from itertools import pairwise

from torch import Tensor, nn

from ectsearch.models.layers.linear import Activation, Linear
from ectsearch.models.layers.precision import disable_autocast_in_eval, get_compute_dtype
from ectsearch.models.normalised import LayerNorm


class Embedding(nn.ModuleDict):
    """A three-layer perceptron with `width`, `4 * width` and `width` output channels.

    The keys, which are stored in checkpoints, are the layers' indices in an `nn.Sequential` with separate activations.

    Args:
        in_features: Features per track.
        width: Output channels.
        activation: Applied after each linear layer.
        use_layer_norm: Whether a `LayerNorm` precedes each linear layer.
    """

    def __init__(self, in_features: int, width: int, activation: Activation, use_layer_norm: bool) -> None:
        super().__init__()
        self.activation = activation
        for index, sizes in enumerate(pairwise([in_features, width, 4 * width, width])):
            if use_layer_norm:
                self[str(3 * index)] = LayerNorm(sizes[0])
            self[str(3 * index + 1 if use_layer_norm else 2 * index)] = Linear(*sizes)

    def forward(self, tracks: Tensor) -> Tensor:
        """Map `tracks` [T, in_features] to [T, width]. In eval mode, the first two linear layers use full precision."""
        layers = list(self.values())
        split_index = 2 * len(layers) // 3
        with disable_autocast_in_eval(tracks, self.training):
            tracks = self._apply_layers(layers[:split_index], tracks)
        return self._apply_layers(layers[split_index:], tracks.to(get_compute_dtype(tracks)))

    def _apply_layers(self, layers: list[nn.Module], tracks: Tensor) -> Tensor:
        for layer in layers:
            tracks = layer(tracks, self.activation) if isinstance(layer, Linear) else layer(tracks)
        return tracks
