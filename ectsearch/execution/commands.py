"""The commands that a worker receives. This module imports no torch, so the command queue can pass them on."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StartTrial:
    """Start a trial from its `pickled_spec`, a `TrialSpec`, on the data of the object reference `shard_reader_ref`."""

    pickled_spec: bytes
    shard_reader_ref: Any


@dataclass(frozen=True)
class RunEpoch:
    """Train the current trial for one epoch."""


type Command = StartTrial | RunEpoch
