"""The base class of built-in and custom networks."""

from dataclasses import dataclass

from torch import Tensor, nn

from ectsearch.models.config import ModelConfig
from ectsearch.models.inputs import Inputs, InputSizes


@dataclass(frozen=True)
class Encoding:
    """The output of a `Network`.

    Attributes:
        jets: The jet embeddings, `[jet_count, jet_width]`.
        tracks: The track embeddings, `[track_count, track_width]`, which the auxiliary losses read.
    """

    jets: Tensor
    tracks: Tensor


class Network(nn.Module):
    """Encodes each jet's tracks as one vector. `Tagger` adds the jet-level branch and the classifier.

    Args:
        config: The model's settings, as an instance of its `ModelSpec.config_class`.
        sizes: The number of features of each kind of input.

    Attributes:
        jet_width: The width of `Encoding.jets`; `config.width` unless a subclass sets it.
        track_width: The width of `Encoding.tracks`; `config.width` unless a subclass sets it.
    """

    jet_width: int
    track_width: int

    def __init__(self, config: ModelConfig, sizes: InputSizes) -> None:
        super().__init__()
        self.jet_width = self.track_width = config.width

    def forward(self, inputs: Inputs) -> Encoding:
        """Encode the normalised `inputs` of a packed batch."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(inputs).")
