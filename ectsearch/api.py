"""The Python interface. The command line is a thin layer over it.

Invalid input raises `UserError`. Progress goes to the logger `ectsearch`. Ray, Optuna and MLflow are imported only by
the functions that need them.
"""

import inspect
from annotationlib import Format
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from ectsearch.data.dataset import DataSet
from ectsearch.errors import UserError
from ectsearch.ingest.download import download
from ectsearch.ingest.prepare import prepare
from ectsearch.options import TuneOptions, get_option_fields
from ectsearch.runs.run import Run
from ectsearch.runs.trials import Trial, rank_trials

if TYPE_CHECKING:
    from ectsearch.device.hardware import Precision
    from ectsearch.export.export import ExportResult
    from ectsearch.runs.evaluate import Evaluation

__all__ = [
    "DataSet",
    "Run",
    "Trial",
    "UserError",
    "download",
    "evaluate",
    "export",
    "predict",
    "prepare",
    "report",
    "train",
    "trials",
    "tune",
]

PathLike = Path | str


def _to_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path)


def _open_run(run: Run | PathLike) -> Run:
    return run if isinstance(run, Run) else Run.open(Path(run))


def _accept_options[**P](
    options_type: Callable[P, TuneOptions], kind: Literal["tune", "train"]
) -> Callable[[Callable[[TuneOptions], Run]], Callable[P, Run]]:
    """Return a decorator that gives a function of `TuneOptions` the options of the command `kind` as parameters."""
    parameters = inspect.signature(options_type, annotation_format=Format.FORWARDREF).parameters
    signature = inspect.Signature(
        [parameters[option.name] for option in get_option_fields(kind)], return_annotation=Run
    )

    def decorate(function: Callable[[TuneOptions], Run]) -> Callable[P, Run]:
        @wraps(function)
        def call_with_options(*args: P.args, **kwargs: P.kwargs) -> Run:
            signature.bind(*args, **kwargs)  # raises TypeError for an option of the other command
            return function(options_type(*args, **kwargs))

        call_with_options.__signature__ = signature  # type: ignore[attr-defined]
        descriptions = (f"    {option.name}: {option.metadata['help']}" for option in get_option_fields(kind))
        call_with_options.__doc__ = "\n".join([inspect.getdoc(function) or "", "", "Args:", *descriptions])
        return call_with_options

    return decorate


def _execute_command(kind: Literal["tune", "train"], options: TuneOptions) -> Run:
    from ectsearch.search.config import build_search_config

    dataset = DataSet.open(_to_path(options.data))
    config = build_search_config(kind, options, dataset)
    # Imported after the validation, since Ray and MLflow take seconds.
    from ectsearch.cluster.forecast import build_forecast
    from ectsearch.execution.ray.worker_pool import WorkerPool
    from ectsearch.runner import execute_run

    if options.preview:
        options.preview(build_forecast(config, dataset, options))
    with WorkerPool(dataset, options) as executor:
        return execute_run(config, dataset, options, executor)


@_accept_options(TuneOptions, "tune")
def tune(options: TuneOptions) -> Run:
    """Run, resume or extend a hyperparameter search, and return its run."""
    return _execute_command("tune", options)


@_accept_options(TuneOptions, "train")
def train(options: TuneOptions) -> Run:
    """Run or resume the training of one configuration, and return its run."""
    return _execute_command("train", replace(options, trials=1))


def trials(run: Run | PathLike) -> list[Trial]:
    """Return the trials of `run`, a `Run` or its directory, best first."""
    return rank_trials(_open_run(run).read_trials())


