"""Tests of the data in each figure, for synthetic scores and trials. The figures are not rendered."""

from dataclasses import replace
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib.patches import StepPatch
from scipy.special import softmax

from ectsearch.data.dataset import DataSet
from ectsearch.data.schema import LABEL
from ectsearch.data.tasks import TASKS
from ectsearch.evaluation.metrics import Scores
from ectsearch.evaluation.quality import measure_quality
from ectsearch.evaluation.working_points import compute_cuts
from ectsearch.report.evaluated_models import EvaluatedModel, EvaluatedRun
from ectsearch.report.plots.canvas import FLAVOUR_COLOURS, Canvas, use_report_style
from ectsearch.report.plots.cuts import plot_discriminants, plot_rates_by_pt
from ectsearch.report.plots.inputs import plot_inputs
from ectsearch.report.plots.roc import plot_mistag_rates, plot_rejections
from ectsearch.report.plots.search import plot_importance, plot_search
from ectsearch.report.plots.training import plot_training_curves
from ectsearch.runs.evaluate import Evaluation
from ectsearch.runs.run import Run, SearchConfig
from ectsearch.runs.trials import Trial

SAMPLE_DATASET = DataSet.open()


@pytest.fixture(autouse=True)
def skip_rendering(monkeypatch):
    """Make the plot functions return their `Canvas` instead of a rendered block."""
    monkeypatch.setattr(Canvas, "render_block", lambda canvas, title, caption: canvas)


def read_column(split, column):
    shards = SAMPLE_DATASET.splits[split]
    return np.concatenate([SAMPLE_DATASET.read_shard(shard, [column])[column].to_numpy() for shard in shards])


def create_trial(trial_id, aucs, *, state="complete", latency_us=10.0, params=None):
    history = [{"auc": auc, "loss": 1 - auc, "accuracy": 0.5, "f1": 0.5, "train_loss": 2 - auc} for auc in aucs]
    return Trial(trial_id, params or {}, 0, "auc", state=state, history=history, cost={"latency_us": latency_us})


def create_model(name, separation):
    """Return a model whose logits are Gaussian noise plus `separation` for the true class."""
    rng, flavours = np.random.default_rng(0), read_column("test", LABEL)
    validation_scores, test_scores = (
        Scores(TASKS["flavour"], softmax(noise + separation * np.eye(3)[flavours], 1), flavours)
        for noise in rng.normal(size=(2, len(flavours), 3))
    )
    trial = create_trial(0, [0.7, 0.9, 0.8])
    evaluation = Evaluation(
        run_path=Path(name),
        trial_name=trial.name,
        is_run_finished=True,
        model="ect",
        task="flavour",
        parameter_count=1,
        uses_truth=False,
        data_path=SAMPLE_DATASET.path,
        jet_counts=SAMPLE_DATASET.get_flavour_counts("test"),
        quality=measure_quality(test_scores),
        binary_tasks={},
    )
    return EvaluatedModel(name, trial, SAMPLE_DATASET, test_scores, evaluation, compute_cuts(validation_scores))


@pytest.fixture(scope="module")
def model():
    return create_model("baseline", separation=1.5)


@pytest.fixture(scope="module")
def improved_model():
    return create_model("improved", separation=2.0)


@pytest.fixture(scope="module")
def evaluated_run(model):
    config = SearchConfig("tune", "ect", "flavour", SAMPLE_DATASET.fingerprint, "best", {}, {}, 0, 3, max_latency_us=40)
    return EvaluatedRun(Run(Path(model.name), "run-id", config, None, {}), model, [])


def get_points(panel, **properties):
    """Return the points of each non-empty line in `panel` that has the given `properties`."""
    return [
        line.get_xydata().tolist()
        for line in panel.lines
        if len(line.get_xydata()) and all(getattr(line, f"get_{name}")() == value for name, value in properties.items())
    ]


def get_histograms(panel):
    return [patch for patch in panel.patches if isinstance(patch, StepPatch)]


def assert_density_equals(histogram, values, flavour):
    density, edges, _ = histogram.get_data()
    np.testing.assert_allclose(density * np.diff(edges) * len(values), np.histogram(values, edges)[0])
    assert matplotlib.colors.to_hex(histogram.get_edgecolor()) == FLAVOUR_COLOURS[flavour]


