"""Custom networks that record a worker's state or inject errors into it."""

import os
from pathlib import Path

import torch
from deep_sets import DeepSets

from ectsearch.models.normalised import BatchNorm

RAISING_WIDTH, DIVERGING_WIDTH = 9, 11


class FailingNetwork(DeepSets):
    """Raises in training at RAISING_WIDTH, and diverges at DIVERGING_WIDTH."""

    def forward(self, inputs):
        encoding = super().forward(inputs)
        if self.training and self.jet_width == RAISING_WIDTH:
            raise MemoryError("injected allocation failure")
        if self.training and self.jet_width == DIVERGING_WIDTH:
            encoding.jets.data.fill_(float("nan"))
        return encoding


class RecordingNetwork(DeepSets):
    """Saves each rank's weights and input tracks to $RECORDING_DIRECTORY during validation."""

    def __init__(self, config, sizes):
        super().__init__(config, sizes)
        self.each_track.insert(0, BatchNorm(sizes.tracks))

    def forward(self, inputs):
        if not self.training and torch.distributed.is_initialized():
            path = Path(os.environ["RECORDING_DIRECTORY"]) / f"{torch.distributed.get_rank()}.pt"
            torch.save({"weights": self.state_dict(), "tracks": inputs.tracks}, path)
        return super().forward(inputs)


class DeviceErrorNetwork(DeepSets):
    """Emulates a sticky CUDA error at RAISING_WIDTH: every later step of any trial in the process fails."""

    has_device_error = False

    def forward(self, inputs):
        if self.training and self.jet_width == RAISING_WIDTH:
            DeviceErrorNetwork.has_device_error = True
        if DeviceErrorNetwork.has_device_error:
            raise torch.AcceleratorError("CUDA error: device-side assert triggered")
        return super().forward(inputs)
