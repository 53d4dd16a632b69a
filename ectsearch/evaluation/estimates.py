"""Measurements with statistical errors. `ectsearch trials` imports this module, so it must not import numpy."""

import math
from dataclasses import dataclass

# With fewer passing jets, the error of a rate is above 30% and asymmetric, so value ± error does not describe it.
MIN_PASSING_JET_COUNT = 10


def get_decimal_count(error: float) -> int:
    """Return the number of decimals that shows two significant digits of `error`, or 4 if `error` is zero."""
    return max(0, 1 - math.floor(math.log10(error))) if error else 4


@dataclass(frozen=True)
class Estimate:
    """A measured `value` and its statistical `error` of one standard deviation."""

    value: float
    error: float

    def __str__(self) -> str:
        decimal_count = get_decimal_count(self.error)
        return f"{self.value:.{decimal_count}f} ± {self.error:.{decimal_count}f}"

    def scale_by(self, factor: float) -> "Estimate":
        """Return an estimate with the value and the error multiplied by `factor`."""
        return Estimate(self.value * factor, self.error * factor)


@dataclass(frozen=True)
class TooFewJets:
    """A withheld measurement: only `passing_count` of `total_count` jets pass the cut, too few for an estimate."""

    passing_count: int
    total_count: int

    def __str__(self) -> str:
        return f"too few jets ({self.passing_count} of {self.total_count:,})"


Measurement = Estimate | TooFewJets