def compute_expected_mistag_rates(signal, background, efficiencies):
    counts = np.array([(background >= np.quantile(signal, 1 - efficiency)).sum() for efficiency in efficiencies])
    return np.where(counts >= 10, counts / len(background), np.nan)


def test_rejection_plot_shows_inverse_mistag_rates_and_ratios(model, improved_model):
    canvas = plot_rejections([model, improved_model])
    assert [panel.get_ylabel() for panel in canvas.panels] == ["c rejection", "light rejection"]
    for background, panel, ratio_panel in zip(("c", "light"), canvas.panels, canvas.ratio_panels, strict=True):
        efficiencies = panel.lines[0].get_xdata()
        expected = [
            1 / compute_expected_mistag_rates(*map(scores.get_flavour_discriminant, ("b", background)), efficiencies)
            for scores in (model.test_scores, improved_model.test_scores)
        ]
        np.testing.assert_allclose([line.get_ydata() for line in panel.lines], expected)
        np.testing.assert_allclose([line.get_ydata() for line in ratio_panel.lines], expected / expected[0])
    assert np.isnan(expected[1][0]) and np.isfinite(expected[1][-1])


def test_rejection_plot_shows_placeholder_if_all_values_are_withheld():
    canvas = plot_rejections([create_model("perfect", separation=20)])
    assert [text.get_text() for panel in canvas.panels for text in panel.texts] == ["too few test jets"] * 2
    assert not canvas.ratio_panels


def test_mistag_plot_ranks_by_binary_odds_and_marks_working_points(model):
    canvas, scores = plot_mistag_rates([model]), model.test_scores
    for panel, backgrounds in zip(canvas.panels, ([1], [2], [1, 2]), strict=True):
        log_odds = np.log(scores.probabilities[:, 0] / scores.probabilities[:, backgrounds].sum(1))
        signal, background = log_odds[scores.flavours == 0], log_odds[np.isin(scores.flavours, backgrounds)]
        efficiencies, rates = panel.lines[0].get_data()
        np.testing.assert_allclose(rates, compute_expected_mistag_rates(signal, background, efficiencies))
        # The tight working point is withheld.
        points = [point for [point] in get_points(panel, marker="o")]
        expected = [[np.mean(signal > np.quantile(background, 1 - rate)), rate] for rate in (0.1, 0.01)]
        np.testing.assert_allclose(np.array(points, float), expected, atol=0.03)


def test_discriminant_plot_shows_test_densities_and_validation_cuts(model):
    [panel] = plot_discriminants([model]).panels
    for histogram, flavour in zip(get_histograms(panel), ("b", "c", "light"), strict=True):
        assert_density_equals(histogram, model.test_scores.get_flavour_discriminant(flavour), flavour)
    cuts = [points[0][0] for points in get_points(panel, linestyle=":")]
    assert cuts == [model.cuts.at_efficiency[percent] for percent in (60, 70, 77, 85)]


def test_pt_plot_shows_rates_per_bin(model):
    canvas, scores, pt = plot_rates_by_pt([model]), model.test_scores, read_column("test", "jet_pt")
    bin_indices = np.digitize(pt, np.quantile(pt, [0.25, 0.5, 0.75]))
    # Per panel: flavour index, b efficiency of the cut in percent, and exponent of the pass rate.
    panel_specs = [(0, 70, 1), (1, 70, -1), (0, 85, 1), (2, 85, -1)]
    for panel, (flavour, percent, exponent) in zip(canvas.panels, panel_specs, strict=True):
        is_tagged = scores.discriminant >= model.cuts.at_efficiency[percent]
        rates = np.array([is_tagged[(scores.flavours == flavour) & (bin_indices == i)].mean() for i in range(4)])
        np.testing.assert_allclose(panel.containers[0].lines[0].get_xydata()[:, 1], rates**exponent)


def test_pt_plot_shows_lower_limit_if_no_background_jet_passes():
    canvas = plot_rates_by_pt([create_model("perfect", separation=20)])
    data_line, arrows, _ = canvas.panels[1].containers[0].lines
    # The lower 68% Wilson bound of the rejection is the bin's background jet count plus 1.
    assert (data_line.get_xydata()[:, 1] - 1).sum() == pytest.approx(SAMPLE_DATASET.get_flavour_counts("test")["c"])
    assert len(arrows[0].get_xdata()) == 4


