"""Copies of the runs in `tests/stored`, for tests that need a run without training one."""

import shutil

from ectsearch.runs.run import Run
from support.commands import ROOT

STORED_DIRECTORY = ROOT / "tests/stored"
INTERRUPTED_SEARCH_DIRECTORY = STORED_DIRECTORY / "1/interrupted-search"
INTERRUPTED_RUN_NAME = "tune-ect-bd545764"
# The options with which the interrupted search was started.
INTERRUPTED_SEARCH_OPTIONS = {
    "data": STORED_DIRECTORY / "1/data",
    "space": INTERRUPTED_SEARCH_DIRECTORY / "space.yaml",
    "settings": {"width": 8, "depth": 1, "batch_size": 32, "precision": "fp32"},
    "max_epochs": 3,
    "trials": 6,
    "concurrent": 1,
}


def copy_stored_run(destination):
    """Copy a `train` run to `destination` and open it. The copy has no winner, so MLflow logs no model for it."""
    shutil.copytree(STORED_DIRECTORY / "1/ect-best", destination, ignore=shutil.ignore_patterns("winner.json"))
    return Run.open(destination)


def copy_interrupted_search(runs_directory):
    """Copy the interrupted search into `runs_directory` under its default name, and return the copy's path."""
    source = INTERRUPTED_SEARCH_DIRECTORY / "runs" / INTERRUPTED_RUN_NAME
    return shutil.copytree(source, runs_directory / INTERRUPTED_RUN_NAME)
