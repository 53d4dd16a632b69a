"""Validation of settings and spaces before Ray starts, and the trials that a valid space produces."""

from types import SimpleNamespace

import pytest

from ectsearch.data.schema import ERROR_COLUMNS, TRUTH_TRACK_VERTEX, TRUTH_VERTEX_COLUMNS
from ectsearch.errors import UserError
from ectsearch.runs.directory import acquire_run
from ectsearch.search.journal import Journal
from ectsearch.search.samplers import SearchSampler
from ectsearch.search.settings import build_trial_config
from support.commands import create_small_dataset
from tests.helpers.search import SAMPLE_DATASET, build_config


def sample_trials(directory, config, trial_count, get_latency=lambda params: 1.0):
    """Run a search with synthetic results up to `trial_count` trials, and return their parameters."""
    with acquire_run(directory, config, SAMPLE_DATASET) as run:
        journal, sampler = Journal(run, "trials"), SearchSampler(config, trial_count)
        while trial := sampler(journal):
            journal.record_cost(trial, {"latency_us": get_latency(trial.params)})
            journal.record_epoch(trial, {"auc": 1 / (1 + trial.params.get("lr", 0))})
            journal.finish_trial(trial, "complete")
    return [trial.params for trial in journal.trials]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("widht: [16]", "no setting 'widht'. Did you mean width. The settings are .*depth"),
        ("widht: []", "no setting 'widht'"),
        ("width: [16, 100000000000000000000]", "limit of an integer setting"),
        ("k: {low: -2000000000, high: 8, step: 1}", "k must be at least 1"),
        pytest.param(f"width: {list(range(1000))}", "1000 choices", id="too many choices"),
        ("width: [16, wide]", "width='wide'"),
        ("width: []", "width: .*one or more"),
        ("depth: [0, 1]", "depth must be at least 1"),
        ("depth: [yes]", "depth='yes'"),
        ("depth: [true]", "depth=True"),
        ("lr: {low: 0.1, high: 0.01}", "lr: .*low <= high"),
        ("lr: {low: 0, high: 0.01, log: true}", "lr: .*low > 0"),
        ("lr: {min: 0.1, high: 1}", "low: Field required; min: unknown key .*low, high, log, step"),
        ("width: [30]\nheads: [4, 8]", "no combination"),
        ("vertices: [finder, truth]", "--truth-vertices"),
        ("vertices: file", "needs the column vertex_count"),
        ("lr: [1e-3]\nlr: [1e-2]", "duplicate key"),
        ("", "must map settings"),
        ("lr: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_invalid_space_error_names_file_and_setting(tmp_path, space, message):
    with pytest.raises(UserError, match=f"(?s)space.yaml.*{message}"):
        build_config(tmp_path, space)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_space_parsing_ignores_encoding_and_line_endings(tmp_path, encoding, line_end):
    text = f"# Δφ{line_end}lr: [1e-4, 1.0E-3]{line_end}width: 24{line_end}"
    config = build_config(tmp_path, text.encode(encoding))
    assert (config.space, config.settings["width"]) == ({"lr": [1e-4, 1e-3]}, 24)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "resnet"}, "Unknown model"),
        ({"model": "json:loads"}, "must be a subclass"),
        ({"task": "b"}, "Unknown task"),
        ({"recipe": "mine"}, "Unknown recipe"),
        ({"settings": {"lr": "nan"}}, "lr must be above 0"),
        ({"settings": {"width": "1" + "0" * 400}}, r"width='10+\.\.\.0+' is out of range"),
        ({"settings": {"width": "1" * 5000}}, r"width='1+\.\.\.1+'"),
        ({"settings": {"lr": "1" + "0" * 400}}, "lr must be above 0"),
        ({"kind": "train", "settings": {"heads": "5"}}, "must divide"),
        ({"model": "part", "settings": {"k": "3"}}, "does not use the setting k"),
        ({"max_epochs": 0}, "--max-epochs"),
        ({"objective": "light-rejection@70"}, "too few to measure"),
        ({"objective": "light-rejection@90", "task": "b-vs-c"}, "no light jets"),
        ({"objective": "speed"}, "Unknown objective"),
    ],
)
def test_invalid_argument_error_names_argument(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        build_config(tmp_path, **options)


def test_full_temporary_directory_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda directory: SimpleNamespace(free=100_000))
    with pytest.raises(UserError, match=r"has 0\.1 MB free.*TMPDIR"):
        build_config(tmp_path)


