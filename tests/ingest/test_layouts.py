"""The built-in layouts."""

from pathlib import Path

import awkward as ak
import h5py
import numpy as np
import pytest
import uproot

from ectsearch.data.dataset import SAMPLE_DIRECTORY, DataSet
from ectsearch.data.jets import Jets
from ectsearch.data.schema import (
    COLLECTION_INDEX,
    ERROR_COLUMNS,
    JET_COLUMNS,
    JET_QUANTITIES,
    LABEL,
    PAPER_SCHEMA,
    TRACK_COLUMNS,
    TRUTH_TRACK_VERTEX,
    TRUTH_VERTEX_COLUMNS,
    VERTEX_COLUMNS,
)
from ectsearch.data.summary import summarise_dataset
from ectsearch.errors import UserError
from ectsearch.ingest.layout.spec import LayoutRecord, load_layout
from ectsearch.ingest.prepare import prepare
from ectsearch.ingest.reading import open_jet_file
from tests.helpers import files
from tests.helpers.jets import assert_same_jets, read_all_jets, read_split, replace_columns

MEASURED_COLUMNS = (*JET_COLUMNS, *TRACK_COLUMNS, *ERROR_COLUMNS)
DELPHES_OUTPUT_PATH = Path(__file__).parent / "files" / "delphes_unsmeared.root"
JETS = files.load_sample_jets(200)
TRACK_INDICES = np.arange(JETS.track_counts.sum())


def read_with_schema(path, layout=None, *, labels=True, **options):
    """Return the jets of `path` and their schema."""
    with open_jet_file(path, layout and load_layout(layout), labels=labels, truth=False, **options) as file:
        return Jets.concatenate([chunk.jets for chunk in file.iter_chunks()]), file.resolved_layout.schema


def select_collection(jets, index):
    is_selected = jets.track[COLLECTION_INDEX] == index
    track_counts = ak.to_numpy(ak.sum(ak.unflatten(is_selected, jets.track_counts), axis=1))
    return Jets(track_counts, jets.jet, {name: values[is_selected] for name, values in jets.track.items()})


def write_complete_jetset(directory):
    track_fields = {
        "numberOfPixelHits": TRACK_INDICES % 5,
        "leptonID": np.resize([0, -11, 13], len(TRACK_INDICES)),
        "ftagTruthOriginLabel": TRACK_INDICES % 8,
    }
    jet_fields = {f"GN2v01_p{name}": np.full(len(JETS), score) for name, score in zip("bcu", (1, 2, 3), strict=True)}
    return files.write_jetset(directory / "atlas.h5", JETS, jet_fields=jet_fields, track_fields=track_fields)


def write_complete_pfnano(directory):
    """Write one event whose two jets have the candidates (0, 1) and (2, 3). The second jet has a vertex."""
    tables = {
        "Jet": {"pt": [50, 40], "eta": [0, 1], "phi": [0, 2], "mass": [5, 4], "hadronFlavour": [5, 0]},
        "PFCands": {"pt": [9, 8, 7, 6], "eta": [0, 0, 1, 1], "phi": [0, 0, 2, 2], "charge": [1, 0, 0, -1]}
        | {"pdgId": [-13, 22, 130, -211]}
        | {name: [0.01, -1, -1, 0.02] for name in ("d0", "dz", "d0Err", "dzErr")},
        "JetPFCands": {"jetIdx": [0, 0, 1, 1], "pFCandsIdx": [0, 1, 2, 3]},
        "JetSVs": {"jetIdx": [1], "pt": [20], "mass": [1.5], "ntracks": [3], "d3d": [0.25], "deltaR": [-0.375]},
        "FatJet": {"pt": [300], "eta": [0], "phi": [0], "mass": [80], "hadronFlavour": [5]},
        "FatJetPFCands": {"jetIdx": [0], "pFCandsIdx": [3]},
    }
    columns = {f"{table}_{name}": ak.Array([values]) for table in tables for name, values in tables[table].items()}
    return files.write_columns(directory / "cms.parquet", columns | {"Jet_btagDeepFlavB": ak.Array([[0.75, 0.25]])})


@pytest.mark.parametrize("name", files.WRITERS)
def test_every_layout_reads_the_same_unlabelled_jets(tmp_path, name):
    actual = read_all_jets(files.WRITERS[name](tmp_path / name, JETS, labels=False))
    assert set(actual.columns) == set(MEASURED_COLUMNS)
    assert_same_jets(actual, JETS, MEASURED_COLUMNS, tolerance=2e-6)


