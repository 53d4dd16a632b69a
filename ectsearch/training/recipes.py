"""Recipes, which are named sets of settings, and the conversion of flat settings to configs."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from ectsearch.data.schema import PAPER_SCHEMA, VERTEX_TASK, Column, Schema
from ectsearch.data.tasks import DEFAULT_TASK, get_task
from ectsearch.errors import UserError
from ectsearch.models.config import ModelConfig
from ectsearch.models.registry import get_model_spec
from ectsearch.training.config import CHARM_CLASS, LOSS_SUFFIX, TrainConfig
from ectsearch.training.requirements import DISABLED_VALUES, find_missing_column, find_unmet_requirement

_TRAIN_DEFAULTS = {field.name: field.default for field in fields(TrainConfig) if "help" in field.metadata}
# MLflow logs these as parameters, in the same namespace as the settings.
_RUN_PARAMETER_NAMES = ("seed", "task", "recipe", "max_epochs", "objective", "data_fingerprint")

_BEST_SETTINGS = {
    "width": 32,
    "heads": 2,
    "depth": 2,
    "class_depth": 1,
    "features": "rich",
    "crossings": True,
    "vertices": "none",
    "jet_dropout": 0.0,
    "optimizer": "muon",
    "schedule": "one-cycle",
    "lr": 8e-3,
    "batch_size": 256,
    "weight_decay": 0.2,
    "mirror": True,
    "vertex_loss": 1.0,
}
_BEST_CHARM_WEIGHT = 0.33
_BEST_ITEM_TASK_WEIGHT, _BEST_JET_TASK_WEIGHT = 1.0, 0.5


@dataclass(frozen=True)
class Recipe:
    """A recipe, resolved for one model and task.

    Attributes:
        settings: The values that override `get_default_settings`.
        max_epochs: The default number of epochs of `train`.
    """

    settings: dict[str, Any]
    max_epochs: int


def get_auxiliary_targets(task: str, schema: Schema) -> dict[str, Column]:
    """Return the targets of `schema` other than that of the main `task`, by the name of their `NAME_loss` setting."""
    main_target = get_task(task, schema).regression_target
    return {column.name + LOSS_SUFFIX: column for column in schema.get_columns("target") if column != main_target}


def get_default_settings(model: str, task: str = DEFAULT_TASK, schema: Schema = PAPER_SCHEMA) -> dict[str, Any]:
    """Return the default of every model and training setting of `model`, for `task` on data with `schema`.

    Raises:
        UserError: A custom model's config class declares a setting with a reserved name.
    """
    spec, training_defaults = get_model_spec(model), _TRAIN_DEFAULTS.copy()
    training_defaults |= dict.fromkeys(get_auxiliary_targets(task, schema), 0.0)
    for name in spec.custom_settings:
        if name in training_defaults or name in _RUN_PARAMETER_NAMES:
            raise UserError(f"{spec.config_class.__name__}.{name} has the name of a training parameter. Rename it.")
    return spec.default_settings | training_defaults


def get_recipe(name: str, model: str, task: str, schema: Schema = PAPER_SCHEMA) -> Recipe:
    """Return the recipe `name` for `model`, and for `task` on data with `schema`.

    In increasing precedence, its settings are the shared recipe's, the defaults that a custom config class declares,
    and those in the model's `ModelSpec.recipes`.

    Raises:
        UserError: The recipe is unknown, or has an unknown setting.
    """
    spec = get_model_spec(model)
    if name not in (recipe_names := dict.fromkeys(("best", "paper", *spec.recipes))):
        raise UserError(f"Unknown recipe {name!r}. Use {' or '.join(recipe_names)}.")
    overrides = spec.recipes.get(name, {})
    overrides = dict(overrides(task) if callable(overrides) else overrides)
    if unknown_names := sorted(overrides.keys() - get_default_settings(model, task, schema).keys()):
        raise UserError(
            f"The recipe {name!r} of {model} has unknown settings: {', '.join(unknown_names)}. Declare them in its "
            "config class, or remove them."
        )
    if name == "paper":
        return Recipe({"reweight": False} | spec.custom_settings | overrides, max_epochs=100)
    if name == "best":
        task_settings = _get_best_task_settings(task, schema)
        return Recipe(_BEST_SETTINGS | task_settings | spec.custom_settings | overrides, max_epochs=10)
    base = get_recipe("best", model, task, schema)
    return Recipe(base.settings | overrides, base.max_epochs)


def _get_best_task_settings(task: str, schema: Schema) -> dict[str, float]:
    settings = {
        name: _BEST_JET_TASK_WEIGHT if column.is_per_jet else _BEST_ITEM_TASK_WEIGHT
        for name, column in get_auxiliary_targets(task, schema).items()
    }
    if task == DEFAULT_TASK and schema.classes[0] == "b" and {CHARM_CLASS, "light"} <= set(schema.classes):
        settings["charm_weight"] = _BEST_CHARM_WEIGHT
    return settings


def get_supported_settings(
    recipe: str,
    model: str,
    task: str,
    columns: Collection[str],
    schema: Schema = PAPER_SCHEMA,
    variants: Sequence[Mapping[str, Any]] = ({},),
) -> dict[str, Any]:
    """Return every setting of `recipe` for `model` and `task`, disabling those whose requirements are not met.

    Args:
        recipe: The recipe's name.
        model: The model's name.
        task: The main task's name.
        columns: The data set's columns.
        schema: The data set's schema.
        variants: The overrides that select the inputs and auxiliary tasks of the run's trials. `mirror` stays enabled
            only if all of them support it, and any other setting if one of them does.
    """
    settings = get_default_settings(model, task, schema) | get_recipe(recipe, model, task, schema).settings
    max_counts = [collection.max_count or 0 for collection in schema.collections]
    settings["max_tracks"] = max(settings["max_tracks"], *max_counts)
    configs = [build_configs(model, settings | dict(variant), task, schema)[0] for variant in variants]
    loss_names = (VERTEX_TASK + LOSS_SUFFIX, *get_auxiliary_targets(task, schema))
    for name, disabled_value in (DISABLED_VALUES | dict.fromkeys(loss_names, 0.0)).items():
        requirements = [find_unmet_requirement(name, settings[name], config) for config in configs]
        is_unsupported = any(requirements) if name == "mirror" else all(requirements)
        if is_unsupported or find_missing_column(name, settings[name], columns):
            settings[name] = disabled_value
    return settings


def build_configs(
    model: str, settings: Mapping[str, Any], task: str = DEFAULT_TASK, schema: Schema = PAPER_SCHEMA
) -> tuple[ModelConfig, TrainConfig]:
    """Build the configs of `model` from flat `settings`, for `task` on data with `schema`.

    A missing setting takes its default, and other keys are ignored. `ModelSpec.check_config` checks combinations.
    A search can vary `exclude_inputs` independently, so auxiliary tasks, pair features and the vertex finder are
    disabled if it excludes the collections that they require.

    Raises:
        UserError: A value is out of range.
    """
    main_task, targets = get_task(task, schema), get_auxiliary_targets(task, schema)
    train_config = TrainConfig(
        **{name: settings[name] for name in _TRAIN_DEFAULTS if name in settings},
        target_weights={column.name: settings.get(name, 0.0) for name, column in targets.items()},
    )
    regression_target = main_task.regression_target.name if main_task.regression_target else ""
    config = get_model_spec(model).build_config(
        model, len(main_task.classes), settings, schema=schema, regression_target=regression_target
    )
    auxiliary_tasks = tuple(
        name
        for name, weight in train_config.task_weights.items()
        if weight and not find_unmet_requirement(name + LOSS_SUFFIX, weight, config)
    )
    disabled_inputs: dict[str, Any] = {
        name: DISABLED_VALUES[name]
        for name in ("crossings", "vertices")
        if find_unmet_requirement(name, getattr(config, name), config)
    }
    return replace(config, auxiliary_tasks=auxiliary_tasks, **disabled_inputs), train_config
