"""Conversion between measurements and the flat metric dictionaries of trials, `winner.json` and MLflow.

An estimate has the keys `NAME` and `NAME_error`. A withheld rejection has the keys `NAME_mistagged_jets` and
`NAME_background_jets`.
"""

import math
from collections.abc import Mapping
from typing import Any

from ectsearch.evaluation.estimates import Estimate, Measurement, TooFewJets

_ERROR_SUFFIX, _MISTAGGED_SUFFIX, _BACKGROUND_SUFFIX = "_error", "_mistagged_jets", "_background_jets"


def flatten_measurements(measurements: Mapping[str, Measurement]) -> dict[str, float]:
    """Convert `measurements` to flat metrics, with two keys per measurement."""
    metrics: dict[str, float] = {}
    for name, measurement in measurements.items():
        if isinstance(measurement, Estimate):
            metrics[name] = measurement.value
            metrics[name + _ERROR_SUFFIX] = measurement.error
        else:
            metrics[name + _MISTAGGED_SUFFIX] = measurement.passing_count
            metrics[name + _BACKGROUND_SUFFIX] = measurement.total_count
    return metrics


def read_measurements(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Convert flat `metrics` back to measurements. A metric without an error remains a number."""
    measurements: dict[str, Any] = {}
    for key, value in metrics.items():
        name = key.removesuffix(_MISTAGGED_SUFFIX)
        if name + _MISTAGGED_SUFFIX in metrics:
            mistag_count, background_count = metrics[name + _MISTAGGED_SUFFIX], metrics[name + _BACKGROUND_SUFFIX]
            measurements[name] = TooFewJets(int(mistag_count), int(background_count))
        elif name + _ERROR_SUFFIX in metrics:
            measurements[name] = Estimate(value, metrics[name + _ERROR_SUFFIX])
        elif not name.endswith((_ERROR_SUFFIX, _BACKGROUND_SUFFIX)):
            measurements[name] = value
    return measurements


def get_ranking_value(metrics: Mapping[str, float], name: str) -> float:
    """Return the value of `name` in `metrics` for ranking trials, even if it is withheld.

    A withheld rejection is computed from its jet counts. With no mistagged jet, it equals the background jet count.
    """
    if name + _MISTAGGED_SUFFIX in metrics:
        return metrics[name + _BACKGROUND_SUFFIX] / max(metrics[name + _MISTAGGED_SUFFIX], 1)
    return metrics[name]


def drop_withheld(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return `metrics` without the values of withheld rejections. Their jet counts remain."""
    return {name: value for name, value in metrics.items() if name + _MISTAGGED_SUFFIX not in metrics}


def mask_withheld(metrics: Mapping[str, Any], placeholder: float | None = math.nan) -> dict[str, Any]:
    """Return `metrics` with the value and the error of each withheld rejection set to `placeholder`.

    Use NaN for MLflow, which cannot store null, and None for JSON.
    """
    names = [key.removesuffix(_MISTAGGED_SUFFIX) for key in metrics if key.endswith(_MISTAGGED_SUFFIX)]
    return {**metrics, **{name + suffix: placeholder for name in names for suffix in ("", _ERROR_SUFFIX)}}