@pytest.mark.parametrize("name", files.WRITERS)
@pytest.mark.slow
def test_every_layout_reads_the_same_labels(tmp_path, name):
    dataset = prepare([files.WRITERS[name](tmp_path / name, JETS)], tmp_path / "data")
    splits = [read_split(dataset, split) for split in dataset.splits]
    actual = {pair for jets in splits for pair in zip(jets.jet["jet_eta"], jets.jet[LABEL], strict=True)}
    assert actual == set(zip(JETS.jet["jet_eta"], JETS.jet[LABEL], strict=True))
    assert dataset.origin["files"][0]["layout"] == name.split(".")[0].split("_")[0]


@pytest.mark.parametrize("write_file", [files.write_alice, files.write_zenodo, files.write_delphes])
def test_d0_sign_is_correct_in_files_without_errors(tmp_path, write_file):
    jets = JETS.select_columns((*JET_COLUMNS, *TRACK_COLUMNS))
    assert_same_jets(read_all_jets(write_file(tmp_path / "jets.root", jets, labels=False)), jets)


def test_dataset_shard_is_read_unchanged():
    expected = read_split(DataSet.open(), "test")
    assert_same_jets(
        read_all_jets(SAMPLE_DIRECTORY / "test-00000.parquet", truth=True), replace_columns(expected, flavour=None)
    )


def test_truth_counts_only_secondary_vertices_with_tracks(tmp_path):
    jets = JETS.take(np.flatnonzero(JETS.track_counts >= 4)[:3], max_tracks=4)
    columns = files.build_zenodo_columns(jets) | {
        "trk_vtx_index": ak.Array([[0, 1, 1, 3], [0, 0, 0, -1], [0, 0, 0, 1]]),
        "true_vtx_L3D": ak.Array([[0, 2.0, 50.0, 7.0], [0.0], [4.0, 0.0]]),
    }
    actual = read_all_jets(files.write_columns(tmp_path / "jets.root", columns), truth=True)
    assert [actual.jet[name].tolist() for name in TRUTH_VERTEX_COLUMNS] == [[2, 0, 1], [7, 0, 4], [2, 0, 3]]
    assert actual.track[TRUTH_TRACK_VERTEX].tolist() == [0, 1, 1, 3, 0, 0, 0, -1, 1, 1, 1, 0]


def test_jetset_provides_truth_track_vertices(tmp_path):
    assert_same_jets(
        read_all_jets(files.write_jetset(tmp_path / "atlas.h5", JETS), truth=True), JETS, [TRUTH_TRACK_VERTEX]
    )


def test_pfnano_vertices_are_converted_to_mm(tmp_path):
    jets = replace_columns(JETS, **{name: JETS.jet[f"truth_{name}"] for name in VERTEX_COLUMNS})
    assert_same_jets(
        read_all_jets(files.write_pfnano(tmp_path / "cms.root", jets)), jets, VERTEX_COLUMNS, tolerance=2e-6
    )


def test_pfnano_drops_neutral_and_unmeasured_candidates(tmp_path):
    charge, error = JETS.track["track_charge"].copy(), JETS.track["track_d0_error"].copy()
    charge[:5], error[:12] = 0, -10  # -1 in cm
    path = files.write_pfnano(tmp_path / "cms.root", replace_columns(JETS, track_charge=charge, track_d0_error=error))
    assert summarise_dataset(prepare([path], tmp_path / "data"))["left_out"]["tracks"] == {
        "neutral": 5,
        "no track information": 7,
    }


def test_jetset_derives_missing_columns_and_reports_constants(tmp_path, caplog):
    path = files.write_jetset(tmp_path / "full.h5", JETS)
    with h5py.File(path) as full_file, h5py.File(tmp_path / "minimal.h5", "w") as minimal_file:
        minimal_file["jets"] = full_file["jets"].fields(["pt", "eta", "mass", "HadronConeExclTruthLabelID"])[:]
        minimal_file["tracks"] = full_file["tracks"].fields(["valid", "deta", "dphi", "qOverP", "d0", "z0SinTheta"])[:]
    actual = read_all_jets(tmp_path / "minimal.h5", required_columns=["jet_phi"])
    np.testing.assert_allclose(actual.track["track_pt"], JETS.track["track_pt"], rtol=1e-5)
    np.testing.assert_allclose(np.sort(actual.track["track_z0"]), np.sort(JETS.track["track_z0"]), rtol=1e-5)
    assert "no jet_phi" in caplog.text
    assert any(
        "no jet_phi" in note
        for note in summarise_dataset(prepare([tmp_path / "minimal.h5"], tmp_path / "data"))["notes"]
    )


