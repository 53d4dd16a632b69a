"""Drop invalid jets and tracks, count them by reason, and sort each jet's tracks into canonical order."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ectsearch.data.jets import Jets, get_indices_within_groups
from ectsearch.data.schema import (
    ERROR_COLUMNS,
    FILL_VALUES,
    JET_COLUMNS,
    JET_WEIGHT,
    LABEL,
    TRACK_COLUMNS,
    TRUTH_TRACK_VERTEX,
    TRUTH_VERTEX_COLUMNS,
    VERTEX_COLUMNS,
    is_track_column,
)
from ectsearch.errors import UserError
from ectsearch.ingest.decoding.decoder import RawCollection, RawJets
from ectsearch.ingest.decoding.labels import get_class_indices
from ectsearch.ingest.decoding.merging import merge_collections
from ectsearch.ingest.layout.resolution import ResolvedLayout
from ectsearch.ingest.layout.spec import TRACKS

# Outside the acceptance of any detector: only sentinel values such as -999 exceed it.
MAX_ABS_ETA = 10.0
_ETA_BOUND = float(np.nextafter(np.float32(MAX_ABS_ETA), np.float32(np.inf)))  # MAX_ABS_ETA itself is valid
VALID_RANGES = {
    **dict.fromkeys(("jet_pt", "track_pt", *ERROR_COLUMNS), (0.0, np.inf)),
    **dict.fromkeys(("jet_eta", "track_eta"), (-_ETA_BOUND, _ETA_BOUND)),
}
IMPACT_PARAMETER_COLUMNS = ("track_d0", "track_z0", *ERROR_COLUMNS)
# The reasons are keys in manifests and in `inspect --json`, so their text must not change.
DROPPED_JET_REASON = "in a jet that is left out"
SELECTION_REASON = "fails the layout's selection"
NON_FINITE_REASON = "NaN or infinite"
KINEMATICS_REASON = "impossible pT or eta"
MAX_COUNT_REASON = "beyond max_count"


@dataclass
class DropCounts:
    """The numbers of dropped jets and tracks. Each is counted once, under the first reason that applies.

    Attributes:
        jets: The number of dropped jets per reason.
        tracks: The number of dropped items per reason. A collection other than `tracks` prefixes it with its name.
        invalid_values: Per column, the number of tracks dropped for an invalid value in it. Tracks without a positive
            pT are treated as padding and are not counted.
    """

    jets: Counter[str] = field(default_factory=Counter)
    tracks: Counter[str] = field(default_factory=Counter)
    invalid_values: Counter[str] = field(default_factory=Counter)

    def to_json(self) -> dict[str, dict[str, int]]:
        """Return the jet and track counts as stored in a manifest."""
        return {"jets": dict(self.jets), "tracks": dict(self.tracks)}


def get_valid_range(column: str) -> tuple[float, float]:
    """Return the open interval of valid float32 values of `column`, which excludes NaN and infinities.

    File readers and exported graphs both apply these bounds, so that they select the same tracks.
    """
    return VALID_RANGES.get(column, (-np.inf, np.inf))


def clean_jets(raw_jets: RawJets, resolved_layout: ResolvedLayout, drop_counts: DropCounts) -> tuple[Jets, np.ndarray]:
    """Mark invalid jets, drop the invalid items of each collection, and sort, truncate and merge the others.

    Args:
        raw_jets: The decoded jets of one chunk.
        resolved_layout: The formulas that produced `raw_jets`.
        drop_counts: Updated in place.

    Returns:
        Every jet of `raw_jets`, and a `[jet_count]` mask of the valid jets. An invalid jet has its spectators, a NaN
        `jet_pt`, 0 in the other columns and no constituents.

    Raises:
        UserError: If a valid jet has a negative or non-finite weight.
    """
    jet, is_valid = _clean_jet_columns(raw_jets.jet, resolved_layout, drop_counts)
    collections = {}
    for name, items in raw_jets.collections.items():
        item_drop_counts = DropCounts()
        item_counts, track = _clean_items(items, resolved_layout, name, is_valid, item_drop_counts)
        collections[resolved_layout.indexed_collection_names.index(name)] = Jets(item_counts, jet, track)
        prefix = "" if name == TRACKS else f"{name}: "
        drop_counts.tracks.update({prefix + reason: count for reason, count in item_drop_counts.tracks.items()})
        drop_counts.invalid_values += item_drop_counts.invalid_values
    return merge_collections(collections, list(filter(is_track_column, resolved_layout.schema_columns))), is_valid


def _clean_jet_columns(
    raw_jet: dict[str, np.ndarray], resolved_layout: ResolvedLayout, drop_counts: DropCounts
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Return the stored jet columns, and the mask of the valid jets."""
    jet_count = len(raw_jet["jet_pt"])
    fill_columns = {name: np.full(jet_count, FILL_VALUES[name]) for name in JET_COLUMNS if name not in raw_jet}
    jet = _select_as_float32(raw_jet | fill_columns, (*JET_COLUMNS, *VERTEX_COLUMNS))
    failures = {
        NON_FINITE_REASON: _find_non_finite(jet.values(), jet_count),
        KINEMATICS_REASON: _find_out_of_range(jet, jet_count, "jet_pt", "jet_eta"),
    }
    jet["jet_mass"] = np.maximum(jet["jet_mass"], 0)  # rounding can make the mass of a massless jet negative
    for name, values in _select_as_float32(raw_jet, TRUTH_VERTEX_COLUMNS).items():
        jet[name] = np.nan_to_num(values)
    if LABEL in raw_jet:
        jet[LABEL], label_failures = get_class_indices(raw_jet, resolved_layout.layout.label)
        failures |= label_failures
    if "keep" in raw_jet:
        failures[SELECTION_REASON] = raw_jet["keep"] == 0
    is_valid = count_failures(failures, drop_counts.jets)
    if JET_WEIGHT in raw_jet:
        jet[JET_WEIGHT] = raw_jet[JET_WEIGHT].astype(np.float64)
        _check_weights(jet[JET_WEIGHT][is_valid], resolved_layout.layout.name)
    custom_columns = resolved_layout.custom_columns
    jet |= _select_as_float32(raw_jet, [column.key for column in custom_columns if column.role != "spectator"])
    if not is_valid.all():
        jet = {name: np.where(is_valid, values, np.nan if name == "jet_pt" else 0) for name, values in jet.items()}
    for key in (column.key for column in custom_columns if column.role == "spectator"):
        jet[key] = raw_jet[key].astype(np.float64 if raw_jet[key].dtype.kind == "f" else np.int64)
    return jet, is_valid


