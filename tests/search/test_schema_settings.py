"""Settings, recipes and spaces that depend on a data set's schema."""

import json
from dataclasses import replace

import pytest

from ectsearch.data.schema import ERROR_COLUMNS, TRUTH_TRACK_VERTEX, Collection, Column
from ectsearch.errors import UserError
from ectsearch.options import TuneOptions
from ectsearch.runs.run import Run
from ectsearch.search.config import build_search_config
from ectsearch.search.selection import get_finalist_candidates
from ectsearch.search.settings import build_trial_config
from ectsearch.search.space import build_distributions
from tests.helpers.rich import RICH_SCHEMA, write_dataset

LOSS_NAMES = ("vertex_loss", "origin_loss", "b_hadron_count_loss", "true_pt_loss")
GLUON_SCHEMA = {"classes": ("quark", "gluon", "heavy", "tau"), "collections": (Collection("neutrals", ("pt",)),)}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("rich") / "data")


@pytest.fixture
def build_config(dataset, tmp_path):
    def build(space=None, schema_changes=None, missing_columns=(), **options):
        if space:
            (tmp_path / "space.yaml").write_text(space)
            options["space"] = tmp_path / "space.yaml"
        columns = [name for name in dataset.columns if name not in missing_columns]
        changed_dataset = replace(dataset, schema=replace(RICH_SCHEMA, **schema_changes or {}), columns=columns)
        options = TuneOptions("ect", out=tmp_path / "run", **options)
        return build_search_config("tune" if space else "train", options, changed_dataset)

    return build


def remove_parity(name):
    return {"columns": tuple(replace(item, parity=None) if item.name == name else item for item in RICH_SCHEMA.columns)}


@pytest.mark.parametrize(("recipe", "expected"), [("best", [1, 1, 0.5, 0.5]), ("paper", [0, 0, 0, 0])])
def test_recipe_sets_the_weight_of_each_task(build_config, recipe, expected):
    config = build_config(recipe=recipe)
    assert [config.settings[name] for name in LOSS_NAMES] == expected
    assert len(build_trial_config(config, {}, 0).model.auxiliary_tasks) == sum(map(bool, expected))


def test_task_weights_are_settable_and_searchable(build_config):
    config = build_config("origin_loss: {low: 0, high: 2}", settings={"true_pt_loss": "0"})
    assert build_distributions(config)["origin_loss"].high == 2
    trial_config = build_trial_config(config, {"origin_loss": 1.5}, 0)
    assert trial_config.train.task_weights == {"vertex": 1, "b_hadron_count": 0.5, "true_pt": 0, "origin": 1.5}
    assert trial_config.model.auxiliary_tasks == ("vertex", "b_hadron_count", "origin")


def test_regression_maximises_r2_without_reweighting(build_config):
    config = build_config(task="true_pt")
    model_config = build_trial_config(config, {}, 0).model
    assert (config.objective, config.settings["reweight"], config.settings["charm_weight"]) == ("r2", False, 1)
    assert (model_config.classes, model_config.regression_target) == (1, "true_pt")
    assert model_config.auxiliary_tasks == ("vertex", "b_hadron_count", "origin")


@pytest.mark.parametrize("value", [["neutrals", "lepton"], "neutrals, lepton", "[lepton, 'neutrals']"])
def test_exclude_inputs_takes_a_list_or_a_string(build_config, value):
    assert build_config(settings={"exclude_inputs": value}).settings["exclude_inputs"] == "lepton,neutrals"


def test_space_can_vary_exclude_inputs(build_config):
    config = build_config("exclude_inputs: [none, [], '', null, tracks, [neutrals, lepton]]", recipe="paper")
    assert config.space["exclude_inputs"] == ["", "tracks", "lepton,neutrals"]
    assert build_trial_config(config, {"exclude_inputs": ""}, 0).model.vertices == "finder"
    neutral_config = build_trial_config(config, {"exclude_inputs": "tracks", "origin_loss": 1.0}, 0).model
    assert (neutral_config.vertices, neutral_config.auxiliary_tasks) == ("none", ())


def test_paper_candidate_respects_exclude_inputs(build_config, dataset, tmp_path):
    run = Run(tmp_path, "id", build_config("lr: [0.1]", settings={"exclude_inputs": "lepton"}), None, {})
    (paper_settings,) = get_finalist_candidates(run, dataset, [], 1).values()
    assert (paper_settings["exclude_inputs"], paper_settings["origin_loss"]) == ("lepton", 0)


