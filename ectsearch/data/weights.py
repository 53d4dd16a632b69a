"""Training weights that equalise the flavours' (pT, |η|) spectra, so that a tagger cannot learn jet kinematics."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ectsearch.data.jets import Jets
from ectsearch.data.schema import FLAVOURS, JET_WEIGHT, LABEL

# log10(pT / GeV) from 0 to 4, and |η| from 0 to 5. The outermost bins include underflow and overflow.
BIN_WIDTHS = (0.025, 0.125)
BIN_COUNTS = (160, 40)
# A region is split only if its best cut has a larger chi-square than statistical fluctuations would produce.
MIN_CHI_SQUARE = 20.0
MIN_JETS_PER_REGION = 100
WEIGHT_RANGE = (0.02, 10.0)

type _Region = tuple[slice, slice]  # the bins in pT and in |η|


class Spectra:
    """Accumulates a (pT, |η|) histogram for each of `flavour_count` flavours, and a second one of any `JET_WEIGHT`."""

    def __init__(self, flavour_count: int = len(FLAVOURS)) -> None:
        self._counts = np.zeros((flavour_count, *BIN_COUNTS), np.int64)
        self._weight_sums = np.zeros(())  # takes the shape of the counts only if there are weights
        self._weight_norms = np.zeros(flavour_count)  # the L2 norm of each flavour's weights

    def add_jets(self, jets: Jets) -> None:
        """Add labelled `jets` to the histograms. Their `JET_WEIGHT`, if they have one, must not be negative."""
        shape, size = self._counts.shape, self._counts.size
        flat_indices = np.ravel_multi_index((jets.jet[LABEL], *_get_bin_indices(jets, BIN_WIDTHS)), shape, mode="clip")
        self._counts += np.bincount(flat_indices, minlength=size).reshape(shape)
        if JET_WEIGHT in jets.jet:
            weights = jets.jet[JET_WEIGHT].astype(np.float64)
            self._weight_sums = self._weight_sums + np.bincount(flat_indices, weights, size).reshape(shape)
            np.hypot.at(self._weight_norms, jets.jet[LABEL], weights)

    def to_manifest(self) -> dict[str, Any]:
        """Return the histograms, cropped to their non-empty bins, as the value of `DataSet.spectra`."""
        _, pt_bins, eta_bins = np.nonzero(self._counts)
        crop = np.s_[:, pt_bins.min() : pt_bins.max() + 1, eta_bins.min() : eta_bins.max() + 1]
        manifest: dict[str, Any] = {
            "axes": ["log10(pT / GeV)", "|eta|"],
            "bin_widths": list(BIN_WIDTHS),
            "first_bins": [int(pt_bins.min()), int(eta_bins.min())],
            "counts": self._counts[crop].tolist(),
        }
        if self._weight_norms.any():
            manifest |= {"weight_sums": self._weight_sums[crop].tolist(), "weight_norms": self._weight_norms.tolist()}
        return manifest


def get_mean_jet_weight(spectra: dict[str, Any], flavours: Sequence[int]) -> float:
    """Return the mean `JET_WEIGHT` of the jets of `flavours` in `spectra`, or 1 if none has a positive weight."""
    if "weight_sums" not in spectra:
        return 1.0
    weight_sum, jet_count = (np.array(spectra[key])[list(flavours)].sum() for key in ("weight_sums", "counts"))
    return float(weight_sum / jet_count) if weight_sum else 1.0


def compute_spectrum_weights(spectra: dict[str, Any], jets: Jets, flavours: Sequence[int]) -> np.ndarray:
    """Compute the factors that equalise the spectra of `flavours`, in which each jet counts with its `JET_WEIGHT`.

    Args:
        spectra: The training split's histograms, from `Spectra.to_manifest`.
        jets: Labelled jets.
        flavours: Indices into `Schema.classes`. Jets of other flavours get the factor 1.

    Returns:
        The factors, `[jet_count]`. Their weighted mean over each flavour's training jets is 1.
    """
    counts = _get_effective_counts(spectra)
    table = _build_weight_table(counts.tobytes(), counts.shape, tuple(sorted(set(flavours))))
    pt_bins, eta_bins = _get_bin_indices(jets, spectra["bin_widths"]) - np.array(spectra["first_bins"])[:, None]
    return table.take(np.ravel_multi_index((jets.jet[LABEL], pt_bins, eta_bins), table.shape, mode="clip"))


def _get_effective_counts(spectra: dict[str, Any]) -> np.ndarray:
    """Return each flavour's histogram, scaled so that its sum is the effective sample size (Σw)² / Σw²."""
    if "weight_sums" not in spectra:
        return np.array(spectra["counts"], np.float64)
    norms = np.array([norm or 1.0 for norm in spectra["weight_norms"]])
    scaled_sums = np.array(spectra["weight_sums"]) / norms[:, None, None]
    return scaled_sums * scaled_sums.sum(axis=(1, 2), keepdims=True)