def predict(
    run: Run | PathLike,
    files: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    layout: PathLike | None = None,
    trial: int | None = None,
    precision: Precision = "fp32",
    auxiliary: bool = False,
    overwrite: bool = False,
    allow_mismatch: bool = False,
) -> int:
    """Write a row of class probabilities or regressed values for every jet of `files`, and return the row count.

    Args:
        run: A `Run` or its directory.
        files: ROOT, HDF5 or Parquet files, directories or glob patterns. They need no labels.
        out: The Parquet file to write.
        layout: A built-in layout's name or a YAML file. By default, the model's layout or a recognised one.
        trial: The id of the trial to use instead of the winner.
        precision: fp32, bf16, fp16, or auto for the fastest that the hardware supports.
        auxiliary: Whether to add the outputs of the auxiliary tasks. A per-item output is one list per jet.
        overwrite: Whether `out` may be replaced.
        allow_mismatch: Whether to accept inputs that differ grossly from the training inputs.
    """
    from ectsearch.device.hardware import get_default_device
    from ectsearch.runs.predict import write_scores

    run = _open_run(run)
    selected_trial = run.get_trial(trial)
    checkpoint = run.load_checkpoint(selected_trial, get_default_device())
    cuda_graphs = run.get_trial_settings(selected_trial)["cuda_graphs"]
    return write_scores(
        checkpoint, files, Path(out), layout, precision, cuda_graphs, overwrite, allow_mismatch, auxiliary
    )


def evaluate(
    run: Run | PathLike,
    data: PathLike | None = None,
    *,
    trial: int | None = None,
    latency: bool = True,
    allow_mismatch: bool = False,
) -> Evaluation:
    """Return the test metrics and working points of a run's model.

    Args:
        run: A `Run` or its directory.
        data: A prepared data set. By default, the one that the model was trained on.
        trial: The id of the trial to use instead of the winner.
        latency: Whether to measure latency too.
        allow_mismatch: Whether to accept inputs that differ grossly from the training inputs.
    """
    from ectsearch.runs.evaluate import evaluate_run

    return evaluate_run(_open_run(run), _to_path(data), trial=trial, latency=latency, allow_mismatch=allow_mismatch)


def report(
    runs: Run | PathLike | Sequence[Run | PathLike],
    out: PathLike,
    *,
    data: PathLike | None = None,
    overwrite: bool = False,
    allow_mismatch: bool = False,
) -> Path:
    """Write an HTML report that compares the winners of `runs`, and return its path.

    Args:
        runs: One or more `Run` objects or run directories.
        out: The HTML file to write.
        data: A prepared data set on which to test every model. By default, each run's own.
        overwrite: Whether `out` may be replaced.
        allow_mismatch: Whether to accept inputs that differ grossly from the training inputs.
    """
    from ectsearch.report.page import write_report

    runs = [runs] if isinstance(runs, Run | Path | str) else runs
    return write_report(
        [_open_run(run) for run in runs],
        Path(out),
        data=_to_path(data),
        overwrite=overwrite,
        allow_mismatch=allow_mismatch,
    )


def export(
    run: Run | PathLike,
    out: PathLike,
    *,
    convention: Literal["atlas", "cms", "generic"] = "atlas",
    data: PathLike | None = None,
    trial: int | None = None,
    overwrite: bool = False,
    preselected_tracks: bool = False,
    allow_mismatch: bool = False,
    auxiliary: bool = False,
) -> ExportResult:
    """Export a run's model to ONNX, check it against PyTorch, and return the result.

    Args:
        run: A `Run` or its directory.
        out: The ONNX file to write.
        convention: The names and units of the inputs and outputs. The command's option is `--for`.
        data: A prepared data set for the check and the working points. By default, the training's.
        trial: The id of the trial to use instead of the winner.
        overwrite: Whether `out` may be replaced.
        preselected_tracks: Whether the caller applies a track selection that the graph cannot apply.
        allow_mismatch: Whether to accept inputs that differ grossly from the training inputs.
        auxiliary: Whether to add the outputs of the model's auxiliary heads.
    """
    from ectsearch.export.export import export_run

    return export_run(
        _open_run(run),
        Path(out),
        convention=convention,
        data=_to_path(data),
        trial=trial,
        overwrite=overwrite,
        preselected_tracks=preselected_tracks,
        allow_mismatch=allow_mismatch,
        auxiliary=auxiliary,
    )
