"""Model specs, and custom models that declare their own settings."""

import json
from dataclasses import dataclass, field, make_dataclass
from typing import Literal

import pandas as pd
import pytest

from ectsearch import api
from ectsearch.data.tasks import get_task
from ectsearch.errors import UserError
from ectsearch.models.config import ModelConfig
from ectsearch.models.network import Network
from ectsearch.models.registry import (
    BUILTIN_MODELS,
    ModelSpec,
    deserialize_model_config,
    get_model_spec,
    register_model,
    serialize_model_config,
)
from ectsearch.models.tagger import Tagger
from ectsearch.search.latency_table import get_stored_architecture
from ectsearch.search.settings import build_trial_config
from ectsearch.search.space import build_distributions, find_valid_combinations
from ectsearch.training.checkpoint import Checkpoint
from ectsearch.training.recipes import get_default_settings, get_recipe
from examples import deep_sets
from examples.gated_pooling import GatedPooling, GatedPoolingConfig
from support.commands import read_trials, run_ectsearch
from tests.helpers import files
from tests.helpers.search import build_config

GATED_MODEL = "examples.gated_pooling:GatedPooling"


@pytest.fixture
def define_model(monkeypatch):
    """Return a function that defines and registers a network, and returns its `module:Class` name."""

    def define(*config_fields, **spec_options):
        network = type("Custom", (Network,), {})
        monkeypatch.setattr(deep_sets, "Custom", network, raising=False)
        config_class = make_dataclass("CustomConfig", config_fields, bases=(ModelConfig,), frozen=True)
        register_model(ModelSpec(network, **{"config_class": config_class} | spec_options))
        return "examples.deep_sets:Custom"

    return define


@pytest.mark.parametrize("model", [*BUILTIN_MODELS, "examples.deep_sets:DeepSets"])
def test_architecture_of_existing_models_keeps_its_stored_keys(model):
    expected = (
        "k depth heads width class_depth attention_bias max_tracks features crossings jet_inputs vertices "
        "track_errors precision cuda_graphs"
    )
    assert list(get_stored_architecture(model, get_default_settings(model))) == expected.split()
    assert get_stored_architecture(model, {"exclude_inputs": "neutrals"}) == {"exclude_inputs": "neutrals"}


def test_unregistered_network_has_default_spec(tmp_path):
    config = build_config(tmp_path, model="examples.deep_sets:DeepSets", settings={"heads": "5"})
    assert list(config.space) == ["lr", "width"]
    assert type(build_trial_config(config, {}, 0).model) is ModelConfig


