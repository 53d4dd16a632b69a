"""The formats of `run.json`, `trial.json`, `winner.json` and the journal's trial attribute."""

from typing import Literal

from ectsearch.storage.formats.base import Format, FormatError, Record, RecordSchema, rename_keys
from ectsearch.storage.formats.schema import PAPER_SCHEMA_RECORD

_TABLES = ("trials", "finalists")

RUN_SCHEMA = RecordSchema("run", {"id": str, "config": dict, "data_path": str | None, "provenance": dict})
CONFIG_SCHEMA = RecordSchema(
    "config",
    {
        "kind": Literal["tune", "train"],
        "model": str,
        "task": str,
        "data_fingerprint": str,
        "recipe": str,
        "settings": dict,
        "space": dict,
        "seed": int,
        "max_epochs": int,
        "objective": str,
        "pareto": bool,
        "latency": Literal["batch", "single"],
        "max_latency_us": float | None,
        "explicit": dict | None,
        "schema": dict,
    },
)
EXPLICIT_OPTIONS_SCHEMA = RecordSchema(
    "explicit options", {"setting_names": list, "space": dict | None, "has_max_epochs": bool}
)
TRIAL_IDENTITY_SCHEMA = RecordSchema(
    "trial", {"id": int, "params": dict, "seed": int, "candidate_name": str, "start_time": float}
)
TRIAL_SCHEMA = RecordSchema(
    "trial",
    {
        **TRIAL_IDENTITY_SCHEMA.key_types,
        "objective": str,
        "table": Literal["trials", "finalists"],
        "state": Literal["running", "complete", "pruned", "failed"],
        "history": list,
        "cost": dict,
        "reason": str,
        "mlflow_run_id": str | None,
        "latency_device": str,
    },
    field_names=TRIAL_IDENTITY_SCHEMA.field_names,
)


def _migrate_run_from_v1(run: Record) -> Record:
    """Version 2 renamed two keys and records the explicit options. `run_v1_defaults` infers them for version 1."""
    if not isinstance(run["question"], dict):
        raise FormatError("its question is not a JSON object")
    run = rename_keys(run, {"question": "config"})
    return run | {"config": rename_keys(run["config"], {"data": "data_fingerprint"}) | {"explicit": None}}


def _migrate_run_from_v2(run: Record) -> Record:
    """Version 3 added the data set's schema."""
    if not isinstance(run["config"], dict):
        raise FormatError("its config is not a JSON object")
    return run | {"config": run["config"] | {"schema": PAPER_SCHEMA_RECORD}}


def _migrate_trial_identity_from_v1(trial: Record) -> Record:
    return rename_keys(trial, {"retrains": "candidate_name", "started": "start_time"})


def _migrate_trial_from_v1(trial: Record) -> Record:
    """Early releases of version 1 did not record `latency_device`."""
    return {"latency_device": ""} | _migrate_trial_identity_from_v1(trial)


RUN_FORMAT = Format("run", [_migrate_run_from_v1, _migrate_run_from_v2])
TRIAL_FORMAT = Format("trial", [_migrate_trial_from_v1], is_version_optional=True)
TRIAL_IDENTITY_FORMAT = Format("journal", [_migrate_trial_identity_from_v1], is_version_optional=True)
SELECTION_FORMAT = Format("selection", is_version_optional=True)


def validate_selection(selection: Record) -> None:
    """Raise `FormatError` unless `selection` names a trial. It has no schema, because users read it as a dictionary."""
    if selection.get("table") not in _TABLES or not isinstance(selection.get("id"), int):
        raise FormatError("its table or id is missing or invalid")
