"""Error messages for corrupt, inconsistent and incomplete input files."""

import fcntl
import json
import shutil
from pathlib import Path

import awkward as ak
import h5py
import numpy as np
import pytest
import uproot

from ectsearch.data.dataset import MANIFEST_FILE_NAME, SAMPLE_DIRECTORY, DataSet
from ectsearch.data.distributions import LENGTH_COLUMNS
from ectsearch.errors import UserError
from ectsearch.ingest.prepare import prepare
from tests.helpers import files
from tests.helpers.jets import read_all_jets, replace_columns

pytestmark = pytest.mark.slow

JETS = files.load_sample_jets(120)


def assert_rejected(path, message, *other_paths, **options):
    """Assert that `prepare` raises an error that matches `message` and names `path`, and creates no files."""
    paths_before = set(path.parent.iterdir())
    with pytest.raises(UserError, match=message) as exception_info:
        prepare([path, *other_paths], path.parent / "new" / "data", **options)
    assert path.name in str(exception_info.value)
    assert set(path.parent.iterdir()) == paths_before


@pytest.mark.parametrize("name", ["zenodo.root", "zenodo_rntuple.root", "jetset.h5", "zenodo.parquet"])
@pytest.mark.parametrize("fraction", [0.002, 0.5, 0.99])
def test_truncated_file_is_rejected(tmp_path, name, fraction):
    path = files.WRITERS[name](tmp_path / name, JETS)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    assert_rejected(path, "truncated or corrupt")


def test_corrupt_basket_is_rejected(tmp_path):
    path = files.write_zenodo(tmp_path / "jets.root", JETS)
    with uproot.open(path) as file:
        start = file["tree"]["trk_d0"].member("fBasketSeek")[0] + 200
    content = path.read_bytes()
    path.write_bytes(content[:start] + bytes(100) + content[start + 100 :])
    assert_rejected(path, "truncated or corrupt")


def test_missing_path_and_unsupported_format_are_rejected(tmp_path):
    assert_rejected(tmp_path / "jets.root", "no such file")
    (tmp_path / "jets.root").write_text("pt,eta\n1,2\n")
    assert_rejected(tmp_path / "jets.root", "not a ROOT, HDF5 or Parquet file")
    (tmp_path / "empty").mkdir()
    assert_rejected(tmp_path / "empty", "contains no file")


@pytest.mark.parametrize("branch", ["trk_z0", "jet_M", "jet_flav", "trk_z0err"])
def test_missing_branch_is_rejected(tmp_path, branch):
    columns = files.build_zenodo_columns(JETS)
    del columns[branch]
    assert_rejected(files.write_columns(tmp_path / "jets.root", columns), f"lacks {branch}, which the layout zenodo")


def test_string_column_is_rejected(tmp_path):
    columns = files.build_zenodo_columns(JETS) | {"jet_flav": ak.Array(["b"] * len(JETS))}
    assert_rejected(files.write_columns(tmp_path / "jets.parquet", columns), "jet_flav is not numeric")


def test_different_list_lengths_with_equal_totals_are_rejected(tmp_path):
    columns = files.build_zenodo_columns(JETS) | {
        "trk_d0": ak.unflatten(JETS.track["track_d0"], JETS.track_counts[::-1])
    }
    assert_rejected(
        files.write_columns(tmp_path / "jets.root", columns), "trk_d0 and trk_pt have different list lengths"
    )


def test_hdf5_datasets_of_different_lengths_are_rejected(tmp_path):
    with h5py.File(files.write_jetset(tmp_path / "jets.h5", JETS), "a") as file:
        file["jets"] = file.pop("jets")[:100]
    assert_rejected(tmp_path / "jets.h5", "jets has 100 rows, tracks has 120 rows")


@pytest.mark.parametrize(
    ("invalidate_source", "message"),
    [
        (Path.unlink, r"maps b\.h5, which is missing"),
        (lambda path: h5py.File(path, "w").close(), r"b\.h5, which is unreadable"),
    ],
)
def test_virtual_dataset_with_unavailable_source_is_rejected(tmp_path, invalidate_source, message):
    files.write_jetset(tmp_path / "a.h5", JETS.slice(0, 60))
    source = files.write_jetset(tmp_path / "b.h5", JETS.slice(60, 120))
    path = files.write_virtual(tmp_path / "virtual.h5", ["a.h5", "b.h5"])
    nested_path = files.write_virtual(tmp_path / "nested.h5", ["virtual.h5"])
    assert len(read_all_jets(nested_path)) == len(JETS)
    invalidate_source(source)
    assert_rejected(path, message)
    assert_rejected(nested_path, message)


