"""The working points that are exported with a model."""

import numpy as np
import pytest

from ectsearch.data.schema import Schema
from ectsearch.data.tasks import TASKS, get_task
from ectsearch.evaluation.metrics import Scores
from ectsearch.export.working_points import compute_working_points


def compute_points_by_name(task, flavours):
    probabilities = np.random.default_rng(0).dirichlet(np.ones(len(TASKS[task].classes)), len(flavours))
    return {point.name: point for point in compute_working_points(Scores(TASKS[task], probabilities, flavours))}


def test_mistag_point_is_omitted_with_too_few_light_jets():
    points = compute_points_by_name("flavour", np.repeat([0, 1, 2], [1000, 1000, 3000]))
    assert points["loose"].efficiencies["light"] == pytest.approx(0.1)
    assert points["medium"].efficiencies["light"] == pytest.approx(0.01)
    assert "tight" not in points


def test_task_without_light_jets_has_only_efficiency_points():
    points = compute_points_by_name("b-vs-c", np.repeat([0, 1], 1000))
    assert [point.efficiencies["b"] for point in points.values()] == pytest.approx([0.6, 0.65, 0.7, 0.77, 0.85, 0.9])
    assert list(points["b70"].efficiencies) == ["b", "c"]


def test_points_use_the_signal_and_background_of_any_classes():
    task, flavours = get_task("flavour", Schema(classes=("quark", "gluon"))), np.repeat([0, 1], 1000)
    probabilities = np.random.default_rng(0).dirichlet(np.ones(2), len(flavours))
    points = {point.name: point for point in compute_working_points(Scores(task, probabilities, flavours))}
    assert points["quark70"].efficiencies["quark"] == pytest.approx(0.7)
    assert points["loose"].efficiencies["gluon"] == pytest.approx(0.1)