@pytest.mark.parametrize(("max_count", "expected"), [(10, 40), (128, 128)])
def test_max_tracks_defaults_to_the_largest_max_count(build_config, max_count, expected):
    collections = (Collection("tracks"), Collection("neutrals", ("pt",), max_count))
    assert build_config(schema_changes={"collections": collections}).settings["max_tracks"] == expected


def test_neighbour_limit_counts_all_collections(build_config):
    assert build_config("k: [4, 16]", settings={"max_tracks": 5}).space["k"] == [4, 9]


@pytest.mark.parametrize(
    ("classes", "expected"),
    [(("b", "c", "light", "tau"), 0.33), (("c", "b", "light", "tau"), 1), (("b", "c", "gluon", "tau"), 1)],
)
def test_charm_weight_needs_b_signal_and_light_class(build_config, classes, expected):
    assert build_config(schema_changes={"classes": classes}).settings["charm_weight"] == expected


@pytest.mark.parametrize("recipe", ["best", "paper"])
def test_recipe_disables_what_the_schema_lacks(build_config, recipe):
    missing_columns = (*ERROR_COLUMNS, TRUTH_TRACK_VERTEX)
    settings = build_config(None, GLUON_SCHEMA | {"columns": ()}, missing_columns, recipe=recipe).settings
    expected = {"track_errors": False, "vertices": "none", "crossings": False, "vertex_loss": 0, "charm_weight": 1}
    assert {name: settings[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("pixel_hits", {}, False),
        ("pixel_hits", {"settings": {"exclude_inputs": "pixel_hits"}}, True),
        ("pixel_hits", {"space": "exclude_inputs: [pixel_hits, none]"}, False),
        ("true_pt", {}, False),
        ("true_pt", {"task": "true_pt"}, False),
        ("true_pt", {"settings": {"true_pt_loss": 0}}, True),
        ("true_pt", {"space": "true_pt_loss: [0, 1]"}, False),
        ("origin", {}, False),
        ("sample", {}, True),
    ],
)
def test_mirror_is_disabled_if_a_used_column_has_unknown_parity(build_config, name, options, expected):
    assert build_config(schema_changes=remove_parity(name), **options).settings["mirror"] is expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"orign_loss": 1}}, "Did you mean origin_loss"),
        ({"settings": {"origin_loss": -1}}, "origin_loss must be 0 or more"),
        ({"space": "origin_loss: [1, .nan]"}, "origin_loss must be 0 or more"),
        ({"settings": {"true_pt_loss": 1}, "task": "true_pt"}, "no setting 'true_pt_loss'"),
        ({"settings": {"reweight": True}, "task": "true_pt"}, "reweight=True needs a classification"),
        ({"settings": {"exclude_inputs": [1]}}, "Give a list of names"),
        ({"space": "exclude_inputs: [none, muons]"}, "unknown names muons"),
        ({"settings": {"exclude_inputs": "tracks", "origin_loss": 1}}, "origin_loss=1.0 needs the collection tracks"),
        ({"settings": {"exclude_inputs": "tracks", "vertices": "finder"}}, "vertices=finder needs .* d0 and z0"),
        ({"settings": {"crossings": True}, "schema_changes": GLUON_SCHEMA}, "crossings=True needs"),
        ({"space": "charm_weight: [1, 2]", "schema_changes": GLUON_SCHEMA}, "needs a class named c"),
        ({"settings": {"mirror": True}, "schema_changes": remove_parity("lepton")}, "parity.* tracks.lepton"),
        ({"space": "mirror: [false, true]", "schema_changes": remove_parity("lepton")}, "mirror=True needs"),
    ],
)
def test_unsupported_setting_is_rejected(build_config, options, message):
    with pytest.raises(UserError, match=message):
        build_config(**options)


def test_run_file_stores_the_schema(build_config, tmp_path):
    columns = (*RICH_SCHEMA.columns, Column("jets", "charge", sentinel=-999.0, parity=(1, -1)))
    config = build_config(schema_changes={"columns": columns})
    Run(tmp_path, "id", config, None, {}).write_run_file()
    assert Run.open(tmp_path).config == config
    content = json.loads((tmp_path / "run.json").read_text())
    content["config"]["schema"] = {}
    (tmp_path / "run.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match="its schema is invalid"):
        Run.open(tmp_path)
