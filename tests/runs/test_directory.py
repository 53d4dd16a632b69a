"""Run identity: which commands resume a stored run, in which directory, and with which config."""

import json
from dataclasses import replace

import pytest

from ectsearch.data.dataset import DataSet
from ectsearch.errors import UserError
from ectsearch.options import TuneOptions
from ectsearch.runs import directory
from ectsearch.runs.directory import acquire_run, locate_run
from ectsearch.runs.run import Run
from ectsearch.search import config as config_module
from ectsearch.search.config import build_search_config
from ectsearch.training.recipes import get_default_settings
from tests.helpers.search import build_config
from tests.helpers.stored_runs import INTERRUPTED_SEARCH_OPTIONS, STORED_DIRECTORY, copy_interrupted_search

DATASET = DataSet.open(STORED_DIRECTORY / "1/data")
# The space of `ectsearch tune ect`, without `width`.
REDUCED_DEFAULT_SPACE = (
    "k: [4, 8, 16]\ndepth: {low: 1, high: 4}\nheads: [1, 2, 4, 8]\nlr: {low: 1e-3, high: 2e-2, log: true}"
)


@pytest.fixture(autouse=True)
def runs_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("ECTSEARCH_RUNS", str(tmp_path / "runs"))
    # Identity does not depend on these, and they take most of the time of `acquire_run`.
    monkeypatch.setattr(directory, "record_used_jets", lambda run, dataset: None)
    monkeypatch.setattr(directory, "version", lambda package: "1.0")
    return tmp_path / "runs"


@pytest.fixture
def start_run(tmp_path):
    """Return a function that creates or resumes the run of a command, and returns it."""

    def acquire_and_release(out=None, dataset=DATASET, **options):
        with acquire_run(out, build_config(tmp_path, dataset=dataset, out=out, **options), dataset) as run:
            return run

    return acquire_and_release


@pytest.fixture
def change_defaults(tmp_path, monkeypatch):
    """Return a function that simulates a release with another recipe, default space and epoch limit."""

    def apply_changes(**changed_settings):
        changed_settings = changed_settings or {"weight_decay": 0.1, "width": 64, "max_tracks": 8, "vertices": "finder"}
        get_recipe_settings, space_path = config_module.get_recipe_settings, tmp_path / "new-default.yaml"
        space_path.write_text("depth: [1, 2]\ndropout: [0.0, 0.1]")
        monkeypatch.setattr(
            config_module, "get_recipe_settings", lambda *arguments: get_recipe_settings(*arguments) | changed_settings
        )
        monkeypatch.setattr(config_module, "get_default_space_path", lambda model: space_path)
        monkeypatch.setattr(config_module, "_get_default_max_epochs", lambda kind, options, dataset: 7)

    return apply_changes


def convert_to_format_1(run):
    """Rewrite `run.json` as format 1, which does not record the explicit options."""
    content = json.loads((run.path / "run.json").read_text())
    config = content.pop("config")
    del config["explicit"]
    config["data"] = config.pop("data_fingerprint")
    (run.path / "run.json").write_text(json.dumps(content | {"format_version": 1, "question": config}))


@pytest.mark.parametrize("format_version", [1, 2])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kind": "train"},
        {"kind": "train", "model": "part", "recipe": "paper"},
        {"model": "particlenet", "task": "b-vs-c"},
        {"settings": {"width": 32, "batch_size": 64}, "max_epochs": 6},
        {"space": "lr: [1e-3, 1e-2]\nwidth: 16"},
        {"space": "heads: [1, 2]", "truth_vertices": True},
    ],
    ids=str,
)
def test_same_command_resumes_with_original_defaults(start_run, change_defaults, options, format_version):
    original = start_run(**options)
    if format_version == 1:
        convert_to_format_1(original)
    change_defaults(**{"weight_decay": 0.1} if "truth_vertices" in options else {})
    for _ in range(2):  # the first iteration rewrites `run.json`
        resumed = start_run(**options)
        assert (resumed.path, resumed.id) == (original.path, original.id)
        assert replace(resumed.config, explicit=None) == replace(original.config, explicit=None)
        assert resumed.config.explicit_names >= original.config.explicit_names


def test_format_1_space_file_may_omit_default_entries(start_run, change_defaults):
    original = start_run(space=REDUCED_DEFAULT_SPACE)
    convert_to_format_1(original)
    change_defaults(width=64)
    assert start_run(space=REDUCED_DEFAULT_SPACE).id == original.id


def test_new_limit_on_k_does_not_prevent_resuming(start_run, change_defaults):
    original = start_run(space="k: [4, 12]")
    change_defaults(max_tracks=8)
    assert start_run(space="k: [4, 12]").config.space == original.config.space == {"k": [4, 12]}


def test_conflict_with_new_default_does_not_prevent_resuming(start_run, change_defaults):
    original = start_run(kind="train", settings={"width": 6})
    change_defaults(heads=4)
    assert start_run(kind="train", settings={"width": 6}).id == original.id
    with pytest.raises(UserError, match="must divide"):
        start_run(kind="train", settings={"width": 10})


def test_resuming_logs_retained_defaults(start_run, change_defaults, caplog):
    start_run(kind="train")
    change_defaults(weight_decay=0.1)
    with caplog.at_level("INFO", "ectsearch"):
        start_run(kind="train")
    assert "defaults that it started with: weight_decay=0.2, max_epochs=10." in caplog.text


