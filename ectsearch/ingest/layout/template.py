"""Suggest a layout for a file that matches no built-in layout."""

import json
import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from ectsearch.data.schema import JET_OWNERS, JET_QUANTITIES, LABEL, TRACK_QUANTITIES, VERTEX_TASK
from ectsearch.ingest.columns import Column
from ectsearch.ingest.layout.column_groups import (
    TRACK_PATTERN,
    ColumnGroup,
    convert_to_snake_case,
    group_columns,
    is_truth_name,
    matches_pattern,
)
from ectsearch.ingest.layout.formulas import quote_column
from ectsearch.ingest.layout.spec import TRACKS
from ectsearch.ingest.sources.table import Table

PLACEHOLDER = "FILL_IN"
# These limits keep the template of a file with thousands of columns below the size limit of a layout.
MAX_ENTRY_COUNT = 40
MAX_COLLECTION_COUNT = 12
MAX_CATEGORY_COUNT = 16
MIN_MEDIAN_JET_PT_MEV = 5000
LIGHT_CODES = (0, 1, 2, 3, 21)
TAU_CODE = 15
# Patterns for snake-case names.
VERTEX_PATTERN = r"(^|_)(jet)?(svs?|pvs?|vtx|vertex|vertices)(_|$)"
TRACK_VERTEX_PATTERN = r"(vtx|vertex)(_?(index|idx|id))?$"
SPECTATOR_PATTERN = r"(^|_)(event|evt|run|lumi(nosity)?|sample|dsid|channel|weight)(_|$)"
SCORE_SUFFIXES = {"b": "_pb", "c": "_pc", "light": "_pu"}
QUANTITY_COMMENTS = {"d0": "  # x sin φ - y cos φ, relative to the primary vertex; negate an ATLAS or CMS d0"}


def render_layout_template(table: Table, tree: str) -> str:
    """Return layout YAML for `table`, with `tree` as its tree name or glob.

    Each section uses columns with equal list lengths. Unused columns are in comments, and a required value that has no
    matching column is `FILL_IN`.
    """
    groups = group_columns(table)
    jets = _select_jet_group(groups)
    item_groups = [group for group in groups if group is not jets and _can_be_collection(group, jets)]
    item_groups.sort(key=_get_track_rank, reverse=True)
    used_keys = {VERTEX_TASK, LABEL}  # target names are unique in a layout
    lines = [f"tree: {format_yaml_string(tree)}"] if tree else []
    lines += [_render_units(jets), *_render_jets(jets, groups, used_keys)]
    if not item_groups:
        return "\n".join([*lines, f"{TRACKS}:", *(f"  {name}: {PLACEHOLDER}" for name in ("pt", "eta", "phi"))])
    tracks, *other_groups = item_groups
    truth_names = filter(is_truth_name, tracks.columns)
    vertex_names = [name for name in truth_names if matches_pattern(name, TRACK_VERTEX_PATTERN)][:1]
    lines += [f"{TRACKS}:", *_indent_lines(_render_collection(tracks, jets, used_keys, vertex_names))]
    lines += [f"# truth: {{track_vertex: {_format_column(name)}}}  # 0 is the primary vertex" for name in vertex_names]
    return "\n".join([*lines, *_render_other_collections(other_groups, jets, used_keys)])


def format_yaml_string(text: str) -> str:
    """Return `text` as a YAML scalar that is also valid in a flow mapping, with quotes only if they are required."""
    is_plain = re.fullmatch(r"[A-Za-z_][\w./*]*", text) and text.lower() not in ("true", "false", "null")
    return text if is_plain else json.dumps(text, ensure_ascii=False)


def _format_column(name: str) -> str:
    return format_yaml_string(quote_column(name))


