"""A custom model. With this directory on PYTHONPATH: `ectsearch train deep_sets:DeepSets`."""

from torch import nn

from ectsearch.models.config import ModelConfig
from ectsearch.models.inputs import Inputs, InputSizes
from ectsearch.models.network import Encoding, Network


class DeepSets(Network):
    def __init__(self, config: ModelConfig, sizes: InputSizes) -> None:
        super().__init__(config, sizes)
        width = config.width
        self.each_track = nn.Sequential(nn.Linear(sizes.tracks, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU())
        self.whole_jet = nn.Sequential(nn.Linear(width, width), nn.ReLU())

    def forward(self, inputs: Inputs) -> Encoding:
        tracks = self.each_track(inputs.tracks)
        return Encoding(self.whole_jet(inputs.packing.jet_sum(tracks)), tracks)
