"""One `ModelSpec` per model family, built-in or custom. Importing this module does not import torch."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin, get_type_hints

from ectsearch.data.schema import Schema
from ectsearch.errors import UserError
from ectsearch.models.config import ModelConfig

if TYPE_CHECKING:
    from ectsearch.models.network import Network

# Settings by name, or a function that returns them for a task's name.
type RecipeSettings = Mapping[str, Any] | Callable[[str], Mapping[str, Any]]

SIZE_SETTINGS = ("k", "depth", "width", "heads", "class_depth", "max_tracks")
LATENCY_INDEPENDENT_SETTINGS = ("dropout", "jet_dropout")
# The fields of `TrainConfig` that affect inference latency.
_INFERENCE_SETTINGS = ("precision", "cuda_graphs")
_NON_SETTING_FIELDS = ("model", "classes", "schema", "regression_target", "auxiliary_tasks")


@dataclass(frozen=True)
class ModelSpec:
    """The network, settings, recipes and search space of a model family.

    Attributes:
        network: The `Network` subclass. A built-in family gives its import path, to defer importing torch.
        config_class: `ModelConfig`, or a frozen dataclass that extends it. Each added field is a setting, with a
            default and the type `bool`, `int`, `float`, `str` or a `Literal` of strings.
        recipes: Settings by recipe name. They override the shared recipe of that name; a new name extends `best`.
        default_space: The space that `tune` searches without `--space`: a mapping in the format of a space file, or
            the path of such a file. A relative path names a file in ectsearch's `search_spaces` directory.
        validate: A function of the config that raises `ValueError` for an invalid combination of settings. A search
            skips such combinations.
        coupled_settings: The settings that `validate` reads. A search enumerates them to find a valid combination.
        unused_settings: The settings that the network ignores. Setting or searching one is an error.
        size_settings: The numeric settings whose increase never reduces latency. A search with a latency budget skips
            models that are at least as large as one that exceeded it.
        latency_independent_settings: The model settings that do not affect inference latency. Trials that differ only
            in these share a latency measurement.
    """

    network: "type[Network] | str"
    config_class: type[ModelConfig] = ModelConfig
    recipes: Mapping[str, RecipeSettings] = field(default_factory=dict)
    default_space: Mapping[str, Any] | Path = Path("custom.yaml")
    validate: Callable[[Any], None] | None = None
    coupled_settings: Sequence[str] = ("width", "heads")
    unused_settings: Sequence[str] = ()
    size_settings: Sequence[str] = SIZE_SETTINGS
    latency_independent_settings: Sequence[str] = LATENCY_INDEPENDENT_SETTINGS

    @cached_property
    def default_settings(self) -> dict[str, Any]:
        """The default of each model setting, in declaration order."""
        return {item.name: item.default for item in fields(self.config_class) if item.name not in _NON_SETTING_FIELDS}

    @cached_property
    def custom_settings(self) -> dict[str, Any]:
        """The default of each setting that `config_class` adds to `ModelConfig` or declares again."""
        inherited_fields = fields(ModelConfig)
        return {item.name: item.default for item in fields(self.config_class) if item not in inherited_fields}

    @cached_property
    def setting_types(self) -> dict[str, Any]:
        """The type annotation of each model setting."""
        annotations = get_type_hints(self.config_class)
        return {name: annotations[name] for name in self.default_settings}

    def get_network_class(self) -> "type[Network]":
        """Return the network class, importing its module if necessary."""
        return pkgutil.resolve_name(self.network) if isinstance(self.network, str) else self.network

    def get_architecture(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return those of `settings` that affect inference latency. Journals store its hash as a key."""
        names = (*self.default_settings, *_INFERENCE_SETTINGS)
        return {
            name: settings[name] for name in names if name in settings and name not in self.latency_independent_settings
        }

    def build_config(self, model: str, class_count: int, settings: Mapping[str, Any], **fields: Any) -> ModelConfig:
        """Build the config of `model` with `class_count` outputs from the model settings among `settings`.

        `fields` are `schema`, `regression_target` and `auxiliary_tasks`. A missing setting takes its default.
        Combinations are not checked; see `check_config`.

        Raises:
            UserError: A value is out of range.
        """
        values = {name: settings[name] for name in self.default_settings if name in settings}
        try:
            return self.config_class(model, class_count, **values, **fields)
        except ValueError as error:
            raise UserError(str(error)) from error

    def check_config(self, config: ModelConfig) -> None:
        """Raise `UserError` if `config` has the wrong class or an invalid combination of settings."""
        if not isinstance(config, self.config_class):
            raise UserError(f"{config.model} requires a {self.config_class.__name__}, not a {type(config).__name__}.")
        try:
            if self.validate:
                self.validate(config)
        except ValueError as error:
            raise UserError(str(error)) from error


def _check_heads_divide_width(config: ModelConfig) -> None:
    if config.width % config.heads:
        raise ValueError(f"heads ({config.heads}) must divide width ({config.width}).")


