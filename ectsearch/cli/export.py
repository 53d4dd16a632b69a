"""The `export` command."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from ectsearch.cli.options import AllowMismatch, RunDirectory


def export(
    run: RunDirectory,
    out: Annotated[Path, typer.Option(metavar="MODEL.onnx", help="The output file.")],
    convention: Annotated[
        Literal["atlas", "cms", "generic"],
        typer.Option(
            "--for",
            help="The variable names, units and tensor layout: an experiment's, or `generic` for the layout's own "
            "names in GeV and mm.",
        ),
    ] = "atlas",
    data: Annotated[
        Path | None,
        typer.Option(help="The data set used to check the export and compute the cuts. [default: the run's data set]"),
    ] = None,
    trial: Annotated[int | None, typer.Option(help="The id of the trial to export. [default: the winner]")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace existing files.")] = False,
    preselected_tracks: Annotated[
        bool,
        typer.Option(
            "--preselected-tracks", help="Confirm that the caller applies the track cuts that the graph cannot express."
        ),
    ] = False,
    allow_mismatch: AllowMismatch = False,
    auxiliary: Annotated[bool, typer.Option("--auxiliary", help="Add the outputs of the auxiliary heads.")] = False,
) -> None:
    """Export a run's best model to ONNX, checked against PyTorch, with reference values and working points."""
    from ectsearch import api
    from ectsearch.report.text_table import format_table

    result = api.export(
        run,
        out,
        convention=convention,
        data=data,
        trial=trial,
        overwrite=overwrite,
        preselected_tracks=preselected_tracks,
        allow_mismatch=allow_mismatch,
        auxiliary=auxiliary,
    )
    convention_title = "generic use" if convention == "generic" else convention.upper()
    print(f"Exported {result.trial} for {convention_title} at opset {result.opset}:")
    for path in filter(None, (result.model, *result.config_files, result.reference, result.cuts)):
        print(f"  {path}")
    print(f"ONNX Runtime and PyTorch differ by at most {result.max_difference:.1e} on {result.checked_jet_count} jets.")
    if not result.working_points:
        return
    print(f"\nCuts on {result.discriminant}, and their efficiencies on the validation split:")
    rows = (
        [point.name, f"{point.cut:.4f}", *(f"{efficiency:.2%}" for efficiency in point.efficiencies.values())]
        for point in result.working_points
    )
    print(format_table(["point", "cut", *result.working_points[0].efficiencies], rows, alignments="<>"))