def _check_weights(weights: np.ndarray, layout_name: str) -> None:
    if len(invalid_weights := weights[~(np.isfinite(weights) & (weights >= 0))]):
        raise UserError(
            f"jets.weight is {invalid_weights[0]:g} for a jet, but weights must be finite and not negative. In the "
            f"layout {layout_name}, set jets.weight to abs(...) of the column, or drop such jets with jets.keep."
        )


def count_failures(failures: dict[str, np.ndarray], reason_counts: Counter[str]) -> np.ndarray:
    """Count each item under the first reason for which it fails.

    Args:
        failures: Per reason, in order of precedence, an `[item_count]` mask of the failing items.
        reason_counts: Updated in place.

    Returns:
        An `[item_count]` mask of the items without a failure.
    """
    is_valid = np.ones_like(next(iter(failures.values())))
    for reason, has_failed in failures.items():
        if failure_count := int(np.count_nonzero(has_failed & is_valid)):
            reason_counts[reason] += failure_count
            is_valid &= ~has_failed
    return is_valid


def _clean_items(
    items: RawCollection,
    resolved_layout: ResolvedLayout,
    collection: str,
    is_valid_jet: np.ndarray,
    drop_counts: DropCounts,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return the number of valid items of `collection` per jet, and their sorted columns."""
    section, jet_indices = resolved_layout.layout.collection_sections[collection], items.jet_indices
    raw_track, item_count = items.values, len(jet_indices)
    track = _select_as_float32(raw_track, (*TRACK_COLUMNS, *ERROR_COLUMNS))
    if items.unassociated_count:
        drop_counts.tracks["in no jet"] += items.unassociated_count
    failures = {} if is_valid_jet.all() else {DROPPED_JET_REASON: ~is_valid_jet[jet_indices]}
    if resolved_layout.drops_neutrals(collection):
        failures["neutral"] = track["track_charge"] == 0
    else:
        track |= _fill_impact_parameters(track, raw_track.get("measured") if section.keep_neutral else None, item_count)
    if "measured" in raw_track and not section.keep_neutral:
        failures["no track information"] = raw_track["measured"] == 0
    exclusion_masks = list(failures.values())  # items that would be dropped even if their values were valid
    failures[NON_FINITE_REASON] = _find_non_finite(track.values(), item_count)
    failures[KINEMATICS_REASON] = _find_out_of_range(track, item_count, "track_pt", "track_eta")
    if ERROR_COLUMNS[0] in track:
        failures["zero or negative error"] = _find_out_of_range(track, item_count, *ERROR_COLUMNS)
    if "keep" in raw_track:
        failures[SELECTION_REASON] = raw_track["keep"] == 0
        exclusion_masks.append(failures[SELECTION_REASON])
    # Features precede targets in the order that breaks pT ties, so that no target can change a model's inputs.
    for role in ("feature", "target"):
        keys = [column.key for column in resolved_layout.custom_columns if column.role == role]
        track |= _select_as_float32(raw_track, keys)
    if TRUTH_TRACK_VERTEX in raw_track:
        vertex_ids = raw_track[TRUTH_TRACK_VERTEX]
        if (vertex_ids > np.iinfo(np.int16).max).any():
            raise UserError(
                f"truth.track_vertex reaches {np.nanmax(vertex_ids):g}, and the limit is {np.iinfo(np.int16).max}. "
                "Give it a vertex index within the jet or event, with 0 for the primary vertex."
            )
        track[TRUTH_TRACK_VERTEX] = np.where(vertex_ids >= 0, vertex_ids.astype(np.int16, copy=False), np.int16(-1))
    is_valid = count_failures(failures, drop_counts.tracks)
    if not is_valid.all():
        invalid_indices = np.flatnonzero(~np.logical_or.reduce([is_valid, *exclusion_masks]))
        drop_counts.invalid_values += _count_invalid_values(track, invalid_indices)
        valid_indices = np.flatnonzero(is_valid)
        jet_indices = jet_indices[valid_indices]
        track = {name: values.take(valid_indices) for name, values in track.items()}
    order = _argsort_tracks(jet_indices, track) if "track_pt" in track else np.argsort(jet_indices, kind="stable")
    item_counts = np.bincount(jet_indices, minlength=len(is_valid_jet))
    if section.max_count and item_counts.max(initial=0) > section.max_count:
        order = order[get_indices_within_groups(item_counts) < section.max_count]
        drop_counts.tracks[MAX_COUNT_REASON] += len(jet_indices) - len(order)
        item_counts = np.minimum(item_counts, section.max_count)
    return item_counts, {name: values.take(order) for name, values in track.items()}


def _fill_impact_parameters(
    track: dict[str, np.ndarray], is_measured: np.ndarray | None, item_count: int
) -> dict[str, np.ndarray]:
    """Return the impact parameters and errors, with fill values for unmeasured items and for neutrals without them."""
    names = [name for name in IMPACT_PARAMETER_COLUMNS if name in track]
    is_missing = np.zeros(item_count, bool) if is_measured is None else is_measured == 0
    if "track_charge" in track:
        is_missing |= (track["track_charge"] == 0) & _find_out_of_range(track, item_count, *names)
    return {name: np.where(is_missing, np.float32(FILL_VALUES[name]), track[name]) for name in names}


def _count_invalid_values(track: dict[str, np.ndarray], indices: np.ndarray) -> Counter[str]:
    if "track_pt" in track:
        indices = indices[track["track_pt"][indices] > 0]
    columns = {name: track[name][indices] for name in (*TRACK_COLUMNS, *ERROR_COLUMNS) if name in track}
    return Counter({name: int(np.count_nonzero(_find_out_of_range(columns, len(indices), name))) for name in columns})


def _argsort_tracks(jet_indices: np.ndarray, track: dict[str, np.ndarray]) -> np.ndarray:
    """Return the indices that sort tracks by jet, then by descending pT, then by the other columns."""
    # Positive floats have the same order as their bit patterns, so one integer sort resolves everything except ties.
    keys = (jet_indices << 32) - track["track_pt"].view(np.int32)
    order = np.argsort(keys, kind="stable")
    keys = keys.take(order)
    equals_next = keys[1:] == keys[:-1]
    if equals_next.any():
        tied_ranks = np.flatnonzero(np.append(equals_next, False) | np.append(False, equals_next))
        tied_indices = order[tied_ranks]
        sort_keys = [*(values[tied_indices] for values in reversed(track.values())), keys[tied_ranks]]
        order[tied_ranks] = tied_indices[np.lexsort(sort_keys)]
    return order


def _select_as_float32(columns: dict[str, np.ndarray], names: Iterable[str]) -> dict[str, np.ndarray]:
    return {name: columns[name].astype(np.float32, copy=False) for name in names if name in columns}


def _find_non_finite(columns: Iterable[np.ndarray], row_count: int) -> np.ndarray:
    is_finite = np.ones(row_count, bool)
    for values in columns:
        is_finite &= np.isfinite(values)
    return ~is_finite


def _find_out_of_range(columns: dict[str, np.ndarray], row_count: int, *names: str) -> np.ndarray:
    """Return the `[row_count]` mask of the rows with an invalid value in one of those `names` that are in `columns`."""
    is_in_range = np.ones(row_count, bool)
    for name in filter(columns.__contains__, names):
        low, high = get_valid_range(name)
        is_in_range &= (columns[name] > low) & (columns[name] < high)
    return ~is_in_range
