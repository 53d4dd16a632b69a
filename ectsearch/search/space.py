"""Search spaces, which give each setting a fixed value, a list of choices or a range."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from pydantic import BaseModel, ConfigDict, FiniteFloat

from ectsearch.data.dataset import DataSet
from ectsearch.data.schema import Schema
from ectsearch.errors import UserError
from ectsearch.models.registry import get_model_spec
from ectsearch.runs.run import SearchConfig
from ectsearch.search.settings import build_trial_config, check_setting_name, get_setting_types, validate_setting
from ectsearch.training.recipes import build_configs, get_auxiliary_targets
from ectsearch.training.requirements import find_unmet_requirement
from ectsearch.yaml_files import parse_yaml, validate_content

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# The directory is inside the package in a wheel, and next to it in a checkout.
SPACES_DIRECTORY = _PACKAGE_DIRECTORY / "search_spaces"
if not SPACES_DIRECTORY.is_dir():
    SPACES_DIRECTORY = _PACKAGE_DIRECTORY.parent / "search_spaces"

MAX_CHOICE_COUNT = 512
MAX_COMBINATION_COUNT = MAX_CHOICE_COUNT**2

type Space = dict[str, Any]  # maps a setting's name to an entry: a list of choices, or a `Range` as a dictionary


class Range(BaseModel):
    """The values from `low` to `high` inclusive, sampled on a `log` scale or at multiples of `step` if given."""

    model_config = ConfigDict(extra="forbid")
    low: FiniteFloat
    high: FiniteFloat
    log: bool = False
    step: FiniteFloat | None = None


def get_default_space_path(model: str) -> Path | None:
    """Return the file of the default space of `model`, or None if its spec defines the space in code."""
    space = get_model_spec(model).default_space
    return None if isinstance(space, Mapping) else SPACES_DIRECTORY / space


def get_space_origin(path: Path | None, model: str) -> str:
    """Return how error messages name the space file `path`, or the default space of `model` if `path` is None."""
    return str(path or get_default_space_path(model) or f"The default space of {model}")


def read_space(path: Path | None, model: str, task: str, dataset: DataSet) -> tuple[Space, dict[str, Any]]:
    """Read the space file `path`, or the default space if `path` is None, for `model`, `task` and `dataset`.

    A list under `exclude_inputs` is a list of choices, as for any setting. Each choice is a list of names or a string.

    Returns:
        The searched settings, and the settings that the space fixes.

    Raises:
        UserError: The file is unreadable, or a name, value or range in it is invalid.
    """
    origin, path = get_space_origin(path, model), path or get_default_space_path(model)
    content = parse_yaml(path, origin) if path else get_model_spec(model).default_space
    if not isinstance(content, Mapping) or not content:
        raise UserError(
            f"{origin} must map settings to values, as in `width: [32, 64]`. See {SPACES_DIRECTORY / 'ect.yaml'}."
        )
    space: Space = {}
    fixed_settings = {}
    for key, entry in content.items():
        name = str(key)
        if isinstance(entry, list | tuple | Mapping):
            space[name] = _validate_entry(name, entry, model, task, dataset, origin)
        else:
            fixed_settings[name] = validate_setting(name, entry, model, task, dataset, origin)
    return space, fixed_settings


def _validate_entry(name: str, entry: Any, model: str, task: str, dataset: DataSet, origin: str) -> Any:
    check_setting_name(name, model, task, dataset.schema, origin)
    if isinstance(entry, Mapping):
        entry = validate_content(Range, entry, f"{origin}: {name}").model_dump()
        for key in ("low", "high", "step"):
            if entry[key] is not None:
                entry[key] = validate_setting(name, entry[key], model, task, dataset, origin)
    elif len(entry) > MAX_CHOICE_COUNT:
        raise UserError(
            f"{origin}: {name} has {len(entry)} choices, and the limit is {MAX_CHOICE_COUNT}. Give a range instead."
        )
    else:
        entry = list(dict.fromkeys(validate_setting(name, choice, model, task, dataset, origin) for choice in entry))
    try:
        _build_distribution(entry, get_setting_types(model, task, dataset.schema)[name])
    except ValueError as error:
        raise UserError(f"{origin}: {name}: {error}") from error
    return entry


def _build_distribution(entry: Any, setting_type: Any) -> BaseDistribution:
    """Build the Optuna distribution of the space's `entry` for a setting of `setting_type`."""
    if isinstance(entry, list):
        return CategoricalDistribution(entry)
    if setting_type is int:
        return IntDistribution(entry["low"], entry["high"], entry["log"], 1 if entry["step"] is None else entry["step"])
    if setting_type is float:
        return FloatDistribution(**entry)
    raise ValueError("a range needs a numeric setting. Give a list of choices.")


def build_distributions(config: SearchConfig) -> dict[str, BaseDistribution]:
    """Build the Optuna distribution of each setting in `config.space`."""
    setting_types = get_setting_types(config.model, config.task, config.schema)
    return {name: _build_distribution(entry, setting_types[name]) for name, entry in config.space.items()}


