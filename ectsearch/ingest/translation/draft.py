"""The layout that a translation builds, with its notes and errors."""

import re
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

TRACKS = "tracks"
# The key of a layout that lists the untranslatable keys of the config that it extends.
IGNORED_KEYS = "ignored_keys"


class TranslationError(ValueError):
    """A value of a config has no equivalent in a layout."""


@dataclass
class Draft:
    """The state of one translation.

    Attributes:
        overrides: The content of the layout that extends the config, which is empty for a bare config.
        content: The translated layout.
        notes: The differences from the config's own framework that need no action.
        errors: The reason for each untranslatable key that determines the jets, inputs or labels.
    """

    overrides: Mapping[str, Any]
    content: dict[str, Any] = field(default_factory=lambda: {"units": {}, "jets": {}})
    notes: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)

    @contextmanager
    def collect_error(self, key: str) -> Iterator[None]:
        """Record a `TranslationError` of the `with` block under the config's `key`, so that all are reported."""
        try:
            yield
        except TranslationError as error:
            self.errors[key] = str(error)

    def get_override(self, *keys: str) -> Any:
        """Return the value at the nested `keys` of `overrides`, or None."""
        value: Any = self.overrides
        for key in keys:
            value = value.get(key) if isinstance(value, Mapping) else None
        return value

    def add_collection(self, name: str, *, is_first: bool) -> tuple[tuple[str, ...], dict[str, Any]]:
        """Add a collection for the config's input `name`, and return its keys in the layout and its section."""
        section: dict[str, Any] = {}
        if is_first:
            if name != TRACKS:
                self.notes.append(f"The input {name} is the collection {TRACKS}.")
            self.content[TRACKS] = section
            return (TRACKS,), section
        collections = self.content.setdefault("collections", {})
        name = build_name(name, {TRACKS, "jets", "spectators", "references", *collections})
        collections[name] = section
        return ("collections", name), section

    def add_target(self, section: dict[str, Any], name: str, target: Any) -> str:
        """Add `target` to `section`, and return its name: `name`, made valid and unique among all targets."""
        sections = [self.content["jets"], self.content.get(TRACKS, {}), *self.content.get("collections", {}).values()]
        used_names = {name for other in sections for name in other.get("targets", ())}
        name = build_name(name, {"vertex", "flavour", *used_names, *section.get("features", ())})
        section.setdefault("targets", {})[name] = target
        return name


def build_name(text: str, used_names: Container[str] = ()) -> str:
    """Return `text` as a valid name of a layout's entry, with a numeric suffix if it is among `used_names`."""
    stem = "_".join(re.findall("[A-Za-z0-9]+", text))
    name = stem = stem if stem[:1].isalpha() else f"x{stem}"
    index = 1
    while name in used_names:
        index += 1
        name = f"{stem}_{index}"
    return name


def build_entries[T](values: Mapping[str, T]) -> dict[str, T]:
    """Return `values` under valid and distinct names."""
    entries: dict[str, T] = {}
    for name, value in values.items():
        entries[build_name(name, entries)] = value
    return entries


def set_label(draft: Draft, classes: Mapping[str, Any], column: str | None = None) -> None:
    """Set the label of `draft` to `classes`, which are codes in `column` or formulas, and choose its signal.

    Neither framework has a signal class, and their configs often list a background first.
    """
    aliases = {"bjets": "b", "cjets": "c", "ujets": "light", "taujets": "tau", "uds": "light", "udsg": "light"}
    members: dict[str, Any] = {}
    for name, value in classes.items():
        short_name = re.sub(r"^(jet_|fj_)?(label_|is_|is(?=[A-Z]))", "", name)
        short_name = short_name.lower() if short_name.lower() in ("b", "c", *aliases) else short_name
        members[build_name(aliases.get(short_name, short_name), members)] = value
    candidates = [name for name in members if not re.match("qcd|light|bkg|background|other", name, re.IGNORECASE)]
    signal = "b" if "b" in members else next(iter(candidates or members))
    draft.content["label"] = ({"column": column} if column else {}) | {"classes": members, "signal": signal}
    if not (draft.get_override("label", "signal") or draft.get_override("label", "classes")):
        draft.notes.append(f"The classes are {', '.join(members)}. The signal is {signal}; label.signal changes it.")
