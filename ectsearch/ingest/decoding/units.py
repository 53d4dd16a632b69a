"""Convert file units to GeV and mm, and detect wrong units."""

from dataclasses import dataclass

import numpy as np

from ectsearch.data.distributions import (
    LENGTH_COLUMNS,
    MAX_QUARTILE_RATIOS,
    MIN_MAGNITUDE,
    Quartile,
    measure_quartiles,
    split_windows,
)
from ectsearch.data.jets import Jets
from ectsearch.data.schema import COLLECTION_INDEX, KEY_SEPARATOR
from ectsearch.errors import UserError
from ectsearch.ingest.layout.spec import Layout, Units

UNIT_EXPONENTS = {"MeV": -3, "GeV": 0, "TeV": 3, "um": -3, "mm": 0, "cm": 1, "m": 3}
MOMENTUM_COLUMNS = ("jet_pt", "jet_mass", "track_pt")
LENGTH_SUFFIXES = ("_d0", "_z0", "_error", "_flight")
ANGLE_COLUMNS = ("jet_phi", "track_phi")
# Each range contains the median of any collider sample, and excludes a typical median multiplied or divided by 1,000.
PLAUSIBLE_MEDIANS = {
    "jet_pt": (2.0, 7000.0),
    "jet_mass": (0.02, 1000.0),
    "track_pt": (0.05, 200.0),
    "track_d0": (5e-4, 5.0),
    "track_z0": (5e-4, 15.0),
    "track_d0_error": (5e-4, 5.0),
    "track_z0_error": (5e-4, 5.0),
}
# A smaller sample may legitimately contain only massless jets, or only highly displaced or high-pT tracks.
MIN_VALUE_COUNT = 50
# Above the LHC's collision energy. This detects jets in MeV even if they are too few to shift the median.
MAX_JET_PT_GEV = 14_000.0
MAX_OUTLIER_FRACTION = 0.01
ROUNDING_TOLERANCE = 1e-7


def convert_to_schema_units(name: str, values: np.ndarray, units: Units) -> np.ndarray:
    """Convert `values` of the quantity `name` from `units` to GeV or mm, or wrap them to [-π, π] if they are angles."""
    if KEY_SEPARATOR in name:  # a custom column is stored raw
        return values
    if name in ANGLE_COLUMNS:
        return _wrap_angles(values.astype(np.float32, copy=False))
    if name not in MOMENTUM_COLUMNS and not name.endswith(LENGTH_SUFFIXES):
        return values
    values = values.astype(np.float32, copy=False)
    exponent = UNIT_EXPONENTS[units.momentum if name in MOMENTUM_COLUMNS else units.length]
    if exponent == 0:
        return values
    # Divide by 1000 instead of multiplying by 0.001, which has no exact binary representation.
    return values * 10**exponent if exponent > 0 else values / 10**-exponent


def _wrap_angles(phi: np.ndarray) -> np.ndarray:
    indices = np.flatnonzero(np.abs(phi) > np.float32(np.pi))
    if len(indices):
        phi = phi.copy()
        phi[indices] = (phi[indices].astype(np.float64) + np.pi) % (2 * np.pi) - np.pi
    return phi


def _select_checked_tracks(jets: Jets, layout: Layout) -> Jets:
    """Return `jets` with only the measured items of `tracks`, to which the plausible ranges apply."""
    if layout.tracks and not layout.tracks.keep_neutral and COLLECTION_INDEX not in jets.track:
        return jets
    jets = jets.select_columns([*PLAUSIBLE_MEDIANS, COLLECTION_INDEX])
    is_checked = (jets.track["track_d0"] != 0) | (jets.track["track_z0"] != 0)  # both are 0 if they are fill values
    if layout.tracks is None:
        is_checked[:] = False
    elif COLLECTION_INDEX in jets.track:
        is_checked &= jets.track[COLLECTION_INDEX] == 0
    return jets.filter_tracks(is_checked)


