"""Salt configs as layouts."""

import importlib.util
import sys
import types
from pathlib import Path

import h5py
import numpy as np
import pytest

from ectsearch.data.schema import COLLECTION_INDEX, JET_WEIGHT, LABEL, TRUTH_TRACK_VERTEX
from ectsearch.errors import UserError
from ectsearch.ingest.layout.spec import load_layout
from ectsearch.ingest.prepare import prepare
from ectsearch.yaml_files import parse_yaml
from tests.helpers.configs import read_labelled_jets, write_yaml
from tests.helpers.rich import load_rich_jets

CONFIG = """\
name: test
data:
  input_map: {jets: jets, tracks: tracks_loose, flow: flow}
  variables:
    jets: [pt_btagJes, eta_btagJes, width]
    flow: [flow_pt, flow_deta, flow_dphi, flow_isPhoton]
    tracks: [d0, z0SinTheta, deta, dphi, qOverP, lifetimeSignedD0Significance, lifetimeSignedZ0SinThetaSignificance,
      numberOfPixelHits]
  num_inputs: {tracks: 6}
  batch_size: 100
model:
  model:
    init_args:
      tasks:
        init_args:
          modules:
            - class_path: salt.models.ClassificationTask
              init_args:
                name: track_origin
                input_name: tracks
                label: origin
                label_map: {3: 2, 4: 0, 5: 0}
                dense_config: &head {output_size: 3}
            - class_path: salt.models.ClassificationTask
              init_args:
                {name: jets_classification, input_name: jets, label: flavour_label, sample_weight: weight,
                 dense_config: {<<: *head, output_size: 4}}
            - class_path: salt.models.VertexingTask
              init_args: {name: track_vertexing, input_name: tracks, label: ftagTruthVertexIndex}
            - class_path: salt.models.RegressionTask
              init_args: {name: response, input_name: jets, targets: truthPt, target_denominators: pt_btagJes}
"""
JETS = load_rich_jets().slice(0, 200)
TRACKS, NEUTRALS = (JETS.filter_tracks(JETS.track[COLLECTION_INDEX] == index) for index in (0, 1))


def build_padded_records(jets, fields):
    valid = np.arange(40) < jets.track_counts[:, None]
    records = np.zeros(valid.shape, [(name, values.dtype) for name, values in fields.items()] + [("valid", bool)])
    records["valid"] = valid
    for name, values in fields.items():
        records[name][valid] = values
    return records


def compute_offset(jets, name):
    return jets.track[f"track_{name}"] - np.repeat(jets.jet[f"jet_{name}"], jets.track_counts)


@pytest.fixture
def file_path(tmp_path):
    """A file with ATLAS's names, units and signs."""
    track, cosh_eta = TRACKS.track, np.cosh(TRACKS.track["track_eta"])
    jet_fields = {
        "pt_btagJes": JETS.jet["jet_pt"] * 1000,
        "eta_btagJes": JETS.jet["jet_eta"],
        "phi": JETS.jet["jet_phi"],
        "width": JETS.jet["jet_mass"] / JETS.jet["jet_pt"],
        "truthPt": JETS.jet["jets__true_pt"] * 1000,
        "weight": np.linspace(1, 2, len(JETS), dtype=np.float32),
        "flavour_label": np.array([2, 1, 0, 3])[JETS.jet[LABEL]],
    }
    track_fields = {
        "d0": -track["track_d0"],
        "z0SinTheta": track["track_z0"] / cosh_eta,
        "deta": compute_offset(TRACKS, "eta"),
        "dphi": compute_offset(TRACKS, "phi"),
        "qOverP": track["track_charge"] / (1000 * track["track_pt"] * cosh_eta),
        "lifetimeSignedD0Significance": -abs(track["track_d0"]) / track["track_d0_error"],
        "lifetimeSignedZ0SinThetaSignificance": abs(track["track_z0"]) / track["track_z0_error"],
        "numberOfPixelHits": track["tracks__pixel_hits"].astype(np.uint8),
        "origin": track["tracks__origin"].astype(np.int32),
        "ftagTruthVertexIndex": track[TRUTH_TRACK_VERTEX].astype(np.int32),
    }
    flow_fields = {f"flow_d{name}": compute_offset(NEUTRALS, name) for name in ("eta", "phi")}
    flow_fields |= {
        "flow_pt": NEUTRALS.track["track_pt"] * 1000,
        "flow_isPhoton": NEUTRALS.track["neutrals__is_photon"],
    }
    with h5py.File(tmp_path / "jets.h5", "w", libver="latest") as file:
        file["jets"] = np.rec.fromarrays(list(jet_fields.values()), names=list(jet_fields))
        file["jets"].attrs["flavour_label"] = ["ujets", "cjets", "bjets", "taujets"]
        file["tracks_loose"] = build_padded_records(TRACKS, track_fields)
        file["flow"] = build_padded_records(NEUTRALS, flow_fields)
    return tmp_path / "jets.h5"


