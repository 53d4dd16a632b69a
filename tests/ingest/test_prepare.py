"""Splitting, shuffling, deduplication and the output directory of `prepare`."""

import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from ectsearch.data.dataset import DataSet
from ectsearch.data.jets import Jets, get_group_indices
from ectsearch.data.schema import LABEL, SPLITS
from ectsearch.data.summary import summarise_dataset
from ectsearch.errors import UserError
from ectsearch.ingest import shuffling, writing
from ectsearch.ingest.prepare import prepare
from ectsearch.ingest.sources import table
from tests.helpers import files
from tests.helpers.jets import assert_same_jets, read_split, replace_columns, sort_by_kinematics

JETS = files.load_sample_jets(3000)
SMALL_SAMPLE = JETS.slice(0, 120)


@pytest.fixture
def low_memory_limits(monkeypatch):
    """Lower the limits, so that `JETS` requires several chunks, two partitioning passes and several shards."""
    monkeypatch.setattr(table, "MAX_CHUNK_ENTRIES", 500)
    monkeypatch.setattr(shuffling, "MAX_JETS_IN_MEMORY", 300)
    monkeypatch.setattr(shuffling, "BITS_PER_PASS", 2)
    monkeypatch.setattr(writing, "MAX_JETS_PER_SHARD", 400)


def test_file_sorted_by_flavour_is_shuffled_globally_without_loss(tmp_path, low_memory_limits):
    path = files.write_zenodo(tmp_path / "sorted.root", JETS.take(np.argsort(JETS.jet[LABEL])))
    dataset = prepare([path], tmp_path / "data")
    for shard in dataset.splits["train"]:
        assert 300 < sum(shard.flavour_counts) <= 400
        assert min(shard.flavour_counts) > sum(shard.flavour_counts) / 4
    splits = [read_split(dataset, split) for split in SPLITS]
    assert np.mean(np.diff(splits[0].jet[LABEL]) != 0) == pytest.approx(2 / 3, abs=0.04)
    assert [len(jets) / len(JETS) for jets in splits] == pytest.approx([0.8, 0.1, 0.1], abs=0.02)
    assert_same_jets(sort_by_kinematics(Jets.concatenate(splits)), sort_by_kinematics(JETS))
    assert {path.suffix for path in dataset.path.iterdir()} == {".parquet", ".json"}


def test_fingerprint_depends_only_on_jets_and_seed(tmp_path, monkeypatch):
    full_path = files.write_zenodo(tmp_path / "full.root", JETS)
    expected_fingerprint = prepare([full_path], tmp_path / "full").fingerprint
    assert prepare([full_path], tmp_path / "seeded", seed=1).fingerprint != expected_fingerprint
    monkeypatch.setattr(shuffling, "MAX_JETS_IN_MEMORY", 300)
    head_path = files.write_zenodo(tmp_path / "head.parquet", JETS.slice(0, 700))
    tail_path = files.write_zenodo(tmp_path / "tail.root", JETS.slice(700, 3000), rntuple=True)
    assert prepare([tail_path, head_path], tmp_path / "reversed").fingerprint == expected_fingerprint
    assert prepare([head_path, tail_path, tail_path], tmp_path / "repeated").fingerprint == expected_fingerprint


def test_prepared_dataset_in_input_directory_is_skipped(tmp_path):
    files.write_zenodo(tmp_path / "jets.root", SMALL_SAMPLE)
    first_dataset = prepare(str(tmp_path), tmp_path / "prepared")
    assert prepare(str(tmp_path), tmp_path / "prepared", overwrite=True) == first_dataset
    assert prepare(f"{tmp_path}/**/*.*", tmp_path / "other").fingerprint == first_dataset.fingerprint


def test_fingerprint_matches_data_format_1(tmp_path):
    stored_dataset = DataSet.open(Path(__file__).parents[1] / "stored" / "1" / "data")
    train, valid, test = (stored_dataset.path / stored_dataset.splits[split][0].file_name for split in SPLITS)
    assert prepare(train, tmp_path / "data", valid=valid, test=test).fingerprint == stored_dataset.fingerprint


def test_jets_in_several_files_are_stored_once(tmp_path, low_memory_limits):
    files.write_jetset(tmp_path / "a.h5", JETS.slice(0, 1000))
    files.write_jetset(tmp_path / "b.h5", JETS.slice(1000, 3000))
    files.write_virtual(tmp_path / "virtual.h5", ["a.h5", "b.h5"])
    dataset = prepare(tmp_path, tmp_path / "data")
    assert sum(len(read_split(dataset, split)) for split in SPLITS) == len(JETS)
    drop_counts = summarise_dataset(dataset)["left_out"]
    assert (sum(drop_counts["jets"].values()), sum(drop_counts["tracks"].values())) == (
        len(JETS),
        JETS.track_counts.sum(),
    )


