"""Graphs of models with further collections, custom features, regressions and auxiliary heads."""

import functools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from ectsearch.data.jets import Jets
from ectsearch.data.schema import COLLECTION_INDEX, FILL_VALUES, Collection, Column, Schema
from ectsearch.errors import UserError
from ectsearch.evaluation.scoring import Scorer
from ectsearch.export.check import check_graph
from ectsearch.export.conventions import CONVENTIONS
from ectsearch.export.graph import build_onnx_graph
from ectsearch.export.groups import list_auxiliary_outputs
from ectsearch.export.runtime import open_session, predict_probabilities
from ectsearch.ingest.layout.formulas import parse_formula
from ectsearch.ingest.layout.spec import Layout
from ectsearch.ingest.track_selection import TrackSelection
from ectsearch.models.config import ModelConfig
from ectsearch.models.tagger import Tagger
from tests.helpers.models import perturb_parameters
from tests.helpers.rich import RICH_SCHEMA, build_rich_model, load_rich_jets

TRACK_NAMES = ["pt", "eta", "phi", "charge", "d0", "z0", "d0_error", "z0_error"]
TRACK_FEATURES = ["pixel_hits", "innermost_hit", "lepton"]
# `pixel_hits` has missing values, and the reader keeps the three leading neutrals.
SCHEMA = replace(
    RICH_SCHEMA,
    collections=(Collection("tracks"), Collection("neutrals", ("pt", "eta", "phi"), max_count=3)),
    columns=tuple(
        replace(column, has_missing=True, sentinel=-999) if column.name == "pixel_hits" else column
        for column in RICH_SCHEMA.columns
    ),
)
NEUTRALS_SCHEMA = Schema(
    ("quark", "gluon"),
    collections=(Collection("neutrals", ("pt", "eta", "phi")),),
    columns=(Column("neutrals", "is_photon"),),
)
FEATURES_ONLY_SCHEMA = replace(
    NEUTRALS_SCHEMA, jet_quantities=("pt", "eta"), collections=(Collection("neutrals", (), 3),)
)
CUSTOM_NETWORK = "tests.export.custom_networks:DeepSet"


@functools.cache
def load_jets():
    jets = load_rich_jets().slice(0, 200)
    pixel_hits = jets.track["tracks__pixel_hits"].copy()
    is_track = jets.track[COLLECTION_INDEX] == 0
    pixel_hits[np.flatnonzero(is_track)[::7]], pixel_hits[np.flatnonzero(is_track)[3::7]] = np.nan, -999
    return replace(jets, track=jets.track | {"tracks__pixel_hits": pixel_hits})


def get_jet(track_count, neutral_count):
    """Return a jet with the first `track_count` tracks and `neutral_count` neutrals of one that has enough."""
    for jet in load_jets().iter_batches(1):
        tracks, neutrals = (np.flatnonzero(jet.track[COLLECTION_INDEX] == index) for index in (0, 1))
        if len(tracks) >= track_count and len(neutrals) >= neutral_count:
            indices = np.concatenate([tracks[:track_count], neutrals[:neutral_count]])
            return Jets(np.array([len(indices)]), jet.jet, {name: jet.track[name][indices] for name in jet.track})
    raise LookupError


def export_model(model, convention_name, auxiliary=False, selection=None):
    classes = [model.config.regression_target] if model.config.regression_target else model.config.schema.classes
    outputs = list_auxiliary_outputs(model) if auxiliary else []
    convention = CONVENTIONS[convention_name](model.config, classes, "T", selection, outputs)
    return convention, build_onnx_graph(model, convention).SerializeToString()


@functools.cache
def build_model():
    model = build_rich_model("particlenet", SCHEMA, max_tracks=5, auxiliary_tasks=("vertex", "origin", "true_pt"))
    model.features.fit(load_jets())
    return perturb_parameters(model)


@functools.cache
def export_with_heads(convention_name):
    convention, graph = export_model(build_model(), convention_name, auxiliary=True)
    return convention, graph, open_session(graph)


