"""Tests of the discriminant, the objectives and the binary tasks for any classes."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import roc_auc_score

from ectsearch.data.schema import Schema
from ectsearch.data.tasks import get_task
from ectsearch.errors import UserError
from ectsearch.evaluation.binary_tasks import get_binary_task, project_to_binary_task
from ectsearch.evaluation.metrics import Scores, compute_basic_metrics, format_discriminant, get_background_fractions
from ectsearch.evaluation.objective import compute_validation_metrics, list_rejection_metrics, resolve_objective
from ectsearch.evaluation.roc import list_backgrounds
from tests.helpers.rich import RICH_SCHEMA

HIGGS_SCHEMA = Schema(classes=("hbb", "charm", "top", "w", "qcd"))


def sample_scores(task):
    rng = np.random.default_rng(0)
    flavours = rng.choice(task.flavours, 2000)
    logits = rng.normal(size=(2000, len(task.classes))) + np.eye(len(task.classes))[task.get_targets(flavours)]
    return Scores(task, softmax(logits, 1), flavours)


def create_dataset_stub(schema, jet_count):
    return SimpleNamespace(get_flavour_counts=lambda _: dict.fromkeys(schema.classes, jet_count))


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        (("b", "c", "light"), {"c": 0.2, "light": 0.8}),
        (("b", "light", "tau", "c", "s"), {"light": 0.78, "tau": 0.01, "c": 0.2, "s": 0.01}),
        (("b", "light"), {"light": 1}),
        (("b", "c", "gluon"), {"c": 0.5, "gluon": 0.5}),
        (("c", "b", "light"), {"b": 0.5, "light": 0.5}),
    ],
)
def test_background_fractions_depend_on_signal_and_classes(classes, expected):
    fractions = get_background_fractions(classes)
    assert list(fractions) == list(expected) and fractions == pytest.approx(expected)


def test_discriminant_equals_its_formula():
    scores = sample_scores(get_task("flavour", RICH_SCHEMA))
    p_b, p_c, p_light, p_tau = scores.probabilities.T
    np.testing.assert_allclose(scores.discriminant, np.log(p_b / (0.2 * p_c + 0.79 * p_light + 0.01 * p_tau)))
    assert format_discriminant(scores.task.classes) == "ln(p_b / (0.2 p_c + 0.79 p_light + 0.01 p_tau))"


@pytest.mark.parametrize(
    ("task_name", "expected"),
    [
        ("flavour", ["c_rejection_70", "light_rejection_85", "tau_rejection_70"]),
        ("c-vs-all", ["b_rejection_70", "light_rejection_70", "tau_rejection_70"]),
        ("tau-vs-light", ["light_rejection_70"]),
        ("true_pt", []),
    ],
)
def test_each_background_has_one_standard_rejection(task_name, expected):
    assert [metric.name for metric in list_rejection_metrics(get_task(task_name, RICH_SCHEMA))] == expected


def test_signal_is_first_class_of_task():
    scores = sample_scores(get_task("tau-vs-all", RICH_SCHEMA))
    signal, background = (scores.probabilities[scores.flavours == code, 0] for code in (3, 0))
    expected = 1 / np.mean(background >= np.quantile(signal, 0.4))
    assert compute_validation_metrics(scores, "b_rejection_60")["b_rejection_60"] == pytest.approx(expected)
    assert list_backgrounds(scores) == ["b", "c", "light", "b+c+light"]


def test_multi_class_task_has_one_binary_task_per_background():
    scores = sample_scores(get_task("flavour", HIGGS_SCHEMA))
    tasks = [get_binary_task(scores.task, background) for background in list_backgrounds(scores)]
    assert [task.name for task in tasks] == ["hbb-vs-charm", "hbb-vs-top", "hbb-vs-w", "hbb-vs-qcd", "hbb-vs-all"]
    selected = scores.select_jets(np.isin(scores.flavours, [0, 4]))
    expected = roc_auc_score(selected.flavours == 0, selected.probabilities[:, 0] / selected.probabilities[:, 4])
    assert compute_basic_metrics(project_to_binary_task(scores, tasks[3]))["auc"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("schema", "task_name", "objective", "expected"),
    [
        (RICH_SCHEMA, "flavour", None, "auc"),
        (RICH_SCHEMA, "flavour", "charm-rejection@70", "c_rejection_70"),
        (RICH_SCHEMA, "flavour", "tau-rejection@0.77", "tau_rejection_77"),
        (RICH_SCHEMA, "true_pt", None, "r2"),
        (RICH_SCHEMA, "true_pt", "r2", "r2"),
        (HIGGS_SCHEMA, "flavour", "charm-rejection@70", "charm_rejection_70"),
    ],
)
def test_objective_is_resolved_to_metric_key(schema, task_name, objective, expected):
    assert resolve_objective(objective, get_task(task_name, schema), create_dataset_stub(schema, 5000)) == expected


@pytest.mark.parametrize(
    ("task_name", "objective", "message"),
    [
        ("flavour", "gluon-rejection@70", "Unknown objective 'gluon-rejection@70'.* or tau-rejection@70"),
        ("flavour", "r2", "Unknown objective 'r2'"),
        ("true_pt", "auc", "--objective auc does not apply to the regression --task true_pt. Use r2"),
        ("c-vs-all", "c-rejection@70", "has c jets as its signal"),
        ("b-vs-c", "tau-rejection@70", "has no tau jets"),
        ("c-vs-all", "tau-rejection@70", "has 100 tau jets, too few .* about 120. .* a higher c efficiency"),
    ],
)
def test_invalid_objective_is_rejected(task_name, objective, message):
    with pytest.raises(UserError, match=message):
        resolve_objective(objective, get_task(task_name, RICH_SCHEMA), create_dataset_stub(RICH_SCHEMA, 100))
