"""Tests of `evaluate` and `report` on data with custom classes, collections, weights and targets."""

import json
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import r2_score, roc_auc_score

from ectsearch.cli.display import format_leaderboard
from ectsearch.data.schema import COLLECTION_INDEX, JET_WEIGHT, LABEL, SPLITS
from ectsearch.errors import UserError
from ectsearch.evaluation.scoring import Scorer
from ectsearch.evaluation.splits import score_split
from ectsearch.report.blocks import TableBlock
from ectsearch.report.evaluated_models import evaluate_runs
from ectsearch.report.plots.canvas import Canvas, get_flavour_colours, use_report_style
from ectsearch.report.plots.cuts import plot_discriminants, plot_rates_by_pt
from ectsearch.report.plots.inputs import plot_inputs
from ectsearch.report.plots.regression import plot_response_by_pt
from ectsearch.report.sections import build_sections
from ectsearch.report.terminal import format_evaluation
from ectsearch.runs.trials import Trial
from tests.helpers.rich import RICH_SCHEMA, load_rich_jets, write_dataset
from tests.helpers.runs import create_small_run

pytestmark = pytest.mark.slow

SPECIAL_CLASS_NAME = "$\\oops{$<b>"


@pytest.fixture(autouse=True)
def skip_rendering(monkeypatch):
    """Make the plot functions return their `Canvas`, with its `title`, instead of a rendered block."""

    def set_title(canvas, title, caption):
        canvas.title = title
        return canvas

    monkeypatch.setattr(Canvas, "render_block", set_title)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Rich jets with weights, of which every 50th is 0, and without a `true_pt` for every 10th jet."""
    jets = load_rich_jets()
    indices = np.arange(len(jets))
    changed_columns = {
        JET_WEIGHT: np.where(indices % 50, 50.0 / jets.jet["jet_pt"].astype(float), 0),
        "jets__true_pt": np.where(indices % 10 == 1, np.nan, jets.jet["jets__true_pt"]),
    }
    jets = replace(jets, jet=jets.jet | changed_columns)
    splits = {split: jets.slice(700 * index, 700 * (index + 1)) for index, split in enumerate(SPLITS)}
    schema = replace(RICH_SCHEMA, classes=("b", "c", "light", SPECIAL_CLASS_NAME))
    return write_dataset(tmp_path_factory.mktemp("rich") / "data", splits, schema)


@pytest.fixture(scope="module")
def evaluated_runs(dataset, tmp_path_factory):
    directory, options = tmp_path_factory.mktemp("runs"), {"data": dataset.path, "step_count": 1, "max_tracks": 6}
    auxiliary_weights = {"vertex_loss": 1.0, "origin_loss": 1.0, "true_pt_loss": 1.0}
    runs = [
        create_small_run(directory / "tagger", **options, **auxiliary_weights),
        create_small_run(directory / "regression", task="true_pt", trial_count=2, finalist_seed_count=1, **options),
    ]
    return evaluate_runs(runs, None)


@pytest.fixture(scope="module")
def scored_jets(dataset):
    jets = dataset.read_sample("test", 700)
    return jets.take(np.flatnonzero(jets.jet[JET_WEIGHT]))


def test_tagger_has_weighted_metrics_working_points_and_auxiliary_metrics(evaluated_runs, scored_jets):
    evaluation = evaluated_runs[0].winner.evaluation
    output = json.loads(json.dumps(evaluation.to_json(), allow_nan=False))
    scorer, weights = Scorer(evaluated_runs[0].run.load_checkpoint().model, "fp32"), scored_jets.jet[JET_WEIGHT]
    probabilities, predictions = scorer.predict_all(scored_jets)
    expected_auc = roc_auc_score(scored_jets.jet[LABEL] == 0, probabilities[:, 0], sample_weight=weights)
    assert output["weighted"] and output["auc"] == pytest.approx(expected_auc, abs=1e-4)
    assert list(output["questions"]) == ["b-vs-c", "b-vs-light", f"b-vs-{SPECIAL_CLASS_NAME}", "b-vs-all"]
    assert output["working_points"]["light_rejection_85"] == output["light_rejection_85"] > 1
    assert output["working_points"]["light_rejection_77"] > output["light_rejection_85"]
    assert {name.removesuffix("_error") for name in output["auxiliary"]} == {
        "vertex_f1",
        "origin_accuracy",
        "true_pt_r2",
    }
    is_track, is_read = scored_jets.track[COLLECTION_INDEX] == 0, np.isfinite(predictions["origin"][:, 0])
    is_correct = predictions["origin"].argmax(1) == scored_jets.track["tracks__origin"][is_track]
    track_weights = weights.repeat(scored_jets.track_counts)[is_track] * is_read
    assert output["auxiliary"]["origin_accuracy"] == pytest.approx(
        np.average(is_correct, weights=track_weights), abs=1e-3
    )
    lines = [line.split() for line in format_evaluation(evaluation).splitlines()]
    assert ["origin", "Accuracy", *str(evaluation.auxiliary["origin_accuracy"]).split()] in lines
    assert any(line[:1] == ["77%"] for line in lines)


def test_regression_reports_r2_instead_of_auc(evaluated_runs, scored_jets):
    run, winner = evaluated_runs[1].run, evaluated_runs[1].winner
    output = json.loads(json.dumps(winner.evaluation.to_json(), allow_nan=False))
    jets = scored_jets.take(np.flatnonzero(np.isfinite(scored_jets.jet["jets__true_pt"])))
    predictions = Scorer(run.load_checkpoint().model, "fp32")(jets)[:, 0]
    expected = r2_score(np.log(jets.jet["jets__true_pt"]), np.log(predictions), sample_weight=jets.jet[JET_WEIGHT])
    assert output["r2"] == pytest.approx(expected, abs=1e-5)
    assert output["jets_without_target"] == 70 and "auc" not in output
    assert str(winner.evaluation.quality.basic_metrics["resolution"]) in format_evaluation(winner.evaluation)
    assert format_leaderboard(run.read_trials()).split()[3:7] == ["r2", "bias", "resolution", "latency_us"]


def test_dataset_without_regression_target_is_rejected(evaluated_runs, dataset):
    checkpoint = evaluated_runs[1].run.load_checkpoint()
    dataset = replace(dataset, columns=[name for name in dataset.columns if name != "jets__true_pt"])
    with pytest.raises(UserError, match="lacks the target true_pt"):
        score_split(Scorer(checkpoint.model), dataset, checkpoint.task, "test")


def test_class_with_only_zero_weights_is_rejected(evaluated_runs, dataset, tmp_path):
    checkpoint, jets = evaluated_runs[0].run.load_checkpoint(), load_rich_jets().slice(0, 200)
    jets = replace(jets, jet=jets.jet | {JET_WEIGHT: 1.0 * (jets.jet[LABEL] != 1)})
    other_dataset = write_dataset(tmp_path / "data", dict.fromkeys(SPLITS, jets), dataset.schema)
    with pytest.raises(UserError, match=r"Every c jet in the test split .* has the weight 0"):
        score_split(Scorer(checkpoint.model), other_dataset, checkpoint.task, "test")


def test_trial_keeps_metric_of_target_whose_name_starts_with_time():
    trial = Trial(0, {}, 0, "auc", history=[{"auc": 0.9, "time_of_flight_r2": 0.5, "time": 1.0, "train_auc": 0.8}])
    assert trial.metrics == {"auc": 0.9, "time_of_flight_r2": 0.5}


def test_report_has_separate_sections_for_tagger_and_regression(evaluated_runs):
    sections = build_sections(evaluated_runs)
    assert [section.title.rpartition(": ")[2] for section in sections[:2]] == ["b tagging", "true_pt regression"]
    tagger_titles, regression_titles = ([block.title for block in section.blocks] for section in sections[:2])
    assert {"Rejection vs. b efficiency", "Auxiliary tasks"} <= set(tagger_titles)
    assert regression_titles[1:] == [
        "Summary",
        "Response and resolution vs. jet pT",
        "Residuals",
        "Regression",
        "Training curves",
    ]
    finalist_table, difference_table, *_ = (block for block in sections[3].blocks if isinstance(block, TableBlock))
    assert finalist_table.header[-3:] == ["Test R²", "Test Bias", "Test Resolution"]
    assert [row[2] for row in difference_table.rows] == ["R²"]


def test_pt_plots_are_weighted(evaluated_runs, scored_jets):
    tagger, regression = (evaluated_run.winner for evaluated_run in evaluated_runs)
    pt, weights, targets = (scored_jets.jet[name] for name in ("jet_pt", JET_WEIGHT, "jets__true_pt"))
    mask = (pt >= np.quantile(pt, 0.75)) & (scored_jets.jet[LABEL] == 0)
    is_tagged = tagger.test_scores.discriminant >= tagger.cuts.at_efficiency[70]
    efficiencies = plot_rates_by_pt([tagger]).panels[0].containers[0].lines[0].get_ydata()
    assert efficiencies[-1] == pytest.approx(np.average(is_tagged[mask], weights=weights[mask]))

    mask = (pt >= np.quantile(pt[np.isfinite(targets)], 0.75)) & np.isfinite(targets)
    ratios = regression.test_scores.probabilities[mask, 0] / targets[mask]
    low, median, high = np.quantile(ratios, [0.158655, 0.5, 0.841345], method="inverted_cdf", weights=weights[mask])
    values = [panel.containers[0].lines[0].get_ydata()[-1] for panel in plot_response_by_pt([regression]).panels]
    assert values == pytest.approx([median, (high - low) / 2], rel=1e-5)


def test_class_names_are_not_parsed_as_mathtext(evaluated_runs):
    with use_report_style():
        canvases = [plot([evaluated_runs[0].winner]) for plot in (plot_rates_by_pt, plot_discriminants)]
    texts = [canvases[0].panels[-1].yaxis.label, canvases[1].figure.legends[0].get_texts()[-1]]
    assert [(SPECIAL_CLASS_NAME in text.get_text(), text.get_parse_math()) for text in texts] == [(True, False)] * 2


def test_input_plots_cover_each_collection_without_fill_values(dataset):
    canvases = plot_inputs(dataset)
    assert [canvas.title for canvas in canvases] == ["Jet inputs", "Track inputs", "Inputs of neutrals"]
    jet_panels, track_panels, neutral_panels = (
        {panel.get_xlabel(): panel for panel in canvas.panels} for canvas in canvases
    )
    assert list(jet_panels)[4:] == ["Tracks per jet", "neutrals per jet"]
    assert list(track_panels)[8:] == ["pixel_hits", "innermost_hit", "lepton"]
    assert list(neutral_panels) == ["$p_T$ [GeV]", "η", "φ", "is_photon"]
    jets = dataset.read_sample("train", 700)
    weights = (jets.jet[JET_WEIGHT] * (jets.jet[LABEL] == 0)).repeat(jets.track_counts)
    weights *= jets.track[COLLECTION_INDEX] == 0
    expected = [np.average(jets.track["tracks__lepton"] == code, weights=weights) for code in (0, 11, 13)]
    assert track_panels["lepton"].patches[0].get_data().values == pytest.approx(expected)


@pytest.mark.parametrize("class_count", [4, 10, 11, 100])
def test_flavour_colours_are_distinct(class_count):
    flavours = ["light", *map(str, range(class_count - 2)), "b"]
    assert len(set(get_flavour_colours(flavours).values())) == class_count