def check_units(jets: Jets, layout: Layout, *, is_file_start: bool) -> None:
    """Check that momenta and lengths have plausible magnitudes in each window of consecutive jets.

    Args:
        jets: Cleaned jets, in GeV and mm.
        layout: The layout that `jets` were read with. Its `units.unchecked` columns are skipped.
        is_file_start: Whether to check `jet_pt` even in a window with fewer than `MIN_VALUE_COUNT` values.

    Raises:
        UserError: If the magnitudes of a column are implausible for collider data.
    """
    for window in split_windows(_select_checked_tracks(jets, layout)):
        is_valid = np.isfinite(window.jet["jet_pt"])
        columns = window.track | {name: window.jet[name][is_valid] for name in ("jet_pt", "jet_mass")}
        for name in PLAUSIBLE_MEDIANS:
            min_count = 1 if is_file_start and name == "jet_pt" else MIN_VALUE_COUNT
            if name in layout.units.unchecked or len(columns.get(name, ())) < min_count:
                continue
            if description := _describe_implausible_values(name, np.sort(np.abs(columns[name]))):
                dimension = "momentum" if name in MOMENTUM_COLUMNS else "length"
                raise UserError(
                    f"implausible values with units.{dimension}={getattr(layout.units, dimension)}: {description}. "
                    f"Set `units: {{{dimension}: ...}}` to the file's unit in a --layout YAML (`extends:` inherits a "
                    f"built-in layout), or set `units: {{unchecked: [{name}]}}` if the values are correct. The unit "
                    "must be the same throughout a file."
                )


def _describe_implausible_values(name: str, sorted_magnitudes: np.ndarray) -> str | None:
    value_count = len(sorted_magnitudes)
    if sorted_magnitudes[value_count // 5] < ROUNDING_TOLERANCE:
        return None  # unsmeared prompt tracks and massless jets are 0 in any unit
    low, high = PLAUSIBLE_MEDIANS[name]
    median = sorted_magnitudes[value_count // 2]
    if not low <= median <= high:
        unit = "GeV" if name in MOMENTUM_COLUMNS else "mm"
        return f"the median magnitude of {name} is {median:.3g} {unit}, expected {low:g} to {high:g} {unit}"
    if name == "jet_pt":
        outlier_count = np.sum(sorted_magnitudes > MAX_JET_PT_GEV)
        if outlier_count > max(1, MAX_OUTLIER_FRACTION * value_count):
            return f"jet_pt is above {MAX_JET_PT_GEV:,.0f} GeV in {outlier_count} of {value_count} consecutive jets"
    return None


@dataclass(frozen=True)
class _Observation:
    quartile: Quartile
    file_name: str


class LengthConsistencyCheck:
    """Detects a mixture of cm and mm in one data set. `check_units` accepts either unit."""

    def __init__(self) -> None:
        self._extremes: dict[str, tuple[_Observation, _Observation]] = {}

    def add_jets(self, jets: Jets, layout: Layout, file_name: str) -> None:
        """Raise `UserError` if `jets`, read from `file_name` with `layout`, differ in scale from those added so far."""
        for window in split_windows(_select_checked_tracks(jets, layout)):
            for name, quartile in measure_quartiles(window).items():
                if name in LENGTH_COLUMNS and name not in layout.units.unchecked and quartile.value > MIN_MAGNITUDE:
                    self._check_observation(name, _Observation(quartile, file_name))

    def _check_observation(self, name: str, new_observation: _Observation) -> None:
        observations = [*self._extremes.get(name, ()), new_observation]
        smallest = min(observations, key=lambda observation: observation.quartile.high)
        largest = max(observations, key=lambda observation: observation.quartile.low)
        self._extremes[name] = smallest, largest
        if largest.quartile.low > MAX_QUARTILE_RATIOS[name] * smallest.quartile.high:
            raise UserError(
                f"inconsistent length units: the lower quartile of |{name}| is {smallest.quartile.value:.2g} mm for "
                f"jets in {smallest.file_name}, but {largest.quartile.value:.2g} mm for jets in {largest.file_name}. "
                f"Convert them to the same unit, or set `units: {{unchecked: [{name}]}}` in a --layout YAML if the "
                "values are correct."
            )
