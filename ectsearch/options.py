"""The options of `tune` and `train`. The command line, `ectsearch.api` and the reference pages are built from them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, MISSING, Field, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from ectsearch.device.process import MAX_STREAM_COUNT
from ectsearch.errors import UserError

if TYPE_CHECKING:
    from ray.tune import Callback

    from ectsearch.cluster.forecast import Forecast
    from ectsearch.runs.trials import Trial

DEFAULT_TRIAL_COUNT = 16


def _declare_option(default: Any, description: str, *, is_tune_only: bool = False, is_api_only: bool = False) -> Any:
    return field(
        default=default, metadata={"help": description, "is_tune_only": is_tune_only, "is_api_only": is_api_only}
    )


@dataclass(frozen=True, kw_only=True)
class ResourceRequest:
    """The options that select hardware. They may change when a run is resumed."""

    workers: int = _declare_option(1, "DDP workers per training.")
    concurrent: int | None = _declare_option(
        None, "Trials that run at the same time. [default: as many as fit]", is_tune_only=True
    )
    trials_per_gpu: int | None = _declare_option(
        None, "Trials that share one GPU. [default: up to 8]", is_tune_only=True
    )
    stream: bool = _declare_option(False, "Read the data set in every epoch, even if it fits in memory.")
    address: str | None = _declare_option(None, "Join a running Ray cluster: auto, or its head node's HOST:PORT.")

    def __post_init__(self) -> None:
        for name in ("workers", "concurrent", "trials_per_gpu"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise UserError(f"--{name.replace('_', '-')} must be at least 1, not {value}.")
        if (self.trials_per_gpu or 1) > MAX_STREAM_COUNT:
            raise UserError(f"--trials-per-gpu must be at most {MAX_STREAM_COUNT}, not {self.trials_per_gpu}.")
        if (self.trials_per_gpu or 1) > 1 and self.workers > 1:
            raise UserError(
                f"--trials-per-gpu {self.trials_per_gpu} requires one worker per trial, not --workers {self.workers}. "
                "Remove one of the two options."
            )


@dataclass(frozen=True, kw_only=True)
class SearchBudget:
    """The options that end a search. They may change when a run is resumed."""

    trials: int | None = _declare_option(
        None,
        f"Total of complete, pruned and failed trials. [default: {DEFAULT_TRIAL_COUNT}; no limit with a time budget]",
        is_tune_only=True,
    )
    time_budget: float | None = _declare_option(
        None, "Stop searching after this duration, in seconds unless it has a unit: 90s, 20m, 1.5h.", is_tune_only=True
    )
    finalists: int = _declare_option(
        0, "Retrain this many of the best trials, and the paper's configuration.", is_tune_only=True
    )
    finalist_seeds: int = _declare_option(3, "Seeds per finalist.", is_tune_only=True)

    def __post_init__(self) -> None:
        for name, minimum in (("trials", 1), ("finalists", 0), ("finalist_seeds", 1)):
            if (value := getattr(self, name)) is not None and value < minimum:
                raise UserError(f"--{name.replace('_', '-')} must be at least {minimum}, not {value}.")
        if self.time_budget is not None and not self.time_budget > 0:
            raise UserError(f"--time-budget must be above 0, not {self.time_budget}.")

    @property
    def max_trial_count(self) -> int | None:
        """The number of trials to search, or None if only `time_budget` limits it."""
        return DEFAULT_TRIAL_COUNT if self.trials is None and self.time_budget is None else self.trials

    @property
    def max_concurrent_trial_count(self) -> int | None:
        """The number of trials that could run at the same time, or None if it is not bounded in advance."""
        return None if self.finalists else self.max_trial_count


@dataclass(frozen=True)
class TuneOptions(SearchBudget, ResourceRequest):
    """All options of `tune`. `train` accepts those that `get_option_fields("train")` returns."""

    model: str = _declare_option(MISSING, "ect, particlenet, part, or a custom model as module:Class.")
    data: Path | str | None = _declare_option(None, "A prepared data set. [default: the bundled sample]")
    out: Path | str | None = _declare_option(None, "The run's directory, or s3://... [default: one under runs/]")
    _: KW_ONLY
    task: str = _declare_option(
        "flavour", "flavour (all classes), A-vs-B or A-vs-all for classes A and B, or a per-jet regression target."
    )
    space: Path | str | None = _declare_option(
        None, "A search space's YAML file. [default: the model's default space]", is_tune_only=True
    )
    recipe: str = _declare_option("best", "The settings to start from: best or paper.")
    settings: Mapping[str, Any] | None = _declare_option(None, "Override the recipe's settings, by name.")
    max_epochs: int | None = _declare_option(None, "Maximum epochs per training. Schedules span this many.")
    seed: int = _declare_option(0, "The random seed. The same seed gives the same training.")
    truth_vertices: bool = _declare_option(False, "Use generator vertices as inputs, only to compare with the paper.")
    objective: str | None = _declare_option(
        None,
        "The metric to maximise: auc, or CLASS-rejection@70. [default: auc; r2 for a regression]",
        is_tune_only=True,
    )
    max_latency_us: float | None = _declare_option(
        None, "Prune models whose latency per jet exceeds this many microseconds.", is_tune_only=True
    )
    latency: Literal["batch", "single"] = _declare_option(
        "batch", "Measure latency on a batch, or on one jet on one thread in ONNX Runtime.", is_tune_only=True
    )
    pareto: bool = _declare_option(False, "Search the Pareto front of the objective and latency.", is_tune_only=True)
    observe: Callable[[Trial], None] | None = _declare_option(
        None, "Called with a trial whenever it changes.", is_api_only=True
    )
    preview: Callable[[Forecast], None] | None = _declare_option(
        None, "Called with the resources and estimated cost before any training. Raise to cancel.", is_api_only=True
    )
    callbacks: Sequence[Callback] = _declare_option(
        (), "Ray Tune callbacks, which receive each trial's hyperparameters and metrics.", is_api_only=True
    )

    def __post_init__(self) -> None:
        SearchBudget.__post_init__(self)
        ResourceRequest.__post_init__(self)


def get_option_fields(kind: Literal["tune", "train"]) -> list[Field[Any]]:
    """Return the fields of `TuneOptions` that the command `kind` accepts, in the order of its help text."""
    last_names = [option.name for group in (SearchBudget, ResourceRequest) for option in fields(group)]
    options = {option.name: option for option in fields(TuneOptions)}
    ordered = [options[name] for name in (*(name for name in options if name not in last_names), *last_names)]
    return [option for option in ordered if kind == "tune" or not option.metadata["is_tune_only"]]
