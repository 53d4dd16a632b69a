"""Test whether a custom column is unchanged by the reflections in z and φ that the setting `mirror` applies."""

import numpy as np

from ectsearch.data.distributions import select_collection
from ectsearch.data.jets import Jets, get_group_indices
from ectsearch.data.schema import JET_OWNERS, Schema

# With fewer jets, a complete dependence on a sign would not reach `MIN_SIGNIFICANCE` in a bin.
MIN_JET_COUNT = 300
QUANTILE_BIN_COUNT = 8
MAX_DISCRETE_VALUE_COUNT = 32
# An asymmetry counts only above both limits. The first tolerates a detector that is not exactly symmetric.
MIN_ASYMMETRY = 0.1
MIN_SIGNIFICANCE = 4.5


class ParityTest:
    """Tests the columns of `owner`, a collection's name or `jets`, on `jets`, which have `schema`."""

    def __init__(self, jets: Jets, schema: Schema, owner: str) -> None:
        is_per_jet = owner in JET_OWNERS
        items = select_collection(jets, schema, schema.collections[0].name if is_per_jet else owner)
        item_jet_indices = get_group_indices(items.track_counts)
        jet_eta, jet_phi = jets.jet["jet_eta"], jets.jet["jet_phi"]
        odd_quantities = [
            *(items.track[name] for name in ("track_eta", "track_phi", "track_charge", "track_d0", "track_z0")),
            items.track["track_eta"] - jet_eta[item_jet_indices],
            np.sin(items.track["track_phi"] - jet_phi[item_jet_indices]),
        ]
        if is_per_jet:
            odd_quantities = [np.bincount(item_jet_indices, values, len(jets)) for values in odd_quantities]
        self._jet_indices = np.arange(len(jets)) if is_per_jet else item_jet_indices
        odd_quantities += [jet_eta[self._jet_indices], jet_phi[self._jet_indices]]
        self._signs = [np.sign(values) for values in odd_quantities if values.any()]

    def is_even(self, values: np.ndarray, is_present: np.ndarray) -> bool:
        """Return whether `values`, one per jet or item of the owner, are shown to be even where they are `is_present`.

        An odd quantity is symmetric about 0. One such as θ is not, but it depends on the sign of an odd quantity.
        """
        values, jet_indices = values[is_present], self._jet_indices[is_present]
        if not len(values) or values.min() == values.max():
            return True
        if len(np.unique(jet_indices)) < MIN_JET_COUNT or _has_symmetric_values(values, jet_indices):
            return False
        bin_indices = _assign_bins(values)
        return not any(_has_asymmetry(signs[is_present], bin_indices, jet_indices) for signs in self._signs)


def _has_symmetric_values(values: np.ndarray, jet_indices: np.ndarray) -> bool:
    """Return whether `values` are symmetric about 0, or are discrete and contain a pair such as the PDG ids ±13."""
    if values.min() >= 0:
        return False
    distinct_values, counts = np.unique(values, return_counts=True)
    if len(distinct_values) <= MAX_DISCRETE_VALUE_COUNT:
        counts_by_value = dict(zip(distinct_values.tolist(), counts.tolist(), strict=True))
        for value, count in counts_by_value.items():
            if value < 0 and count / 2 <= counts_by_value.get(-value, 0) <= count * 2:
                return True
    return not _has_asymmetry(np.sign(values), _assign_bins(np.abs(values)), jet_indices)


def _assign_bins(values: np.ndarray) -> np.ndarray:
    edges = np.unique(values)
    if len(edges) > MAX_DISCRETE_VALUE_COUNT:
        edges = np.unique(np.quantile(values, np.arange(1, QUANTILE_BIN_COUNT) / QUANTILE_BIN_COUNT))
    return np.searchsorted(edges, values)


def _has_asymmetry(signs: np.ndarray, bin_indices: np.ndarray, jet_indices: np.ndarray) -> bool:
    """Return whether the mean of `signs` differs from 0 in any bin. All arguments have the same length."""
    bin_count, jet_count = int(bin_indices.max()) + 1, int(jet_indices.max()) + 1
    # A jet's items are correlated, so the independent observations are the sums per jet.
    flat_sums = np.bincount(bin_indices * jet_count + jet_indices, signs, bin_count * jet_count)
    jet_sums = flat_sums.reshape(bin_count, jet_count)
    standard_errors = np.sqrt(np.square(jet_sums).sum(axis=1))
    non_zero_counts = np.bincount(bin_indices, np.abs(signs), bin_count)
    thresholds = np.maximum(MIN_ASYMMETRY * non_zero_counts, MIN_SIGNIFICANCE * standard_errors)
    return bool((np.abs(jet_sums.sum(axis=1)) > thresholds).any())
