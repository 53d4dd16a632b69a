"""weaver data configs as layouts."""

import importlib.util
import logging
import sys
import types

import awkward as ak
import numpy as np
import pytest

from ectsearch.data.schema import COLLECTION_INDEX, JET_WEIGHT, LABEL
from ectsearch.errors import UserError
from ectsearch.ingest.layout.spec import load_layout
from ectsearch.ingest.prepare import prepare
from ectsearch.ingest.translation.draft import TranslationError
from ectsearch.ingest.translation.expressions import ExpressionTranslator
from tests.helpers import files
from tests.helpers.configs import read_labelled_jets, write_yaml
from tests.helpers.rich import RICH_PATH

CONFIG = """\
treename: jets
selection: (jet_pt > 30) & (np.abs(jet_eta) < 2.2) & (event % 7 != 0)
test_time_selection: event % 7 == 0
new_variables:
  trk_mask: ak.ones_like(trk_pt)
  trk_logptrel: np.log(trk_pt / jet_pt)
  trk_squashed: np.tanh(trk_logptrel) * ak.values_astype(trk_lepton > 0, 'float32')
  neu_mask: neu_pt > 1.5
  trk_count: ak.num(trk_pt)
  label_light: np.isin(jet_flavour, [0, 21])
  label_b: jet_flavour == 5
  label_c: jet_flavour == 4
  label_tau: ~(label_light | label_b | label_c)
  scale: 1 + sample
preprocess: {method: manual}
inputs:
  pf_points: {length: 64, vars: [trk_eta, trk_phi]}
  pf_features:
    length: 64
    vars: [trk_pt, trk_charge, trk_d0, trk_z0, trk_d0_err, trk_z0_err, [trk_logptrel, null], trk_squashed]
  pf_mask: {length: 64, pad_mode: constant, vars: [[trk_mask, null]]}
  neu_features: {length: 64, vars: [neu_pt, neu_eta, neu_phi, neu_photon]}
  neu_mask: {length: 64, vars: [neu_mask]}
  global: {length: 1, vars: [trk_count, jet_mass]}
labels: {type: simple, value: [label_light, label_b, label_c, label_tau]}
observers: [event, trk_truth_origin]
weights: {use_precomputed_weights: true, weight_branches: [scale, jet_pt]}
"""
MINIMAL_CONFIG = {
    "inputs": {"pf_features": {"length": 8, "vars": ["trk_pt"]}},
    "labels": {"type": "simple", "value": ["label_b", "label_c"]},
}


def load_config(directory, overrides=None, **changes):
    path = write_yaml(directory / "config.yaml", MINIMAL_CONFIG | changes)
    if overrides is not None:
        path = write_yaml(directory / "layout.yaml", {"extends": "config.yaml", **overrides})
    return load_layout(path)


@pytest.fixture
def config_path(tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG)
    return tmp_path / "config.yaml"


@pytest.fixture
def loader(monkeypatch):
    """weaver's loader. weaver is installed without its dependencies, and needs `numba` only to compile its padding."""
    pytest.importorskip("weaver")
    if not importlib.util.find_spec("numba"):
        monkeypatch.setitem(sys.modules, "numba", types.SimpleNamespace(njit=lambda **_: lambda function: function))
    return importlib.import_module("weaver.utils.dataset")


