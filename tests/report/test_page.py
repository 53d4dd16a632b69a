"""End-to-end tests of the HTML report. `test_plots.py` checks the plotted data."""

import base64
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from typer.testing import CliRunner

from ectsearch.cli import app
from ectsearch.errors import UserError
from ectsearch.evaluation.working_points import compute_cuts
from ectsearch.report.differences import build_difference_table
from ectsearch.report.evaluated_models import evaluate_runs
from ectsearch.report.page import write_report
from ectsearch.runs.evaluate import UNFINISHED_WARNING, compute_fp32_scores, evaluate_run
from ectsearch.runs.run import TRUTH_WARNING, Run
from ectsearch.runs.trials import Trial
from tests.helpers.runs import create_small_run

pytestmark = pytest.mark.slow

# Contains characters that are special in HTML, in mathtext and in matplotlib legends.
SPECIAL_CHARACTER_NAME = "_<b>$\\oops{$ & co"

# Runs in a new interpreter, so that it also detects changes made at import time and a premature backend selection.
MATPLOTLIB_STATE_SCRIPT = """
import sys
import matplotlib

matplotlib.rcParams.update({"font.size": 23, "lines.linewidth": 7})
expected_rc_params = matplotlib.rcParams.copy()
assert matplotlib.get_backend(auto_select=False) is None

from ectsearch import api

api.report(sys.argv[1], sys.argv[2])
assert matplotlib.get_backend(auto_select=False) is None
keys = expected_rc_params.keys() - {"backend"}  # Reading this key would select a backend.
changed_keys = [key for key in keys if matplotlib.rcParams[key] != expected_rc_params[key]]
assert not changed_keys, changed_keys

import matplotlib.pyplot

assert not matplotlib.pyplot.get_fignums()
"""


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.rows, self.headings, self.text = set(), [], [], [], ""
        self.image_titles = []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]
        if tag == "tr":
            self.rows.append([])
        if tag == "img":
            self.image_titles.append(dict(attributes)["alt"])

    def handle_data(self, data):
        self.text += data
        if data.strip() and self.lasttag == "td":
            self.rows[-1].append(data)
        if data.strip() and self.lasttag == "h3":
            self.headings.append(data)

    def get_embedded_files(self, media_type):
        prefix = f"data:{media_type};base64,"
        return {base64.b64decode(link.removeprefix(prefix)) for link in self.links if link.startswith(prefix)}


def get_display_name(run):
    return f"{run.path.parent.name}/{run.path.name}"


@pytest.fixture(scope="module")
def extended_search_run(search_run, tmp_path_factory):
    """A copy of `search_run` with additional synthetic trials in every state. `width` determines their AUC."""
    run = Run.open(shutil.copytree(search_run.path, tmp_path_factory.mktemp("extended") / SPECIAL_CHARACTER_NAME))
    rng, template = np.random.default_rng(0), run.read_trials()[0]
    for trial_id in range(2, 20):
        width = int(rng.choice([8, 16, 32]))
        history = [template.history[0] | {"auc": 0.5 + width / 1000 + rng.normal(0, 0.001)}]
        params = {"lr": rng.uniform(), "width": width}
        run.write_trial(replace(template, id=trial_id, params=params, history=history, state="pruned"))
    run.write_trial(Trial(20, {}, 0, "auc", state="failed", reason="Out of <memory>"))
    run.write_trial(Trial(21, {}, 0, "auc", state="pruned", reason="too slow", cost={"latency_us": 900.0}))
    run.write_trial(Trial(22, {}, 0, "auc"))
    return run


@pytest.fixture(scope="module")
def comparison_page(search_run, unfinished_truth_run, extended_search_run, tmp_path_factory):
    runs = [search_run, unfinished_truth_run, extended_search_run, search_run]
    return ParsedPage(write_report(runs, tmp_path_factory.mktemp("page") / "report.html"))


@pytest.fixture(scope="module")
def run_without_track_errors(data_without_track_errors, tmp_path_factory):
    path = tmp_path_factory.mktemp("without_track_errors") / "run"
    return create_small_run(path, task="b-vs-light", data=data_without_track_errors, step_count=0)


def test_page_is_self_contained_and_embeds_each_figure_as_png_and_pdf(comparison_page):
    assert all(link.startswith(("data:", "#")) for link in comparison_page.links)
    assert comparison_page.image_titles == [
        "Rejection vs. b efficiency",
        "Mistag rate vs. b efficiency",
        "Efficiency and rejection vs. jet pT",
        "Discriminant",
        "Training curves",
        "Search history and Pareto front",
        "Search history and Pareto front",
        "Parameter importance",
        "Jet inputs",
        "Track inputs",
    ]
    pngs, pdfs = map(comparison_page.get_embedded_files, ("image/png", "application/pdf"))
    assert len(pngs) == len(pdfs) == len(comparison_page.image_titles)
    assert all(png.startswith(b"\x89PNG") for png in pngs) and all(pdf.startswith(b"%PDF") for pdf in pdfs)


