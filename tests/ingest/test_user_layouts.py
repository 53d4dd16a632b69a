"""User-defined layouts."""

import awkward as ak
import h5py
import numpy as np
import pytest
import uproot

from ectsearch.data.schema import JET_COLUMNS, TRACK_COLUMNS
from ectsearch.data.summary import summarise_dataset
from ectsearch.errors import UserError
from ectsearch.ingest.prepare import prepare
from tests.helpers import files
from tests.helpers.files import write_layout
from tests.helpers.jets import assert_same_jets, read_all_jets, replace_columns

JETS = files.load_sample_jets(120)
MINIMAL_JETS = JETS.select_columns((*JET_COLUMNS, *TRACK_COLUMNS))
RECORD_LAYOUT = """\
units: {momentum: GeV, length: mm}
jets: {pt: jet.pt, eta: jet.eta, phi: jet.phi, mass: jet.mass}
tracks: {pt: track.pt, eta: track.eta, phi: track.phi, charge: track.charge, d0: track.d0, z0: track.z0}
"""


def build_record_columns():
    jet = ak.zip({name.removeprefix("jet_"): values for name, values in MINIMAL_JETS.jet.items()})
    track = ak.zip({name.removeprefix("track_"): values for name, values in MINIMAL_JETS.track.items()})
    return {"jet": jet, "track": ak.unflatten(track, MINIMAL_JETS.track_counts)}


@pytest.mark.parametrize("name", ["jets.root", "jets.parquet"])
@pytest.mark.parametrize("jets_per_event", [None, 4])
def test_record_fields_are_read_by_dotted_name_per_jet_or_per_event(tmp_path, name, jets_per_event):
    columns = build_record_columns()
    if jets_per_event:
        columns = {key: ak.unflatten(values, np.full(30, jets_per_event)) for key, values in columns.items()}
    path = files.write_columns(tmp_path / name, columns, rntuple=True)
    assert_same_jets(read_all_jets(path, write_layout(tmp_path, RECORD_LAYOUT)), MINIMAL_JETS)


def test_valid_formula_removes_hdf5_padding(tmp_path):
    with h5py.File(tmp_path / "jets.h5", "w") as file:
        for group, array in build_record_columns().items():
            for name in array.fields:
                padded_values = array[name] if group == "jet" else ak.fill_none(ak.pad_none(array[name], 20), 0)
                file.create_dataset(f"{group}/{name}", data=ak.to_numpy(padded_values), chunks=True, compression="lzf")
    layout = write_layout(tmp_path, RECORD_LAYOUT.replace("z0: track.z0", "z0: track.z0, valid: track.pt > 0"))
    assert_same_jets(read_all_jets(tmp_path / "jets.h5", layout), MINIMAL_JETS)


def test_unknown_layout_error_lists_columns_and_a_working_template(tmp_path):
    names = {"jet_M": "JetMass", "jet_flav": "JetFlavour", "trk_d0err": "TrackD0Err", "trk_z0err": "TrackZ0Err"}
    columns = {
        names.get(name, name.replace("trk_", "Track").replace("jet_", "Jet")): values
        for name, values in files.build_zenodo_columns(JETS, truth=False).items()
    }
    path = files.write_columns(tmp_path / "custom.root", columns, tree="ntuple")
    with pytest.raises(UserError, match=r"custom\.root: the file matches no built-in layout") as exception_info:
        prepare([path], tmp_path / "data")
    column_list, template = str(exception_info.value).split("--layout layout.yaml:")
    assert all(name in column_list for name in columns)
    actual = read_all_jets(path, write_layout(tmp_path, template))
    assert_same_jets(actual, JETS, [*MINIMAL_JETS.columns, "track_d0_error", "track_z0_error"])


def test_layout_template_skips_metadata_trees_and_vertex_columns(tmp_path):
    list_column = ak.Array([[0.1]] * 3)
    with uproot.recreate(tmp_path / "custom.root") as file:
        file.mktree("MetaData", {f"counter_{index}": np.zeros(1) for index in range(20)})
        file.mktree("Events", {"jet_pt": np.ones(3), "sv_dxy": list_column, "cand_dxy": list_column})
    with pytest.raises(UserError, match=r"(?s)tree: Events.*d0: cand_dxy"):
        read_all_jets(tmp_path / "custom.root")


def test_layout_with_bom_and_crlf_extends_a_built_in_layout(tmp_path):
    scaled_jets = replace_columns(
        JETS, **{name: 1000 * (JETS.jet | JETS.track)[name] for name in ("jet_pt", "jet_mass", "track_pt")}
    )
    text = "\ufeffextends: zenodo\r\nunits: {momentum: MeV}\r\ntracks:\r\n  d0_error: 2e-2\r\n  z0_error: 5e-2\r\n"
    actual = read_all_jets(files.write_zenodo(tmp_path / "mev.root", scaled_jets), write_layout(tmp_path, text))
    assert_same_jets(actual, JETS, MINIMAL_JETS.columns, tolerance=1e-6)
    assert set(actual.track["track_d0_error"]) == {np.float32(0.02)}