@pytest.fixture
def config():
    return parse_yaml(CONFIG, "config")


@pytest.fixture
def config_path(tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG)
    return tmp_path / "config.yaml"


@pytest.fixture
def salt_dataset_class(monkeypatch):
    """Salt's loader. Salt is installed without its dependencies, and needs `ftag` only for options unused here."""
    directory = Path(pytest.importorskip("salt").__file__).parent
    names = {
        "ftag": ["Cuts", "Labeller"],
        "ftag.track_selector": ["TrackSelector"],
        "ftag.vds": ["create_virtual_file"],
    }
    for name, attributes in names.items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**dict.fromkeys(attributes)))
    specification = importlib.util.spec_from_file_location("salt_datasets", directory / "data" / "datasets.py")
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module.SaltDataset


def test_inputs_and_labels_equal_those_of_salts_loader(file_path, config_path, config, salt_dataset_class):
    options = {key: config["data"][key] for key in ("variables", "input_map", "num_inputs")}
    label_names = {"jets": ["flavour_label", "weight", "truthPt"], "tracks": ["origin", "ftagTruthVertexIndex"]}
    inputs, padding, labels = salt_dataset_class(file_path, "", stage="fit", labels=label_names, **options)[0:200]
    jets, schema = read_labelled_jets(file_path, config_path)

    def assert_close(actual, expected):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)  # Salt reads half precision

    assert schema.classes == ("b", "light", "c", "tau")
    assert_close(jets.jet[LABEL], np.array([1, 2, 0, 3])[labels["jets"]["flavour_label"].numpy()])
    assert_close(jets.jet[JET_WEIGHT], labels["jets"]["weight"].numpy())
    assert_close(jets.jet["jets__width"], inputs["jets"][:, 2].numpy())
    assert_close(jets.jet["jets__response"], (labels["jets"]["truthPt"] / inputs["jets"][:, 0]).numpy())
    tracks, flow = (jets.filter_tracks(jets.track[COLLECTION_INDEX] == index) for index in (0, 1))
    is_track, is_flow = ~padding["tracks"], ~padding["flow"]
    assert_close(tracks.track_counts, is_track.sum(1).numpy())
    assert_close(-tracks.track["track_d0"], inputs["tracks"][is_track][:, 0].numpy())
    assert_close(tracks.track["tracks__lifetimeSignedD0Significance"], inputs["tracks"][is_track][:, 5].numpy())
    assert_close(tracks.track["tracks__numberOfPixelHits"], inputs["tracks"][is_track][:, 7].numpy())
    assert_close(tracks.track[TRUTH_TRACK_VERTEX], labels["tracks"]["ftagTruthVertexIndex"][is_track].numpy())
    origins = labels["tracks"]["origin"][is_track].numpy()
    assert_close(tracks.track["tracks__track_origin"], np.array([0, 1, 2, 2, 0, 0])[origins])
    assert_close(flow.track["track_pt"] * 1000, inputs["flow"][is_flow][:, 0].numpy())
    assert_close(flow.track["flow__flow_isPhoton"], inputs["flow"][is_flow][:, 3].numpy())