@pytest.mark.parametrize("column", [None, "track_d0", "jet_pt", "track_pt"])
@pytest.mark.slow
def test_recalibrated_test_jets_are_removed_from_other_splits(tmp_path, column):
    test_jets = JETS.slice(200, 400)
    if column:
        test_jets = replace_columns(test_jets, **{column: 1.02 * (test_jets.jet | test_jets.track)[column]})
    train_path = files.write_zenodo(tmp_path / "a.root", JETS.slice(0, 300))
    dataset = prepare(train_path, tmp_path / "data", test=files.write_zenodo(tmp_path / "b.root", test_jets))
    other_jets = Jets.concatenate([read_split(dataset, split) for split in ("train", "valid")])
    assert_same_jets(sort_by_kinematics(other_jets), sort_by_kinematics(JETS.slice(0, 200)))
    assert len(read_split(dataset, "test")) == 200
    assert set(summarise_dataset(dataset)["left_out"]["jets"]) == {
        "in train and also in test",
        "in valid and also in test",
    }


def test_split_contained_in_another_split_is_rejected(tmp_path):
    paths = (
        files.write_zenodo(tmp_path / "a.root", SMALL_SAMPLE),
        files.write_zenodo(tmp_path / "b.root", JETS.slice(0, 200)),
    )
    with pytest.raises(UserError, match=r"Every train jet of .*a\.root is also in another split"):
        prepare(paths[0], tmp_path / "data", test=paths[1])


@pytest.mark.parametrize("format_version", [1, 2])
def test_reading_a_replaced_dataset_raises(tmp_path, format_version):
    path = files.write_zenodo(tmp_path / "jets.root", SMALL_SAMPLE)
    stored_directory = Path(__file__).parents[1] / "stored" / str(format_version) / "data"
    dataset = DataSet.open(shutil.copytree(stored_directory, tmp_path / "data"))
    assert len(read_split(dataset, "test")) == 40
    prepare(path, tmp_path / "data", seed=1, overwrite=True)
    with pytest.raises(UserError, match="was replaced while in use"):
        read_split(dataset, "test")


def test_fingerprint_changes_with_a_single_value(tmp_path):
    error = SMALL_SAMPLE.track["track_z0_error"].copy()
    error[17] *= 1.001
    first_dataset = prepare([files.write_ectsearch(tmp_path / "a.parquet", SMALL_SAMPLE)], tmp_path / "a")
    second_dataset = prepare(
        [files.write_ectsearch(tmp_path / "b.parquet", replace_columns(SMALL_SAMPLE, track_z0_error=error))],
        tmp_path / "b",
    )
    assert first_dataset.fingerprint != second_dataset.fingerprint