def limit_neighbour_count(space: Space, settings: dict[str, Any], dataset: DataSet) -> tuple[Space, int]:
    """Clip `k` in `space` to the number of neighbours in the longest jet. All larger values give the same model.

    Args:
        space: The searched settings.
        settings: The fixed settings, which give `max_tracks` if it is not searched.
        dataset: The training data.

    Returns:
        The clipped space, and the maximum `k`.
    """
    max_tracks = max(_get_choices_or_bounds(space.get("max_tracks", [settings["max_tracks"]])))
    max_k = max(1, min(dataset.max_track_count, max_tracks * len(dataset.schema.collections)) - 1)
    entry = space.get("k")
    if isinstance(entry, dict) and entry["step"] and entry["low"] > 0:  # `check_space` rejects a lower bound below 1
        entry = list(range(entry["low"], min(entry["high"], max_k + entry["step"]) + 1, entry["step"]))
        entry = entry or [max_k]
    if isinstance(entry, list):
        return space | {"k": list(dict.fromkeys(min(k, max_k) for k in entry))}, max_k
    if entry is not None:
        return space | {"k": entry | {bound: min(entry[bound], max_k) for bound in ("low", "high")}}, max_k
    return space, max_k


def list_input_variants(
    space: Space, fixed_settings: dict[str, Any], task: str, schema: Schema
) -> list[dict[str, Any]]:
    """Return, for each `exclude_inputs` of a search, the overrides with which a trial reads the most columns.

    Args:
        space: The searched settings.
        fixed_settings: The settings that the user fixed.
        task: The name of the main task.
        schema: The data set's schema.
    """
    entries = {name: [value] for name, value in fixed_settings.items()} | space
    names = [name for name in ("jet_inputs", *get_auxiliary_targets(task, schema)) if name in entries]
    overrides = {name: max(_get_choices_or_bounds(entries[name])) for name in names}
    return [overrides | {"exclude_inputs": value} for value in entries.get("exclude_inputs", [])] or [overrides]


def check_requirements(config: SearchConfig, variants: list[dict[str, Any]], names: Collection[str]) -> None:
    """Raise `UserError` if one of the settings `names` has a value that the `variants` of `config` do not support.

    `mirror` must be valid for every variant. Any other setting is omitted from a trial that lacks its inputs.
    """
    model_configs = [
        build_configs(config.model, config.settings | variant, config.task, config.schema)[0] for variant in variants
    ]
    for name in sorted(names):
        for value in _get_choices_or_bounds(config.space.get(name, [config.settings[name]])):
            requirements = [find_unmet_requirement(name, value, model_config) for model_config in model_configs]
            if any(requirements) if name == "mirror" else all(requirements):
                raise UserError(f"{name}={value} needs {next(filter(None, requirements))}. Remove this setting.")


def contains_value(entry: Any, value: Any) -> bool:
    """Return whether the space's `entry` can produce `value`."""
    if isinstance(entry, list):
        return value in entry
    step_count = (value - entry["low"]) / entry["step"] if entry["step"] else 0
    return bool(entry["low"] <= value <= entry["high"] and abs(step_count - round(step_count)) < 1e-8)


def _get_choices_or_bounds(entry: Any) -> list[Any]:
    return entry if isinstance(entry, list) else [entry["low"], entry["high"]]


def _enumerate_values(entry: Any) -> Sequence[Any]:
    if isinstance(entry, dict) and isinstance(entry["low"], int):
        return range(entry["low"], entry["high"] + 1, entry["step"] or 1)[:MAX_CHOICE_COUNT]
    return _get_choices_or_bounds(entry)


def _get_coupled_entries(config: SearchConfig) -> Space:
    return {name: config.space[name] for name in get_model_spec(config.model).coupled_settings if name in config.space}


def get_config_error(config: SearchConfig, params: dict[str, Any]) -> str | None:
    """Return why a trial with `params` is invalid in the search `config`, or None if it is valid."""
    try:
        build_trial_config(config, params, config.seed)
    except UserError as error:
        return str(error)
    return None


def find_valid_combinations(config: SearchConfig) -> Iterator[dict[str, Any]]:
    """Yield the valid combinations of the coupled settings in `config.space`, which random sampling can miss."""
    entries = _get_coupled_entries(config)
    combinations = itertools.product(*map(_enumerate_values, entries.values()))
    for values in itertools.islice(combinations, MAX_COMBINATION_COUNT):
        if get_config_error(config, params := dict(zip(entries, values, strict=True))) is None:
            yield params


def check_space(config: SearchConfig, origin: str) -> None:
    """Raise `UserError`, prefixed with `origin`, if `config` has an out-of-range value or no valid combination."""
    for name, entry in config.space.items():
        for value in _get_choices_or_bounds(entry):
            try:
                build_configs(config.model, config.settings | {name: value}, config.task, config.schema)
            except UserError as error:
                raise UserError(f"{origin}: {error}") from error
    if next(find_valid_combinations(config), None) is None:
        example = {name: _get_choices_or_bounds(entry)[0] for name, entry in _get_coupled_entries(config).items()}
        prefix = "no combination of its values is a valid model: " if example else ""
        raise UserError(f"{origin}: {prefix}{get_config_error(config, example)}")
