"""Runs and data sets shared by the tests of `evaluate` and `report`."""

from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from ectsearch.data.dataset import DataSet
from ectsearch.data.schema import ERROR_COLUMNS
from tests.helpers.runs import create_small_run


@pytest.fixture(scope="session")
def data_without_track_errors(tmp_path_factory):
    sample, directory = DataSet.open(), tmp_path_factory.mktemp("data")
    columns = [name for name in sample.columns if name not in ERROR_COLUMNS]
    for shards in sample.splits.values():
        for shard in shards:
            pq.write_table(sample.read_shard(shard, columns), directory / shard.file_name)
    replace(sample, path=directory, columns=columns, fingerprint="without-errors").write_manifest()
    return directory


@pytest.fixture(scope="session")
def search_run(tmp_path_factory):
    return create_small_run(tmp_path_factory.mktemp("search") / "ect", trial_count=2, finalist_seed_count=2)


@pytest.fixture(scope="session")
def unfinished_truth_run(tmp_path_factory):
    """A run with the same directory name as `search_run`, and with both the truth and the unfinished warning."""
    run = create_small_run(tmp_path_factory.mktemp("truth") / "ect", task="b-vs-c", vertices="truth")
    run.selection_path.unlink()
    return run
