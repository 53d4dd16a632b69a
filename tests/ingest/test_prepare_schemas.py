"""`prepare` and `inspect` with custom classes, collections and columns."""

import json

import awkward as ak
import numpy as np
import pytest
import uproot

from ectsearch.cli import data
from ectsearch.data.jets import Jets
from ectsearch.data.schema import COLLECTION_INDEX, LABEL, PAPER_SCHEMA, SPLITS
from ectsearch.data.summary import summarise_dataset
from ectsearch.errors import UserError
from ectsearch.ingest.prepare import prepare
from tests.helpers import files
from tests.helpers.jets import read_split
from tests.helpers.rich import RICH_LAYOUT_PATH, RICH_PATH, RICH_SCHEMA, load_rich_jets
from tests.helpers.rich_files import write_rich_file, write_rich_layout

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return prepare(RICH_PATH, tmp_path_factory.mktemp("rich") / "data", layout=RICH_LAYOUT_PATH)


def read_all_jets(dataset):
    return Jets.concatenate([read_split(dataset, split) for split in SPLITS])


def test_every_value_is_stored_and_every_feature_is_even(dataset):
    def sort_jets(jets):
        return jets.take(np.lexsort([jets.jet["jet_eta"], jets.jet["jet_pt"]]))

    actual, expected = sort_jets(read_all_jets(dataset)), sort_jets(load_rich_jets())
    assert set(expected.columns) - set(actual.columns) == {"jets__true_pt"}
    for name in (LABEL, "track_pt", COLLECTION_INDEX, *(column.key for column in dataset.schema.columns)):
        np.testing.assert_array_equal((actual.jet | actual.track)[name], (expected.jet | expected.track)[name], name)
    assert (dataset.schema.classes, dataset.schema.collections) == (RICH_SCHEMA.classes, RICH_SCHEMA.collections)
    inferred_properties = [
        (column.parity, column.sentinel, column.transform) for column in dataset.schema.get_columns("feature")
    ]
    assert inferred_properties == [((1, 1), None, "none")] * 4
    class_counts = np.bincount(read_split(dataset, "train").jet[LABEL]).tolist()
    assert list(dataset.get_flavour_counts("train").values()) == class_counts
    assert np.sum(dataset.spectra["counts"], axis=(1, 2)).tolist() == class_counts


def test_inspect_describes_the_schema(dataset, capsys):
    data.inspect(dataset.path, as_json=True)
    summary = json.loads(capsys.readouterr().out)
    item_counts = [sum(collection["item_counts"].values()) for collection in summary["collections"]]
    assert item_counts == np.bincount(load_rich_jets().track[COLLECTION_INDEX]).tolist()
    assert summary["classes"] == ["b", "c", "light", "tau"]
    assert [target["name"] for target in summary["targets"]] == ["b_hadron_count", "origin"]
    assert (summary["spectators"], summary["references"]) == (["sample"], {"ip": ["b", "c", "light"]})
    assert (summary["weights"], summary["notes"]) == ({}, [])
    data.inspect(dataset.path)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"split jets items b c light tau", "tracks.lepton categories 0, 11, 13 none even"} <= set(lines)


def test_inference_ignores_the_test_split_but_unknown_categories_are_counted_in_it(tmp_path):
    train_path = write_rich_file(tmp_path / "train.parquet")
    test_path = write_rich_file(
        tmp_path / "test.parquet",
        600,
        700,
        trk_pixel_hits=lambda branches: ak.full_like(branches["trk_pt"], -999),
        trk_lepton=lambda branches: ak.full_like(branches["trk_pt"], 15),
    )
    layout = write_rich_layout(tmp_path, {"tracks.features.eta_copy": "trk_eta"})
    summary = summarise_dataset(prepare(train_path, tmp_path / "data", test=test_path, layout=layout))
    pixel_hits, _, lepton, *_ = summary["features"]
    track_count = summary["collections"][0]["item_counts"]["test"]
    assert (pixel_hits["sentinel"], pixel_hits["has_missing"]) == (None, False)
    assert lepton["unknown_category_count"] == track_count
    assert summary["notes"][-2].startswith(f"Values of tracks.lepton outside its categories: {track_count:,};")
    assert "these features to be even: tracks.eta_copy." in summary["notes"][-1]


def test_the_fingerprint_covers_the_schema(tmp_path):
    path, fingerprints = write_rich_file(tmp_path / "jets.parquet", 0, 100), []
    for transform in ("none", "soft_log", "none"):
        feature = {"value": "trk_pixel_hits", "transform": transform}
        layout = write_rich_layout(tmp_path, {"tracks.features.pixel_hits": feature})
        fingerprints.append(prepare(path, tmp_path / "data", layout=layout, overwrite=True).fingerprint)
    assert fingerprints[0] == fingerprints[2] != fingerprints[1]


def test_the_fingerprint_of_the_papers_schema_covers_only_the_shards(tmp_path):
    dataset = prepare(files.write_zenodo(tmp_path / "jets.parquet", files.load_sample_jets(100)), tmp_path / "data")
    assert dataset.fingerprint == dataset.splits["test"][-1].digest


