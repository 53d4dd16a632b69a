"""Decides whether a command resumes a stored run, given that defaults can change between releases.

A value is compared only if the stored run or the command specifies it explicitly. Where neither does, the run keeps the
default that it started with.
"""

from dataclasses import replace
from typing import Any

from ectsearch.data.dataset import DataSet
from ectsearch.runs.run import ExplicitOptions, SearchConfig
from ectsearch.storage.formats.run import EXPLICIT_OPTIONS_SCHEMA
from ectsearch.storage.formats.run_v1_defaults import infer_explicit_options
from ectsearch.training.recipes import get_default_settings

# The defaults of these options are part of the command line's interface, so they are always compared.
_COMPARED_OPTIONS = ("kind", "model", "task", "recipe", "seed", "objective", "pareto", "latency", "max_latency_us")


def list_differences(stored: SearchConfig, requested: SearchConfig, dataset: DataSet) -> list[str]:
    """Return a message for each difference that prevents `requested`, on `dataset`, from resuming `stored`."""
    differences = []
    if requested.data_fingerprint != stored.data_fingerprint:
        differences.append(
            f"the data set's fingerprint {requested.data_fingerprint} differs from the stored {stored.data_fingerprint}"
        )
    value_pairs = {name: (getattr(stored, name), getattr(requested, name)) for name in _COMPARED_OPTIONS}
    # Another model or data set has other defaults, and listing their differences would hide the cause.
    if not differences and (stored.kind, stored.model) == (requested.kind, requested.model):
        value_pairs |= _get_explicit_value_pairs(stored, requested, dataset)
    return differences + [
        f"{name}={requested_value!r} differs from the stored {stored_value!r}"
        for name, (stored_value, requested_value) in value_pairs.items()
        if stored_value != requested_value
    ]


def _get_explicit_value_pairs(
    stored: SearchConfig, requested: SearchConfig, dataset: DataSet
) -> dict[str, tuple[Any, Any]]:
    stored_explicit, requested_explicit = _get_explicit_options(stored, requested, dataset)
    names = {*stored_explicit.setting_names, *requested_explicit.setting_names}
    if stored_explicit.space != requested_explicit.space:
        names |= {*stored.space, *requested.space}
    stored_values = get_default_settings(requested.model) | stored.settings | stored.space
    requested_values = requested.settings | requested.space
    value_pairs = {name: (stored_values.get(name), requested_values.get(name)) for name in sorted(names)}
    if stored_explicit.has_max_epochs or requested_explicit.has_max_epochs:
        value_pairs["max_epochs"] = stored.max_epochs, requested.max_epochs
    return value_pairs


def _get_explicit_options(
    stored: SearchConfig, requested: SearchConfig, dataset: DataSet
) -> tuple[ExplicitOptions, ExplicitOptions]:
    """Return the explicit options of both configs, inferring those that were not recorded."""

    def infer_options(config: SearchConfig, has_space_file: bool) -> ExplicitOptions:
        content = infer_explicit_options(
            config.serialize(), dataset.columns, dataset.max_track_count, has_space_file=has_space_file
        )
        return ExplicitOptions(**EXPLICIT_OPTIONS_SCHEMA.deserialize(content))

    requested_explicit = requested.explicit or infer_options(requested, False)
    return stored.explicit or infer_options(stored, requested_explicit.space is not None), requested_explicit


def count_explicit_mismatches(stored: SearchConfig, requested: SearchConfig, dataset: DataSet) -> int:
    """Count the options that only one of `stored` and `requested`, both on `dataset`, specifies explicitly."""
    stored_explicit, requested_explicit = _get_explicit_options(stored, requested, dataset)
    return (
        len({*stored_explicit.setting_names} ^ {*requested_explicit.setting_names})
        + ((stored_explicit.space is None) != (requested_explicit.space is None))
        + (stored_explicit.has_max_epochs != requested_explicit.has_max_epochs)
    )


def build_resumed_config(stored: SearchConfig, requested: SearchConfig, dataset: DataSet) -> SearchConfig:
    """Return the effective config when `requested`, on `dataset`, resumes `stored`.

    It is `stored`, with the dataclass default of each setting that was added since, and with the settings that either
    config fixes as its `explicit_names`.
    """
    stored_explicit, requested_explicit = _get_explicit_options(stored, requested, dataset)
    names = sorted({*stored_explicit.setting_names, *requested_explicit.setting_names})
    settings = get_default_settings(stored.model) | stored.settings
    return replace(stored, settings=settings, explicit=replace(stored_explicit, setting_names=names))
