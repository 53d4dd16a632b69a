"""Opening ROOT, HDF5 and Parquet files as tables: compression, structure, tree globs and empty files."""

import subprocess
import sys
from pathlib import Path

import awkward as ak
import h5py
import hdf5plugin
import numpy as np
import pytest
import uproot
from uproot.interpretation.identify import UnknownInterpretation

from ectsearch.errors import UserError
from ectsearch.ingest.sources import EmptyFileError, open_tables, read_chunks, select_tables
from tests.helpers import files

VALUES = np.arange(1000.0) % 7


def read_columns(path, *names, tree=None):
    """Return the columns `names` of the file's first table, or of the glob `tree`, as nested lists."""
    columns = {name: [] for name in names}
    with open_tables(path) as tables:
        for chunk in read_chunks((select_tables(tables, tree) if tree else tables)[0], names):
            for name, column in chunk.items():
                values = column.values
                for lengths in reversed(column.lengths):
                    values = ak.unflatten(values, lengths)
                columns[name] += values.tolist()
    return list(columns.values())


@pytest.mark.slow
def test_plugin_filters_are_read_in_a_process_that_did_not_import_them(tmp_path):
    with h5py.File(tmp_path / "jets.h5", "w") as file:
        for name in ("LZ4", "Zstd", "Blosc"):
            assert file.create_dataset(name, data=VALUES, **getattr(hdf5plugin, name)()).id.get_storage_size() < 4000
    script = (
        "import pathlib, sys\n"
        "from ectsearch.ingest.sources import open_tables, read_chunks\n"
        "with open_tables(pathlib.Path(sys.argv[1])) as (table,):\n"
        "    print(*(column.values.sum() for column in next(read_chunks(table, table.columns)).values()))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "jets.h5"], text=True)
    assert output.split() == [str(VALUES.sum())] * 3


def test_unknown_hdf5_filter_is_named(tmp_path):
    with h5py.File(tmp_path / "jets.h5", "w") as file:
        dataset = file.create_dataset("pt", (1000,), "f8", chunks=(1000,), compression=300, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0,), VALUES.tobytes())
    with pytest.raises(UserError, match=r"/pt requires the HDF5 filter 300, .* HDF5_PLUGIN_PATH"):
        read_columns(tmp_path / "jets.h5", "pt")


def test_hdf5_file_that_is_marked_as_open_is_not_reported_as_corrupt(tmp_path):
    with h5py.File(tmp_path / "open.h5", "w", libver="latest") as file:
        file["pt"] = VALUES
        file.flush()
        (tmp_path / "jets.h5").write_bytes((tmp_path / "open.h5").read_bytes())
    with pytest.raises(UserError, match=r"jets\.h5 is marked as open for writing.*h5clear"):
        read_columns(tmp_path / "jets.h5", "pt")


@pytest.mark.parametrize("userblock_size", [512, 4096])
def test_hdf5_user_block_is_skipped(tmp_path, userblock_size):
    with h5py.File(tmp_path / "jets.h5", "w", userblock_size=userblock_size) as file:
        file["pt"] = VALUES
    assert read_columns(tmp_path / "jets.h5", "pt") == [VALUES.tolist()]


def test_hdf5_links_are_followed(tmp_path):
    with h5py.File(tmp_path / "source.h5", "w") as file:
        file["group/pt"] = [1, 2]
    with h5py.File(tmp_path / "jets.h5", "w") as file:
        file["data/eta"] = [3, 4]
        file["data/cycle"], file["dangling"] = h5py.SoftLink("/"), h5py.SoftLink("/missing")
        file["eta"], file["jets"] = h5py.SoftLink("/data/eta"), h5py.ExternalLink("source.h5", "group")
    assert read_columns(tmp_path / "jets.h5", "jets.pt", "eta") == [[1, 2], [3, 4]]
    with open_tables(tmp_path / "jets.h5") as (table,):
        assert table.columns == ["data.eta", "eta", "jets.pt"]
        assert table.list_sources(["eta"]) == []
        assert table.list_sources(["jets.pt"]) == [tmp_path / "source.h5"]


def test_nested_hdf5_types_are_read(tmp_path):
    track_dtype = np.dtype([("pt", "<f4"), ("covariance", "<f4", (2,))])
    with h5py.File(tmp_path / "jets.h5", "w") as file:
        file["jets"] = np.array([((1, 2),), ((3, 4),)], [("p4", [("pt", ">f4"), ("code", ">i2")])])
        file.create_dataset("tracks", (2,), h5py.vlen_dtype(track_dtype))[1] = np.array(
            [(5, (6, 7)), (8, (9, 10))], track_dtype
        )
        file.create_dataset("empty_lists", (2,), h5py.vlen_dtype(np.int32))
    actual = read_columns(tmp_path / "jets.h5", "jets.p4.code", "tracks.pt", "tracks.covariance", "empty_lists")
    assert actual == [[2, 4], [[], [5, 8]], [[], [[6, 7], [9, 10]]], [[], []]]