def test_optional_entries_that_a_file_lacks_are_dropped_with_a_note(tmp_path):
    changes = {
        "collections.neutrals.optional": True,
        "collections.leptons": {"pt": "trk_pt", "valid": "trk_lepton > 0"},
        "tracks.features.pixel_hits": {"value": "trk_pixel_hits", "optional": True},
    }
    complete_path = write_rich_file(tmp_path / "a.parquet", 0, 200)
    partial_path = write_rich_file(tmp_path / "b.parquet", 200, 400, removed=("neu_pt", "trk_pixel_hits"))
    dataset = prepare([complete_path, partial_path], tmp_path / "data", layout=write_rich_layout(tmp_path, changes))
    assert [collection.name for collection in dataset.schema.collections] == ["tracks", "leptons"]
    assert [column.name for column in dataset.schema.get_columns("feature")] == ["innermost_hit", "lepton"]
    assert not {"tracks__pixel_hits", "neutrals__is_photon"} & set(dataset.columns)
    source = load_rich_jets().slice(0, 400).track
    expected_counts = [np.sum(source[COLLECTION_INDEX] == 0), np.sum(source["tracks__lepton"] > 0)]
    assert np.bincount(read_all_jets(dataset).track[COLLECTION_INDEX]).tolist() == expected_counts
    note = f"Not stored, because absent from {partial_path}: neutrals, tracks.pixel_hits."
    assert note in summarise_dataset(dataset)["notes"]


def test_files_in_different_built_in_layouts_keep_their_common_columns(tmp_path):
    jets = files.load_sample_jets(200)
    paths = [
        files.write_jetset(tmp_path / "jetset.h5", jets.slice(0, 100)),
        files.write_zenodo(tmp_path / "zenodo.parquet", jets.slice(100, 200)),
    ]
    dataset = prepare(paths, tmp_path / "data")
    assert (dataset.schema, len(read_all_jets(dataset))) == (PAPER_SCHEMA, 200)


def test_files_with_different_classes_are_refused(dataset, tmp_path):
    path = files.write_zenodo(tmp_path / "jets.parquet", files.load_sample_jets(100))
    with pytest.raises(UserError, match=r"different classes: \[b, c, light\] and \[b, c, light, tau\]"):
        prepare(path, tmp_path / "data", test=dataset.path / dataset.splits["test"][0].file_name)


def test_jets_that_differ_only_in_their_features_are_not_duplicates(tmp_path):
    rng = np.random.default_rng(0)
    columns = {"pt": np.linspace(20, 200, 400), "eta": np.zeros(400), "label": np.arange(400) % 2}
    columns["hit"] = ak.unflatten(rng.random(800), 2)
    layout = files.write_layout(
        tmp_path,
        "units: {momentum: GeV, length: mm}\njets: {pt: pt, eta: eta}\nlabel: {column: label, classes: {q: 0, g: 1}}\n"
        "collections: {hits: {features: {charge: hit}}}",
    )
    test_path = files.write_columns(tmp_path / "test.parquet", columns | {"pt": columns["pt"] + 500})
    columns["pt"] = np.repeat(columns["pt"][::2], 2)
    indices = [*range(400), 0]
    path = files.write_columns(tmp_path / "jets.parquet", {name: values[indices] for name, values in columns.items()})
    summary = summarise_dataset(prepare(path, tmp_path / "data", test=test_path, layout=layout))
    assert summary["left_out"]["jets"].pop("duplicate of another jet") == 1
    assert "in train and also in test" not in summary["left_out"]["jets"]
    assert summary["notes"] == ["The input does not identify events, so it is split by jet."]


def test_weights_are_summarised_and_negative_ones_refused(tmp_path):
    path = write_rich_file(tmp_path / "jets.parquet", 0, 200, weight=lambda _: np.tile([2.0, -2.0], 100))
    with pytest.raises(UserError, match=r"jets\.weight is -2"):
        prepare(path, tmp_path / "data", layout=write_rich_layout(tmp_path, {"jets.weight": "weight"}))
    layout = write_rich_layout(tmp_path, {"jets.weight": "weight", "jets.keep": "weight >= 0"})
    summary = summarise_dataset(prepare(path, tmp_path / "data", layout=layout))
    jet_count = summary["splits"]["train"]["jets"]
    assert summary["weights"]["train"] == {"sum": 2 * jet_count, "effective_jet_count": jet_count}


def test_empty_file_is_skipped_unless_it_is_the_only_file_of_its_split(tmp_path):
    path, empty_path = write_rich_file(tmp_path / "jets.parquet", 0, 200), tmp_path / "empty.root"
    uproot.recreate(empty_path).close()
    summary = summarise_dataset(prepare([empty_path, path], tmp_path / "data", layout=RICH_LAYOUT_PATH))
    assert sum(split["jets"] for split in summary["splits"].values()) == 200
    assert f"Skipped 1 input file without entries: {empty_path}." in summary["notes"]
    with pytest.raises(UserError, match=r"empty\.root: the file"):
        prepare(path, tmp_path / "other", test=empty_path, layout=RICH_LAYOUT_PATH)