def test_training_plot_shows_history_and_best_epoch(model):
    panels = {panel.get_ylabel(): panel for panel in plot_training_curves([model]).panels}
    assert get_points(panels["AUC"], marker=".") == [[[1, 0.7], [2, 0.9], [3, 0.8]]]
    assert get_points(panels["AUC"], marker="o") == [[[2, 0.9]]]
    np.testing.assert_allclose(get_points(panels["Loss"], marker="x"), [[[1, 1.3], [2, 1.1], [3, 1.2]]])
    np.testing.assert_allclose(get_points(panels["Loss"], marker="o"), [[[2, 0.1]]])


def test_search_plot_shows_history_and_pareto_front(evaluated_run):
    trials = [
        create_trial(0, [0.6, 0.7], latency_us=10),
        create_trial(1, [0.65], state="pruned", latency_us=20),
        create_trial(2, [0.99], state="failed"),
        create_trial(3, [0.9, 0.8], latency_us=30),
    ]
    evaluated_run = replace(evaluated_run, winner=replace(evaluated_run.winner, trial=trials[3]))
    history_panel, curve_panel, pareto_panel = plot_search(evaluated_run, trials).panels
    assert get_points(history_panel, marker="o") == [[[0, 0.7], [3, 0.9]], [[1, 0.65]]]
    [[[failed_id, failed_value]]] = get_points(history_panel, marker="x")
    assert failed_id == 2 and failed_value != 0.99
    assert get_points(history_panel, drawstyle="steps-post") == [[[0, 0.7], [1, 0.7], [2, 0.7], [3, 0.9]]]
    assert get_points(curve_panel) == [[[1, 0.6], [2, 0.7]], [[1, 0.65]], [[1, 0.99]], [[1, 0.9], [2, 0.8]]]
    assert get_points(pareto_panel, drawstyle="steps-post") == [[[10, 0.7], [30, 0.9]]]
    assert get_points(history_panel, marker="*") == [[[3, 0.9]]]
    assert get_points(pareto_panel, marker="*") == [[[30, 0.9]]]
    assert get_points(pareto_panel, linestyle=":") == [[[40, 0], [40, 1]]]


def test_importance_plot_lists_informative_parameter_first(evaluated_run):
    trials = [create_trial(index, [index / 20], params={"k": index % 3, "width": index}) for index in range(20)]
    [panel] = plot_importance(evaluated_run, trials).panels
    assert [text.get_text() for text in panel.texts] == ["width", "k"]
    width_bar, k_bar = panel.patches
    assert width_bar.get_y() > k_bar.get_y()
    assert width_bar.get_width() > 1 > 10 * abs(k_bar.get_width())


@pytest.mark.slow
def test_input_plot_shows_densities_per_split_and_flavour():
    jet_canvas, track_canvas = plot_inputs(SAMPLE_DATASET)
    histograms = iter(get_histograms(jet_canvas.panels[0]))
    for split in ("train", "valid"):
        pt, flavours = read_column(split, "jet_pt"), read_column(split, LABEL)
        for index, flavour in enumerate(("b", "c", "light")):
            assert_density_equals(next(histograms), pt[flavours == index], flavour)
    jets = SAMPLE_DATASET.read_sample("train", 50_000)
    b_tracks = jets.take(np.flatnonzero(jets.jet[LABEL] == 0)).track
    [panel] = [panel for panel in track_canvas.panels if panel.get_xlabel() == "Track $d_0$ / σ($d_0$)"]
    assert_density_equals(get_histograms(panel)[0], b_tracks["track_d0"] / b_tracks["track_d0_error"], "b")


def test_legend_labels_are_not_interpreted():
    label = "_<b>$\\oops{$ & co"
    with use_report_style():
        [text] = Canvas(1, {label: {}}).figure.legends[0].get_texts()
    assert (text.get_text(), text.get_parse_math()) == (label, False)


def test_report_style_restores_rc_params_after_error():
    with matplotlib.rc_context({"font.size": 23}):
        with pytest.raises(RuntimeError), use_report_style():
            assert matplotlib.rcParams["font.size"] == 11
            raise RuntimeError
        assert matplotlib.rcParams["font.size"] == 23
