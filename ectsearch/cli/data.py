"""The `download`, `prepare` and `inspect` commands."""

import json
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer


def prepare(
    files: Annotated[
        list[str], typer.Argument(metavar="FILE...", help="ROOT, HDF5 or Parquet files, directories or globs.")
    ],
    out: Annotated[Path, typer.Option(help="The output directory of the data set.")],
    valid: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Validation file; may be repeated. Default: 10% of the events."),
    ] = None,
    test: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="Test file; may be repeated. Default: 10% of the events."),
    ] = None,
    layout: Annotated[
        str | None,
        typer.Option(
            metavar="NAME_OR_YAML",
            help="A layout YAML, a weaver or Salt config, or the name of a built-in layout. Default: auto-detected.",
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="The random seed of the split and the shuffle.")] = 0,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the data set at --out.")] = False,
) -> None:
    """Convert input files to a shuffled Parquet data set."""
    from ectsearch.data.summary import summarise_dataset
    from ectsearch.ingest.prepare import prepare as prepare_dataset
    from ectsearch.storage.paths import is_s3_path

    dataset = prepare_dataset(
        files, out, valid=valid or (), test=test or (), layout=layout, seed=seed, overwrite=overwrite
    )
    typer.echo(_format_summary(summarise_dataset(dataset)))
    data_argument = shlex.quote(str(dataset.path if is_s3_path(out) else out))
    typer.echo(f"\nNext: ectsearch tune ect --data {data_argument}", err=True)


def inspect(
    data: Annotated[Path | None, typer.Argument(help="A prepared data set. Default: the bundled sample.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the splits, classes, inputs and targets of a data set, and the numbers of dropped jets and tracks."""
    from ectsearch.data.dataset import DataSet
    from ectsearch.data.summary import summarise_dataset

    if data is None:
        typer.echo("No data set given: showing the bundled sample.", err=True)
    summary = summarise_dataset(DataSet.open(data))
    typer.echo(json.dumps(summary, indent=2) if as_json else _format_summary(summary))


def download(
    out: Annotated[Path, typer.Option(help="The output directory.")] = Path("downloads"),
    base_url: Annotated[str | None, typer.Option(help="The URL of a mirror of the record's three files.")] = None,
) -> None:
    """Download the paper's data set (Zenodo record 4044628)."""
    import pooch

    from ectsearch.ingest.download import ZENODO_URL
    from ectsearch.ingest.download import download as download_files

    pooch.get_logger().setLevel("WARNING")  # hides pooch's advice on file hashes, which is meant for developers
    paths = download_files(out, base_url or ZENODO_URL)
    typer.echo("\n".join(map(str, paths)))
    train, valid, test = (shlex.quote(str(path)) for path in paths)
    typer.echo(f"\nNext: ectsearch prepare {train} --valid {valid} --test {test} --out data/zenodo", err=True)


def _format_summary(summary: dict[str, Any]) -> str:
    from ectsearch.report.text_table import format_table

    lines = [f"Data set {summary['path']} (fingerprint {summary['fingerprint']})"]
    if files := summary["files"]:
        source = files[0]["path"] if len(files) == 1 else f"{len(files)} files"
        lines.append(f"From {source}, layout {', '.join(dict.fromkeys(file['layout'] for file in files))}")
    item_title = summary["collections"][0]["name"] if len(summary["collections"]) == 1 else "items"
    rows = [
        [name, *(f"{count:,}" for count in (split["jets"], split["tracks"], *split["flavours"].values()))]
        for name, split in summary["splits"].items()
    ]
    lines += ["", format_table(("split", "jets", item_title, *summary["classes"]), rows, alignments="<>")]
    lines += _format_schema(summary)
    lines += ["", f"Columns: {', '.join(summary['columns'])}"]
    for collection, reasons in summary["left_out"].items():
        lines.append(f"Dropped {collection}:" + ("" if reasons else " none"))
        lines += [f"{count:>14,}  {reason}" for reason, count in reasons.items()]
    return "\n".join([*lines, *summary["notes"]])


def _format_schema(summary: dict[str, Any]) -> list[str]:
    """Return the lines that describe what the data set has in addition to the paper's schema."""
    from ectsearch.report.text_table import format_table

    lines = []
    collections, splits = summary["collections"], list(summary["splits"])
    if len(collections) > 1 or collections[0]["name"] != "tracks":
        rows = [
            [
                collection["name"],
                ", ".join(collection["quantities"]) or "none",
                *(f"{collection['item_counts'].get(split, 0):,}" for split in splits),
            ]
            for collection in collections
        ]
        lines += ["", format_table(("collection", "quantities", *splits), rows, alignments="<<>")]
    for role in ("feature", "target"):
        if rows := list(map(_format_column, summary[f"{role}s"])):
            lines += ["", format_table((role, "encoding", "missing values", "parity"), rows, alignments="<")]
    weights = [
        f"{split} sum {totals['sum']:.6g} ({totals['effective_jet_count']:,.0f} effective jets)"
        for split, totals in summary["weights"].items()
    ]
    references = [f"{tagger} ({', '.join(names)})" for tagger, names in summary["references"].items()]
    entries_by_title = {"Weights": weights, "Spectators": summary["spectators"], "References": references}
    list_lines = [f"{title}: {', '.join(entries)}" for title, entries in entries_by_title.items() if entries]
    return [*lines, "", *list_lines] if list_lines else lines


def _format_column(column: dict[str, Any]) -> list[str]:
    from ectsearch.ingest.layout.spec import PARITY_FACTORS

    if column["categories"]:
        encoding = f"categories {', '.join(f'{category:g}' for category in column['categories'])}"
    else:
        encoding = "linear" if column["transform"] == "none" else f"{column['transform']}(x / {column['scale']:g})"
    if column["sentinel"] is not None:
        missing_values = f"sentinel {column['sentinel']:g}"
    elif column["unknown_category_count"]:
        missing_values = f"{column['unknown_category_count']:,} in no category"
    else:
        missing_values = "NaN or infinite" if column["has_missing"] else "none"
    parity = next((name for name, factors in PARITY_FACTORS.items() if list(factors) == column["parity"]), "unknown")
    return [f"{column['owner']}.{column['name']}", encoding, missing_values, parity]
