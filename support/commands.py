"""Runs the command line in a subprocess."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq

from ectsearch.data.dataset import DataSet
from ectsearch.data.schema import SPLITS
from ectsearch.ingest.prepare import prepare

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "ectsearch"]


def get_environment(**variables):
    """Return an environment with `variables`, in which this checkout and its examples are importable."""
    inherited = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
    return inherited | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "examples"]))} | variables


def run_ectsearch(*arguments, exit_code=0, **variables):
    """Run ectsearch with `arguments` and the environment `variables`, check `exit_code`, and return the process."""
    command = [*COMMAND, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=get_environment(**variables))
    assert result.returncode == exit_code, result.stderr
    assert "Traceback" not in result.stderr
    return result


def read_trials(run_directory):
    """Return the output of `ectsearch trials --json` for `run_directory`, in order of id."""
    return sorted(json.loads(run_ectsearch("trials", run_directory, "--json").stdout), key=lambda trial: trial["id"])


def create_small_dataset(directory, jet_counts=(1500, 601, 400), dropped_columns=()):
    """Prepare `jet_counts` jets per split of the bundled sample, without `dropped_columns`, in `directory`/data."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / f"{split}.parquet" for split in SPLITS]
    for split, jet_count, path in zip(SPLITS, jet_counts, paths, strict=True):
        table = DataSet.open().read_sample(split, jet_count).to_arrow()
        pq.write_table(table.drop_columns(list(dropped_columns)), path)
    return prepare(paths[:1], directory / "data", valid=paths[1:2], test=paths[2:])
