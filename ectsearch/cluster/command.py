"""A parsed `tune` or `train` command line that will run on another machine."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Command:
    """A command line and the option values that submission depends on.

    Attributes:
        arguments: The unmodified arguments, starting with `tune` or `train`.
        model: The MODEL argument.
        data: The value of `--data`, if given.
        out: The value of `--out`, if given.
        space: The value of `--space`, if given.
    """

    arguments: list[str]
    model: str
    data: Path | None = None
    out: Path | None = None
    space: Path | None = None
