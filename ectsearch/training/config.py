"""The settings that define how a model is trained."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from ectsearch.data.schema import VERTEX_TASK
from ectsearch.device.hardware import Precision
from ectsearch.errors import UserError
from ectsearch.models.config import ModelConfig

CHARM_CLASS = "c"
# The setting `NAME_loss` is the weight of the auxiliary task `NAME`.
LOSS_SUFFIX = "_loss"


@dataclass(frozen=True)
class TrainConfig:
    """The training settings, each described by its `help` metadata. The defaults are the paper's for ECT.

    Attributes:
        target_weights: The value of the setting `NAME_loss` for each auxiliary target of the schema, by target name.
    """

    lr: float = field(default=5e-4, metadata={"help": "The learning rate; its peak value under a schedule."})
    batch_size: int = field(default=1024, metadata={"help": "Jets per step, summed over all workers."})
    optimizer: Literal["adam", "ranger", "muon"] = field(
        default="adam", metadata={"help": "`muon` uses Muon for the weight matrices and Adam for other parameters."}
    )
    schedule: Literal["constant", "cosine", "one-cycle"] = field(
        default="constant",
        metadata={"help": "The `lr` schedule. `one-cycle` rises for 5% of the steps, then falls linearly to 0."},
    )
    weight_decay: float = field(default=0.0, metadata={"help": "Decoupled weight decay."})
    patience: int = field(
        default=25, metadata={"help": "Stop early after this many epochs without a better validation objective."}
    )
    mirror: bool = field(
        default=False,
        metadata={
            "help": "Reflect each training jet at random in z and in φ. Defaults to false if the parity of a custom "
            "feature or target is unknown."
        },
    )
    vertex_loss: float = field(
        default=0.0,
        metadata={
            "help": "The weight of two auxiliary losses: whether a track is from a secondary vertex, and whether two "
            "tracks share one. Defaults to 0 if the data set has no generator truth."
        },
    )
    reweight: bool = field(
        default=True,
        metadata={
            "help": "Weight training jets to equalise the classes' (pT, |η|) spectra. Metrics do not use these "
            "weights. False in a regression."
        },
    )
    charm_weight: float = field(default=1.0, metadata={"help": "The training weight of the class named `c`."})
    precision: Precision = field(
        default="auto",
        metadata={
            "help": "`auto` selects bf16 on GPUs and CPUs that support it, fp16 with loss scaling on older GPUs, and "
            "otherwise fp32. Features always use fp32, as do the first layers during scoring."
        },
    )
    cuda_graphs: bool = field(
        default=True, metadata={"help": "On a GPU, replay training steps, validation and `predict` as CUDA graphs."}
    )
    target_weights: Mapping[str, float] = field(default_factory=dict, kw_only=True, hash=False)

    def __post_init__(self) -> None:
        for name in ("lr", "batch_size", "patience", "charm_weight"):
            if not 0 < getattr(self, name) < math.inf:
                raise UserError(f"{name} must be above 0, not {getattr(self, name)}.")
        loss_settings = {name + LOSS_SUFFIX: weight for name, weight in self.task_weights.items()}
        for name, value in ({"weight_decay": self.weight_decay} | loss_settings).items():
            if not 0 <= value < math.inf:
                raise UserError(f"{name} must be 0 or more, not {value}.")

    @property
    def task_weights(self) -> dict[str, float]:
        """The loss weight of each auxiliary task, by name."""
        return {VERTEX_TASK: self.vertex_loss, **self.target_weights}


@dataclass(frozen=True)
class TrialConfig:
    """Everything that determines a trial's result on a given data set.

    Attributes:
        model: The model settings.
        train: The training settings.
        max_epochs: The maximum number of epochs, which the learning rate schedule spans.
        seed: The seed of initialisation, shuffling, augmentation and dropout.
        objective: The name of the validation metric that selects the best epoch.
    """

    model: ModelConfig
    train: TrainConfig
    max_epochs: int
    seed: int
    objective: str = "auc"
