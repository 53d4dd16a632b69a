"""Error messages for a run's damaged or too new files."""

import json
import shutil

import pytest

from ectsearch import api
from ectsearch.errors import UserError
from ectsearch.runs.trials import deserialize_trial_identity
from tests.helpers.stored_runs import STORED_DIRECTORY

JSON_FILE_NAMES = ["run.json", "winner.json", "trials/0000/trial.json"]


@pytest.fixture
def run_directory(tmp_path):
    return shutil.copytree(STORED_DIRECTORY / "1/ect-best", tmp_path / "run")


def update_json(path, changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("file_name", JSON_FILE_NAMES)
@pytest.mark.parametrize("text", ["", '{"id": 0, "par', "[]", "{}", '{"format_version": "1"}', '{"format_version": 1}'])
def test_error_names_malformed_file(run_directory, file_name, text):
    (run_directory / file_name).write_text(text)
    with pytest.raises(UserError, match=f"{file_name} is damaged"):
        api.Run.open(run_directory).winner()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"question": None}, "question is not a JSON object"),
        ({"question": {"kind": "train"}}, "lacks the key model"),
        ({"colour": 1}, "unknown key colour"),
        ({"data_path": 3}, "data_path has the invalid value 3"),
        ({"format_version": 0}, "format_version is 0"),
    ],
)
def test_error_names_invalid_key(run_directory, changes, message):
    update_json(run_directory / "run.json", changes)
    with pytest.raises(UserError, match=message):
        api.Run.open(run_directory)


@pytest.mark.parametrize("file_name", JSON_FILE_NAMES)
def test_file_from_later_release_requires_upgrade(run_directory, file_name):
    update_json(run_directory / file_name, {"format_version": 99, "new_key": 1})
    with pytest.raises(UserError, match=r"format 99, .* Upgrade ectsearch"):
        api.Run.open(run_directory).winner()


def test_error_names_journal_with_malformed_trial():
    with pytest.raises(UserError, match=r"journal\.log is damaged .*lacks the key params"):
        deserialize_trial_identity({"id": 0}, "journal.log")


def test_only_damaged_files_are_removed(run_directory):
    (run_directory / "trials/0000/trial.json").write_text("{")
    run = api.Run.open(run_directory)
    run.remove_damaged_files()
    assert (run.read_trials(), run.selection["id"]) == ([], 0)
