"""Determine which optional entries of a built-in layout remain valid in a layout that extends it."""

import re
from typing import Any

# The keys whose columns identify the jets or tracks that a section reads.
SOURCE_KEYS = ("pt", "eta", "phi", "association", "jet_index", "track_index", "track_indices")
OPTIONAL_ENTRY_KEYS = ("features", "targets", "collections", "spectators", "references")
# The part of a column name before its first dot, or else its first underscore. It excludes function names.
COLUMN_PREFIX_PATTERN = re.compile(r"(?<![\w.])(?=[\w.]++(?!\())(?:[A-Za-z_]\w*(?=\.)|[A-Za-z][A-Za-z0-9]*)")


def select_inherited_entries(base: dict[str, Any], overrides: dict[Any, Any]) -> dict[str, Any]:
    """Return the layout content `base`, without its optional entries if `overrides` reads other jets or tracks.

    For example, the neutrals of `Jet_*` do not belong to `FatJet_*`, and the hit counts of `tracks.*` do not belong to
    `tracks_loose.*`. An entry that `overrides` names is kept.
    """
    if _list_source_prefixes(overrides) <= _list_source_prefixes(base):
        return base
    return _remove_optional_entries(base, overrides)


def _list_source_prefixes(content: Any, keys: tuple[str, ...] = ("jets", "tracks", "association")) -> set[str]:
    if isinstance(content, str):
        return set(COLUMN_PREFIX_PATTERN.findall(content))
    if isinstance(content, dict):
        content = [content.get(key) for key in keys]
    values = content if isinstance(content, list) else []
    return {prefix for value in values for prefix in _list_source_prefixes(value, SOURCE_KEYS)}


def _remove_optional_entries(section: dict[str, Any], overrides: Any) -> dict[str, Any]:
    overrides = overrides if isinstance(overrides, dict) else {}
    result = dict(section)
    for key, entries in section.items():
        if key in ("jets", "tracks"):
            result[key] = _remove_optional_entries(entries, overrides.get(key))
        elif key in OPTIONAL_ENTRY_KEYS:
            named_entries = overrides[key] if isinstance(overrides.get(key), dict) else {}
            result[key] = {
                name: entry for name, entry in entries.items() if name in named_entries or not entry.get("optional")
            }
    return result
