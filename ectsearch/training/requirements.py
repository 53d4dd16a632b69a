"""What a setting requires of a data set's columns, of the model's inputs and of the task."""

from collections.abc import Collection
from typing import Any

from ectsearch.data import schema as standard
from ectsearch.models.config import ModelConfig
from ectsearch.models.features import PAIR_FEATURE_QUANTITIES
from ectsearch.training.augment import get_transformable_columns
from ectsearch.training.config import CHARM_CLASS, LOSS_SUFFIX

# The settings that have requirements, other than `NAME_loss`, each with the value that disables it.
DISABLED_VALUES: dict[str, Any] = {
    "track_errors": False,
    "vertices": "none",
    "crossings": False,
    "mirror": False,
    "reweight": False,
    "charm_weight": 1.0,
}


def find_missing_column(name: str, value: Any, columns: Collection[str]) -> str | None:
    """Return a column that the setting `name`=`value` requires and that is not in `columns`, or None."""
    required = {"track_errors": standard.ERROR_COLUMNS[0], "vertex_loss": standard.TRUTH_TRACK_VERTEX}.get(name)
    if name == "vertices":
        required = {"file": standard.VERTEX_COLUMNS[0], "truth": standard.TRUTH_VERTEX_COLUMNS[0]}.get(value)
    return required if value and required not in columns else None


def find_unmet_requirement(name: str, value: Any, config: ModelConfig) -> str | None:
    """Return what the setting `name`=`value` requires and a model with `config` lacks, as a noun phrase, or None."""
    quantity_sets = [set(collection.quantities) for collection in config.collections.values()]
    if not value:
        return None
    if (name, value) == ("vertices", "finder"):
        required_sets, requirement = [PAIR_FEATURE_QUANTITIES["flight_distance"]], "eta, phi, d0 and z0"
    elif name == "crossings":
        required_sets, requirement = list(PAIR_FEATURE_QUANTITIES.values()), "eta and phi, d0 and z0, or charge"
    else:
        return _find_unmet_training_requirement(name, value, config)
    is_met = any(required <= quantities for required in required_sets for quantities in quantity_sets)
    return None if is_met else f"an input collection with {requirement}"


def _find_unmet_training_requirement(name: str, value: Any, config: ModelConfig) -> str | None:
    schema = config.schema
    if name == "reweight" and config.regression_target:
        return f"a classification, but the task is the regression of {config.regression_target}"
    if name == "charm_weight" and value != 1 and CHARM_CLASS not in schema.classes:
        return f"a class named {CHARM_CLASS}, but the classes are {', '.join(schema.classes)}"
    if name == "mirror":
        columns = get_transformable_columns(config)
        names = [column.qualified_name for column in columns if column.parity is None]
        return f"a `parity` in the layout for {', '.join(names)}" if names else None
    owners = {column.name + LOSS_SUFFIX: column.owner for column in schema.get_columns("target")}
    owner = (owners | {standard.VERTEX_TASK + LOSS_SUFFIX: schema.collections[0].name}).get(name, "jets")
    if owner not in ("jets", *(collection.name for collection in config.collections.values())):
        return f"the collection {owner}, which exclude_inputs removes"
    return None
