"""Reading input files for inference: invariances, invalid jets, required columns and path arguments."""

import tempfile
from pathlib import Path

import awkward as ak
import numpy as np
import pytest
import uproot
from hypothesis import given, settings
from hypothesis import strategies as st

from ectsearch.data.jets import Jets, get_group_indices
from ectsearch.data.schema import ERROR_COLUMNS, TRUTH_VERTEX_COLUMNS, VERTEX_COLUMNS
from ectsearch.errors import UserError
from ectsearch.ingest.decoding.cleaning import MAX_ABS_ETA, get_valid_range
from ectsearch.ingest.sources import table
from tests.helpers import files
from tests.helpers.jets import assert_same_jets, read_all_jets, read_unlabelled_chunks, replace_columns

JETS = files.load_sample_jets(120)
MEASURED_JETS = JETS.select_columns(name for name in JETS.columns if name.startswith(("jet_", "track_")))


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**32), track_counts=st.lists(st.integers(0, 60), min_size=1, max_size=6))
@pytest.mark.slow
def test_result_is_independent_of_track_order_even_with_tied_pt(seed, track_counts):
    rng = np.random.default_rng(seed)
    track = {name: rng.choice(values[:3], sum(track_counts)) for name, values in MEASURED_JETS.track.items()}
    jets = Jets(np.array(track_counts), MEASURED_JETS.slice(0, len(track_counts)).jet, track)
    order = np.lexsort((rng.random(sum(track_counts)), get_group_indices(jets.track_counts)))
    permuted_jets = replace_columns(jets, **{name: values[order] for name, values in track.items()})
    with tempfile.TemporaryDirectory() as directory:
        first = read_all_jets(files.write_ectsearch(Path(directory) / "first.parquet", jets))
        second = read_all_jets(files.write_ectsearch(Path(directory) / "second.parquet", permuted_jets))
    assert_same_jets(first, second)
    assert first.track_counts.tolist() == track_counts
    assert (np.diff(first.track["track_pt"])[np.diff(get_group_indices(first.track_counts)) == 0] <= 0).all()


def test_result_is_independent_of_float_precision_and_phi_range(tmp_path):
    columns = {name: ak.values_astype(values, np.float64) for name, values in files.build_zenodo_columns(JETS).items()}
    assert_same_jets(read_all_jets(files.write_columns(tmp_path / "float64.root", columns)), MEASURED_JETS)
    columns |= {name: columns[name] % (2 * np.pi) for name in ("jet_phi", "trk_phi")}
    assert_same_jets(
        read_all_jets(files.write_columns(tmp_path / "unwrapped.root", columns)), MEASURED_JETS, tolerance=1e-6
    )


@pytest.mark.parametrize("name", [*files.WRITERS, "beam_spot.root"])
@pytest.mark.slow
def test_result_is_independent_of_chunk_boundaries(tmp_path, monkeypatch, name):
    errors = {
        column: np.where(get_group_indices(JETS.track_counts) < 40, 0, JETS.track[column]) for column in ERROR_COLUMNS
    }
    write_file = files.WRITERS.get(name) or (lambda path, jets: files.write_delphes(path, jets, vertex_z=30.0))
    path = write_file(tmp_path / name, replace_columns(JETS, **errors))
    expected = read_all_jets(path)
    monkeypatch.setattr(table, "MAX_CHUNK_ENTRIES", 13)
    chunks = list(read_unlabelled_chunks([path]))
    assert len(chunks) > 3
    assert_same_jets(Jets.concatenate(chunks), expected)
    assert expected.track_counts.tolist() == [0] * 40 + JETS.track_counts[40:].tolist()


def test_invalid_jets_keep_their_rows(tmp_path):
    eta, pt = JETS.jet["jet_eta"].copy(), JETS.jet["jet_pt"].copy()
    eta[1], pt[2], pt[3] = np.nan, np.inf, -999
    d0 = np.where(get_group_indices(JETS.track_counts) == 4, np.nan, JETS.track["track_d0"])
    columns = files.build_zenodo_columns(replace_columns(JETS, jet_eta=eta, jet_pt=pt, track_d0=d0))
    columns["jet_flav"][:] = 15
    actual = read_all_jets(files.write_columns(tmp_path / "jets.root", columns))
    assert np.flatnonzero(np.isnan(actual.jet["jet_pt"])).tolist() == [1, 2, 3]
    assert actual.track_counts[:5].tolist() == [JETS.track_counts[0], 0, 0, 0, 0]
    assert_same_jets(actual.slice(5, 120), MEASURED_JETS.slice(5, 120))


