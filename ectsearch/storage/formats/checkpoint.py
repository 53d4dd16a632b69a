"""The format of checkpoints (`model.pt`) and trainer states (`state.pt`), which share one version history."""

import re

from ectsearch.storage.formats.base import Format, Record, RecordSchema, rename_keys
from ectsearch.storage.formats.schema import PAPER_SCHEMA_RECORD

CHECKPOINT_SCHEMA = RecordSchema("checkpoint", {"config": dict, "task": str, "weights": dict, "inputs": dict | None})
TRAINING_INPUTS_SCHEMA = RecordSchema(
    "inputs",
    {
        "layouts": list,
        "unstored_layouts": dict,
        "quartiles": dict,
        "downstream_fraction": float,
        "invalid_fractions": dict,
        "constant_columns": list,
        "feature_statistics": dict,
    },
)

# For each pattern of a parent module's path, the new names of its submodules.
_V3_MODULE_NAMES = {
    r"network\.transformer\.(?:class_)?blocks\.\d+": {
        "mix": "output_projection",
        "mixed_norm": "post_attention_norm",
        "feed_norm": "feed_forward_norm",
        "expand": "up_projection",
        "contract": "down_projection",
    },
    r"network\.edge_convs\.\d+": {"first": "input_layer", "from_pairs": "pair_projection", "later": "hidden_layers"},
    r"network": {"summarise": "jet_head"},
}


def _rename_weights_from_v2(weights: Record, model: str) -> Record:
    if ":" in model:  # a user's network defines its module names, which may equal the built-in ones
        return weights
    new_keys = {}
    for key in weights:
        for parent_pattern, new_names in _V3_MODULE_NAMES.items():
            # A trainer state's keys have the prefix "model.".
            match = re.fullmatch(rf"((?:model\.)?{parent_pattern})\.(\w+)\.(.+)", key)
            if match and match[2] in new_names:
                new_keys[key] = f"{match[1]}.{new_names[match[2]]}.{match[3]}"
    return rename_keys(weights, new_keys)


def _migrate_checkpoint_from_v1(checkpoint: Record) -> Record:
    """Version 2 added the training inputs, and a buffer that `InputFeatures` derives from its scaler on loading."""
    return checkpoint | {"inputs": None}


def _migrate_checkpoint_from_v2(checkpoint: Record) -> Record:
    """Version 3 renamed modules and two keys of `inputs`. Early releases of version 2 had no `constant_columns`."""
    if (inputs := checkpoint["inputs"]) is not None:
        new_keys = {"downstream_share": "downstream_fraction", "invalid_shares": "invalid_fractions"}
        inputs = {"constant_columns": []} | rename_keys(inputs, new_keys)
    weights = _rename_weights_from_v2(checkpoint["weights"], checkpoint["config"]["model"])
    return checkpoint | {"weights": weights, "inputs": inputs}


def _migrate_trainer_state_from_v2(state: Record) -> Record:
    """The order of the parameters did not change, so the optimizers' states stay valid."""
    stepper = state["stepper"]
    return state | {"stepper": stepper | {"weights": _rename_weights_from_v2(stepper["weights"], state["model"])}}


def _migrate_checkpoint_from_v3(checkpoint: Record) -> Record:
    """Version 4 added the schema and the task heads. Earlier checkpoints do not contain the vertex head."""
    new_fields = {"schema": PAPER_SCHEMA_RECORD, "regression_target": "", "auxiliary_tasks": []}
    inputs = checkpoint["inputs"] and checkpoint["inputs"] | {"feature_statistics": {}}
    return checkpoint | {"config": checkpoint["config"] | new_fields, "inputs": inputs}


def _migrate_trainer_state_from_v3(state: Record) -> Record:
    """Version 4 moved the vertex head from the loss to the end of the model, which keeps the parameters' order."""
    weights = state["stepper"]["weights"]
    new_keys = {key: re.sub(r"^vertex_loss\.", "model.heads.0.", key) for key in weights}
    return state | {"stepper": state["stepper"] | {"weights": rename_keys(weights, new_keys)}}


CHECKPOINT_FORMAT = Format(
    "checkpoint", [_migrate_checkpoint_from_v1, _migrate_checkpoint_from_v2, _migrate_checkpoint_from_v3]
)
# Versions 1 and 2 have the same keys. Migrations may read "model", which `deserialize_state` adds.
TRAINER_STATE_FORMAT = Format("trainer state", [dict, _migrate_trainer_state_from_v2, _migrate_trainer_state_from_v3])
