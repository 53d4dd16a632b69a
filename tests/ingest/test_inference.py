"""The sentinel, transform and parity that `prepare` infers for a custom column."""

from dataclasses import replace

import numpy as np
import pytest

from ectsearch.data.jets import Jets
from ectsearch.data.schema import COLLECTION_INDEX, Column
from ectsearch.ingest.schemas.inference import infer_schema
from tests.helpers.rich import RICH_SCHEMA, load_rich_jets

EVEN = (1, 1)


def infer_column(compute_values, owner="tracks", role="feature", jet_count=3000, **fields):
    """Return the inferred column for `compute_values(columns, rng, size)` on the rich jets."""
    jets = load_rich_jets().slice(0, jet_count)
    column = Column(owner, "custom", role, **{"parity": None} | fields)
    columns = jets.jet if column.is_per_jet else jets.track
    size = len(jets) if column.is_per_jet else jets.offsets[-1]
    values = np.asarray(compute_values(columns, np.random.default_rng(0), size), np.float32)
    if column.is_per_jet:
        jets = Jets(jets.track_counts, jets.jet | {column.key: values}, jets.track)
    else:
        values = np.where(jets.track[COLLECTION_INDEX] == RICH_SCHEMA.get_collection_index(owner), values, 0)
        jets = Jets(jets.track_counts, jets.jet, jets.track | {column.key: values})
    unspecified_transforms = [] if "transform" in fields else [column.key]
    return infer_schema(replace(RICH_SCHEMA, columns=(column,)), jets, unspecified_transforms).columns[0]


DISTRIBUTIONS = {
    "normal": lambda rng, size: rng.normal(0, 2, size),
    "uniform": lambda rng, size: rng.random(size),
    "count": lambda rng, size: rng.poisson(3, size),
    "flag": lambda rng, size: rng.random(size) < 0.01,
    "charge": lambda rng, size: rng.integers(-1, 2, size),
    "charge sum": lambda rng, size: rng.binomial(20, 0.5, size) - 10,
    "saturating": lambda rng, size: np.clip(rng.normal(0, 1, size), -1, 1),
    "absolute PDG id": lambda rng, size: rng.choice([11, 13, 22, 211], size),
    "constant": lambda rng, size: np.zeros(size),
    "cauchy": lambda rng, size: rng.standard_cauchy(size),
    "log-normal": lambda rng, size: rng.lognormal(3, 2, size),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_ordinary_values_are_not_sentinels_and_only_heavy_tails_are_transformed(name):
    column = infer_column(lambda _, rng, size: DISTRIBUTIONS[name](rng, size), parity=EVEN)
    assert (column.sentinel, column.has_missing) == (None, False)
    assert column.transform == {"cauchy": "soft_log", "log-normal": "log"}.get(name, "none")


@pytest.mark.parametrize(
    ("name", "sentinel", "fraction"),
    [
        ("normal", -999, 0.001),
        ("normal", -1, 0.2),
        ("uniform", -1, 0.9),
        ("uniform", -99.9, 0.1),
        ("uniform", 3.4e38, 0.1),
        ("count", -1, 0.1),
        ("flag", -99, 0.1),
        ("charge", 999, 0.1),
        ("cauchy", -99, 0.1),
        ("log-normal", -1, 0.3),
    ],
)
def test_a_sentinel_changes_neither_the_transform_nor_the_median(name, sentinel, fraction):
    def compute_values(_, rng, size):
        return np.where(rng.random(size) < fraction, sentinel, DISTRIBUTIONS[name](rng, size))

    column = infer_column(compute_values, parity=EVEN)
    expected = infer_column(lambda _, rng, size: DISTRIBUTIONS[name](rng, size), parity=EVEN)
    assert (column.sentinel, column.has_missing) == (np.float32(sentinel), True)
    assert column.transform == expected.transform
    assert column.median == pytest.approx(expected.median, rel=0.1, abs=0.06)


def test_a_second_sentinel_is_compressed_by_the_transform():
    column = infer_column(lambda _, rng, size: rng.choice([-9999, 999, *rng.random(18)], size), parity=EVEN)
    assert (column.sentinel, column.transform) == (-9999, "log")


def test_statistics_use_only_the_items_of_the_owning_collection():
    column = infer_column(lambda _, rng, size: np.where(rng.random(size) < 0.1, np.nan, 7), "neutrals")
    assert (column.median, column.sentinel, column.has_missing) == (7, None, True)


def test_the_layouts_transform_and_parity_are_kept():
    column = infer_column(lambda _, rng, size: rng.uniform(4, 6, size), transform="log", parity=(-1, 1))
    assert (column.transform, column.parity) == ("log", (-1, 1))
    assert column.scale == pytest.approx(5, abs=0.05)


@pytest.mark.parametrize(("low", "high", "transform"), [(20, 300, "log"), (0.8, 1.2, "none"), (-5, 300, "none")])
def test_a_positive_target_with_a_wide_range_is_logarithmic(low, high, transform):
    column = infer_column(lambda _, rng, size: rng.uniform(low, high, size), "jets", "target")
    assert (column.transform, column.parity) == (transform, EVEN)


@pytest.mark.parametrize(
    ("owner", "compute_values", "expected"),
    [
        ("tracks", lambda track, *_: 2 * np.arctan(np.exp(-track["track_eta"])), None),
        ("tracks", lambda track, *_: track["track_phi"] % (2 * np.pi), None),
        ("tracks", lambda track, *_: track["track_charge"] > 0, None),
        ("tracks", lambda track, *_: track["track_d0"] / track["track_d0_error"], None),
        ("tracks", lambda track, rng, size: np.where(rng.random(size) < 0.6, 22, 211 * track["track_charge"]), None),
        ("neutrals", lambda _, rng, size: rng.choice([22, 22, 130, 2112, -2112], size), None),
        ("neutrals", lambda _, rng, size: rng.normal(size=size), None),
        ("jets", lambda jet, *_: 2 * np.arctan(np.exp(-jet["jet_eta"])), None),
        ("jets", lambda jet, *_: jet["jet_phi"] % (2 * np.pi), None),
        ("jets", lambda jet, *_: np.abs(jet["jet_eta"]), EVEN),
        ("tracks", lambda track, *_: np.abs(track["track_d0"]), EVEN),
        ("tracks", lambda track, *_: np.log(track["track_pt"]), EVEN),
        ("neutrals", lambda track, *_: np.cosh(track["track_eta"]) * track["track_pt"], EVEN),
    ],
)
def test_parity_is_even_only_without_symmetric_values_or_an_odd_dependence(owner, compute_values, expected):
    assert infer_column(compute_values, owner).parity == expected


def test_parity_is_unknown_for_a_small_sample():
    assert infer_column(lambda track, *_: track["track_pt"], jet_count=100).parity is None


def test_parity_is_unknown_for_an_odd_target():
    assert infer_column(lambda jet, *_: jet["jet_eta"], "jets", "target", parity=EVEN).parity is None