def _get_bin_indices(jets: Jets, bin_widths: Sequence[float]) -> np.ndarray:
    coordinates = np.array([np.log10(jets.jet["jet_pt"], dtype=np.float64), np.abs(jets.jet["jet_eta"])])
    return np.floor(coordinates / np.array(bin_widths)[:, None]).astype(np.int64)


@lru_cache(maxsize=8)
def _build_weight_table(count_bytes: bytes, shape: tuple[int, ...], flavours: tuple[int, ...]) -> np.ndarray:
    all_counts = np.frombuffer(count_bytes, np.float64).reshape(shape)
    table = np.ones(shape, np.float32)
    present_flavours = [code for code in flavours if all_counts[code].any()]
    if len(present_flavours) < 2:
        return table
    counts = all_counts[present_flavours]
    totals = counts.sum(axis=(1, 2))
    regions = list(_split_region(counts, (slice(0, shape[1]), slice(0, shape[2]))))
    # [region_count, flavour_count]
    region_counts = np.array([counts[:, pt_bins, eta_bins].sum(axis=(1, 2)) for pt_bins, eta_bins in regions])
    # A pseudocount of one jet per region, divided among the flavours, keeps the weights of an empty region finite.
    fractions = (region_counts + totals / totals.sum()) / totals
    # The harmonic mean is the common spectrum with the largest effective sample size: it is low where any flavour is
    # rare.
    target_fractions = 1 / (1 / fractions).sum(axis=1, keepdims=True)
    weights = target_fractions / fractions
    for _ in range(50):  # clipping shifts the mean, and renormalising can exceed a bound again
        weights = np.clip(weights * totals / (weights * region_counts).sum(axis=0), *WEIGHT_RANGE)
    for (pt_bins, eta_bins), region_weights in zip(regions, weights, strict=True):
        table[present_flavours, pt_bins, eta_bins] = region_weights[:, None, None]
    return table


def _split_region(counts: np.ndarray, region: _Region) -> Iterator[_Region]:
    """Split `region` recursively until the flavours' spectra are statistically compatible within each subregion."""
    pt_bins, eta_bins = region
    region_counts = counts[:, pt_bins, eta_bins]
    pt_chi_squares = _compute_cut_chi_squares(region_counts.sum(axis=2))
    eta_chi_squares = _compute_cut_chi_squares(region_counts.sum(axis=1))
    if max(pt_chi_squares.max(), eta_chi_squares.max()) < MIN_CHI_SQUARE:
        yield region
    elif pt_chi_squares.max() >= eta_chi_squares.max():
        cut = pt_bins.start + int(pt_chi_squares.argmax()) + 1
        yield from _split_region(counts, (slice(pt_bins.start, cut), eta_bins))
        yield from _split_region(counts, (slice(cut, pt_bins.stop), eta_bins))
    else:
        cut = eta_bins.start + int(eta_chi_squares.argmax()) + 1
        yield from _split_region(counts, (pt_bins, slice(eta_bins.start, cut)))
        yield from _split_region(counts, (pt_bins, slice(cut, eta_bins.stop)))


def _compute_cut_chi_squares(counts: np.ndarray) -> np.ndarray:
    """Return the chi-square of flavour against side, for a cut after each bin of `counts` `[flavour, bin]`."""
    cumulative_counts = np.cumsum(counts[counts.any(axis=1)], axis=1, dtype=np.float64)
    totals, count_below = cumulative_counts[:, -1:], cumulative_counts.sum(axis=0)
    fraction_below = count_below / totals.sum()
    is_allowed = np.minimum(count_below, totals.sum() - count_below) >= MIN_JETS_PER_REGION
    deviation = ((cumulative_counts - totals * fraction_below) ** 2 / totals).sum(axis=0)
    variance = fraction_below * (1 - fraction_below)
    return np.divide(deviation, variance, out=np.zeros_like(fraction_below), where=is_allowed)
