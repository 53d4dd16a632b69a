"""Working points: discriminant cuts computed on the validation split, and their pass rates on the test split."""

from dataclasses import dataclass

import numpy as np

from ectsearch.evaluation.estimates import MIN_PASSING_JET_COUNT, Measurement, TooFewJets
from ectsearch.evaluation.metrics import Scores
from ectsearch.evaluation.objective import RejectionMetric
from ectsearch.evaluation.quality import MISTAG_RATES
from ectsearch.evaluation.roc import RocCurve, list_backgrounds
from ectsearch.evaluation.uncertainty import estimate_pass_rate, select_weights

# ATLAS defines its working points by b efficiency.
EFFICIENCY_PERCENTS = (60, 65, 70, 77, 85, 90)


@dataclass(frozen=True)
class WorkingPointCuts:
    """The discriminant cuts of one model.

    Attributes:
        at_efficiency: Cuts by signal efficiency in percent.
        at_mistag_rate: Cuts by working point name in `MISTAG_RATES`.
        background: Flavour that defines the mistag rates: `light` if it is present, otherwise the first background.
    """

    at_efficiency: dict[float, float]
    at_mistag_rate: dict[str, float | TooFewJets]
    background: str


def compute_cuts(validation_scores: Scores) -> WorkingPointCuts:
    """Compute the cuts of all working points from `validation_scores`."""
    backgrounds = list_backgrounds(validation_scores)
    background = "light" if "light" in backgrounds else backgrounds[0]
    curve = RocCurve.from_scores(validation_scores, background)
    return WorkingPointCuts(
        at_efficiency={percent: float(curve.get_cut_at_efficiency(percent / 100)) for percent in EFFICIENCY_PERCENTS},
        at_mistag_rate={
            name: curve.check_jet_count(rate) or float(curve.get_cut_at_mistag_rate(rate))
            for name, rate in MISTAG_RATES.items()
        },
        background=background,
    )


def measure_working_point_rejections(scores: Scores) -> dict[RejectionMetric, Measurement]:
    """Measure the rejection of each background flavour of `scores` at each of `EFFICIENCY_PERCENTS`."""
    rejections: dict[RejectionMetric, Measurement] = {}
    discriminant = scores.discriminant
    for background in list_backgrounds(scores):
        if background in scores.task.flavour_names:
            curve = RocCurve.from_scores(scores, background, discriminant)
            for percent in EFFICIENCY_PERCENTS:
                rejections[RejectionMetric(background, percent)] = curve.measure_rejection(percent / 100)
    return rejections


def compute_pass_rates(scores: Scores, cut: float) -> dict[str, float]:
    """Return the fraction of each flavour in `scores` that passes `cut`. No value is withheld."""
    is_passing = scores.discriminant >= cut
    masks = {flavour: scores.get_flavour_mask(flavour) for flavour in scores.list_flavours()}
    return {
        flavour: estimate_pass_rate(is_passing[mask], select_weights(scores.weights, mask)).value
        for flavour, mask in masks.items()
    }


def measure_pass_rates(scores: Scores, cut: float) -> dict[str, Measurement]:
    """Measure the fraction of each flavour in `scores` that passes `cut`. The cut is fixed, so errors are binomial."""
    is_passing = scores.discriminant >= cut
    masks = {flavour: scores.get_flavour_mask(flavour) for flavour in scores.list_flavours()}
    return {
        flavour: measure_pass_rate(is_passing[mask], select_weights(scores.weights, mask))
        for flavour, mask in masks.items()
    }


def measure_pass_rate(is_passing: np.ndarray, weights: np.ndarray | None) -> Measurement:
    """Measure the fraction of true values in `is_passing`. Withholding depends on their count, not their `weights`."""
    if (passing_count := int(is_passing.sum())) < MIN_PASSING_JET_COUNT:
        return TooFewJets(passing_count, len(is_passing))
    return estimate_pass_rate(is_passing, weights)