@pytest.fixture(scope="module")
def directories_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("trees") / "directories.root"
    with uproot.recreate(path) as file:
        for index in (10, 2, 1):
            file.mktree(f"DF_{index}/jets", {"pt": np.full(2, index)})
        file.mktree("DF_3/jets", {"unused": np.float32})
        file.mktree("DF_1/tracks", {"d0": np.zeros(3)})
        file.mktree("DF_[1]/copy", {"pt": np.full(1, 7)})
    return path


@pytest.mark.parametrize(
    ("tree", "expected"),
    [("DF_*/jets", [1, 1, 2, 2, 10, 10]), ("DF_?/jets", [1, 1, 2, 2]), ("DF_2/jets", [2, 2]), ("DF_[1]/copy", [7])],
)
def test_tree_glob_reads_the_matching_trees_in_natural_order(directories_path, tree, expected):
    assert read_columns(directories_path, "pt", tree=tree) == [expected]
    with open_tables(directories_path) as tables:
        assert [(table.name, table.entry_count) for table in select_tables(tables, tree)] == [(tree, len(expected))]
        assert select_tables(tables, "jets") == []


def test_tree_glob_rejects_a_tree_without_the_columns(directories_path):
    with pytest.raises(UserError, match=r"DF_1/tracks matches `tree: DF_1/\*`, but lacks pt"):
        read_columns(directories_path, "pt", tree="DF_1/*")


@pytest.mark.parametrize("name", ["tree.root", "rntuple.root", "jets.h5", "jets.parquet"])
def test_file_without_entries_raises_empty_file_error(tmp_path, name):
    path = files.write_columns(tmp_path / name, {"pt": np.zeros(0)}, rntuple=name == "rntuple.root")
    with pytest.raises(EmptyFileError, match="has no entries"):
        read_columns(path, "pt")


def test_file_with_only_metadata_entries_raises_empty_file_error(tmp_path):
    path = files.write_columns(tmp_path / "jets.h5", {"pt": np.zeros(0), "cutflow": np.ones(3)})
    with pytest.raises(EmptyFileError, match="the column pt has no entries"):
        read_columns(path, "pt")


def test_file_without_a_tree_raises_empty_file_error(tmp_path):
    with uproot.recreate(tmp_path / "jets.root") as file:
        file["cutflow"] = np.histogram([1, 2])
    with pytest.raises(EmptyFileError, match="no TTree or RNTuple"):
        read_columns(tmp_path / "jets.root", "pt")


@pytest.mark.parametrize("size", [0, 300])
def test_truncated_file_is_not_treated_as_empty(tmp_path, size):
    path = files.write_columns(tmp_path / "jets.root", {"pt": np.zeros(0)})
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(UserError, match="truncated or corrupt") as error_info:
        read_columns(path, "pt")
    assert error_info.type is UserError


def test_file_that_was_not_closed_is_not_treated_as_empty(tmp_path):
    path = files.write_columns(tmp_path / "jets.root", {"pt": VALUES})
    with uproot.open(path) as directory:
        offsets = [directory.file.fBEGIN, directory.file.fNbytesName, directory.fSeekKeys]
    # ROOT sets the offset of the key list, the last field of the directory record, when it closes the file.
    header, remainder = path.read_bytes()[: sum(offsets[:2])], path.read_bytes()[sum(offsets[:2]) :]
    path.write_bytes(header + remainder.replace(offsets[2].to_bytes(4), bytes(4), 1))
    with pytest.raises(UserError, match=r"truncated or corrupt .*did not close it"):
        read_columns(path, "pt")


def test_branch_of_an_unknown_type_is_not_treated_as_empty(directories_path, monkeypatch):
    monkeypatch.setattr(uproot.TBranch, "interpretation", UnknownInterpretation("unknown class", "", ""))
    with pytest.raises(UserError, match="cannot read the type of the branch pt"):
        read_columns(directories_path, "pt")


def test_members_of_unsplit_records_are_columns():
    expected = {
        "Jets.GhostTrack.m_persKey": [[[7, 0], []], [[7]]],
        "Jets.GhostTrack.m_persIndex": [[[2, 0], []], [[5]]],
        "Tracks.covariance": [[[1, 4], [9, 16]], []],
        "beam.x": [1, 1],
        "beam.y": [2, 3],
    }
    assert read_columns(Path(__file__).parent / "files" / "records.root", *expected) == list(expected.values())
