"""A custom model with a hyperparameter. With `examples` on PYTHONPATH: `ectsearch tune gated_pooling:GatedPooling`."""

from dataclasses import dataclass, field

from torch import nn

from ectsearch.models.config import ModelConfig
from ectsearch.models.inputs import Inputs, InputSizes
from ectsearch.models.network import Encoding, Network
from ectsearch.models.registry import SIZE_SETTINGS, ModelSpec, register_model


@dataclass(frozen=True)
class GatedPoolingConfig(ModelConfig):
    """The shared model settings, plus `gate_count`."""

    gate_count: int = field(default=2, metadata={"help": "Gates per track. Each scales one group of channels."})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gate_count < 1:
            raise ValueError(f"gate_count must be at least 1, not {self.gate_count}.")


class GatedPooling(Network):
    """Sums a jet's track embeddings, with a learned weight for each track and group of channels."""

    def __init__(self, config: GatedPoolingConfig, sizes: InputSizes) -> None:
        super().__init__(config, sizes)
        width = config.width
        self.embedding = nn.Sequential(nn.Linear(sizes.tracks, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.gates = nn.Sequential(nn.Linear(width, config.gate_count), nn.Sigmoid())
        self.group_shape = (config.gate_count, width // config.gate_count)

    def forward(self, inputs: Inputs) -> Encoding:
        tracks = self.embedding(inputs.tracks)
        gated_tracks = tracks.unflatten(1, self.group_shape) * self.gates(tracks).unsqueeze(2)
        return Encoding(inputs.packing.jet_sum(gated_tracks.flatten(1)), tracks)


def check_gates_divide_width(config: GatedPoolingConfig) -> None:
    """Raise `ValueError` unless the channels of `config` form groups of equal size."""
    if config.width % config.gate_count:
        raise ValueError(f"gate_count ({config.gate_count}) must divide width ({config.width}).")


register_model(
    ModelSpec(
        network=GatedPooling,
        config_class=GatedPoolingConfig,
        recipes={"best": {"gate_count": 4}},
        default_space={"gate_count": {"low": 1, "high": 8}, "width": [24, 32]},
        validate=check_gates_divide_width,
        coupled_settings=("gate_count", "width"),
        size_settings=(*SIZE_SETTINGS, "gate_count"),
    )
)