def test_recipe_disables_settings_whose_columns_are_missing(tmp_path, caplog):
    dataset = create_small_dataset(
        tmp_path, dropped_columns=[*ERROR_COLUMNS, *TRUTH_VERTEX_COLUMNS, TRUTH_TRACK_VERTEX]
    )
    with caplog.at_level("INFO", "ectsearch"):
        trial_config = build_trial_config(build_config(tmp_path, dataset=dataset), {}, 0)
    assert set(trial_config.model.columns) <= set(dataset.columns)
    assert trial_config.train.vertex_loss == 0
    assert "without track errors" in caplog.text
    with pytest.raises(UserError, match="has none"):
        build_config(tmp_path, dataset=dataset, truth_vertices=True)


@pytest.mark.parametrize(
    ("model", "task", "expected"),
    [
        ("ect", "b-vs-all", (5e-4, 1024, "adam", "constant", 4)),
        ("ect", "b-vs-c", (5e-4, 512, "adam", "constant", 4)),
        ("particlenet", "b-vs-c", (1e-3, 1024, "adam", "constant", 3)),
        ("part", "b-vs-light", (1e-3, 1024, "ranger", "cosine", 8)),
    ],
)
def test_paper_recipe_matches_table_3(tmp_path, model, task, expected):
    trial_config = build_trial_config(
        build_config(tmp_path, kind="train", model=model, task=task, recipe="paper"), {}, 0
    )
    train = trial_config.train
    assert (train.lr, train.batch_size, train.optimizer, train.schedule, trial_config.model.depth) == expected
    assert (trial_config.max_epochs, train.patience, trial_config.model.width, trial_config.model.k) == (
        100,
        25,
        128,
        16,
    )


@pytest.mark.parametrize("model", ["ect", "particlenet", "part"])
def test_first_trial_uses_recipe_values(tmp_path, model):
    config = build_config(tmp_path, model=model)
    assert sample_trials(tmp_path / "run", config, 1) == [{name: config.settings[name] for name in config.space}]


@pytest.mark.slow
def test_sampler_skips_invalid_duplicate_and_equivalent_trials(tmp_path):
    config = build_config(tmp_path, "k: [4, 14, 16, 32]\nwidth: [12, 16]\nheads: [3, 8]")
    combinations = [
        (params["k"], params["width"], params["heads"]) for params in sample_trials(tmp_path / "run", config, 20)
    ]
    assert sorted(combinations) == [(4, 12, 3), (4, 16, 8), (14, 12, 3), (14, 16, 8)]


def test_resumed_search_proposes_same_trials_as_uninterrupted_search(tmp_path):
    config = build_config(tmp_path)
    sample_trials(tmp_path / "resumed", config, 7)
    with (tmp_path / "resumed" / "journal.log").open("ab") as journal:
        journal.write(b'{"op_code": 4, "wor')
    assert sample_trials(tmp_path / "resumed", config, 12) == sample_trials(tmp_path / "uninterrupted", config, 12)


def test_sampler_skips_models_larger_than_one_over_latency_budget(tmp_path):
    config = build_config(tmp_path, "width: [16, 32, 48, 64]\nlr: {low: 1e-3, high: 1e-2}", max_latency_us=20.0)
    widths = [params["width"] for params in sample_trials(tmp_path / "run", config, 10, lambda params: params["width"])]
    assert widths[widths.index(32) + 1 :] == [16] * (9 - widths.index(32))


def test_stepped_k_range_includes_maximum_neighbour_count(tmp_path):
    assert build_config(tmp_path, "k: {low: 4, high: 32, step: 4}").space == {"k": [4, 8, 12, 14]}