def test_added_setting_takes_dataclass_default(start_run):
    original = start_run()
    settings = {name: value for name, value in original.config.settings.items() if name != "weight_decay"}
    replace(original, config=replace(original.config, settings=settings)).write_run_file()
    with pytest.raises(UserError, match=r"weight_decay=0\.2 differs from the stored 0\.0"):
        start_run(original.path, settings={"weight_decay": 0.2})
    resumed = start_run()
    assert (resumed.id, resumed.config.settings["weight_decay"]) == (original.id, 0.0)


@pytest.mark.parametrize(
    ("default_options", "options"),
    [
        ({}, {"settings": {"batch_size": 256}}),
        ({}, {"max_epochs": 6}),
        ({}, {"space": f"{REDUCED_DEFAULT_SPACE}\nwidth: [16, 24, 32, 48]"}),
        ({"settings": {"width": 32}}, {"space": REDUCED_DEFAULT_SPACE}),
    ],
    ids=str,
)
@pytest.mark.parametrize("order", [1, -1])
def test_explicit_default_value_resumes_same_run(start_run, default_options, options, order):
    first_options, second_options = (default_options, options)[::order]
    assert start_run(**first_options).id == start_run(**second_options).id


def test_explicit_names_apply_to_command_but_are_not_stored(start_run):
    original = start_run()
    assert start_run(settings={"vertices": "none"}).config.explicit_names == {"vertices"}
    assert Run.open(original.path).config == original.config


@pytest.mark.parametrize("format_version", [1, 2])
@pytest.mark.parametrize(
    ("stored_options", "options", "message"),
    [
        ({"space": "width: [16, 32]"}, {"space": "width: [16]"}, r"width=\[16\] differs from the stored \[16, 32\]"),
        ({"space": "width: [16, 32]"}, {}, r"heads=\[1, 2, 4, 8\] differs from the stored 2"),
        ({"space": f"{REDUCED_DEFAULT_SPACE.replace(', 16]', ']')}\nwidth: [16, 24, 32, 48]"}, {}, r"k=\[4, 8, 14\]"),
        ({}, {"settings": {"batch_size": 64}}, "batch_size=64 differs from the stored 256"),
        ({"settings": {"batch_size": 64}}, {}, "batch_size=256 differs from the stored 64"),
        ({"settings": {"width": 32}}, {}, r"width=\[16, 24, 32, 48\] differs from the stored 32"),
        ({"max_epochs": 2}, {}, "max_epochs=6 differs from the stored 2"),
        ({"truth_vertices": True}, {}, "vertices='none' differs from the stored 'truth'"),
        ({}, {"seed": 1}, "seed=1 differs from the stored 0"),
        ({}, {"kind": "train"}, r"kind='train' differs from the stored 'tune'\. "),
        ({}, {"dataset": DataSet.open()}, "the data set's fingerprint"),
    ],
)
def test_different_command_does_not_resume(start_run, stored_options, options, message, format_version):
    original = start_run(**stored_options)
    if format_version == 1:
        convert_to_format_1(original)
    with pytest.raises(UserError, match=f"Cannot resume .*{message}"):
        start_run(original.path, **options)
    assert start_run(**options).path != original.path


def test_format_1_defaults_depend_on_dataset_columns(start_run):
    dataset = replace(DATASET, columns=[*DATASET.columns, "vertex_count"])
    original = start_run(dataset=dataset, settings={"vertices": "none"})
    convert_to_format_1(original)
    with pytest.raises(UserError, match="vertices='file' differs from the stored 'none'"):
        start_run(original.path, dataset)


def test_each_command_finds_its_run_when_both_runs_match(start_run, change_defaults):
    commands = [{"settings": {"weight_decay": 0.1}}, {}]
    run_ids = [start_run(**options).id for options in commands]
    change_defaults(weight_decay=0.1)
    assert [start_run(**options).id for options in commands] == run_ids


def test_run_from_first_release_is_found_in_its_default_directory(runs_directory, change_defaults):
    path = copy_interrupted_search(runs_directory)
    change_defaults()
    config = build_search_config("tune", TuneOptions("ect", **INTERRUPTED_SEARCH_OPTIONS), DATASET)
    location = locate_run(config, DATASET)
    expected_settings = get_default_settings("ect") | Run.open(path).config.settings
    assert (location.path, location.config.settings) == (path, expected_settings)


def test_default_directory_has_parent_and_suffix(tmp_path, start_run, change_defaults):
    def locate_directory():
        return locate_run(build_config(tmp_path, dataset=DATASET), DATASET, parent=tmp_path, suffix="-b-vs-c").path

    path = locate_directory()
    assert path.match(f"{tmp_path}/tune-ect-????????-b-vs-c") and not path.exists()
    start_run(path)
    change_defaults()
    assert locate_directory() == path


def test_damaged_run_does_not_block_other_commands(start_run, caplog):
    damaged = start_run()
    (damaged.path / "run.json").write_text("{")
    assert start_run(seed=1).path != damaged.path
    assert "run.json is damaged" in caplog.text
    with pytest.raises(UserError, match=r"run\.json is damaged"):
        start_run()


def test_second_driver_is_refused(tmp_path, start_run):
    with (
        acquire_run(None, build_config(tmp_path, dataset=DATASET), DATASET),
        pytest.raises(UserError, match="is locked by another ectsearch process"),
    ):
        start_run()


def test_directory_with_unrelated_files_is_refused(tmp_path, start_run):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(UserError, match="exists and is not a run"):
        start_run(tmp_path)
