"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ectsearch.options import get_option_fields

_HELP_TEXTS = {option.name: option.metadata["help"] for option in get_option_fields("tune")}


def build_option(name: str, *flags: str, metavar: str | None = None) -> Any:
    """Return the Typer option for the field `name` of `TuneOptions`. `flags` replace the default `--name`."""
    return typer.Option(*flags or [f"--{name.replace('_', '-')}"], metavar=metavar, help=_HELP_TEXTS[name])


RunDirectory = Annotated[Path, typer.Argument(metavar="RUN", help="The directory of a search or a training.")]
Data = Annotated[Path | None, build_option("data")]
MaxEpochs = Annotated[int | None, build_option("max_epochs")]
Workers = Annotated[int, build_option("workers")]
Seed = Annotated[int, build_option("seed")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
AllowMismatch = Annotated[
    bool, typer.Option("--allow-mismatch", help="Score inputs that differ grossly from the training inputs.")
]
