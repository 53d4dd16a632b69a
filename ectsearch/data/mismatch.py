"""Detects inputs that differ so much from a model's training inputs that its scores would be meaningless."""

import logging
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from ectsearch.data.distributions import (
    LENGTH_COLUMNS,
    MAX_QUARTILE_RATIOS,
    get_column_values,
    get_displaced_d0,
    is_present,
    iter_collection_quartiles,
    select_collection,
    split_windows,
)
from ectsearch.data.jets import Jets
from ectsearch.data.schema import PAPER_SCHEMA, Column, Schema
from ectsearch.data.training_inputs import TrainingInputs
from ectsearch.errors import UserError

MAX_EXCESS_INVALID_FRACTION = 0.1
MIN_SIGN_ASYMMETRY = 0.05
# A custom feature may depend strongly on the class, and a file may have only one. So unusual values are a mismatch
# only if their fraction exceeds this constant plus this multiple of their fraction in training.
MAX_UNUSUAL_FRACTION = 0.5
MAX_UNUSUAL_RATIO = 5.0

type Mismatch = tuple[str, str]  # a column's name, and a description of how it differs

logger = logging.getLogger(__name__)


class MismatchReporter:
    """Raises an error for a mismatch, or logs one warning per column.

    Args:
        allow_mismatch: Whether to warn instead of raising.
        hint: The last sentence of the error, which gives the fix.
        prefix: The start of the error, if the caller adds no context to it.
    """

    def __init__(self, allow_mismatch: bool, hint: str, prefix: str = "") -> None:
        self._allow_mismatch, self._hint, self._prefix = allow_mismatch, hint, prefix
        self._reported_columns: set[str] = set()

    def report_mismatches(self, mismatches: Iterable[Mismatch], path: Path) -> None:
        """Raise `UserError` for the first of the `mismatches` found in `path`, or warn if they are allowed."""
        for column, description in mismatches:
            if not self._allow_mismatch:
                raise UserError(f"{self._prefix}{description}. {self._hint}")
            if column not in self._reported_columns:
                self._reported_columns.add(column)
                logger.warning("%s: %s.", path, description)


def find_distribution_mismatches(
    jets: Jets, inputs: TrainingInputs, columns: Collection[str], schema: Schema = PAPER_SCHEMA
) -> Iterator[Mismatch]:
    """Yield those of `columns` whose units, sign or encoding seem to differ from the training `inputs`.

    Args:
        jets: The new jets, with the collection indices of `schema`. A NaN `jet_pt` marks an invalid jet.
        inputs: The description of the model's training inputs.
        columns: The stored columns to compare.
        schema: The model's schema.
    """
    for window in split_windows(jets):
        for name, column, quartile in iter_collection_quartiles(window, schema):
            if column not in columns or (expected := inputs.quartiles.get(name)) is None:
                continue
            max_ratio = MAX_QUARTILE_RATIOS[column]
            if not quartile.low / max_ratio <= expected <= quartile.high * max_ratio:
                unit = "mm" if column in LENGTH_COLUMNS else "GeV"
                description = (
                    f"the lower quartile of |{name}| is {quartile.value:.2g} {unit}, but was {expected:.2g} {unit} in "
                    "training, which suggests other units"
                )
                yield name, description
    is_valid = np.isfinite(jets.jet["jet_pt"])
    for feature in schema.get_columns("feature"):
        if feature.key in columns and (statistics := inputs.feature_statistics.get(feature.key)):
            values = get_column_values(jets, schema, feature)
            values = values[is_valid] if feature.is_per_jet else values
            yield from _find_feature_mismatches(feature, values, statistics, int(is_valid.sum()))
    yield from _find_sign_mismatch(select_collection(jets, schema, schema.collections[0].name), inputs)


def _find_feature_mismatches(
    column: Column, values: np.ndarray, statistics: Mapping[str, float], jet_count: int
) -> Iterator[Mismatch]:
    if not len(values):
        return
    name, is_missing = column.qualified_name, ~is_present(column, values)
    checks = [
        (is_missing, statistics["missing_fraction"], "outside its categories" if column.categories else "missing"),
        (values == 0, statistics["zero_fraction"], "0"),
    ]
    if "low" in statistics:
        low, high, magnitudes = statistics["low"], statistics["high"], np.abs(values)
        is_outlier = ~is_missing & (values != 0) & ((magnitudes < low) | (magnitudes > high))
        checks.append((is_outlier, 0.0, f"outside the expected magnitudes, {low:.2g} to {high:.2g}"))
    # A jet's items are correlated, so the number of jets bounds the effective sample size.
    margin = 1 / math.sqrt(min(len(values), jet_count))
    for is_unusual, expected_fraction, condition in checks:
        if (fraction := is_unusual.mean()) > MAX_UNUSUAL_FRACTION + MAX_UNUSUAL_RATIO * expected_fraction + margin:
            description = (
                f"{fraction:.0%} of the values of the feature {name} are {condition}, but {expected_fraction:.0%} "
                "were in training"
            )
            yield name, description


def _find_sign_mismatch(jets: Jets, inputs: TrainingInputs) -> Iterator[Mismatch]:
    _, is_downstream = get_displaced_d0(jets)
    if len(is_downstream) and abs(expected_asymmetry := inputs.downstream_fraction - 0.5) > MIN_SIGN_ASYMMETRY:
        reversed_asymmetry = (0.5 - is_downstream.mean()) * math.copysign(1, expected_asymmetry)
        if reversed_asymmetry > MIN_SIGN_ASYMMETRY + 2 / math.sqrt(len(is_downstream)):  # four standard deviations
            description = (
                f"{is_downstream.mean():.0%} of the displaced tracks cross their jet downstream, but "
                f"{inputs.downstream_fraction:.0%} did in training, which suggests the opposite sign of track_d0"
            )
            yield "track_d0", description


def find_invalid_columns(
    invalid_counts: Mapping[str, int], kept_track_count: int, inputs: TrainingInputs | None
) -> Iterator[Mismatch]:
    """Yield the columns whose invalid values remove a far larger fraction of tracks than in training.

    Args:
        invalid_counts: The number of tracks dropped for an invalid value, by column.
        kept_track_count: The number of remaining tracks.
        inputs: The training inputs, or None if the checkpoint does not store them.
    """
    for name, invalid_count in invalid_counts.items():
        expected_fraction = inputs.invalid_fractions.get(name, 0.0) if inputs else 0.0
        total_count = invalid_count + kept_track_count
        # The square root tolerates a few invalid tracks in a small file.
        max_count = (expected_fraction + MAX_EXCESS_INVALID_FRACTION) * total_count + math.sqrt(total_count)
        if invalid_count > max_count or (not kept_track_count and invalid_count > 1):
            description = (
                f"{name} is NaN, infinite or out of range in {invalid_count:,} of {total_count:,} tracks, which are "
                f"dropped ({expected_fraction:.0%} were in training)"
            )
            yield name, description


def find_substituted_columns(
    constants: Mapping[str, float], inputs: TrainingInputs, columns: Collection[str]
) -> Iterator[Mismatch]:
    """Yield those of `columns` that a layout sets to `constants`, although the training `inputs` were measured."""
    for name, value in constants.items():
        # Flavour is invariant under a rotation about the beam axis.
        if name in columns and name not in ("jet_phi", *inputs.constant_columns):
            yield name, f"the layout sets {name} to {value:g}, but the model was trained on measured values"