def test_delphes_tracks_are_assigned_to_the_nearest_jet_within_the_cone():
    expected = []
    with uproot.open(DELPHES_OUTPUT_PATH) as file:
        names = ("Jet.Eta", "Jet.Phi", "Track.Eta", "Track.Phi", "Track.PT")
        columns = [file["Delphes"][name].array(library="np") for name in names]
    for jet_eta, jet_phi, eta, phi, pt in zip(*columns, strict=True):
        distances = np.hypot(eta[:, None] - jet_eta, np.angle(np.exp(1j * (phi[:, None] - jet_phi))))
        jet_indices = np.where(distances.min(axis=1) < 0.4, distances.argmin(axis=1), -1)
        expected += [sorted(pt[jet_indices == index], reverse=True) for index in range(len(jet_eta))]
    actual = read_all_jets(DELPHES_OUTPUT_PATH)
    assert ak.unflatten(actual.track["track_pt"], actual.track_counts).tolist() == expected
    assert ERROR_COLUMNS[0] not in actual.columns


def test_delphes_z0_is_relative_to_the_primary_vertex_with_a_beam_spot(tmp_path):
    light_jets = JETS.take(np.flatnonzero((JETS.jet[LABEL] == 2) & (JETS.track_counts >= 5)))
    vertex_z = np.random.default_rng(0).normal(0, 50, len(light_jets))
    actual = read_all_jets(files.write_delphes(tmp_path / "beam_spot.root", light_jets, vertex_z=vertex_z))
    assert np.quantile(np.abs(actual.track["track_z0"] - light_jets.track["track_z0"]), 0.9) < 0.1


def test_jetset_provides_hit_counts_leptons_origins_and_references(tmp_path):
    actual, schema = read_with_schema(write_complete_jetset(tmp_path))
    assert schema.classes == ("b", "c", "light")
    assert [column.name for column in schema.get_columns("feature")] == ["pixel_hits", "lepton"]
    assert [column.name for column in schema.get_columns("target")] == ["origin"]
    np.testing.assert_array_equal(actual.track["tracks__pixel_hits"], TRACK_INDICES % 5)
    np.testing.assert_array_equal(actual.track["tracks__lepton"], np.resize([0, 11, 13], len(TRACK_INDICES)))
    np.testing.assert_array_equal(actual.track["tracks__origin"], TRACK_INDICES % 8)
    assert [actual.jet[f"references__gn2__{name}"][0] for name in schema.classes] == [1, 2, 3]


def test_pfnano_provides_neutrals_and_secondary_vertices(tmp_path):
    actual, schema = read_with_schema(write_complete_pfnano(tmp_path))
    assert [collection.name for collection in schema.collections] == ["tracks", "neutrals", "secondary_vertices"]
    assert actual.track_counts.tolist() == [2, 3]
    assert actual.track["track_pt"].tolist() == [9, 8, 6, 7, 20]
    assert actual.track["tracks__particle_type"].tolist() == [13, 0, 211, 0, 0]
    assert actual.track["neutrals__particle_type"].tolist() == [0, 22, 0, 130, 0]
    assert actual.track["secondary_vertices__delta_r"].tolist() == [0, 0, 0, 0, 0.125]
    assert actual.jet["references__deepjet__discriminant"].tolist() == [0.75, 0.25]


@pytest.mark.parametrize(
    ("name", "write_file", "removed_entries"),
    [
        ("jetset", write_complete_jetset, "tracks: {features: null, targets: null}"),
        ("pfnano", write_complete_pfnano, "tracks: {features: null}, collections: null"),
    ],
)
def test_model_with_the_paper_schema_ignores_the_optional_entries(tmp_path, name, write_file, removed_entries):
    text = f"{{extends: {name}, {removed_entries}, references: null}}"
    layout_path, path = files.write_layout(tmp_path, text), write_file(tmp_path)
    expected, schema = read_with_schema(path, layout_path, labels=False)
    assert schema == PAPER_SCHEMA
    record = LayoutRecord(layout=load_layout(layout_path).model_copy(update={"name": name}), columns=[], built_in=name)
    for records in ([], [record]):
        assert_same_jets(read_with_schema(path, labels=False, records=records, schema=PAPER_SCHEMA)[0], expected)