def build_generic_inputs(jet):
    """Arrange `jet` as documented, independently of the convention."""
    columns = {
        "tracks": [f"track_{name}" for name in TRACK_NAMES] + [f"tracks__{name}" for name in TRACK_FEATURES],
        "neutrals": ["track_pt", "track_eta", "track_phi", "neutrals__is_photon"],
    }
    inputs = {"jet_features": np.stack([jet.jet[f"jet_{name}"] for name in ("pt", "eta", "phi", "mass")], axis=1)}
    for index, (name, keys) in enumerate(columns.items()):
        inputs[name] = np.stack([jet.track[key] for key in keys], axis=1)[jet.track[COLLECTION_INDEX] == index]
    return inputs


def describe_tensors(tensors):
    return {tensor.name: tensor.shape for tensor in tensors}


@pytest.mark.slow
@pytest.mark.parametrize("convention_name", CONVENTIONS)
def test_graph_with_heads_and_missing_values_passes_check(convention_name):
    convention, graph, _ = export_with_heads(convention_name)
    comparison = check_graph(graph, convention, Scorer(build_model(), "fp32"), load_jets().slice(0, 30))
    assert len(comparison.inputs) == 5 + 2 + 30
    assert comparison.max_difference < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize(("task", "row_count"), [("vertex", 1), ("vertex", 100), ("origin", 1)])
def test_check_accepts_only_rare_differences_in_vertex_outputs(monkeypatch, task, row_count):
    convention, graph, _ = export_with_heads("generic")
    scorer, jets = Scorer(build_model(), "fp32"), load_jets().slice(0, 100)
    predict_all = scorer.predict_all

    def predict_with_difference(jets):
        scores, predictions = predict_all(jets)
        predictions[task][:row_count, 1] += 1
        return scores, predictions

    monkeypatch.setattr(scorer, "predict_all", predict_with_difference)
    if (task, row_count) == ("vertex", 1):
        assert len(check_graph(graph, convention, scorer, jets).inputs) == 7 + 100 - 1
    else:
        with pytest.raises(UserError, match="differs from PyTorch by 1 "):
            check_graph(graph, convention, scorer, jets)


@pytest.mark.slow
def test_generic_interface_describes_inputs_and_outputs():
    convention, _, session = export_with_heads("generic")
    interface = json.loads(session.get_modelmeta().custom_metadata_map["interface"])

    assert convention.build_config_files("b") == {"b.interface.json": interface}
    assert describe_tensors(session.get_inputs()) == {
        "jet_features": [1, 4],
        "tracks": ["n_tracks", 11],
        "neutrals": ["n_neutrals", 4],
    }
    assert [tensor["variables"] for tensor in interface["inputs"]] == [
        ["pt", "eta", "phi", "mass"],
        TRACK_NAMES + TRACK_FEATURES,
        ["pt", "eta", "phi", "is_photon"],
    ]
    assert interface["inputs"][1]["categories"] == {"lepton": [0, 11, 13]}
    assert interface["classes"] == ["b", "c", "light", "tau"]
    assert {tensor["name"]: tensor["variables"] for tensor in interface["outputs"]} == {
        "scores": ["p_b", "p_c", "p_light", "p_tau"],
        "vertex": ["p_displaced", "vertex_index"],
        "origin": [f"p_origin_{category}" for category in range(6)],
        "true_pt": ["true_pt"],
    }


@pytest.mark.slow
@pytest.mark.parametrize(("track_count", "neutral_count"), [(0, 0), (0, 2), (4, 0), (1, 1), (7, 5)])
def test_generic_graph_truncates_each_collection_and_keeps_input_order(track_count, neutral_count):
    session, jet = export_with_heads("generic")[2], get_jet(track_count, neutral_count)
    inputs = build_generic_inputs(jet)
    inputs |= {name: inputs[name][::-1].copy() for name in ("tracks", "neutrals")}
    # An invalid track with the highest pT precedes the others.
    inputs["tracks"] = np.concatenate([np.float32([[1e3, 0, 0, 0, 0, 0, 1, 1, 0, 0, 0]]), inputs["tracks"]])
    kept_count = min(track_count, 5)
    jet_as_read = jet.filter_tracks(np.arange(track_count + neutral_count) < track_count + 3)
    expected, predictions = Scorer(build_model(), "fp32").predict_all(jet_as_read)

    scores, origin = session.run(["scores", "origin"], inputs)

    np.testing.assert_allclose(scores, expected, atol=5e-6)
    np.testing.assert_allclose(origin[:0:-1], predictions["origin"], atol=5e-6)
    assert np.isnan(origin[:, 0]).tolist() == [True] * (1 + track_count - kept_count) + [False] * kept_count