def test_locked_hdf5_file_is_rejected(tmp_path):
    path = files.write_jetset(tmp_path / "jets.h5", JETS)
    with path.open("rb") as stream:
        fcntl.flock(stream, fcntl.LOCK_EX)
        assert_rejected(path, "HDF5_USE_FILE_LOCKING")


def test_out_of_range_track_index_is_rejected(tmp_path):
    columns = files.build_pfnano_columns(JETS)
    columns["JetPFCands_pFCandsIdx"] = columns["JetPFCands_pFCandsIdx"] + 1
    assert_rejected(files.write_columns(tmp_path / "cms.root", columns), r"track index \d+ is out of range")


@pytest.mark.parametrize("factor", [1000, 0.001])
@pytest.mark.parametrize("column", ["jet_pt", "jet_mass", "track_pt", "track_d0", "track_z0", "track_d0_error"])
def test_units_wrong_by_a_factor_of_1000_are_rejected(tmp_path, column, factor):
    scaled_jets = replace_columns(JETS, **{column: (JETS.jet | JETS.track)[column] * factor})
    assert_rejected(
        files.write_ectsearch(tmp_path / "jets.parquet", scaled_jets), f"implausible values with units.* {column} is"
    )


@pytest.mark.parametrize("mev_slice", [slice(6000, None), slice(None, None, 20)])
def test_unit_change_within_a_file_is_rejected(tmp_path, mev_slice):
    jets = files.load_sample_jets(9000)
    pt = jets.jet["jet_pt"].copy()
    pt[mev_slice] *= 1000
    assert_rejected(
        files.write_ectsearch(tmp_path / "jets.parquet", replace_columns(jets, jet_pt=pt)),
        "implausible values with units",
    )


def test_mixed_centimetres_and_millimetres_are_rejected(tmp_path):
    mm_jets, cm_jets = JETS.slice(0, 60), JETS.slice(60, 120)
    cm_jets = replace_columns(cm_jets, **{name: cm_jets.track[name] / 10 for name in LENGTH_COLUMNS})
    paths = files.write_zenodo(tmp_path / "mm.root", mm_jets), files.write_zenodo(tmp_path / "cm.root", cm_jets)
    assert_rejected(paths[0], r"inconsistent.*\|track_.*cm\.root.*mm\.root", paths[1])


def test_same_file_in_two_splits_is_rejected_under_any_name(tmp_path):
    path = files.write_zenodo(tmp_path / "jets.root", JETS)
    (tmp_path / "link.root").symlink_to(path)
    shutil.copy(path, tmp_path / "copy.root")
    assert_rejected(path, "both the train and the valid split", valid=[path])
    assert_rejected(tmp_path / "link.root", "same jets", test=[tmp_path / "copy.root"])
    with pytest.raises(UserError, match="both the train and the test split"):
        prepare([path], tmp_path / "data", test=[tmp_path / "link.root"])


def test_mixed_files_with_and_without_errors_are_rejected(tmp_path):
    alice_path = files.write_alice(tmp_path / "alice.root", JETS.slice(0, 60))
    assert_rejected(
        alice_path, "has no track errors, but", files.write_zenodo(tmp_path / "zenodo.root", JETS.slice(60, 120))
    )


@pytest.mark.parametrize("name", ["zenodo.root", "jetset.h5", "ectsearch.parquet"])
def test_too_few_jets_are_rejected(tmp_path, name):
    assert_rejected(files.WRITERS[name](tmp_path / name, JETS.take(np.arange(0))), "contains no jets")
    assert_rejected(files.WRITERS[name](tmp_path / name, JETS.slice(0, 2)), "too few distinct events")


@pytest.mark.parametrize(
    ("modify_manifest", "message"),
    [
        (lambda manifest: [], "is not a data set"),
        (lambda manifest: manifest | {"format_version": 99}, "Upgrade ectsearch"),
        (lambda manifest: {"format_version": 1}, "is damaged"),
    ],
)
def test_invalid_or_newer_manifest_is_rejected(tmp_path, modify_manifest, message):
    (tmp_path / MANIFEST_FILE_NAME).write_text(
        json.dumps(modify_manifest(json.loads((SAMPLE_DIRECTORY / MANIFEST_FILE_NAME).read_text())))
    )
    with pytest.raises(UserError, match=message):
        DataSet.open(tmp_path)
