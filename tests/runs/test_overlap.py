"""Removal of a run's training and validation jets from the splits on which it is evaluated."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pyarrow.fs import LocalFileSystem, SubTreeFileSystem

from ectsearch import api
from ectsearch.data.schema import SPLITS
from ectsearch.errors import UserError
from ectsearch.report.evaluated_models import evaluate_runs
from ectsearch.runs.overlap import get_removed_counts, record_used_jets, remove_used_jets
from ectsearch.storage import paths
from tests.helpers import files
from tests.helpers.jets import read_split, replace_columns
from tests.helpers.runs import create_small_run

# The charge of a jet's tracks identifies it in these tests, since no identity key reads it.
SAMPLE_JETS = files.load_sample_jets(1500)
JETS = replace_columns(
    SAMPLE_JETS, track_charge=np.repeat(np.arange(1, 1501, dtype=np.float32), SAMPLE_JETS.track_counts)
)


def read_jet_ids(dataset, split):
    return set(read_split(dataset, split).track["track_charge"].tolist())


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return files.write_zenodo(tmp_path_factory.mktemp("source") / "jets.root", JETS)


@pytest.fixture(scope="module")
def run(source):
    return create_small_run(source.parent / "run", data=api.prepare(source, source.parent / "data").path, step_count=0)


@pytest.mark.parametrize(
    ("is_rewritten", "layout_override"),
    [
        (False, "tracks: {d0: trk_d0 * 1.05}"),
        (False, "jets: {pt: jet_pt * 1.1, eta: -jet_eta}\ntracks: {eta: -trk_eta, d0: -trk_d0}"),
        (True, "tracks: {pt: trk_pt * 1.01}"),
        (True, "jets: {pt: jet_pt * 1.1, mass: 0}"),
    ],
)
@pytest.mark.slow
def test_exactly_used_jets_are_removed_under_any_layout(run, source, tmp_path, is_rewritten, layout_override):
    path = shutil.copy(source, tmp_path / "copy.root")
    if is_rewritten:
        path = files.write_zenodo(tmp_path / "reversed.parquet", JETS.take(np.arange(len(JETS))[::-1]))
    layout = files.write_layout(tmp_path, f"extends: zenodo\n{layout_override}")
    other_dataset = api.prepare(path, tmp_path / "other", layout=layout, seed=1)
    train, valid, test = (read_jet_ids(run.open_dataset(), split) for split in SPLITS)
    candidates = read_jet_ids(other_dataset, "test")

    reduced = remove_used_jets(other_dataset, [run], ("valid", "test"))
    assert read_jet_ids(reduced, "test") == candidates & test
    assert read_jet_ids(reduced, "valid") == read_jet_ids(other_dataset, "valid") - train
    assert get_removed_counts(reduced, "test") == {"train": len(candidates & train), "valid": len(candidates & valid)}
    assert sum(reduced.get_flavour_counts("test").values()) == len(candidates & test)


@pytest.mark.slow
def test_record_survives_replaced_dataset_and_results_report_removed_jets(source, tmp_path):
    dataset = api.prepare(source, tmp_path / "data")
    run, test = create_small_run(tmp_path / "run", data=dataset.path, step_count=0), read_jet_ids(dataset, "test")
    other_dataset = api.prepare(source, dataset.path, seed=1, overwrite=True)
    evaluation = api.evaluate(run, other_dataset.path, latency=False)
    assert sum(evaluation.jet_counts.values()) == len(read_jet_ids(other_dataset, "test") & test)
    assert f"{evaluation.to_json()['left_out']['train']} training jets" in evaluation.warnings[0]

    entries = evaluate_runs(
        [run, create_small_run(tmp_path / "second", data=other_dataset.path, step_count=0)], other_dataset.path
    )
    assert [entry.winner.evaluation.jet_counts for entry in entries] == [evaluation.jet_counts] * 2
    assert (
        "REDUCED TEST SPLIT" in api.report(str(run.path), tmp_path / "page.html", data=other_dataset.path).read_text()
    )


def test_independent_jets_are_not_removed(run, tmp_path):
    other_dataset = api.prepare(
        files.write_zenodo(tmp_path / "jets.root", api.DataSet.open().read_sample("test", 999)), tmp_path / "other"
    )
    assert remove_used_jets(other_dataset, [run]) is other_dataset


def test_split_of_only_training_jets_is_rejected(run, tmp_path):
    shard_paths = [run.open_dataset().path / f"{split}-00000.parquet" for split in SPLITS]
    other_dataset = api.prepare(shard_paths[2], tmp_path / "other", test=shard_paths[0])
    with pytest.raises(UserError, match=r"All [\d,]+ test jets .* were used in training"):
        api.evaluate(run, other_dataset.path)


def test_run_without_record_is_checked_against_its_dataset(tmp_path):
    stored = Path(__file__).parents[1] / "stored" / "1"
    run = replace(api.Run.open(stored / "ect-best"), data_path=str(stored / "data"))
    other_dataset = api.prepare(stored / "data", tmp_path / "other")
    reduced = remove_used_jets(other_dataset, [run])
    expected = set(read_split(other_dataset, "test").jet["jet_eta"]) & set(
        read_split(run.open_dataset(), "test").jet["jet_eta"]
    )
    assert set(read_split(reduced, "test").jet["jet_eta"]) == expected
    with pytest.raises(UserError, match="has no record of its training jets"):
        remove_used_jets(other_dataset, [replace(run, data_path=str(tmp_path / "missing"))])


@pytest.mark.slow
def test_overlapping_splits_of_data_format_1_are_reduced(tmp_path):
    sample = api.DataSet.open(shutil.copytree(Path(__file__).parents[1] / "stored" / "1" / "data", tmp_path / "data"))
    dataset = replace(sample, splits=sample.splits | {"test": sample.splits["test"] + sample.splits["train"]})
    dataset.write_manifest()
    evaluation = api.evaluate(create_small_run(tmp_path / "run", data=dataset.path, step_count=0), latency=False)
    assert (evaluation.removed_counts, sum(evaluation.jet_counts.values())) == ({"train": 120, "valid": 0}, 40)


def test_record_round_trips_through_s3(run, source, tmp_path, monkeypatch):
    (tmp_path / "bucket" / "run").mkdir(parents=True)
    monkeypatch.setattr(paths, "_get_file_system", lambda _: SubTreeFileSystem(str(tmp_path), LocalFileSystem()))
    remote = replace(run, path=paths.resolve_path(Path("s3://bucket/run")), data_path="missing")
    record_used_jets(remote, run.open_dataset())
    other_dataset = api.prepare(source, tmp_path / "other", seed=1)
    assert remove_used_jets(other_dataset, [remote]) == remove_used_jets(other_dataset, [run]) != other_dataset


def test_variation_and_nominal_file_put_no_jet_in_two_splits(tmp_path):
    jets = files.load_sample_jets(600)
    varied = replace_columns(jets, track_d0=jets.track["track_d0"] * np.float32(1.05))
    input_paths = [
        files.write_zenodo(tmp_path / f"{index}.root", version) for index, version in enumerate((jets, varied))
    ]
    dataset = api.prepare(input_paths, tmp_path / "data")
    splits = [read_split(dataset, split).jet for split in SPLITS]
    keys = [set(zip(columns["jet_pt"], columns["jet_eta"], strict=True)) for columns in splits]
    assert sum(map(len, keys)) == len(set().union(*keys)) == len(jets)