def test_selections_are_counted_and_inference_keeps_all_jets(tmp_path):
    path = files.write_zenodo(tmp_path / "jets.root", JETS)
    layout = write_layout(tmp_path, "extends: zenodo\njets: {keep: jet_pt > 50}\ntracks: {keep: trk_pt > 2}")
    is_selected = JETS.jet["jet_pt"] > 50
    drop_counts = summarise_dataset(prepare([path], tmp_path / "data", layout=layout))["left_out"]
    assert drop_counts["jets"] == {"fails the layout's selection": (~is_selected).sum()}
    assert drop_counts["tracks"] == {
        "in a jet that is left out": JETS.track_counts[~is_selected].sum(),
        "fails the layout's selection": (JETS.take(np.flatnonzero(is_selected)).track["track_pt"] <= 2).sum(),
    }
    actual = read_all_jets(path, layout)
    assert np.isfinite(actual.jet["jet_pt"]).sum() == len(JETS)
    assert actual.track["track_pt"].min() > 2


def test_several_matching_trees_require_the_tree_key(tmp_path):
    with uproot.recreate(tmp_path / "two.root") as file:
        file.mktree("nominal", files.build_zenodo_columns(JETS))
        file.mktree("varied", files.build_zenodo_columns(JETS.slice(0, 60)))
    with pytest.raises(UserError, match="several trees contain jets: nominal, varied"):
        read_all_jets(tmp_path / "two.root")
    assert len(read_all_jets(tmp_path / "two.root", write_layout(tmp_path, "extends: zenodo\ntree: varied"))) == 60


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a layout"),
        ("extends: atlas", "'atlas' is not one of"),
        ("extends: zenodo\nunits: {length: inch}", "units.length"),
        ("extends: zenodo\ntracks: {d00: trk_d0}", "tracks.d00"),
        ("extends: zenodo\ntracks: {d0: trk_d00}", "lacks trk_d00.*Similar names in the file: trk_d0"),
        ("extends: zenodo\ntracks: {d0_error: null}", "both d0_error and z0_error"),
        ("extends: zenodo\ntracks: {d0_error: a, z0_error: b}", "lacks a, b"),
        ("extends: zenodo\ntracks: {d0: trk_d0 +}", "neither a column of the file nor a formula"),
        ("extends: zenodo\njets: {keep: [jet_pt > 60, jet_etta > 0]}", "lacks jet_etta"),
        ("extends: zenodo\njets: {pt: trk_pt}", "cannot associate the values of .* with jets"),
        ("extends: zenodo\njets: {pt: true}", "expected a column name"),
        ("extends: zenodo\nlabel: {c: 5}", "code 5 is listed twice"),
        ("extends: zenodo\nlabel: null", "no `label` section"),
        ("extends: zenodo\nlabel: {b: 1, c: 2, light: 3}", "all jets were dropped .* label 5"),
        ("extends: zenodo\ntree: events", "no tree events, only tree"),
        ("extends: zenodo\nassociation: {delta_r: 0.4}", "requires one entry per event"),
        ("extends: zenodo\ntracks: {d0: 'print(trk_d0)'}", "not allowed in a formula"),
        ("units: !!python/name:builtins.print", "not valid YAML"),
    ],
)
def test_invalid_layout_error_names_the_cause(tmp_path, text, message):
    path = files.write_zenodo(tmp_path / "jets.parquet" if "tree" not in text else tmp_path / "jets.root", JETS)
    with pytest.raises(UserError, match=message):
        prepare([path], tmp_path / "data", layout=write_layout(tmp_path, text))


@pytest.mark.parametrize("keep", ["[jet_pt > 60, jet_eta > 0]", "(jet_pt > 60) + (jet_eta > 0) > 1"])
def test_every_condition_of_a_selection_is_applied(tmp_path, keep):
    layout = write_layout(tmp_path, f"extends: zenodo\njets:\n  keep: {keep}")
    summary = summarise_dataset(
        prepare(files.write_zenodo(tmp_path / "jets.root", JETS), tmp_path / "data", layout=layout)
    )
    expected = np.sum((JETS.jet["jet_pt"] > 60) & (JETS.jet["jet_eta"] > 0))
    assert sum(split["jets"] for split in summary["splits"].values()) == expected


def test_shard_inherits_the_unchecked_units_of_its_dataset(tmp_path):
    jets = replace_columns(JETS, track_z0=JETS.track["track_z0"] + 100)
    layout = write_layout(tmp_path, "extends: zenodo\nunits: {unchecked: track_z0}")
    dataset = prepare(files.write_zenodo(tmp_path / "jets.root", jets), tmp_path / "data", layout=layout)
    assert np.median(read_all_jets(dataset.path / "train-00000.parquet").track["track_z0"]) == pytest.approx(100, abs=1)
