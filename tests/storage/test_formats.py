"""This release writes the keys of the latest examples in `tests/stored`.

A failure means that a stored format has changed. Add a migration and an example, as docs/formats.md describes.
"""

import io
import json
from dataclasses import fields, replace

import pytest
import torch

from ectsearch.data.dataset import DataSet, Shard
from ectsearch.data.training_inputs import TrainingInputs
from ectsearch.ingest.prepare import prepare
from ectsearch.runs.run import ExplicitOptions, Run, SearchConfig
from ectsearch.runs.trials import Trial, deserialize_trial_identity, serialize_trial_identity
from ectsearch.storage.formats import checkpoint as checkpoint_formats
from ectsearch.storage.formats import dataset as dataset_formats
from ectsearch.storage.formats import run as run_formats
from ectsearch.training.checkpoint import Checkpoint
from tests.helpers.stored_runs import STORED_DIRECTORY

LATEST_DATASET_DIRECTORY = STORED_DIRECTORY / "4/data"
LATEST_RUN_DIRECTORY = STORED_DIRECTORY / "4/ect-rich"


def read_json(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("record_type", "schema", "unstored_names"),
    [
        (DataSet, dataset_formats.MANIFEST_SCHEMA, {"path", "format_version"}),
        (Shard, dataset_formats.SHARD_SCHEMA, set()),
        (Run, run_formats.RUN_SCHEMA, {"path"}),
        (SearchConfig, run_formats.CONFIG_SCHEMA, set()),
        (ExplicitOptions, run_formats.EXPLICIT_OPTIONS_SCHEMA, set()),
        (Trial, run_formats.TRIAL_SCHEMA, set()),
        (TrainingInputs, checkpoint_formats.TRAINING_INPUTS_SCHEMA, set()),
    ],
)
def test_schema_stores_every_dataclass_field(record_type, schema, unstored_names):
    stored_names = {schema.field_names.get(key, key) for key in schema.key_types}
    assert stored_names == {field.name for field in fields(record_type)} - unstored_names


def test_manifest_round_trips(tmp_path):
    replace(DataSet.open(LATEST_DATASET_DIRECTORY), path=tmp_path).write_manifest()
    assert read_json(tmp_path / "manifest.json") == read_json(LATEST_DATASET_DIRECTORY / "manifest.json")


def test_prepare_writes_stored_manifest_keys_and_fingerprint(tmp_path):
    def list_keys(manifest):
        origin = manifest["origin"]
        records = (manifest, manifest["spectra"], origin, origin["files"][0], origin["layouts"][0])
        return [manifest["format_version"], *map(set, records)]

    train, valid, test = ([LATEST_DATASET_DIRECTORY / f"{split}-00000.parquet"] for split in ("train", "valid", "test"))
    dataset = prepare(train, tmp_path / "data", valid=valid, test=test)
    expected_keys = list_keys(read_json(LATEST_DATASET_DIRECTORY / "manifest.json"))
    assert list_keys(read_json(dataset.path / "manifest.json")) == expected_keys
    assert dataset.fingerprint == read_json(LATEST_DATASET_DIRECTORY / "manifest.json")["fingerprint"]


def test_run_files_round_trip(tmp_path):
    stored_run = Run.open(LATEST_RUN_DIRECTORY)
    run = replace(stored_run, path=tmp_path)
    run.write_run_file()
    run.write_trial(stored_run.winner())
    run.write_selection(stored_run.selection)
    for name in ("run.json", "trials/0000/trial.json", "winner.json"):
        assert read_json(tmp_path / name) == read_json(LATEST_RUN_DIRECTORY / name)


def test_journal_attribute_round_trips():
    entries = map(json.loads, (LATEST_RUN_DIRECTORY / "journal.log").read_text().splitlines())
    (attribute,) = (entry["user_attr"]["trial"] for entry in entries if "trial" in entry.get("user_attr", {}))
    trial = Trial(**deserialize_trial_identity(attribute, "journal.log"), objective="auc")
    assert serialize_trial_identity(trial) == attribute


def test_checkpoint_round_trips():
    path = LATEST_RUN_DIRECTORY / "trials/0000/model.pt"
    stored, written = torch.load(path), torch.load(io.BytesIO(Checkpoint.load(path).to_bytes()))
    torch.testing.assert_close(written.pop("weights"), stored.pop("weights"), rtol=0, atol=0)
    assert written.pop("config").items() >= stored.pop("config").items()  # adding a setting needs no migration
    assert written == stored


@pytest.mark.parametrize(
    ("model", "expected_keys"),
    [
        ("particlenet", ["network.jet_head.0.weight", "network.edge_convs.0.input_layer.weight"]),
        ("custom:Network", ["network.summarise.0.weight", "network.edge_convs.0.first.weight"]),
    ],
)
def test_migration_renames_only_built_in_modules(model, expected_keys):
    weights = dict.fromkeys(["network.summarise.0.weight", "network.edge_convs.0.first.weight"])
    content = {"format_version": 1, "config": {"model": model}, "weights": weights}
    assert list(checkpoint_formats.CHECKPOINT_FORMAT.upgrade(content, "model.pt")["weights"]) == expected_keys
