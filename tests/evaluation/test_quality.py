"""Tests of classification metrics, binary tasks and working points."""

import numpy as np
import pytest
from scipy.special import softmax
from sklearn.metrics import confusion_matrix, roc_auc_score

from ectsearch.data.tasks import TASKS
from ectsearch.evaluation.binary_tasks import project_to_binary_task
from ectsearch.evaluation.estimates import Estimate, TooFewJets
from ectsearch.evaluation.metrics import Scores, compute_basic_metrics
from ectsearch.evaluation.objective import list_rejection_metrics
from ectsearch.evaluation.quality import measure_quality
from ectsearch.evaluation.roc import RocCurve
from ectsearch.evaluation.uncertainty import estimate_proportion
from ectsearch.evaluation.working_points import compute_cuts, measure_pass_rates


def sample_scores(seed=0, jet_count=6000):
    rng = np.random.default_rng(seed)
    flavours = rng.integers(3, size=jet_count)
    logits = rng.normal(size=(jet_count, 3)) + 1.5 * np.eye(3)[flavours]
    return Scores(TASKS["flavour"], softmax(logits, 1).astype(np.float32), flavours)


def test_quality_values_equal_search_metrics():
    scores = sample_scores()
    quality = measure_quality(scores, list_rejection_metrics(scores.task))
    assert {name: estimate.value for name, estimate in quality.basic_metrics.items()} == compute_basic_metrics(scores)
    assert quality.confusion == confusion_matrix(scores.flavours, scores.probabilities.argmax(1)).tolist()
    for metric in list_rejection_metrics(scores.task):
        assert quality.rejections[metric].value == pytest.approx(metric.compute_value(scores))


def test_metric_is_withheld_if_too_few_jets_pass():
    curve = RocCurve(np.arange(2000.0) + 1900, np.arange(2000.0))
    assert isinstance(curve.measure_efficiency(0.01), Estimate)
    assert curve.measure_efficiency(0.001) == TooFewJets(2, 2000)
    assert curve.measure_rejection(0.7) == TooFewJets(0, 2000)
    efficiencies = measure_quality(sample_scores()).to_json()["b_efficiency"]["light"]
    assert efficiencies["medium"] > efficiencies["medium_error"] > 0
    assert efficiencies["tight"] is efficiencies["tight_error"] is None


def test_tied_scores_do_not_inflate_efficiency_or_rejection():
    curve = RocCurve(np.zeros(500), np.zeros(500))
    assert curve.measure_efficiency(0.1).value == 0
    assert curve.measure_rejection(0.7).value == 1


@pytest.mark.parametrize(("task", "backgrounds"), [("b-vs-c", [1]), ("b-vs-light", [2]), ("b-vs-all", [1, 2])])
def test_binary_projection_uses_only_flavours_of_task(task, backgrounds):
    scores = sample_scores()
    is_selected = np.isin(scores.flavours, [0, *backgrounds])
    probabilities = scores.probabilities[is_selected].astype(float)
    odds = probabilities[:, 0] / probabilities[:, backgrounds].sum(1)
    expected_auc = roc_auc_score(scores.flavours[is_selected] == 0, odds)
    projected = project_to_binary_task(scores, TASKS[task])
    assert compute_basic_metrics(projected)["auc"] == pytest.approx(expected_auc, abs=1e-9)
    np.testing.assert_allclose(projected.probabilities.sum(1), 1, rtol=1e-6)


def test_binary_projection_of_zero_probabilities_is_uniform():
    scores = Scores(TASKS["flavour"], np.array([[0, 0, 1], [0, 1, 0]], np.float32), np.array([0, 1]))
    assert project_to_binary_task(scores, TASKS["b-vs-c"]).probabilities[0].tolist() == [0.5, 0.5]


def test_cuts_reproduce_target_rates_on_independent_jets():
    cuts, test_scores = compute_cuts(sample_scores(1)), sample_scores(2)
    assert measure_pass_rates(test_scores, cuts.at_efficiency[77])["b"].value == pytest.approx(0.77, abs=0.04)
    assert measure_pass_rates(test_scores, cuts.at_mistag_rate["loose"])["light"].value == pytest.approx(0.1, abs=0.03)
    assert isinstance(cuts.at_mistag_rate["tight"], TooFewJets)
    assert compute_cuts(project_to_binary_task(test_scores, TASKS["b-vs-c"])).background == "c"


def test_estimate_is_rounded_to_two_digits_of_error():
    assert str(Estimate(0.912345, 0.00456)) == "0.9123 ± 0.0046"
    assert str(Estimate(1234.5, 321.0)) == "1234 ± 321"


def test_proportion_of_one_has_nonzero_error():
    assert estimate_proportion(100, 100).error > 0