def test_custom_setting_is_searched_and_validated(tmp_path):
    config = build_config(tmp_path, model=GATED_MODEL, settings={"width": "30"})
    assert build_distributions(config)["gate_count"].high == 8
    assert [params["gate_count"] for params in find_valid_combinations(config)] == [1, 2, 3, 5, 6]
    assert build_trial_config(config, {"gate_count": 5}, 0).model.gate_count == 5
    assert get_model_spec(GATED_MODEL).get_architecture({"gate_count": 5, "lr": 0.1}) == {"gate_count": 5}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"gate_cont": "2"}}, "Did you mean gate_count"),
        ({"settings": {"gate_count": "many"}}, "gate_count='many'"),
        ({"kind": "train", "settings": {"gate_count": "5"}}, r"--set: gate_count \(5\) must divide width \(32\)"),
        ({"space": "gate_count: [0, 1]"}, "space.yaml: gate_count must be at least 1, not 0"),
        ({"space": "gate_count: [5, 7]"}, "no combination"),
        ({"model": "ect", "settings": {"gate_count": "2"}}, "no setting 'gate_count'"),
    ],
)
def test_invalid_custom_setting_is_rejected(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        build_config(tmp_path, **{"model": GATED_MODEL} | options)


def test_custom_settings_are_converted_from_strings(tmp_path, define_model):
    model = define_model(("scale", float, 1), ("pooling", Literal["sum", "mean"], "sum"), ("has_bias", bool, True))
    config = build_config(tmp_path, model=model, settings={"scale": "1e-2", "pooling": "mean", "has_bias": "false"})
    model_config = build_trial_config(config, {}, 0).model
    assert (model_config.scale, model_config.pooling, model_config.has_bias) == (0.01, "mean", False)
    with pytest.raises(UserError, match="scale='nan' is not finite"):
        build_config(tmp_path, model=model, settings={"scale": "nan"})


def test_spec_recipes_override_config_defaults_and_shared_recipes(define_model):
    recipes = {"best": {"depth": 5}, "large": lambda task: {"width": 256}}
    model = define_model(("width", int, 128), ("depth", int, 7), recipes=recipes)
    values = {
        name: [get_recipe(name, model, "flavour").settings.get(key) for key in ("width", "depth", "optimizer")]
        for name in ("best", "large", "paper")
    }
    assert values == {"best": [128, 5, "muon"], "large": [256, 5, "muon"], "paper": [128, 7, None]}


@pytest.mark.parametrize(
    ("config_fields", "spec_options", "message"),
    [
        ([("sizes", tuple[int, ...], (1, 2))], {}, r"CustomConfig\.sizes has type"),
        ([("size", int, field(kw_only=True))], {}, r"CustomConfig\.size has no default"),
        ([("size", int, "8")], {}, r"CustomConfig\.size has the default '8'"),
        ([("classes", int, 2)], {}, r"CustomConfig\.classes is set by ectsearch"),
        ([("lr", float, 0.1)], {}, r"CustomConfig\.lr has the name of a training parameter"),
        ([], {"config_class": type("Undecorated", (ModelConfig,), {})}, "@dataclass"),
        ([], {"config_class": dataclass(type("Unrelated", (), {}))}, "must extend ModelConfig"),
        ([], {"size_settings": ("size",)}, "size_settings"),
        ([], {"recipes": {"best": {"size": 1}}}, "unknown settings: size"),
        ([], {"default_space": {"size": [1, 2]}}, "default space of .*Custom: there is no setting 'size'"),
    ],
)
def test_invalid_spec_is_rejected(tmp_path, define_model, config_fields, spec_options, message):
    with pytest.raises(UserError, match=message):
        build_config(tmp_path, model=define_model(*config_fields, **spec_options))


def test_subclass_inherits_spec_of_registered_network(monkeypatch):
    subclass = type("Subclass", (GatedPooling,), {})
    monkeypatch.setattr(deep_sets, "Subclass", subclass, raising=False)
    assert type(Tagger(GatedPoolingConfig("examples.deep_sets:Subclass")).network) is subclass
    with pytest.raises(UserError, match="requires a GatedPoolingConfig"):
        Tagger(ModelConfig("examples.deep_sets:Subclass"))


def test_checkpoint_restores_custom_settings(tmp_path):
    config = GatedPoolingConfig(GATED_MODEL, width=12, gate_count=3)
    (tmp_path / "model.pt").write_bytes(Checkpoint(Tagger(config), get_task("flavour")).to_bytes())
    assert Checkpoint.load(tmp_path / "model.pt").model.config == config


def test_stored_config_may_lack_settings_but_not_have_unknown_ones():
    content = serialize_model_config(ModelConfig(GATED_MODEL))
    assert deserialize_model_config(content) == GatedPoolingConfig(GATED_MODEL)
    with pytest.raises(UserError, match="does not declare: gate_size"):
        deserialize_model_config(content | {"gate_size": 1})


@pytest.mark.slow
def test_custom_setting_works_from_search_to_export(tmp_path, small_dataset):
    import mlflow.pyfunc

    from ectsearch.tracking.tracker import connect_to_store, get_default_store_uri

    run_directory, import_option = tmp_path / "run", ["--import", "examples.gated_pooling"]
    options = ["--data", small_dataset.path, "--out", run_directory, "--set", "width=24", "--set", "precision=fp32"]
    run_ectsearch("tune", GATED_MODEL, *options, "--trials", 2, "--max-epochs", 1)
    trials = read_trials(run_directory)
    gate_counts = [trial["params"]["gate_count"] for trial in trials]
    assert gate_counts[0] == 4 and gate_counts[1] in (1, 2, 3, 6, 8)
    assert len({trial["metrics"]["parameters"] for trial in trials}) == 2  # one measurement per architecture

    client, _ = connect_to_store(get_default_store_uri(tmp_path))
    mlflow_runs = [client.get_run(trial["mlflow_run_id"]) for trial in trials]
    assert [int(mlflow_run.data.params["gate_count"]) for mlflow_run in mlflow_runs] == gate_counts

    jets_path = files.write_ectsearch(tmp_path / "jets.parquet", files.load_sample_jets(50))
    predict_arguments = ["predict", run_directory, jets_path, "--out", tmp_path / "scores.parquet"]
    assert " ".join(import_option) in run_ectsearch(*predict_arguments, exit_code=1).stderr
    api.predict(run_directory, jets_path, tmp_path / "scores.parquet")
    parent_run = client.get_run(mlflow_runs[0].data.tags["mlflow.parentRunId"])
    mlflow_model = mlflow.pyfunc.load_model(f"{parent_run.info.artifact_uri}/model")
    actual = mlflow_model.predict(pd.read_parquet(jets_path))
    pd.testing.assert_frame_equal(actual, pd.read_parquet(tmp_path / "scores.parquet"), atol=1e-5)

    run_ectsearch(*import_option, "export", run_directory, "--out", tmp_path / "tagger.onnx")
    assert json.loads((tmp_path / "tagger.reference.json").read_text())["jets"]
