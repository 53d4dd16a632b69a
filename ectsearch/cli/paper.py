"""The `reproduce` and `bench` commands, which measure the paper's models."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from ectsearch.cli import options


def reproduce(
    data: options.Data = None,
    out: Annotated[Path | None, typer.Option(help="The parent directory of the twelve runs. [default: runs/]")] = None,
    max_epochs: options.MaxEpochs = None,
    workers: options.Workers = 1,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Train the paper's three models on its three tasks, and print Table 4 with the published values."""
    from ectsearch import paper
    from ectsearch.cli.display import display_progress, format_value
    from ectsearch.report.text_table import format_table
    from ectsearch.runs.run import TRUTH_WARNING

    with display_progress(live_table=False) as observe:
        rows = paper.reproduce_table(data, out, max_epochs=max_epochs, seed=seed, workers=workers, observe=observe)
    if as_json:
        print(json.dumps(list(map(asdict, rows)), indent=1))
        return
    cells = (
        [row.model + "*" * row.truth_vertices, row.task, str(row.epochs), f"{row.parameters:,}"]
        + [
            f"{format_value(name, value)} ({format_value(name, row.published[name])})"
            for name, value in row.measured.items()
        ]
        for row in rows
    )
    print(
        f"Metrics on the test split of {data or 'the bundled sample'}. "
        "In parentheses: the published values, measured on the paper's data and GPU."
    )
    print(format_table(["model", "task", "epochs", "parameters", *paper.METRIC_NAMES], cells))
    if any(row.truth_vertices for row in rows):
        print(f"* {TRUTH_WARNING}")


def bench(
    data: options.Data = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Jets per batch. [default: 512 on a CPU, 1024 on a GPU]")
    ] = None,
    seconds: Annotated[float, typer.Option(min=0, help="The duration of each measurement.")] = 4.0,
    as_json: options.Json = False,
) -> None:
    """Measure the training and inference throughput of the three models, with both recipes, on this machine."""
    from ectsearch.data.dataset import DataSet
    from ectsearch.report.text_table import format_table
    from ectsearch.training.bench import benchmark_models

    conditions, results = benchmark_models(DataSet.open(data), batch_size, seconds)
    conditions += f", {data or 'the bundled sample'}"
    if as_json:
        print(json.dumps({"conditions": conditions, "models": list(map(asdict, results))}, indent=1))
        return
    cells = (
        [result.model, result.recipe]
        + [f"{value:,.0f}" for value in (result.parameters, result.training, result.inference)]
        for result in results
    )
    print(conditions)
    print(format_table(["model", "recipe", "parameters", "training jets/s", "inference jets/s"], cells))