@pytest.mark.parametrize("jet_count", [15, 3000])
@pytest.mark.parametrize("name", ["jetset.h5", "pfnano.root"])
def test_jets_of_an_event_are_in_the_same_split(tmp_path, name, jet_count):
    indexed_jets = replace_columns(JETS, jet_eta=np.arange(len(JETS), dtype=np.float32) / 4096).slice(0, jet_count)
    dataset = prepare([files.WRITERS[name](tmp_path / name, indexed_jets, jets_per_event=5)], tmp_path / "data")
    event_ids = [set(read_split(dataset, split).jet["jet_eta"] * 4096 // 5) for split in SPLITS]
    assert all(event_ids)
    assert sum(map(len, event_ids)) == jet_count // 5


def test_explicit_test_split_is_kept_and_validation_split_is_created(tmp_path):
    test_jets = JETS.slice(120, 200)
    train, test = (
        files.write_zenodo(tmp_path / "train.root", SMALL_SAMPLE),
        files.write_zenodo(tmp_path / "test.root", test_jets),
    )
    dataset = prepare([train], tmp_path / "data", test=[test])
    assert_same_jets(sort_by_kinematics(read_split(dataset, "test")), sort_by_kinematics(test_jets))
    assert [split["jets"] for split in summarise_dataset(dataset)["splits"].values()] == [108, 12, 80]
    assert np.sum(dataset.spectra["counts"]) == 108


def test_shuffler_returns_all_identical_jets_above_memory_limit(tmp_path, low_memory_limits):
    shuffler = shuffling.Shuffler(tmp_path / "partitions", seed=0)
    shuffler.add_jets(JETS.take(np.zeros(700, int)))
    assert_same_jets(Jets.concatenate(list(shuffler.iter_shuffled_chunks())), JETS.take(np.zeros(700, int)))


@pytest.mark.slow
def test_peak_memory_is_independent_of_input_size(tmp_path, low_memory_limits):
    peak_bytes = []
    for copy_count in (1, 1, 8):  # the first iteration is a warm-up for imports and caches
        jets = Jets.concatenate(
            [replace_columns(JETS, jet_pt=JETS.jet["jet_pt"] + index) for index in range(copy_count)]
        )
        path = files.write_ectsearch(tmp_path / "jets.parquet", jets)
        tracemalloc.start()
        prepare([path], tmp_path / "data", overwrite=True)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[2] < 1.25 * peak_bytes[1]


def test_dropped_jets_and_tracks_are_counted_once(tmp_path):
    eta, d0, error = (
        SMALL_SAMPLE.jet["jet_eta"].copy(),
        SMALL_SAMPLE.track["track_d0"].copy(),
        SMALL_SAMPLE.track["track_z0_error"].copy(),
    )
    eta[0], d0[-3:], error[-7:] = np.nan, np.inf, 0
    columns = files.build_zenodo_columns(replace_columns(SMALL_SAMPLE, jet_eta=eta, track_d0=d0, track_z0_error=error))
    columns["jet_flav"][:4] = [15, 15, 15, 44]
    summary = summarise_dataset(prepare([files.write_columns(tmp_path / "jets.root", columns)], tmp_path / "data"))
    assert summary["left_out"] == {
        "jets": {"NaN or infinite": 1, "tau label": 2, "label 44": 1},
        "tracks": {
            "in a jet that is left out": SMALL_SAMPLE.track_counts[:4].sum(),
            "NaN or infinite": 3,
            "zero or negative error": 4,
        },
    }
    for collection, total_count in (("jets", len(SMALL_SAMPLE)), ("tracks", SMALL_SAMPLE.track_counts.sum())):
        assert (
            sum(split[collection] for split in summary["splits"].values())
            + sum(summary["left_out"][collection].values())
            == total_count
        )


def test_jets_with_zero_or_many_tracks_are_not_truncated(tmp_path):
    jets = Jets(np.array([0, 60, *SMALL_SAMPLE.track_counts[2:-1]]), SMALL_SAMPLE.slice(0, 119).jet, {})
    jets.track.update({name: values[: jets.track_counts.sum()] for name, values in JETS.track.items()})
    dataset = prepare([files.write_ectsearch(tmp_path / "jets.parquet", jets)], tmp_path / "data")
    track_counts = [read_split(dataset, split).track_counts for split in SPLITS]
    assert sorted(np.concatenate(track_counts)) == sorted(jets.track_counts)
    assert dataset.max_track_count == track_counts[0].max()


def test_missing_flavour_adds_a_note(tmp_path):
    path = files.write_zenodo(tmp_path / "jets.root", SMALL_SAMPLE.take(np.flatnonzero(SMALL_SAMPLE.jet[LABEL] != 1)))
    assert "No c jets in train, valid, test" in summarise_dataset(prepare([path], tmp_path / "data"))["notes"][0]


def test_wrong_d0_convention_adds_a_warning(tmp_path):
    d0 = JETS.track["track_d0"]
    lifetime_signed_d0 = d0 * np.sign(
        np.sin(JETS.track["track_phi"] - JETS.jet["jet_phi"][get_group_indices(JETS.track_counts)])
    )
    warnings = []
    for values in (d0, -d0, lifetime_signed_d0):
        path = files.write_ectsearch(tmp_path / "jets.parquet", replace_columns(JETS, track_d0=values))
        notes = summarise_dataset(prepare([path], tmp_path / "data", overwrite=True))["notes"]
        warnings.append(" ".join(note for note in notes if note.startswith("Warning")))
    assert not warnings[0]
    assert "opposite sign" in warnings[1]
    assert "lifetime sign" in warnings[2]


def test_truth_is_dropped_unless_every_file_has_it(tmp_path):
    paths = [
        files.write_zenodo(tmp_path / "with.root", SMALL_SAMPLE),
        files.write_zenodo(tmp_path / "without.root", JETS.slice(120, 200), truth=False),
    ]
    assert not [name for name in prepare(paths, tmp_path / "data").columns if name.startswith("truth")]


def test_overwrite_is_required_and_replaces_only_datasets(tmp_path):
    path = files.write_zenodo(tmp_path / "jets.root", SMALL_SAMPLE)
    first_dataset = prepare([path], tmp_path / "data")
    with pytest.raises(UserError, match="--overwrite"):
        prepare([path], tmp_path / "data", seed=1)
    with pytest.raises(UserError, match="is not a data set"):
        prepare([path], tmp_path, overwrite=True)
    (tmp_path / "broken.root").write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match="truncated"):
        prepare([tmp_path / "broken.root"], tmp_path / "data", overwrite=True)
    shutil.copy(path, tmp_path / "data")
    with pytest.raises(UserError, match="which --overwrite would delete"):
        prepare([path], tmp_path / "data", overwrite=True)
    (tmp_path / "data" / "jets.root").unlink()
    assert DataSet.open(tmp_path / "data") == first_dataset
    assert prepare([path], tmp_path / "data", seed=1, overwrite=True).fingerprint != first_dataset.fingerprint
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken.root", "data", "jets.root"]
