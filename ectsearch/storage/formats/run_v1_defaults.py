"""The defaults of all releases that wrote run format 1, which did not record the options that were explicit.

These values are frozen copies. Do not update them when a recipe or a default space changes.
"""

from collections.abc import Collection
from typing import Any

from ectsearch.storage.formats.base import Record

V1_SETTINGS = {
    "k": 16,
    "depth": 4,
    "heads": 8,
    "width": 128,
    "class_depth": 2,
    "dropout": 0.0,
    "jet_dropout": 0.15,
    "attention_bias": "none",
    "max_tracks": 40,
    "features": "paper",
    "crossings": False,
    "jet_inputs": True,
    "vertices": "finder",
    "track_errors": True,
    "lr": 5e-4,
    "batch_size": 1024,
    "optimizer": "adam",
    "schedule": "constant",
    "weight_decay": 0.0,
    "patience": 25,
    "mirror": False,
    "vertex_loss": 0.0,
    "reweight": True,
    "charm_weight": 1.0,
    "precision": "auto",
    "cuda_graphs": True,
}
_PAPER_RECIPES: dict[str, Record] = {
    "particlenet": {"depth": 3, "dropout": 0.1, "lr": 1e-3},
    "part": {"depth": 8, "dropout": 0.1, "lr": 1e-3, "optimizer": "ranger", "schedule": "cosine"},
}
_BEST_RECIPE = {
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
_SEARCH_MAX_EPOCHS = 6
_RECIPE_MAX_EPOCHS = {"best": 10, "paper": 100}

_LR_RANGE = {"low": 1e-3, "high": 2e-2, "log": True, "step": None}
_DEPTH_RANGE = {"low": 1, "high": 4, "log": False, "step": None}
_PART_SPACE = {"depth": _DEPTH_RANGE, "heads": [1, 2, 4, 8], "lr": _LR_RANGE, "width": [16, 24, 32, 48]}
_SPACES: dict[str, Record] = {
    "ect": {"k": [4, 8, 16], **_PART_SPACE},
    "part": _PART_SPACE,
    "particlenet": {"k": [4, 8, 16], "depth": _DEPTH_RANGE | {"low": 2}, "lr": _LR_RANGE, "width": [16, 24, 32, 48]},
}
_CUSTOM_SPACE = {"lr": _LR_RANGE, "width": [16, 32, 64]}


def infer_explicit_options(
    config: Record, columns: Collection[str], max_track_count: int, *, has_space_file: bool
) -> Record:
    """Return the stored form of the options in which `config` differs from the defaults of run format 1.

    Args:
        config: The stored form of the run's config.
        columns: The columns of the run's data set, on which some defaults depend.
        max_track_count: The largest track count of a training jet, which limits the default choices of `k`.
        has_space_file: Whether to assume `--space`. A file that only omits entries of the default space is otherwise
            indistinguishable from `--set` with the recipe's values.
    """
    settings, space = config["settings"], config["space"]
    default_settings = _get_default_settings(config, columns)
    names = {name for name, value in default_settings.items() if name not in space and settings.get(name) != value}
    if config["kind"] == "train":
        default_max_epochs, is_space_explicit = _RECIPE_MAX_EPOCHS.get(config["recipe"]), False
    else:
        default_space = _get_default_space(config["model"], min(max_track_count, settings["max_tracks"]))
        default_max_epochs = _SEARCH_MAX_EPOCHS
        is_space_explicit = has_space_file or any(entry != default_space.get(name) for name, entry in space.items())
        if not is_space_explicit:
            names |= default_space.keys() - space.keys()
    return {
        "setting_names": sorted(names),
        "space": space if is_space_explicit else None,
        "has_max_epochs": config["max_epochs"] != default_max_epochs,
    }


def _get_default_settings(config: Record, columns: Collection[str]) -> dict[str, Any]:
    model, task = config["model"], config["task"]
    if config["recipe"] == "paper":
        settings = V1_SETTINGS | {"reweight": False} | _PAPER_RECIPES.get(model, {})
        if model == "ect" and task in ("b-vs-c", "b-vs-light"):
            settings["batch_size"] = 512
    else:
        settings = V1_SETTINGS | _BEST_RECIPE
        if model == "particlenet":
            settings["depth"] = 3
        if task == "flavour":
            settings["charm_weight"] = 0.33
    if "track_d0_error" not in columns:
        settings["track_errors"] = False
    if "truth_track_vertex" not in columns:
        settings["vertex_loss"] = 0.0
    if "vertex_count" in columns:
        settings["vertices"] = "file"
    return settings


def _get_default_space(model: str, max_track_count: int) -> Record:
    space = _SPACES.get(model, _CUSTOM_SPACE)
    if "k" not in space:
        return space
    return space | {"k": list(dict.fromkeys(min(k, max(1, max_track_count - 1)) for k in space["k"]))}
