"""The `evaluate` and `report` commands."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ectsearch.cli import options

if TYPE_CHECKING:
    from ectsearch.runs.run import Run

logger = logging.getLogger(__name__)

TestDataOption = Annotated[
    Path | None, typer.Option(help="The prepared data set to test on. [default: the run's data set]")
]


def _open_runs(directories: Sequence[Path], data_path: Path | None) -> list[Run]:
    from ectsearch.runs.run import Run

    runs = [Run.open(directory) for directory in directories]
    if data_path is None and any(run.data_path is None for run in runs):
        logger.info("No --data given: using the bundled sample.")
    return runs


def evaluate(
    run: options.RunDirectory,
    data: TestDataOption = None,
    as_json: options.Json = False,
    trial: Annotated[int | None, typer.Option(help="Evaluate this trial instead of the winner.")] = None,
    latency: Annotated[bool, typer.Option(help="Measure the latency over 100 batches of 1024 jets.")] = True,
    allow_mismatch: options.AllowMismatch = False,
) -> None:
    """Print the test metrics of a run's best model, with their statistical errors."""
    # Open the run before the slow imports, so that an invalid path fails immediately.
    [opened_run] = _open_runs([run], data)

    from ectsearch import api
    from ectsearch.report.terminal import format_evaluation

    evaluation = api.evaluate(opened_run, data, trial=trial, latency=latency, allow_mismatch=allow_mismatch)
    for warning in evaluation.warnings:
        typer.echo(warning, err=as_json)
    typer.echo(json.dumps(evaluation.to_json(), indent=1) if as_json else format_evaluation(evaluation))


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The directories of searches or trainings.")],
    out: Annotated[Path, typer.Option(metavar="REPORT.html", help="The HTML file to write.")],
    data: TestDataOption = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the HTML file if it exists.")] = False,
    allow_mismatch: options.AllowMismatch = False,
) -> None:
    """Write a self-contained HTML report on one run, or a comparison of several runs."""
    opened_runs = _open_runs(runs, data)

    from ectsearch import api

    typer.echo(api.report(opened_runs, out, data=data, overwrite=overwrite, allow_mismatch=allow_mismatch))
