"""The parent directory of runs that have no `--out`."""

import os
from pathlib import Path

RUNS_DIRECTORY_VARIABLE = "ECTSEARCH_RUNS"


def get_runs_directory() -> Path:
    """Return the directory that `ECTSEARCH_RUNS` names, or `runs` if it is unset."""
    return Path(os.environ.get(RUNS_DIRECTORY_VARIABLE) or "runs")
