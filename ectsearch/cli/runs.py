"""The `trials`, `predict` and `ui` commands."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import typer

from ectsearch.cli import options
from ectsearch.runs.parent_directory import get_runs_directory


def trials(run: options.RunDirectory, as_json: options.Json = False) -> None:
    """Print a run's trials, ranked on the validation split. Also works while the search is running."""
    from ectsearch.cli.display import format_leaderboard
    from ectsearch.runs.run import TRUTH_WARNING, Run
    from ectsearch.runs.trials import rank_trials

    stored_run = Run.open(run)
    ranked_trials = rank_trials(stored_run.read_trials())
    if as_json:
        summaries = [trial.to_summary() | {"truth_vertices": stored_run.config.uses_truth} for trial in ranked_trials]
        print(json.dumps(summaries, indent=1))
    else:
        failures = (f"{trial.name} failed: {trial.reason}" for trial in ranked_trials if trial.state == "failed")
        print(format_leaderboard(ranked_trials), *failures, sep="\n")
    if stored_run.config.uses_truth:
        print(TRUTH_WARNING, file=sys.stderr if as_json else sys.stdout)


def predict(
    run: options.RunDirectory,
    files: Annotated[list[str], typer.Argument(metavar="FILE...", help="Input files, directories or glob patterns.")],
    out: Annotated[Path, typer.Option(help="The output Parquet file.")],
    layout: Annotated[
        str | None, typer.Option(help="A built-in layout name or a YAML file. [default: the training layout]")
    ] = None,
    trial: Annotated[
        int | None, typer.Option(help="The id of the trial whose model to use. [default: the winner]")
    ] = None,
    precision: Annotated[
        Literal["fp32", "auto", "bf16", "fp16"],
        typer.Option(help="The inference precision. auto is faster on hardware that supports bf16 or fp16."),
    ] = "fp32",
    auxiliary: Annotated[
        bool, typer.Option("--auxiliary", help="Add the outputs of the model's auxiliary tasks.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing file.")] = False,
    allow_mismatch: options.AllowMismatch = False,
) -> None:
    """Score every jet of the input files, in input order. Requires neither labels nor Ray."""
    from ectsearch import api

    jet_count = api.predict(
        run,
        files,
        out,
        layout=layout,
        trial=trial,
        precision=precision,
        auxiliary=auxiliary,
        overwrite=overwrite,
        allow_mismatch=allow_mismatch,
    )
    print(f"Wrote the scores of {jet_count:,} jets to {out}.")


def ui(
    run: Annotated[
        Path | None, typer.Argument(metavar="[RUN]", help="A run directory, or a directory of runs. [default: runs/]")
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="The port on the loopback interface. [default: 5000, or any free port]")
    ] = None,
) -> None:
    """Start the MLflow UI, and print a link to the comparison of the best trials."""
    from ectsearch.tracking.ui import serve_ui

    with serve_ui(run or get_runs_directory(), port) as session:
        print(f"All runs: {session.runs_url}", flush=True)
        if session.comparison_url:
            print(f"The best trials compared: {session.comparison_url}", flush=True)
        if session.server is not None:
            print("Ctrl-C stops the server.", file=sys.stderr)
            with suppress(KeyboardInterrupt):
                session.server.wait()
