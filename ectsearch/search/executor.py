"""The interface between the search controller and the training backend, and its message types."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from ectsearch.data.tasks import Task
    from ectsearch.evaluation.latency import LatencyMode
    from ectsearch.search.controller import SearchController
    from ectsearch.training.config import TrialConfig

type Cost = dict[str, float]  # `latency_us`, `latency_spread_us` and `parameters`


@dataclass(frozen=True)
class LatencyRequest:
    """The architectures that a worker must measure before it trains.

    Attributes:
        mode: Whether to time a batch in PyTorch or one jet in ONNX Runtime.
        max_latency_us: The latency budget in microseconds per jet. A result near it is measured again.
        trial_configs: A configuration for each architecture, by architecture key.
        measured_keys: The architecture keys to skip, by device name.
    """

    mode: LatencyMode
    max_latency_us: float | None
    trial_configs: dict[str, TrialConfig]
    measured_keys: dict[str, set[str]]


@dataclass(frozen=True)
class LatencyResult:
    """The `costs` that a worker measured on `device_name`, by architecture key."""

    device_name: str
    costs: dict[str, Cost]


@dataclass(frozen=True)
class TrialSpec:
    """The inputs from which a worker starts a trial.

    Attributes:
        config: The model, optimizer, seed and epoch limit.
        task: The classes to train on.
        latency_request: The architectures to measure first.
        state: The serialized trainer state of an interrupted trial, or None for a new one.
    """

    config: TrialConfig
    task: Task
    latency_request: LatencyRequest
    state: bytes | None


class FailureKind(Enum):
    """The cause of a failed step."""

    DIVERGED = auto()  # non-finite weights or scores
    EXCEPTION = auto()
    USER_ERROR = auto()  # invalid input, which would fail every trial


@dataclass(frozen=True)
class Failure:
    """A failed step's `kind`, and the `reason` that is shown to the user."""

    kind: FailureKind
    reason: str


@dataclass(frozen=True)
class StepResult:
    """The result of one step. A trial's first step builds its model and measures latency; each later one is an epoch.

    Attributes:
        history: The metrics of every epoch so far.
        is_finished: Whether the trial has reached its epoch limit or stopped early.
        latency: The first step's measurements.
        state: The serialized trainer state, to resume from.
        model: The checkpoint with the best weights, whenever it may be new to the driver.
        failure: Set if the step failed.
    """

    history: list[dict[str, float]] = field(default_factory=list)
    is_finished: bool = False
    latency: LatencyResult | None = None
    state: bytes | None = None
    model: bytes | None = None
    failure: Failure | None = None


class TrialExecutor(Protocol):
    """Trains the trials that a `SearchController` starts."""

    def start(self, log_directory: Path, on_starting: Callable[[], None]) -> None:
        """Start the workers unless they are running, log to `log_directory`, and call `on_starting` during startup."""

    def run_trials(self, controller: SearchController, log_directory: Path) -> None:
        """Run all pending trials of `controller`, pass it the result of every step, and log to `log_directory`."""