BUILTIN_MODELS: Mapping[str, ModelSpec] = {
    "ect": ModelSpec(
        network="ectsearch.models.networks.ect:ECT",
        recipes={
            "paper": lambda task: {"batch_size": 512} if task in ("b-vs-c", "b-vs-light") else {},
            "best": {"edge_collections": "first"},
        },
        default_space=Path("ect.yaml"),
        validate=_check_heads_divide_width,
    ),
    "particlenet": ModelSpec(
        network="ectsearch.models.networks.particlenet:ParticleNet",
        recipes={"paper": {"depth": 3, "dropout": 0.1, "lr": 1e-3}, "best": {"depth": 3}},
        default_space=Path("particlenet.yaml"),
        unused_settings=("heads", "class_depth", "attention_bias"),
    ),
    "part": ModelSpec(
        network="ectsearch.models.networks.part:ParT",
        recipes={"paper": {"depth": 8, "dropout": 0.1, "lr": 1e-3, "optimizer": "ranger", "schedule": "cosine"}},
        default_space=Path("part.yaml"),
        validate=_check_heads_divide_width,
        unused_settings=("k", "attention_bias", "edge_collections"),
    ),
}

_custom_specs: dict[type, ModelSpec] = {}


def register_model(spec: ModelSpec) -> None:
    """Register `spec` for the custom network `spec.network` and its subclasses.

    Call this at the top level of the module that defines the network. The model is named `module:Class`, so every
    process that imports the network also registers its spec.

    Raises:
        UserError: `spec` has an invalid network, config class or setting name.
    """
    network = _check_network_class(spec.network, f"ModelSpec.network ({spec.network!r})")
    _check_config_class(spec)
    for attribute in ("coupled_settings", "unused_settings", "size_settings", "latency_independent_settings"):
        names = getattr(spec, attribute)
        if isinstance(names, str) or not set(names) <= spec.default_settings.keys():
            raise UserError(
                f"ModelSpec.{attribute}={names!r} must be a tuple of settings of {spec.config_class.__name__}: "
                f"{', '.join(spec.default_settings)}."
            )
    _custom_specs[network] = spec


def get_model_spec(model: str) -> ModelSpec:
    """Return the spec of `model`: a built-in name, or `module:Class`, whose module this imports.

    A custom network inherits the spec of its nearest registered base class, or else has the default spec.

    Raises:
        UserError: `model` is unknown, cannot be imported or is not a `Network`.
    """
    if model in BUILTIN_MODELS:
        return BUILTIN_MODELS[model]
    if get_user_module(model) is None:
        raise UserError(f"Unknown model {model!r}. Use {', '.join(BUILTIN_MODELS)}, or module:Class for a custom one.")
    try:
        network = _check_network_class(pkgutil.resolve_name(model), model)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import {model} ({error}). Install its module, or add it to PYTHONPATH.") from error
    spec = next((_custom_specs[base] for base in network.__mro__ if base in _custom_specs), ModelSpec(network))
    return spec if spec.network is network else replace(spec, network=network)


def get_user_module(model: str) -> str | None:
    """Return the module name in a custom `model` of the form `module:Class`, or None. Import nothing."""
    module, separator, _ = model.partition(":")
    return module if separator else None


def serialize_model_config(config: ModelConfig) -> dict[str, Any]:
    """Return the fields of `config`, including a custom model's, as plain values."""
    return asdict(config)


def deserialize_model_config(content: Mapping[str, Any]) -> ModelConfig:
    """Rebuild a config from the `content` that `serialize_model_config` returned. A missing setting takes its default.

    This imports a custom model's module, so the caller must first check that the user trusts it.

    Raises:
        UserError: `content` has a setting that the model's config class does not declare, or an invalid value.
    """
    model = content["model"]
    spec = get_model_spec(model)
    if unknown_names := [name for name in content if name not in (*_NON_SETTING_FIELDS, *spec.default_settings)]:
        raise UserError(
            f"The stored {model} has settings that {spec.config_class.__name__} does not declare: "
            f"{', '.join(unknown_names)}. Use the version of its code that trained it."
        )
    return spec.build_config(
        model,
        content["classes"],
        content,
        schema=Schema.from_record(content["schema"]),
        regression_target=content["regression_target"],
        auxiliary_tasks=tuple(content["auxiliary_tasks"]),
    )


def _check_network_class(network: object, description: str) -> "type[Network]":
    from ectsearch.models.network import Network

    if not (isinstance(network, type) and issubclass(network, Network)):
        raise UserError(f"{description} must be a subclass of ectsearch.models.network.Network.")
    return network


def _check_config_class(spec: ModelSpec) -> None:
    config_class = spec.config_class
    # A subclass without the decorator inherits this attribute, and its annotations declare no fields.
    if not (
        isinstance(config_class, type)
        and issubclass(config_class, ModelConfig)
        and "__dataclass_fields__" in vars(config_class)
    ):
        raise UserError(
            f"ModelSpec.config_class ({config_class!r}) must extend ModelConfig and be decorated with "
            "@dataclass(frozen=True)."
        )
    for name, default in spec.custom_settings.items():
        description = f"{config_class.__name__}.{name}"
        if name in _NON_SETTING_FIELDS:
            raise UserError(f"{description} is set by ectsearch. Remove or rename the field.")
        annotation = spec.setting_types[name]
        is_choice = get_origin(annotation) is Literal and all(isinstance(item, str) for item in get_args(annotation))
        # Only these types pass unchanged through `--set`, JSON, MLflow and checkpoints.
        if not is_choice and annotation not in (bool, int, float, str):
            raise UserError(f"{description} has type {annotation}. Use bool, int, float, str or a Literal of strings.")
        if default is MISSING:
            raise UserError(f"{description} has no default. Add a default value.")
        value_types = (int, float) if annotation is float else (annotation,)
        if not (default in get_args(annotation) if is_choice else type(default) in value_types):
            raise UserError(f"{description} has the default {default!r}. Use a value of its type, {annotation}.")
