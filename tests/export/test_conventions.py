"""The tensors, names and units that each experiment's software requires, specified independently."""

import json

import numpy as np
import pytest
import torch

from ectsearch.data.jets import Jets
from ectsearch.data.schema import FLAVOURS
from ectsearch.export.conventions.atlas import Atlas
from ectsearch.export.conventions.cms import Cms
from ectsearch.export.conventions.generic import Generic
from ectsearch.export.graph import build_onnx_graph
from ectsearch.export.runtime import open_session
from ectsearch.models.config import ModelConfig
from ectsearch.models.tagger import Tagger
from tests.helpers.models import compute_logits, make_random_jets, perturb_parameters, wrap_angle


def add_vertex_columns(jets):
    jet_numbers = np.arange(1, len(jets) + 1, dtype=np.float32)
    vertices = {
        "vertex_count": jet_numbers,
        "vertex_max_flight": 4.5 * jet_numbers,
        "vertex_max_tracks": 3 * jet_numbers,
    }
    return Jets(jets.track_counts, jets.jet | vertices, jets.track)


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    model = Tagger(ModelConfig("particlenet", depth=1, width=16, features="rich", crossings=True, vertices="file"))
    model.features.fit(add_vertex_columns(make_random_jets([3, 5, 8, 9])))
    return perturb_parameters(model).eval()


@pytest.fixture(scope="module")
def jet():
    return add_vertex_columns(make_random_jets([6], seed=3))


@pytest.mark.slow
def test_atlas_model_runs_on_inputs_described_by_metadata(model, jet):
    graph = build_onnx_graph(model, Atlas(model.config, FLAVOURS, "Tagger"))
    session = open_session(graph.SerializeToString())
    config = json.loads(session.get_modelmeta().custom_metadata_map["gnn_config"])
    theta = np.pi / 2 - np.arctan(np.sinh(jet.track["track_eta"]))
    jet_variables = jet.jet | {
        "pt": 1000 * jet.jet["jet_pt"],
        "eta": jet.jet["jet_eta"],
        "phi": jet.jet["jet_phi"],
        "mass": 1000 * jet.jet["jet_mass"],
    }
    track_variables = {
        "pt": 1000 * jet.track["track_pt"],
        "deta": jet.track["track_eta"] - jet.jet["jet_eta"],
        "dphi": wrap_angle(jet.track["track_phi"] - jet.jet["jet_phi"]),
        "theta": theta,
        "qOverP": jet.track["track_charge"] * np.sin(theta) / (1000 * jet.track["track_pt"]),
        "d0": -jet.track["track_d0"],
        "z0SinTheta": jet.track["track_z0"] * np.sin(theta),
        "d0Uncertainty": jet.track["track_d0_error"],
        "z0SinThetaUncertainty": jet.track["track_z0_error"] * np.sin(theta),
    }
    inputs = {
        name: np.stack([values[variable["name"]] for variable in node["variables"]], axis=1, dtype=np.float32)
        for name, values, (node,) in [
            ("jet_features", jet_variables, config["inputs"]),
            ("track_features", track_variables, config["input_sequences"]),
        ]
    }
    actual = session.run(config["output_names"], inputs)

    assert config["output_names"] == ["Tagger_pb", "Tagger_pc", "Tagger_pu"]
    assert [tensor.shape for tensor in session.get_inputs()] == [[1, 7], ["n_tracks", 9]]
    assert [tensor.shape for tensor in session.get_outputs()] == [[], [], []]
    assert [(opset.domain, opset.version) for opset in graph.opset_import] == [("", 20)]
    np.testing.assert_allclose(actual, compute_logits(model, jet).softmax(1).detach()[0], atol=5e-6)


@pytest.mark.slow
def test_cms_model_runs_on_inputs_described_by_preprocess_file(model, jet):
    convention = Cms(model.config, FLAVOURS, "Tagger")
    graph = build_onnx_graph(model, convention)
    session, config = (
        open_session(graph.SerializeToString()),
        convention.build_config_files("Tagger")["preprocess.json"],
    )
    values = jet.jet | {
        **{f"Jet_{name}": jet.jet[f"jet_{name}"] for name in ("pt", "eta", "phi", "mass")},
        **{f"PFCands_{name}": jet.track[f"track_{name}"] for name in ("pt", "eta", "phi", "charge")},
        "PFCands_d0": -jet.track["track_d0"] / 10,
        "PFCands_dz": jet.track["track_z0"] / 10,
        "PFCands_d0Err": jet.track["track_d0_error"] / 10,
        "PFCands_dzErr": jet.track["track_z0_error"] / 10,
        "PFCands_mask": np.ones(6),
        "vertex_max_flight": jet.jet["vertex_max_flight"] / 10,
    }

    def preprocess_variable(group, name):
        info = config[group]["var_infos"][name]
        return ((values[name] - info["median"]) * info["norm_factor"]).clip(info["lower_bound"], info["upper_bound"])

    inputs = {
        group: np.float32([[preprocess_variable(group, name) for name in config[group]["var_names"]]])
        for group in config["input_names"]
    }
    (actual,) = session.run(["softmax"], inputs)

    assert config["output_names"] == ["probb", "probc", "probudsg"]
    assert [tensor.shape for tensor in session.get_inputs()] == [[1, 7, 1], [1, 8, "n_tracks"], [1, 1, "n_tracks"]]
    assert [tensor.shape for tensor in session.get_outputs()] == [[1, 3]]
    assert [(opset.domain, opset.version) for opset in graph.opset_import] == [("", 15)]
    np.testing.assert_allclose(actual, compute_logits(model, jet).softmax(1).detach(), atol=5e-6)


@pytest.mark.parametrize(("convention_class", "expected_count"), [(Atlas, 7), (Cms, 6), (Generic, 6)])
def test_model_without_track_errors_has_no_error_inputs(convention_class, expected_count):
    convention = convention_class(ModelConfig(track_errors=False), FLAVOURS, "Tagger")
    assert len(convention.list_variable_names(convention.item_groups[0])) == expected_count