def _indent_lines(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _comment_lines(lines: Iterable[str]) -> list[str]:
    return [f"# {line}" for line in lines]


def _select_jet_group(groups: Sequence[ColumnGroup]) -> ColumnGroup:
    """Return the list that is named like jets, as in a file with one entry per event, or else the scalar columns."""
    scalars = next((group for group in groups if not group.first_column.depth), ColumnGroup({}))
    candidates = [
        group
        for group in groups
        if group.first_column.depth <= 1
        and "pt" in _find_quantities(group, ["pt"])
        and re.search(r"jets?(_aux(_dyn)?)?$" if group.first_column.depth else "jet|^j?$", group.prefix)
    ]
    return min(candidates, key=lambda group: (group.first_column.depth, len(group.prefix)), default=scalars)


def _is_nested_in(group: ColumnGroup, jets: ColumnGroup) -> bool:
    lengths, jet_lengths = group.first_column.lengths, jets.first_column.lengths if jets.columns else ()
    return len(lengths) == len(jet_lengths) + 1 and all(map(np.array_equal, lengths, jet_lengths, strict=False))


def _can_be_collection(group: ColumnGroup, jets: ColumnGroup) -> bool:
    return not group.is_truth and (_is_nested_in(group, jets) or group.first_column.depth == 1)


def _get_track_rank(group: ColumnGroup) -> tuple[int, ...]:
    quantities = _find_quantities(group, TRACK_QUANTITIES)
    return (
        not matches_pattern(group.prefix, VERTEX_PATTERN),
        matches_pattern(group.prefix, TRACK_PATTERN) + ("d0" in quantities),
        len(quantities),
        len(group.first_column.values),
    )


def _find_quantities(group: ColumnGroup, quantities: Iterable[str]) -> dict[str, tuple[str, list[str]]]:
    """Return the formula and its columns for each of `quantities` that `group` has."""
    formulas: dict[str, tuple[str, list[str]]] = {}
    momentum_names = [name for axis in "xyz" if (name := group.find_column(f"p{axis}"))]
    if len(momentum_names) == 3:
        px, py, pz = map(quote_column, momentum_names)
        texts = {"pt": f"hypot({px}, {py})", "eta": f"arcsinh({pz} / hypot({px}, {py}))", "phi": f"arctan2({py}, {px})"}
        formulas = {quantity: (text, momentum_names) for quantity, text in texts.items()}
    for quantity in (quantities := list(quantities)):
        if name := group.find_column(quantity):
            formulas[quantity] = quote_column(name), [name]
    if not {"d0", "z0", "d0_error", "z0_error"} <= set(formulas):  # a layout has both errors or neither
        quantities = [quantity for quantity in quantities if not quantity.endswith("_error")]
    return {quantity: formulas[quantity] for quantity in quantities if quantity in formulas}


def _render_quantities(formulas: dict[str, tuple[str, list[str]]]) -> list[str]:
    return [
        f"{quantity}: {format_yaml_string(text)}{QUANTITY_COMMENTS.get(quantity, '')}"
        for quantity, (text, _) in formulas.items()
    ]


def _render_units(jets: ColumnGroup) -> str:
    name = jets.find_column("pt") or jets.find_column("px")
    values = np.abs(jets.columns[name].values) if name else np.zeros(0)
    is_mev = np.count_nonzero(values > MIN_MEDIAN_JET_PT_MEV) > len(values) / 2
    return f"units: {{momentum: {'MeV' if is_mev else 'GeV'}, length: mm}}  # MeV, GeV or TeV; um, mm, cm or m"


def _render_jets(jets: ColumnGroup, groups: Sequence[ColumnGroup], used_keys: set[str]) -> list[str]:
    """Return the sections `jets` and `label`, and the commented `spectators` and `references`."""
    formulas = dict.fromkeys(("pt", "eta"), (PLACEHOLDER, list[str]())) | _find_quantities(jets, JET_QUANTITIES)
    event_name = jets.find_column("event")
    if event_name and len(np.unique(jets.columns[event_name].values)) > 1:
        formulas["event"] = quote_column(event_name), [event_name]
    label_lines, label_names = _render_label(jets)
    taggers = [name.removesuffix("_pb") for name in jets.columns if name.endswith("_pb")]
    scores = {tagger: {key: tagger + suffix for key, suffix in SCORE_SUFFIXES.items()} for tagger in taggers}
    scores = {tagger: names for tagger, names in scores.items() if set(names.values()) <= set(jets.columns)}
    used_names = {*label_names, *(name for _, names in formulas.values() for name in names)}
    used_names.update(name for names in scores.values() for name in names.values())
    used_names.update(name for name, column in jets.columns.items() if _is_list_length(name, column, groups))
    unused_names = [name for name in jets.columns if name not in used_names]
    spectator_names = [name for name in unused_names if matches_pattern(name, SPECTATOR_PATTERN)]
    lines = _render_quantities(formulas)
    if weight_name := jets.find_column("weight"):
        lines.append(f"# weight: {_format_column(weight_name)}")
    lines += _render_custom_columns(jets, [name for name in unused_names if name not in spectator_names], used_keys)
    spectators = [f"{_create_key(name, jets.prefix, used_keys)}: {_format_column(name)}" for name in spectator_names]
    references = [
        f"{_create_key(tagger, jets.prefix, used_keys)}: "
        f"{{{', '.join(f'{key}: {_format_column(name)}' for key, name in names.items())}}}"
        for tagger, names in scores.items()
    ]
    return [
        "jets:",
        *_indent_lines(lines),
        *label_lines,
        *_render_commented_section("spectators", spectators),
        *_render_commented_section("references", references),
    ]


def _is_list_length(name: str, column: Column, groups: Sequence[ColumnGroup]) -> bool:
    list_lengths = [group.first_column.lengths[-1] for group in groups if group.first_column.depth]
    has_counter_name = matches_pattern(name, r"^n|_(size|count)$")
    return has_counter_name and any(np.array_equal(column.values, lengths) for lengths in list_lengths)


def _list_integer_values(column: Column) -> list[int]:
    """Return the distinct finite values of `column` if they are a few integers, or else an empty list."""
    values = np.unique(column.values[np.isfinite(column.values)]).astype(np.float64)
    is_categorical = len(values) <= MAX_CATEGORY_COUNT and np.array_equal(values, np.round(values))
    return [int(value) for value in values] if is_categorical else []


def _render_label(jets: ColumnGroup) -> tuple[list[str], list[str]]:
    """Return the section `label`, and the columns that it uses."""
    codes_by_name = {name: _list_integer_values(column) for name, column in jets.columns.items() if is_truth_name(name)}
    flag_names = [name for name, codes in codes_by_name.items() if codes and set(codes) <= {0, 1}]
    if len(flag_names) > 1 and np.all(np.sum([jets.columns[name].values for name in flag_names], axis=0) == 1):
        class_keys: set[str] = set()
        entries = [
            f"{_create_key(re.sub('^(label|is)(_|(?=[A-Z]))', '', name), jets.prefix, class_keys)}: "
            + _format_column(name)
            for name in flag_names
        ]
        return ["label:", "  classes:  # the first is the signal", *_indent_lines(_indent_lines(entries))], flag_names
    names = [name for name in codes_by_name if matches_pattern(name, "flav|label")]
    name = min(names, key=lambda name: (not codes_by_name[name], "hadron" not in name.lower(), len(name)), default="")
    codes = codes_by_name.get(name, [])
    classes = f"b: 5, c: 4, light: {list(LIGHT_CODES)}" + (f", tau: {TAU_CODE}" if TAU_CODE in codes else "")
    if len(codes) > 1 and {4, 5, 21}.isdisjoint(codes):
        classes = ", ".join(f"class_{index}: {code}" for index, code in enumerate(codes))
    comment = f"  # the first entries have the codes {', '.join(map(str, codes))}" if codes else ""
    lines = [f"column: {_format_column(name or PLACEHOLDER)}{comment}", f"classes: {{{classes}}}  # signal first"]
    return ["label:", *_indent_lines(lines)], [name]


def _render_collection(
    group: ColumnGroup, jets: ColumnGroup, used_keys: set[str], excluded_names: Collection[str] = ()
) -> list[str]:
    is_vertex = matches_pattern(group.prefix, VERTEX_PATTERN)  # the dxy of a vertex is not an impact parameter
    formulas = _find_quantities(group, ("pt", "eta", "phi") if is_vertex else TRACK_QUANTITIES)
    has_inputs = bool(formulas)
    mask_name = group.find_column("valid")
    if mask_name and set(_list_integer_values(group.columns[mask_name])) in ({1}, {0, 1}):
        formulas["valid"] = quote_column(mask_name), [mask_name]
    lines = _render_quantities(formulas)
    used_names = {*excluded_names, *(name for _, names in formulas.values() for name in names)}
    if not _is_nested_in(group, jets):
        if index_name := group.find_column("jet_index"):
            lines.append(f"association: {{jet_index: {_format_column(index_name)}}}")
            used_names.add(index_name)
        elif {"eta", "phi"} <= set(formulas):
            lines.append("association: {delta_r: 0.4}")
        else:
            lines.append(f"association: {{jet_index: {PLACEHOLDER}}}")
    unused_names = [name for name in group.columns if name not in used_names]
    return lines + _render_custom_columns(group, unused_names, used_keys, enables_features=not has_inputs)


def _render_other_collections(groups: Sequence[ColumnGroup], jets: ColumnGroup, used_keys: set[str]) -> list[str]:
    """Return the section `collections`. Only the lists that have a pT and need no association are uncommented."""
    enabled_lines: list[str] = []
    disabled_lines: list[str] = []
    collection_keys = {TRACKS, *JET_OWNERS}
    for group in groups[:MAX_COLLECTION_COUNT]:
        key = _create_key(group.prefix or "collection", "", collection_keys)
        is_enabled = _is_nested_in(group, jets) and bool(_find_quantities(group, ["pt"]))
        (enabled_lines if is_enabled else disabled_lines).extend(
            [f"{key}:", *_indent_lines(_render_collection(group, jets, used_keys))]
        )
    if len(groups) > MAX_COLLECTION_COUNT:
        disabled_lines.append(f"# and {len(groups) - MAX_COLLECTION_COUNT} more")
    if enabled_lines:
        return ["collections:", *_indent_lines([*enabled_lines, *_comment_lines(disabled_lines)])]
    return _comment_lines(["collections:", *_indent_lines(disabled_lines)]) if disabled_lines else []


def _render_custom_columns(
    group: ColumnGroup, names: Sequence[str], used_keys: set[str], *, enables_features: bool = False
) -> list[str]:
    """Return commented `features` and `targets` for `names`. `enables_features` uncomments the features."""
    features, targets = [], []
    feature_keys: set[str] = set()
    for name in filter(is_truth_name, names):
        key, categories = _create_key(name, group.prefix, used_keys), _list_integer_values(group.columns[name])
        value = _format_column(name)
        targets.append(f"{key}: {{value: {value}, categories: {categories}}}" if categories[1:] else f"{key}: {value}")
        feature_keys.add(key)
    for name in names:
        if not is_truth_name(name):
            features.append(f"{_create_key(name, group.prefix, feature_keys)}: {_format_column(name)}")
    feature_lines = _render_commented_section("features", features)
    if enables_features:
        feature_lines = [line.removeprefix("# ") for line in feature_lines]
    return feature_lines + _render_commented_section("targets", targets)


def _render_commented_section(key: str, entries: Sequence[str]) -> list[str]:
    remainder = [f"# and {len(entries) - MAX_ENTRY_COUNT} more"] if len(entries) > MAX_ENTRY_COUNT else []
    return _comment_lines([f"{key}:", *_indent_lines([*entries[:MAX_ENTRY_COUNT], *remainder])]) if entries else []


def _create_key(name: str, prefix: str, used_keys: set[str]) -> str:
    """Return a valid layout name for the column `name` without `prefix`, and add it to `used_keys`."""
    base_key = convert_to_snake_case(name).removeprefix(f"{prefix}_")
    if not base_key[:1].isalpha():
        base_key = f"column_{base_key}".rstrip("_")
    key, suffix = base_key, 1
    while key in used_keys:
        suffix += 1
        key = f"{base_key}_{suffix}"
    used_keys.add(key)
    return format_yaml_string(key)
