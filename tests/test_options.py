"""The command line and `api` take the options of `tune` and `train` from one declaration."""

import inspect

import pytest
import typer.main

from ectsearch import api
from ectsearch.cli import app
from ectsearch.errors import UserError
from ectsearch.options import SearchBudget


@pytest.mark.parametrize("kind", ["tune", "train"])
def test_command_and_api_function_have_same_options_and_defaults(kind):
    command_defaults = {option.name: option.default for option in typer.main.get_command(app).commands[kind].params}
    parameters = inspect.signature(getattr(api, kind)).parameters
    assert command_defaults.keys() ^ parameters.keys() == {"dry_run", "observe", "preview", "callbacks"}
    shared_names = command_defaults.keys() - {"dry_run", "model"}
    assert all(command_defaults[name] == parameters[name].default for name in shared_names)


def test_train_rejects_search_options():
    with pytest.raises(TypeError, match="trials"):
        api.train("ect", trials=3)


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 16), ({"time_budget": 60}, None), ({"time_budget": 60, "trials": 4}, 4)]
)
def test_time_budget_removes_default_trial_limit(options, expected):
    assert SearchBudget(**options).max_trial_count == expected


@pytest.mark.parametrize(
    ("name", "value"), [("trials", 0), ("time_budget", 0), ("finalists", -1), ("finalist_seeds", 0), ("workers", 0)]
)
def test_invalid_option_is_rejected_with_its_name_and_value(name, value):
    with pytest.raises(UserError, match=f"--{name.replace('_', '-')} must be .*, not {value}"):
        api.tune("ect", **{name: value})