@pytest.mark.slow
def test_jets_inputs_labels_and_weights_equal_those_of_weavers_loader(config_path, loader):
    config = loader.DataConfig.load(str(config_path), load_observers=False)
    table = loader._read_files([str(RICH_PATH)], config.train_load_branches, treename="jets")
    table = loader._apply_selection(table, config.selection, config.var_funcs)
    table = loader._build_new_variables(table, config.train_var_funcs)
    jets, schema = read_labelled_jets(RICH_PATH, config_path)

    assert 1000 < len(jets) == len(table) < 3000
    assert schema.classes == ("b", "light", "c", "tau")
    np.testing.assert_array_equal(jets.jet[LABEL], np.array([1, 0, 2, 3])[table["_label_"]])
    np.testing.assert_allclose(jets.jet[JET_WEIGHT], loader._build_weights(table, config), rtol=1e-6)
    for key, name in {"jets__trk_count": "trk_count", "jet_mass": "jet_mass", "spectators__event": "event"}.items():
        np.testing.assert_allclose(jets.jet[key], np.maximum(table[name].to_numpy(), 0))
    standard_names = {f"track_{name}": name for name in ("pt", "eta", "phi")}
    track_names = {f"track_{name}": name.removesuffix("or") for name in ("charge", "d0", "z0", "d0_error", "z0_error")}
    track_names |= {f"tracks__trk_{name}": name for name in ("logptrel", "squashed")}
    for index, (prefix, names) in enumerate([("trk_", track_names), ("neu_", {"neu__neu_photon": "photon"})]):
        items = jets.filter_tracks(jets.track[COLLECTION_INDEX] == index)
        mask = table[prefix + "mask"] != 0
        order = ak.argsort(table[prefix + "eta"][mask])  # resolves ties in pT
        order = order[ak.argsort(-table[prefix + "pt"][mask][order], stable=True)]
        np.testing.assert_array_equal(items.track_counts, ak.num(order))
        for key, name in (standard_names | names).items():
            expected = ak.flatten(table[prefix + name][mask][order]).to_numpy()
            np.testing.assert_allclose(items.track[key], expected, rtol=1e-5, atol=1e-6, err_msg=key)


@pytest.mark.slow
def test_prepare_logs_the_unused_keys_and_a_layout_that_gives_the_same_data_set(config_path, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "ectsearch"):
        dataset = prepare([RICH_PATH], tmp_path / "data", layout=config_path)
    assert "test_time_selection is not used" in caplog.text
    assert "observers.trk_truth_origin is not stored" in caplog.text
    assert [column.key for column in dataset.schema.get_columns("feature")] == [
        "jets__trk_count",
        "tracks__trk_logptrel",
        "tracks__trk_squashed",
        "neu__neu_photon",
    ]
    (layout_text,) = [message.partition("\n\n")[2] for message in caplog.messages if "translates to" in message]
    layout_path = files.write_layout(tmp_path, layout_text)
    assert prepare([RICH_PATH], tmp_path / "copy", layout=layout_path).fingerprint == dataset.fingerprint


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("(a > 1) & ~(b < 2) | c", "a > 1 and (not b < 2) or c"),
        ("np.square(a + b) - math.pi", "(a + b) ** 2 - 3.141592653589793"),
        ("-np.power(-a, 2)", "-(-a) ** 2"),
        ("ak.sum(a * twice, axis=1) / ak.num(a)", "sum(a * (2 * 'x/y')) / len(a)"),
        ("ak.any(a > 0, axis=-1)", "count(a > 0) > 0"),
        ("a[:, -1]", "a[-1]"),
        ("(flags >> 2) & 1", "flags // 2 ** 2 // 1 % 2 * 1"),
        ("flags & 4", "flags // 4 % 2 * 4"),
        ("_clip(np.nan_to_num(a), -5, True)", "clip(where(isnan(a), 0, a), -5, 1)"),
        ("ak.values_astype(a, np.int32)", "sign(a) * floor(abs(a))"),
        ("same", "same"),
    ],
)
def test_expression_becomes_formula(expression, expected):
    translator = ExpressionTranslator({"twice": "2 * x_SLASH_y", "same": "same"}, {"_SLASH_": "/"})
    assert translator.translate_expression(expression) == expected


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("np.sum(a)", "no equivalent"),
        ("a[a > 0]", "no equivalent"),
        ("flags & 6", "no equivalent"),
        ("a.log(b)", "no equivalent"),
        ("np.log(a, b)", "no equivalent"),
        ("open('config.yaml').read()", "no equivalent"),
        ("custom", r"'helper\(a\)' in new_variables.custom"),
        ("a +", "not a valid expression"),
        ("loop", "new_variables.loop depends on itself"),
        ("a * aux_training_", "aux_training_"),
        ("level60", "exceeds 10,000 characters"),
    ],
)
def test_untranslatable_expression_is_refused(expression, message):
    variables = {f"level{index + 1}": f"level{index} * level{index}" for index in range(60)}
    with pytest.raises(TranslationError, match=message):
        ExpressionTranslator(variables | {"loop": "loop + 1", "custom": "helper(a)"}, {}).translate_expression(
            expression
        )