def test_jetclass_has_ten_classes_tracks_and_neutrals(tmp_path):
    label_names = np.resize(["Hbb", "QCD", "Tbl"], len(JETS))
    actual, schema = read_with_schema(files.write_jetclass(tmp_path / "jets.root", JETS, label_names))
    assert len(schema.classes) == 10
    assert [schema.classes[index] for index in actual.jet[LABEL]] == [name.lower() for name in label_names]
    assert_same_jets(select_collection(actual, 0), JETS, set(MEASURED_COLUMNS) - {"jet_mass"}, tolerance=2e-6)
    np.testing.assert_allclose(actual.jet["jet_mass"], JETS.jet["jet_mass"], atol=0.05)
    neutrals = select_collection(actual, 1)
    np.testing.assert_allclose(neutrals.track["track_eta"], JETS.jet["jet_eta"], atol=1e-6)
    assert neutrals.track["neutrals__is_photon"].tolist() == [1] * len(JETS)


def test_deepntuples_merges_label_flags_and_has_three_collections(tmp_path):
    flags = ("isB", "isBB", "isGBB", "isLeptonicB", "isLeptonicB_C", "isC", "isCC", "isGCC", "isUD", "isS", "isG")
    jet_count = len(flags) + 1  # the last jet has an undefined flavour
    columns = {name: np.eye(jet_count, dtype=np.int32)[index] for index, name in enumerate(flags)}
    columns |= {f"jet_{name}": np.full(jet_count, 30.0 if name == "pt" else 1.0) for name in JET_QUANTITIES}
    lists = {f"{prefix}_{name}": [1.0] for prefix in ("Cpfcan", "Npfcan", "sv") for name in ("pt", "eta", "phi")}
    lists |= {f"Cpfcan_BtagPf_trackSip{name}": [-0.5] for name in ("2dVal", "2dSig", "3dVal", "3dSig")}
    lists |= {"sv_d3d": [0.25], "sv_ntracks": [3.0]}
    columns |= {name: ak.Array([values] * jet_count) for name, values in lists.items()}
    actual, schema = read_with_schema(files.write_columns(tmp_path / "jets.root", columns, tree="deepntuplizer/tree"))
    assert [collection.name for collection in schema.collections] == ["tracks", "neutrals", "secondary_vertices"]
    assert actual.track_counts.tolist() == [3] * len(flags) + [0]
    assert actual.jet[LABEL][:-1].tolist() == [0] * 5 + [1] * 3 + [2] * 3
    assert actual.track["tracks__ip_2d"][:3].tolist() == [-0.5, 0, 0]
    assert actual.jet["vertex_max_flight"][0] == 2.5


@pytest.mark.parametrize("legacy_names", [False, True])
def test_edm4hep_follows_links_and_subtracts_the_primary_vertex(tmp_path, legacy_names):
    jets = JETS.take(np.flatnonzero((JETS.jet[LABEL] == 2) & (JETS.track_counts >= 5)))
    path = files.write_edm4hep(tmp_path / "events.parquet", jets, vertex_z=0.5, legacy_names=legacy_names)
    actual, _ = read_with_schema(path, labels=False)
    tracks = select_collection(actual, 0)
    assert_same_jets(tracks, jets, set(MEASURED_COLUMNS) - {"track_z0"}, tolerance=2e-6)
    assert np.quantile(np.abs(tracks.track["track_z0"] - jets.track["track_z0"]), 0.9) < 0.1
    assert select_collection(actual, 1).track["neutrals__is_photon"].tolist() == [1] * len(jets)
    with pytest.raises(UserError, match="edm4hep has no `label` section"):
        read_with_schema(path)


def test_layout_for_other_jets_does_not_inherit_the_optional_entries(tmp_path):
    text = """extends: pfnano
jets: {pt: FatJet_pt, eta: FatJet_eta, phi: FatJet_phi, mass: FatJet_mass}
label: {column: FatJet_hadronFlavour}
association: {jet_index: FatJetPFCands_jetIdx, track_index: FatJetPFCands_pFCandsIdx}
vertices: null"""
    actual, schema = read_with_schema(write_complete_pfnano(tmp_path), files.write_layout(tmp_path, text))
    assert schema == PAPER_SCHEMA
    assert actual.track["track_pt"].tolist() == [6]


@pytest.mark.parametrize(
    ("overrides", "feature_count"),
    [
        ("jets: {pt: abs(jets.pt_btagJes) * 1e0}, tracks: {keep: tracks.pt > 500}", 12),
        ("tracks: {pt: tracks_loose.pt}", 0),
        ("tracks: {pt: loose.pt, features: {lepton: {value: loose.leptonID}}}", 1),
    ],
)
def test_optional_features_are_inherited_only_for_the_same_tracks(tmp_path, overrides, feature_count):
    layout = load_layout(files.write_layout(tmp_path, f"{{extends: jetset, {overrides}}}"))
    assert len(layout.tracks.features) == feature_count
