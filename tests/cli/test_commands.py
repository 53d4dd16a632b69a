"""The imports and the error output of commands."""

import subprocess
import sys

import pytest

from support.commands import get_environment, run_ectsearch
from tests.helpers import files
from tests.helpers.runs import create_small_run

pytestmark = pytest.mark.slow


def list_imported_modules(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "ectsearch", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=get_environment(), check=True)
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def test_commands_import_only_required_libraries(tmp_path, small_dataset):
    run = create_small_run(tmp_path / "run", data=small_dataset.path, step_count=0)
    for arguments in (["--help"], ["trials", run.path]):
        assert list_imported_modules(*arguments) & {"typer", "numpy", "torch", "pyarrow", "ray"} == {"typer"}
    input_path = files.write_zenodo(tmp_path / "jets.root", files.load_sample_jets(5))
    modules = list_imported_modules("predict", run.path, input_path, "--out", tmp_path / "scores.parquet")
    assert modules & {"torch", "ray", "optuna", "mlflow", "sklearn"} == {"torch"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trials", "missing"], "missing is not a run"),
        (["train", "ect", "--set", "width"], "--set takes KEY=VALUE"),
        (["tune", "ect", "--time-budget", "soon"], "--time-budget takes a duration"),
        (["tune", "ect", "--space", "missing.yaml"], "Cannot read missing.yaml"),
    ],
)
def test_invalid_input_prints_one_line(arguments, message):
    result = run_ectsearch(*arguments, exit_code=1)
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert message in result.stderr