@pytest.mark.slow
def test_atlas_metadata_describes_inputs_and_outputs():
    session = export_with_heads("atlas")[2]
    config = json.loads(session.get_modelmeta().custom_metadata_map["gnn_config"])
    sequences = {
        node["name"]: [variable["name"] for variable in node["variables"]] for node in config["input_sequences"]
    }
    outputs = describe_tensors(session.get_outputs())

    assert describe_tensors(session.get_inputs()) == {
        "jet_features": [1, 4],
        "track_features": ["n_tracks", 12],
        "neutral_features": ["n_neutrals", 4],
    }
    assert sequences["tracks_r22default_sd0sort"][9:] == TRACK_FEATURES
    assert sequences["neutrals_var"] == ["pt", "deta", "dphi", "is_photon"]
    assert config["output_names"] == list(outputs)
    assert list(outputs)[:6] == ["T_pb", "T_pc", "T_pu", "T_ptau", "T_p_displaced", "T_vertex_index"]
    assert [outputs[name] for name in ("T_ptau", "T_p_origin_5", "T_true_pt")] == [[], ["n_tracks"], []]


@pytest.mark.slow
def test_cms_interface_preserves_missing_values():
    convention, _, session = export_with_heads("cms")
    config, jet = convention.build_config_files("b")["preprocess.json"], get_jet(4, 2)
    jet.track["tracks__pixel_hits"][0] = np.nan
    (inputs,) = convention.build_inputs(jet)
    replacement = config["pf_features"]["var_infos"]["pixel_hits"]["replace_inf_value"]
    inputs["pf_features"] = np.nan_to_num(inputs["pf_features"], nan=replacement)

    assert config["input_names"] == ["jet_features", "pf_features", "pf_mask", "neutrals_features", "neutrals_mask"]
    assert config["neutrals_features"]["var_names"] == ["neutrals_pt", "neutrals_eta", "neutrals_phi", "is_photon"]
    assert config["output_names"] == ["probb", "probc", "probudsg", "probtau"]
    assert describe_tensors(session.get_outputs())["origin"] == [1, 6, "n_tracks"]
    np.testing.assert_allclose(session.run(["softmax"], inputs)[0], Scorer(build_model(), "fp32")(jet), atol=5e-6)


@pytest.mark.slow
def test_graph_without_heads_applies_keep_and_keep_neutral():
    model, jet = build_model(), get_jet(4, 3)
    jet.track["neutrals__is_photon"][4:] = [1, 0, 1]
    jet.track["track_charge"][0] = 0
    for name in TRACK_NAMES[4:]:
        jet.track[f"track_{name}"][:2] = FILL_VALUES[f"track_{name}"]
    selection = TrackSelection({1: (parse_formula("neutrals__is_photon > 0"),)}, neutral_dropping_collections=())
    convention, graph = export_model(model, "cms", selection=selection)
    (inputs,) = convention.build_inputs(jet)
    inputs["pf_features"][0, 4:8, 0] = np.nan  # a neutral without impact parameters
    inputs["pf_features"][0, 4:8, 1] = -1  # a charged candidate without track information
    expected = Scorer(model, "fp32")(jet.filter_tracks(np.arange(7) != 5))

    np.testing.assert_allclose(predict_probabilities(open_session(graph), [inputs]), expected, atol=5e-6)
    assert b"heads" not in graph


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "schema", "convention_name"),
    [
        ("ect", NEUTRALS_SCHEMA, "generic"),
        ("part", NEUTRALS_SCHEMA, "atlas"),
        ("particlenet", NEUTRALS_SCHEMA, "cms"),
        (CUSTOM_NETWORK, FEATURES_ONLY_SCHEMA, "generic"),
    ],
)
def test_model_without_tracks_passes_check(network, schema, convention_name):
    jets = load_jets().filter_tracks(load_jets().track[COLLECTION_INDEX] == 1)
    if schema is FEATURES_ONLY_SCHEMA:
        jets = replace(jets, jet=jets.jet | dict.fromkeys(("jet_phi", "jet_mass"), np.zeros(len(jets), np.float32)))
    torch.manual_seed(0)
    settings = {"width": 8, "heads": 2, "depth": 1, "class_depth": 1, "features": "rich", "vertices": "none"}
    model = Tagger(ModelConfig(network, 2, track_errors=False, schema=schema, **settings))
    model.features.fit(jets)
    convention, graph = export_model(perturb_parameters(model).eval(), convention_name)

    comparison = check_graph(graph, convention, Scorer(model, "fp32"), jets.slice(0, 10))

    assert comparison.max_difference < 5e-6
    assert np.std([next(iter(outputs.values())).flat[0] for outputs in comparison.expected_outputs]) > 1e-4