def test_each_untranslatable_key_is_named_and_can_be_ignored(tmp_path):
    changes = {
        "file_magic": {"is_signal": {"ttbar": 1}},
        "selection": "np.random.rand() > 0.5",
        "new_variables": {"order": "_batch_argsort(trk_pt)", "unused": "helper(trk_pt)"},
        "inputs": {"pf_features": {"length": 8, "vars": ["trk_pt", "order"]}},
    }
    with pytest.raises(UserError, match=r"ignored_keys: \[file_magic, inputs.pf_features.order, selection\]"):
        load_config(tmp_path, **changes)
    overrides = {
        "ignored_keys": ["file_magic", "inputs.pf_features.order", "selection"],
        "jets": {"keep": "jet_pt > 5"},
    }
    layout = load_config(tmp_path, overrides, **changes)
    assert (layout.jets.keep, layout.tracks.pt, layout.tracks.features) == (["jet_pt > 5"], ["trk_pt"], {})


def test_invalid_config_or_parent_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"config\.yaml: inputs\.pf\.vars: Field required"):
        load_config(tmp_path, inputs={"pf": {"length": 8}})
    with pytest.raises(UserError, match=r"'missing\.yaml' is not one of .* weaver or Salt config"):
        load_config(tmp_path, {"extends": "missing.yaml"})


def test_reweighting_bins_and_classes_select_jets(tmp_path):
    weights = {
        "use_precomputed_weights": False,
        "reweight_vars": {"jet_pt": [20, 50, float("inf")], "jet_eta": [-2.5, 2.5]},
        "reweight_classes": ["label_b", "label_c"],
    }
    assert load_config(tmp_path, weights=weights).jets.keep == [
        "label_b == 1 or label_c == 1",
        "jet_pt >= 20.0",
        "jet_eta >= -2.5",
        "jet_eta <= 2.5",
    ]


def test_custom_labels_become_classes_and_regression_targets(tmp_path):
    labels = {"type": "custom", "value": {"truth_label": "is_c + 2 * is_b", "target_pt": "gen_pt / jet_pt"}}
    layout = load_config(tmp_path, labels=labels)
    assert layout.label.members_by_class == {"b": [2], "c": [1], "other": [0]}
    assert layout.jets.targets["target_pt"].value == ["gen_pt / jet_pt"]
    labels = {"type": "custom", "value": {"truth_label": "jet_class - 1"}}
    with pytest.raises(UserError, match="labels: the classes of truth_label are not listed"):
        load_config(tmp_path, labels=labels)
    assert load_config(tmp_path, {"label": {"classes": {"q": 0, "g": 1}}}, labels=labels).label.column == [
        "jet_class - 1"
    ]


def test_impact_parameters_are_plain_features_unless_the_length_unit_is_known(tmp_path):
    inputs = {"pf_features": {"length": 8, "vars": ["cand_dxy", "cand_dz", "cand_type"]}}
    tracks = load_config(tmp_path, inputs=inputs).tracks
    assert (tracks.d0, list(tracks.features)) == (None, ["cand_dxy", "cand_dz", "cand_type"])
    overrides = {"units": {"length": "um"}, "tracks": {"features": {"cand_type": {"categories": [0, 1]}}}}
    layout = load_config(tmp_path, overrides, inputs=inputs)
    assert (layout.units.length, layout.tracks.d0, list(layout.tracks.features)) == ("um", ["-cand_dxy"], ["cand_type"])
    assert (layout.tracks.features["cand_type"].value, layout.tracks.features["cand_type"].categories) == (
        ["cand_type"],
        [0, 1],
    )


