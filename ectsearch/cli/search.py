"""The `tune` and `train` commands. Their options are the fields of `TuneOptions`."""

import re
from collections.abc import Callable
from dataclasses import MISSING, Field
from inspect import Parameter, Signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn

import typer

from ectsearch.cli.options import build_option
from ectsearch.errors import UserError
from ectsearch.options import get_option_fields

if TYPE_CHECKING:
    from ectsearch.cluster.forecast import Forecast

_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
# Options that the command line takes as text, and parses in `_run_command`.
_TEXT_OPTIONS = {
    "settings": Annotated[list[str] | None, build_option("settings", "--set", metavar="KEY=VALUE")],
    "time_budget": Annotated[str | None, build_option("time_budget", metavar="TIME")],
}
_DRY_RUN = Annotated[bool, typer.Option("--dry-run", help="Check paths and resources, and estimate the cost.")]


def _parse_settings(assignments: list[str]) -> dict[str, str]:
    for assignment in assignments:
        if "=" not in assignment:
            raise UserError(f"--set takes KEY=VALUE, as in --set width=64, not {assignment!r}.")
    return {name.strip(): value.strip() for name, value in (assignment.split("=", 1) for assignment in assignments)}


def _parse_duration(duration: str) -> float:
    if not (match := re.fullmatch(r"(\d*\.?\d+) *(s|m|min|h|d|)", duration.strip())):
        raise UserError(f"--time-budget takes a duration such as 90s, 20m or 1.5h, not {duration!r}.")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


def _format_duration(seconds: float) -> str:
    unit = next((unit for unit in ("d", "h", "min") if seconds >= 2 * _SECONDS_PER_UNIT[unit]), "s")
    return f"{seconds / _SECONDS_PER_UNIT[unit]:.3g} {unit}"


def _print_forecast_and_exit(forecast: Forecast) -> NoReturn:
    fastest, slowest = map(_format_duration, (min(forecast.epoch_seconds), max(forecast.epoch_seconds)))
    remaining = "any number" if forecast.remaining_trial_count is None else forecast.remaining_trial_count
    print(f"Run: {forecast.output_directory}, {forecast.finished_trial_count} trial(s) finished, {remaining} remaining")
    print(f"Resources: {forecast.allocation}")
    print(f"Epoch: {fastest} to {slowest}, for {len(forecast.epoch_seconds)} model(s) on {forecast.device_description}")
    if forecast.remaining_trial_count:
        pruned, unpruned = map(_format_duration, forecast.training_seconds)
        print(f"Training: about {pruned} with pruning, {unpruned} without, excluding start-up and finalists")
    print(f"Checkpoints: up to about {forecast.checkpoint_bytes / 1e6:.1f} MB\nNothing was trained.")
    raise typer.Exit


def _build_parameter(option: Field[Any]) -> Parameter:
    annotation: Any
    if option.default is MISSING:
        annotation = Annotated[str, typer.Argument(metavar=option.name.upper(), help=option.metadata["help"])]
        return Parameter(option.name, Parameter.KEYWORD_ONLY, annotation=annotation)
    value_type = Path | None if option.type == Path | str | None else option.type
    annotation = _TEXT_OPTIONS.get(option.name) or Annotated[value_type, build_option(option.name)]
    return Parameter(option.name, Parameter.KEYWORD_ONLY, default=option.default, annotation=annotation)


def _run_command(kind: Literal["tune", "train"], dry_run: bool, options: dict[str, Any]) -> None:
    from ectsearch import api
    from ectsearch.cli.display import display_progress, print_run_summary

    options["settings"] = _parse_settings(options["settings"] or [])
    if options.get("time_budget") is not None:
        options["time_budget"] = _parse_duration(options["time_budget"])
    with display_progress(live_table=kind == "tune") as observe:
        run = getattr(api, kind)(**options, observe=observe, preview=_print_forecast_and_exit if dry_run else None)
    print_run_summary(run)


def _build_command(kind: Literal["tune", "train"], description: str) -> Callable[..., None]:
    def run_command(**options: Any) -> None:
        _run_command(kind, options.pop("dry_run"), options)

    parameters = [_build_parameter(option) for option in get_option_fields(kind) if not option.metadata["is_api_only"]]
    parameters.append(Parameter("dry_run", Parameter.KEYWORD_ONLY, default=False, annotation=_DRY_RUN))
    run_command.__name__, run_command.__doc__ = kind, description
    run_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return run_command


tune = _build_command("tune", "Search for the best model. Repeat the command to resume; raise --trials to extend.")
train = _build_command("train", "Train one configuration. Repeat the command to resume.")