@pytest.mark.slow
def test_regression_is_in_its_unit_and_has_relative_tolerance():
    model = build_rich_model(CUSTOM_NETWORK, regression_target="true_pt", exclude_inputs="tracks")
    convention, graph = export_model(model, "atlas", auxiliary=True)
    jets = load_rich_jets().slice(0, 20)

    comparison = check_graph(graph, convention, Scorer(model, "fp32"), jets)

    assert list(comparison.inputs[0]) == ["jet_features", "neutral_features"]
    assert list(comparison.expected_outputs[0]) == ["T_true_pt", *(f"T_p_b_hadron_count_{index}" for index in range(3))]
    assert 10 < np.median([outputs["T_true_pt"] for outputs in comparison.expected_outputs]) < 500
    model.target_scaler.mean += 1e-3
    with pytest.raises(UserError, match=r"differs from PyTorch by 0\.000[2-9]"):
        check_graph(graph, convention, Scorer(model, "fp32"), jets)


@pytest.mark.parametrize(
    ("convention_name", "classes", "collection", "duplicate"),
    [
        ("atlas", ("light", "u"), "neutrals", "T_pu"),
        ("atlas", ("b", "c"), "jet", "jet_features"),
        ("cms", ("b", "c"), "pf", "pf_features"),
    ],
)
def test_duplicate_tensor_name_is_refused(convention_name, classes, collection, duplicate):
    schema = Schema(classes, collections=(Collection("tracks"), Collection(collection, ("pt",))))
    with pytest.raises(UserError, match=f"two tensors the name {duplicate}. Use --for generic"):
        CONVENTIONS[convention_name](ModelConfig(classes=2, schema=schema), classes, "T")


def test_generic_and_cms_disambiguate_names():
    features = (Column("scores", "pt"), Column("scores", "mass"), Column("jets", "mass"))
    config = ModelConfig(schema=Schema(collections=(Collection("scores", ("pt",)),), columns=features))
    generic, cms = (CONVENTIONS[name](config, config.schema.classes, "T") for name in ("generic", "cms"))
    assert [name for name, _ in generic.input_tensors] == ["jet_features", "scores_"]
    assert generic.list_variable_names(generic.item_groups[0]) == ["pt", "features.pt", "mass"]
    assert cms.list_variable_names(cms.item_groups[0]) == ["scores_pt", "pt", "scores_mass"]


def test_atlas_feature_with_standard_name_must_be_that_variable():
    def build_layout(formula):
        sections = {"jets": {"pt": "pt", "eta": "eta"}, "tracks": {"features": {"d0": formula}}}
        return Layout(name="test", units={"momentum": "MeV", "length": "mm"}, **sections)

    config = ModelConfig(schema=Schema(columns=(Column("tracks", "d0"),)))
    convention = CONVENTIONS["atlas"](config, config.schema.classes, "T")
    convention.check_feature_names([build_layout("tracks.d0")])
    with pytest.raises(UserError, match=r"tracks\.d0 has the name of a standard variable.*--for generic"):
        convention.check_feature_names([build_layout("abs(tracks.d0)")])
