"""The layout template for an unknown file, and the selection of a tree."""

import re
from pathlib import Path

import awkward as ak
import h5py
import numpy as np
import pytest
import uproot
from ruamel.yaml import YAML

from ectsearch.errors import UserError
from ectsearch.ingest.layout.column_groups import is_truth_name
from ectsearch.ingest.layout.spec import load_layout
from ectsearch.ingest.prepare import prepare
from ectsearch.ingest.reading import open_jet_file
from tests.helpers import files
from tests.helpers.jets import assert_same_jets, read_all_jets

RICH_PATH = Path(__file__).parent / "files" / "rich.root"
JETS = files.load_sample_jets(20)
ZENODO_COLUMNS = files.build_zenodo_columns(JETS, truth=False)


def get_template(path):
    with pytest.raises(UserError, match="Save this template") as exception_info:
        read_all_jets(path)
    return str(exception_info.value).split("--layout layout.yaml:")[1]


def uncomment_lines(template):
    return re.sub(r"(?m)^( *)# ", r"\1", template)


def parse_template(template):
    return YAML(typ="safe").load(template)


def read_schema(path, template, directory):
    with open_jet_file(path, load_layout(files.write_layout(directory, template)), labels=True, truth=True) as file:
        assert next(file.iter_chunks()).is_valid.all()
        return file.resolved_layout.schema


@pytest.mark.slow
def test_file_that_resembles_a_built_in_layout_gets_a_complete_template(tmp_path):
    template = get_template(RICH_PATH)
    schema = read_schema(RICH_PATH, template, tmp_path)
    assert schema.classes == ("b", "c", "light", "tau")
    assert [(collection.name, len(collection.quantities)) for collection in schema.collections] == [
        ("tracks", 8),
        ("neu", 3),
    ]
    assert schema.columns == ()
    schema = read_schema(RICH_PATH, uncomment_lines(template), tmp_path)
    keys = {role: [column.key for column in schema.get_columns(role)] for role in ("feature", "target", "reference")}
    assert keys == {
        "feature": ["tracks__innermost_hit", "tracks__lepton", "tracks__pixel_hits", "neu__photon"],
        "target": ["jets__b_hadrons", "tracks__truth_origin"],
        "reference": ["references__ip__b", "references__ip__c", "references__ip__light"],
    }


def test_sections_do_not_mix_lists_with_different_lengths(tmp_path):
    columns = {"jet_pt": np.full(2, 50_000.0), "jet_eta": np.zeros(2), "isB": np.eye(2)[0], "isUD": np.eye(2)[1]}
    columns |= {name: ak.Array([[1.0], []]) for name in ("sv_pt", "sv_dxy", "sv_dxyerr")}
    columns |= {name: ak.Array([[1.0], [2.0, 3.0]]) for name in ("cand_pt", "cand_dxy", "cand_dz", "hit_count")}
    columns |= {name: ak.Array([[], [2.0]]) for name in ("gen_pt", "gen_eta")}
    content = parse_template(uncomment_lines(get_template(files.write_columns(tmp_path / "jets.parquet", columns))))
    assert content == {
        "units": {"momentum": "MeV", "length": "mm"},
        "jets": {"pt": "jet_pt", "eta": "jet_eta"},
        "label": {"classes": {"b": "isB", "ud": "isUD"}},
        "tracks": {"pt": "cand_pt", "d0": "cand_dxy", "z0": "cand_dz", "features": {"hit_count": "hit_count"}},
        "collections": {"sv": {"pt": "sv_pt", "features": {"dxy": "sv_dxy", "dxyerr": "sv_dxyerr"}}},
    }


def test_collections_with_equal_padding_are_separated_by_name(tmp_path):
    with h5py.File(tmp_path / "jets.h5", "w") as file:
        file["jet/pt"], file["jet/eta"] = np.ones((2, 3))
        for name in ("flow/pt", "flow/dz", "track/pt", "track/d0", "track/valid"):
            file[name] = np.ones((3, 4))
    content = parse_template(get_template(tmp_path / "jets.h5"))
    assert content["tracks"] == {"pt": "track.pt", "d0": "track.d0", "valid": "track.valid"}
    assert content["collections"] == {"flow": {"pt": "flow.pt", "z0": "flow.dz"}}


def test_event_file_gets_associations_and_commented_collections(tmp_path):
    columns = {"MET_pt": np.ones(2)}
    for prefix, lengths in {"GenJet": [1, 1], "AK4Jet": [2, 1], "Trk": [3, 2], "Muon": [0, 1]}.items():
        columns |= {f"{prefix}_{name}": ak.unflatten(np.ones(sum(lengths)), lengths) for name in ("pt", "eta", "phi")}
    columns["Muon_jetIdx"] = ak.Array([[], [0]])
    template = get_template(files.write_columns(tmp_path / "events.parquet", columns))
    content = parse_template(template)
    assert (content["jets"]["pt"], content["tracks"]["association"]) == ("AK4Jet_pt", {"delta_r": 0.4})
    assert "collections" not in content
    collections = parse_template(uncomment_lines(template))["collections"]
    assert {name: section["association"] for name, section in collections.items()} == {
        "muon": {"jet_index": "Muon_jetIdx"}
    }


def test_template_quotes_names_and_skips_a_metadata_tree_with_more_entries(tmp_path):
    with uproot.recreate(tmp_path / "jets.root") as file:
        file.mktree("MetaData", {f"cut_{index}_pt": np.zeros(50) for index in range(15)})
        file.mkrntuple("Events", {f"Aux: #{name}": values for name, values in ZENODO_COLUMNS.items()})
    actual = read_all_jets(tmp_path / "jets.root", files.write_layout(tmp_path, get_template(tmp_path / "jets.root")))
    assert_same_jets(actual, JETS, actual.columns)
    assert "track_z0_error" in actual.columns


def test_error_for_several_trees_suggests_a_glob_that_reads_all(tmp_path):
    with uproot.recreate(tmp_path / "jets.root") as file:
        for index in range(2):
            file.mktree(f"DF_{index}/jets", ZENODO_COLUMNS)
    with pytest.raises(UserError, match=r"`tree: DF_\*/jets`"):
        read_all_jets(tmp_path / "jets.root")
    layout = files.write_layout(tmp_path, "{extends: zenodo, tree: DF_*/jets}")
    assert len(read_all_jets(tmp_path / "jets.root", layout)) == 2 * len(JETS)


def test_truth_columns_are_identified_by_name():
    truth_names = ["ftagTruthOriginLabel", "gen_pt", "GenJet_pt", "Jet_nBHadrons", "isLeptonicB_C", "trk_prod_x"]
    measured_names = ["part_isChargedHadron", "Cpfcan_isMu", "Npfcan_isGamma", "jet_energy", "numberOfPixelHits"]
    assert list(filter(is_truth_name, truth_names + measured_names)) == truth_names


def test_file_that_lacks_only_the_label_of_a_built_in_layout_gets_a_template(tmp_path):
    columns = {name.replace("jet_flav", "jet_label"): values for name, values in ZENODO_COLUMNS.items()}
    path = files.write_columns(tmp_path / "jets.parquet", columns)
    with pytest.raises(UserError, match=r"(?s)lacks jet_flav.*column: jet_label"):
        prepare([path], tmp_path / "data")