def test_summary_table_matches_evaluate(comparison_page, search_run):
    quality = evaluate_run(search_run, latency=False).quality
    row = next(row for row in comparison_page.rows if row[:1] == [get_display_name(search_run)])
    assert row[2:6] == [str(estimate) for estimate in quality.basic_metrics.values()]


def test_duplicate_runs_are_merged_and_run_names_are_unique(comparison_page):
    names = [row[0] for row in comparison_page.rows if row[1:2] in (["ect, flavour"], ["ect, b-vs-c"])]
    assert len(set(names)) == len(names) == 3


def test_user_strings_are_escaped(comparison_page):
    assert SPECIAL_CHARACTER_NAME in comparison_page.text and "failed: Out of <memory>" in comparison_page.text
    assert not comparison_page.tags & {"b", "memory", "script"}


def test_warning_tags_appear_in_every_row_of_model(comparison_page, unfinished_truth_run):
    assert TRUTH_WARNING in comparison_page.text and UNFINISHED_WARNING in comparison_page.text
    name = get_display_name(unfinished_truth_run)
    cells = {cell for row in comparison_page.rows for cell in row if cell.startswith(name)}
    assert cells == {f"{name} [truth vertices] [unfinished]"}


def test_importance_requires_minimum_trial_count(comparison_page):
    assert comparison_page.text.count("Not estimated: 2 trials have a result; 12 are required.") == 1
    assert comparison_page.text.count("predicts the ranks of 20 trials") == 1


def test_winner_is_compared_with_other_finalist(comparison_page):
    name = SPECIAL_CHARACTER_NAME
    assert comparison_page.headings.count("Finalists") == 2
    rows = [row for row in comparison_page.rows if row[:1] == [name] and row[1].startswith(f"{name}: ")]
    assert [row[2] for row in rows] == ["AUC, b vs. c+light", "c rejection at 70%", "light rejection at 85%"]


def test_identical_models_have_zero_difference(comparison_page, search_run):
    rows = [row for row in comparison_page.rows if row[:2] == [get_display_name(search_run), SPECIAL_CHARACTER_NAME]]
    assert [(float(row[3]), row[5]) for row in rows] == [(0, "Not significant")] * 3


def test_cuts_are_computed_on_validation_split(comparison_page, search_run):
    cuts = compute_cuts(compute_fp32_scores(search_run.load_checkpoint(), search_run.open_dataset(), "valid"))
    expected_cells = [SPECIAL_CHARACTER_NAME, "70% b", f"{cuts.at_efficiency[70]:.4f}"]
    assert expected_cells in [row[:3] for row in comparison_page.rows]


def test_models_are_compared_only_on_common_jets(search_run, unfinished_truth_run, run_without_track_errors, tmp_path):
    light_run = create_small_run(tmp_path / "light", task="b-vs-light", step_count=0)
    evaluated_runs = evaluate_runs([search_run, unfinished_truth_run, light_run, run_without_track_errors], None)
    flavour_model, charm_model, light_model, other_data_model = (run.winner for run in evaluated_runs)
    rows = build_difference_table("", [(flavour_model, charm_model)]).rows
    assert [row[2] for row in rows] == ["AUC, b vs. c", "c rejection at 70%"]
    expected = flavour_model.evaluation.binary_tasks["b-vs-c"].auc.value - charm_model.evaluation.quality.auc.value
    assert float(rows[0][3]) == pytest.approx(expected, abs=1e-3)
    rows = build_difference_table("", [(charm_model, light_model), (light_model, other_data_model)]).rows
    assert [row[-1] for row in rows] == ["Not compared: different test jets"] * 2


def test_command_reports_binary_training_without_track_errors(run_without_track_errors, tmp_path):
    output_path = tmp_path / "report.html"
    output_path.write_text("previous report")
    arguments = ["report", str(run_without_track_errors.path), "--out", str(output_path)]
    with pytest.raises(UserError, match="--overwrite"):
        CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert output_path.read_text() == "previous report"
    result = CliRunner().invoke(app, [*arguments, "--overwrite"], catch_exceptions=False)
    assert result.stdout == f"{output_path}\n"
    page = ParsedPage(output_path)
    assert "no track errors" in page.text
    assert "Training curves" in page.headings and "Trials" not in page.headings
    assert list(tmp_path.iterdir()) == [output_path]


def test_report_preserves_matplotlib_state(run_without_track_errors, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    arguments = [run_without_track_errors.path, tmp_path / "report.html"]
    subprocess.run([sys.executable, "-c", MATPLOTLIB_STATE_SCRIPT, *arguments], check=True)


def test_invalid_arguments_raise_and_write_no_file(search_run, tmp_path):
    with pytest.raises(UserError, match="not an HTML file"):
        write_report([search_run], tmp_path / "report.pdf")
    with pytest.raises(UserError, match="at least one run"):
        write_report([], tmp_path / "report.html")
    with pytest.raises(UserError, match="no finished model"):
        write_report([search_run, replace(search_run, path=tmp_path / "empty")], tmp_path / "report.html")
    assert not list(tmp_path.iterdir())