@pytest.mark.parametrize("column", ["track_pt", "track_eta", "track_d0", "track_z0_error"])
def test_track_is_kept_if_and_only_if_its_value_is_in_the_valid_range(tmp_path, column):
    edge_values = np.float32([np.nan, np.inf, -np.inf, 0, 1, -1, MAX_ABS_ETA, -MAX_ABS_ETA, MAX_ABS_ETA + 1e-6])
    values = JETS.track[column].copy()
    values[: len(edge_values)] = edge_values
    actual = read_all_jets(files.write_ectsearch(tmp_path / "jets.parquet", replace_columns(JETS, **{column: values})))
    low, high = get_valid_range(column)
    np.testing.assert_array_equal(np.sort(actual.track[column]), np.sort(values[(values > low) & (values < high)]))
    assert MAX_ABS_ETA in actual.track[column]


def test_truth_and_label_columns_are_not_read_by_default(tmp_path):
    invalid_column = ak.Array([[7, 7]] * len(JETS))
    columns = files.build_zenodo_columns(JETS) | dict.fromkeys(
        ("jet_flav", "trk_vtx_index", "true_vtx_L3D"), invalid_column
    )
    assert_same_jets(read_all_jets(files.write_columns(tmp_path / "jets.root", columns)), MEASURED_JETS)


def test_truth_columns_are_read_if_requested(tmp_path):
    actual = read_all_jets(
        files.write_zenodo(tmp_path / "jets.root", JETS), truth=True, required_columns=TRUTH_VERTEX_COLUMNS
    )
    assert_same_jets(actual, replace_columns(JETS, flavour=None))


def test_only_the_highest_cycle_is_read(tmp_path):
    with uproot.recreate(tmp_path / "jets.root") as file:
        file.mktree("tree", files.build_zenodo_columns(JETS.slice(0, 50)))
        file.mktree("tree", files.build_zenodo_columns(JETS))
        assert file.keys() == ["tree;1", "tree;2"]
    assert_same_jets(read_all_jets(tmp_path / "jets.root"), MEASURED_JETS)


@pytest.mark.parametrize(
    ("required_columns", "message"),
    [
        (ERROR_COLUMNS, "needs track errors .* no trk_d0err, trk_z0err. Use a file"),
        (VERTEX_COLUMNS, "needs reconstructed vertices .* the layout zenodo does not define them"),
        (TRUTH_VERTEX_COLUMNS, "needs truth vertices .* no trk_vtx_index.*--truth-vertices"),
    ],
)
def test_error_names_the_missing_model_input(tmp_path, required_columns, message):
    jets = replace_columns(JETS, track_d0_error=None, track_z0_error=None)
    path = files.write_zenodo(tmp_path / "minimal.root", jets, truth=False)
    with pytest.raises(UserError, match=f"minimal.root: the model {message}"):
        read_all_jets(path, truth=True, required_columns=required_columns)


def test_all_zero_errors_are_treated_as_missing(tmp_path):
    zeros = np.zeros_like(JETS.track["track_d0"])
    path = files.write_jetset(tmp_path / "jets.h5", replace_columns(JETS, track_d0_error=zeros, track_z0_error=zeros))
    assert read_all_jets(path).track_counts.tolist() == JETS.track_counts.tolist()
    with pytest.raises(UserError, match="the file's errors are all 0"):
        read_all_jets(path, required_columns=ERROR_COLUMNS)


def test_directories_and_globs_are_read_in_sorted_order(tmp_path):
    (tmp_path / "nested").mkdir()
    files.write_zenodo(tmp_path / "a.root", JETS.slice(0, 40))
    files.write_zenodo(tmp_path / "b.parquet", JETS.slice(40, 80))
    files.write_zenodo(tmp_path / "nested" / "c.root.1", JETS.slice(80, 120))
    (tmp_path / "._a.root").write_text("a resource fork")
    assert_same_jets(read_all_jets(tmp_path), MEASURED_JETS)
    assert_same_jets(read_all_jets(f"{tmp_path}/[ab].*"), MEASURED_JETS.slice(0, 80))


def test_existing_path_is_not_parsed_as_glob_or_url(tmp_path):
    files.write_zenodo(tmp_path / "run1.root", JETS.slice(0, 10))
    for name in ("run[1].root", "run.root:2.root"):
        files.write_zenodo(tmp_path / "all.root", JETS).rename(tmp_path / name)
        assert len(read_all_jets(str(tmp_path / name))) == len(JETS)
