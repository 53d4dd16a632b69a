"""Validates the flat settings that users give, and converts them to a `TrialConfig`."""

import difflib
import math
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, get_type_hints

from ectsearch.data.dataset import DataSet
from ectsearch.data.schema import PAPER_SCHEMA, Schema
from ectsearch.data.tasks import DEFAULT_TASK
from ectsearch.errors import UserError
from ectsearch.models.registry import get_model_spec
from ectsearch.runs.run import SearchConfig
from ectsearch.training.config import TrainConfig, TrialConfig
from ectsearch.training.recipes import build_configs, get_default_settings, get_supported_settings
from ectsearch.training.requirements import find_missing_column
from ectsearch.yaml_files import validate_content

MAX_INTEGER = 2**31 - 1

_TRAIN_SETTING_TYPES = get_type_hints(TrainConfig)


def get_setting_types(model: str, task: str = DEFAULT_TASK, schema: Schema = PAPER_SCHEMA) -> dict[str, Any]:
    """Return the type annotation of every model and training setting of `model`, for `task` on data with `schema`."""
    declared_types = get_model_spec(model).setting_types | _TRAIN_SETTING_TYPES
    return {name: declared_types.get(name, float) for name in get_default_settings(model, task, schema)}


def check_setting_name(name: str, model: str, task: str, schema: Schema, origin: str) -> None:
    """Raise `UserError`, prefixed with `origin`, unless `model` uses the setting `name` for `task` and `schema`."""
    defaults, unused_names = get_default_settings(model, task, schema), get_model_spec(model).unused_settings
    if name not in defaults:
        matches = difflib.get_close_matches(name, defaults, 1)
        hint = f"Did you mean {matches[0]}? " if matches else ""
        valid_names = ", ".join(valid_name for valid_name in defaults if valid_name not in unused_names)
        raise UserError(f"{origin}: there is no setting {reprlib.repr(name)}. {hint}The settings are {valid_names}.")
    if name in unused_names:
        raise UserError(f"{origin}: {model} does not use the setting {name}. Remove it.")


def validate_setting(name: str, value: Any, model: str, task: str, dataset: DataSet, origin: str) -> Any:
    """Convert a value that the user gave to the type of its setting.

    Args:
        name: The setting.
        value: Its value, which may be a string from the command line.
        model: The model that must use the setting.
        task: The name of the main task.
        dataset: The data set that must have the columns that the value requires.
        origin: The option or file that gave the value, for error messages.

    Raises:
        UserError: The name or the type is invalid, or `dataset` lacks a column. The config classes check ranges.
    """
    check_setting_name(name, model, task, dataset.schema, origin)
    setting_type = get_setting_types(model, task, dataset.schema)[name]
    assignment = f"{origin}: {name}={reprlib.repr(value)}"
    if name == "exclude_inputs":
        return _join_excluded_names(value, assignment)
    if isinstance(value, bool) and setting_type is not bool:
        raise UserError(f"{assignment} is invalid: {name} is not a boolean setting.")
    value = validate_content(setting_type, value, assignment)
    if isinstance(value, int) and abs(value) > MAX_INTEGER:
        raise UserError(f"{assignment} is out of range. The limit of an integer setting is {MAX_INTEGER}.")
    # A custom config class may have no range check, and JSON cannot store these values.
    if isinstance(value, float) and not math.isfinite(value) and name in get_model_spec(model).custom_settings:
        raise UserError(f"{assignment} is not finite. Give a finite number.")
    if (name, value) == ("vertices", "truth"):
        raise UserError(f"{origin}: generator truth is an input only with the --truth-vertices flag.")
    if column := find_missing_column(name, value, dataset.columns):
        raise UserError(f"{origin}: {name}={value} needs the column {column}, which {dataset.path} lacks.")
    return value


def _join_excluded_names(value: Any, assignment: str) -> str:
    """Return the names in a list, or in a string `a,b` or `[a, b]`, sorted so that equal exclusions compare equal."""
    names = [] if value is None else [value.strip().strip("[]")] if isinstance(value, str) else value
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise UserError(f"{assignment} is invalid. Give a list of names, comma-separated names, or none.")
    unique_names = {name.strip(" '\"") for name in ",".join(names).split(",")} - {""}
    return "" if unique_names == {"none"} else ",".join(sorted(unique_names))


def get_recipe_settings(
    recipe: str,
    model: str,
    task: str,
    dataset: DataSet,
    truth_vertices: bool,
    variants: Sequence[Mapping[str, Any]] = ({},),
) -> dict[str, Any]:
    """Return every setting of `recipe` for `model` and `task`, adapted to `dataset` and to `variants`.

    `get_supported_settings` describes `variants`.
    `vertices` is `truth` if `truth_vertices` is set, and otherwise `file` if `dataset` has reconstructed vertices.
    """
    settings = get_supported_settings(recipe, model, task, dataset.columns, dataset.schema, variants)
    if truth_vertices:
        if find_missing_column("vertices", "truth", dataset.columns):
            raise UserError(f"--truth-vertices needs generator vertices, and {dataset.path} has none. Remove the flag.")
        settings["vertices"] = "truth"
    elif not find_missing_column("vertices", "file", dataset.columns):
        settings["vertices"] = "file"
    return settings


def build_trial_config(config: SearchConfig, params: dict[str, Any], seed: int) -> TrialConfig:
    """Build the config of a trial with `seed`, in which `params` override the settings of the search's `config`.

    Raises:
        UserError: A value, or a combination of values, is invalid.
    """
    model_config, train_config = build_configs(config.model, config.settings | params, config.task, config.schema)
    get_model_spec(config.model).check_config(model_config)
    return TrialConfig(model_config, train_config, config.max_epochs, seed, config.objective)