def test_atlas_columns_give_the_standard_quantities(file_path, config_path):
    jets, schema = read_labelled_jets(file_path, config_path)
    tracks, expected = jets.filter_tracks(jets.track[COLLECTION_INDEX] == 0), TRACKS.truncate_tracks(6)
    assert schema.get_target("track_origin").categories == (0, 1, 2)
    np.testing.assert_allclose(jets.jet["jet_pt"], JETS.jet["jet_pt"], rtol=1e-6)
    for key in (f"track_{name}" for name in ("pt", "eta", "phi", "charge", "d0", "z0", "d0_error", "z0_error")):
        np.testing.assert_allclose(tracks.track[key], expected.track[key], rtol=1e-4, atol=1e-5, err_msg=key)


@pytest.mark.slow
def test_prepare_reads_the_class_names_and_scoring_needs_none(file_path, config_path, tmp_path):
    assert prepare([file_path], tmp_path / "data", layout=config_path).schema.classes == ("b", "light", "c", "tau")
    assert load_layout(config_path).label is None
    with h5py.File(file_path, "r+") as file:
        del file["jets"].attrs["flavour_label"]
    with pytest.raises(UserError, match=r"model\.tasks\.jets_classification: it has no class_names"):
        load_layout(config_path, [file_path])
    overrides = {"extends": "config.yaml", "label": {"classes": {"heavy": [1, 2], "light": 0}}}
    label = load_layout(write_yaml(tmp_path / "layout.yaml", overrides), [file_path]).label
    assert (label.column, label.classes) == (["jets.flavour_label"], {"heavy": [1, 2], "light": [0]})


def test_label_map_gives_the_codes_and_unmapped_indices_remain(config, tmp_path):
    task = config["model"]["model"]["init_args"]["tasks"]["init_args"]["modules"][1]["init_args"]
    task |= {"label": "hadron", "label_map": {5: 0, 4: 1, 0: 2}, "class_names": ["bjets", "cjets", "ujets"]}
    label = load_layout(write_yaml(tmp_path / "config.yaml", config)).label
    assert label.classes == {"b": [5], "c": [1, 4], "light": [0, 2]}


def test_selections_drop_items_and_a_missing_valid_field_drops_none(file_path, config, tmp_path):
    cuts = ["d0 < 0.05", "numberOfPixelHits notin [0,1]", "origin %2!= 1", "deta != nan", "dphi > -inf"]
    config["data"] |= {"selections": {"tracks": cuts}, "num_inputs": None}
    with h5py.File(file_path, "r+") as file:
        file["flow"] = file.pop("flow").fields(config["data"]["variables"]["flow"])[:]
    jets, _ = read_labelled_jets(file_path, write_yaml(tmp_path / "config.yaml", config))
    track = TRACKS.track
    is_kept = (-track["track_d0"] < 0.05) & (track["tracks__pixel_hits"] > 1) & (track["tracks__origin"] % 2 != 1)
    np.testing.assert_array_equal(jets.track_counts, TRACKS.filter_tracks(is_kept).track_counts + NEUTRALS.track_counts)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labeller_config": {"use_labeller": True}}, "data.labeller_config: a layout has no equivalent"),
        ({"parameters": {"mass": {}}, "multi_target": [{}]}, r"\[data.parameters, data.multi_target\]"),
        ({"selections": {"tracks": ["d0 < limit()"]}}, "data.selections.tracks: the cut"),
        ({"selections": {"jets": ["pt > 1"]}}, "data.selections.jets: jets is not a collection"),
        ({"variables": {"jets": ["pt"], "flow": ["pt"]}}, "model.tasks.track_origin: its input_name tracks is not"),
        ({"variables": 3}, "data.variables: Input should be a valid dictionary"),
    ],
)
def test_untranslatable_keys_are_named(config, tmp_path, changes, message):
    config["data"] |= changes
    with pytest.raises(UserError, match=message):
        load_layout(write_yaml(tmp_path / "config.yaml", config))
