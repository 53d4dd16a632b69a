"""Functions that read, modify and compare `Jets` in tests."""

import numpy as np

from ectsearch.data.jets import Jets
from ectsearch.ingest.model_input import ModelInputReader


def read_unlabelled_chunks(paths, layout=None, *, truth=False, required_columns=()):
    return ModelInputReader(None, required_columns, layout, truth=truth, allow_mismatch=True).read_files(paths)


def read_all_jets(path, layout=None, **options):
    return Jets.concatenate(list(read_unlabelled_chunks([path], layout, **options)))


def read_split(dataset, split):
    return Jets.concatenate(list(dataset.iter_chunks(split)))


def replace_columns(jets, **columns):
    """Return a copy of `jets` with `columns` replaced or added. A value of None removes the column."""
    jet_columns = jets.jet | {name: values for name, values in columns.items() if "track_" not in name}
    track_columns = jets.track | {name: values for name, values in columns.items() if "track_" in name}
    return Jets(jets.track_counts, jet_columns, track_columns).select_columns(
        name for name, values in (jet_columns | track_columns).items() if values is not None
    )


def sort_by_kinematics(jets):
    return jets.take(np.lexsort([jets.jet[name] for name in ("jet_phi", "jet_eta", "jet_pt")]))


def assert_same_jets(actual, expected, columns=None, tolerance=0.0):
    np.testing.assert_array_equal(actual.track_counts, expected.track_counts)
    for name in columns or {*actual.columns, *expected.columns}:
        actual_values, expected_values = (actual.jet | actual.track)[name], (expected.jet | expected.track)[name]
        np.testing.assert_allclose(actual_values, expected_values, rtol=tolerance, atol=tolerance, err_msg=name)
        assert actual_values.dtype == expected_values.dtype, name