# Each producer's columns, in its own units and signs, from a track and its jet in the schema's units and signs.
PRODUCERS = {
    "JetClass": lambda track, jet: {
        "part_px": track.pt * np.cos(track.phi),
        "part_py": track.pt * np.sin(track.phi),
        "part_deta": (track.eta - jet.eta) * np.sign(jet.eta),
        "part_dphi": track.phi - jet.phi,
        "part_d0val": track.d0,
        "part_dzval": track.z0,
        "part_d0err": track.d0_error,
        "part_dzerr": track.z0_error,
    },
    "DNNTuples": lambda track, jet: {
        "pfcand_pt_log_nopuppi": np.log(track.pt),
        "pfcand_etarel": (track.eta - jet.eta) * np.sign(jet.eta),
        "pfcand_phirel": track.phi - jet.phi,
        "pfcand_dxy": -track.d0 / 10,
        "pfcand_dz": track.z0 / 10,
        "pfcand_dxysig": -track.d0 / track.d0_error,
        "pfcand_dzsig": track.z0 / track.z0_error,
    },
    "DeepNtuples": lambda track, jet: {
        **{f"Cpfcan_{name}": track[name] for name in ("pt", "eta", "phi")},
        "Cpfcan_dxy": abs(track.d0) / 10,
        "Cpfcan_dz": track.z0 / 10,
        "Cpfcan_BtagPf_trackSip2dVal": track.d0 / 10 * np.sign(np.sin(track.phi - jet.phi)),
    },
    "PFNano": lambda track, jet: {
        **{f"PFCands_{name}": track[name] for name in ("pt", "eta", "phi")},
        "PFCands_d0": -track.d0 / 10,
        "PFCands_dz": track.z0 / 10,
        "PFCands_d0Err": track.d0_error / 10,
        "PFCands_dzErr": track.z0_error / 10,
    },
    "Delphes": lambda track, jet: {
        "Track_PT": track.pt,
        "Track_Eta": track.eta,
        "Track_Phi": track.phi,
        "Track_D0": track.d0,
        "Track_DZ": track.z0,
        "Track_ErrorD0": track.d0_error,
        "Track_ErrorDZ": track.z0_error,
    },
}


@pytest.mark.parametrize("producer", PRODUCERS)
def test_producers_columns_give_the_standard_quantities(tmp_path, producer):
    expected = files.load_sample_jets(60)
    track = ak.zip({name.removeprefix("track_"): values for name, values in expected.track.items()})
    jet = ak.zip({name: expected.jet[f"jet_{name}"] for name in ("pt", "eta", "phi")})
    columns = PRODUCERS[producer](ak.unflatten(track, expected.track_counts), jet)
    inputs = {"pf_features": {"length": 128, "vars": list(columns)}}
    columns |= {f"jet_{name}": jet[name] for name in jet.fields}
    columns |= {"label_b": expected.jet[LABEL] == 0, "label_c": expected.jet[LABEL] != 0}
    config_path = write_yaml(tmp_path / "config.yaml", MINIMAL_CONFIG | {"inputs": inputs})
    jets, _ = read_labelled_jets(files.write_columns(tmp_path / "jets.parquet", columns), config_path)
    names = ["pt", "eta", "phi", "d0", "z0", *(["d0_error", "z0_error"] if producer != "DeepNtuples" else [])]
    for key in (f"track_{name}" for name in names):
        np.testing.assert_allclose(jets.track[key], expected.track[key], rtol=1e-4, atol=1e-5, err_msg=key)
