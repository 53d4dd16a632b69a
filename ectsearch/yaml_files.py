"""Parse user YAML as YAML 1.2, in which `1e-4` is a number, and validate it with pydantic."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAliasType, get_args, get_origin

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML, events

from ectsearch.errors import UserError

MAX_BYTES = 128 * 1024
MAX_DEPTH = 32
MAX_NUMBER_LENGTH = 64
MAX_LISTED_ERRORS = 10
_LONG_NUMBER = re.compile(rf"(?<![\w.])(\d[\d_]{{{MAX_NUMBER_LENGTH},}}|0[box]\w{{{MAX_NUMBER_LENGTH - 1},}})")


@dataclass
class _NodeSize:
    """A node's size and nesting depth, with its aliases expanded."""

    anchor: str | None = None
    size: int = 1
    depth: int = 0


def _check_limits(stream: Iterable[events.Event], origin: str) -> None:
    """Check the limits on parser events, because constructing nodes is recursive and traversal expands aliases."""
    parents = [_NodeSize()]
    anchors: dict[str | None, _NodeSize] = {}
    for event in stream:
        location = f"{origin}, line {event.start_mark.line + 1}"
        match event:
            case events.CollectionStartEvent():
                parents.append(_NodeSize(event.anchor))
                node = _NodeSize(size=0)
            case events.CollectionEndEvent():
                node = parents.pop()
                anchors[node.anchor] = node
            case events.ScalarEvent():
                if number := _LONG_NUMBER.search(event.value):
                    raise UserError(
                        f"{location}: the number {number[0][:12]}... has {len(number[0])} digits, and the limit is "
                        f"{MAX_NUMBER_LENGTH}. Use a shorter number, or an exponent as in 1e30."
                    )
                node = anchors[event.anchor] = _NodeSize(size=max(1, len(event.value)))
            case events.AliasEvent():
                if any(parent.anchor == event.anchor for parent in parents):
                    raise UserError(f"{location}: the alias *{event.anchor} is inside its own anchor. Remove it.")
                node = anchors.get(event.anchor, _NodeSize())
            case _:
                continue
        parents[-1].size += node.size
        parents[-1].depth = max(parents[-1].depth, node.depth + 1)
        if len(parents) - 1 + node.depth > MAX_DEPTH:
            raise UserError(f"{location}: nesting exceeds the limit of {MAX_DEPTH} levels. Remove some levels.")
        if parents[-1].size > MAX_BYTES:
            raise UserError(
                f"{location}: aliases expand beyond the limit of {MAX_BYTES // 1024} KiB. Remove some aliases."
            )


def _read_with_size_limit(source: Path | str, origin: str) -> bytes:
    if isinstance(source, str):
        content = source.encode(errors="surrogatepass")
    else:
        try:
            with source.open("rb") as file:
                content = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise UserError(f"Cannot read {origin}: {error.strerror}.") from error
    if len(content) > MAX_BYTES:
        raise UserError(
            f"{origin} exceeds the limit of {MAX_BYTES // 1024} KiB for YAML. Check the path, or shorten the content."
        )
    return content


def parse_yaml(source: Path | str, origin: str) -> Any:
    """Parse YAML within the limits on size, nesting depth and number length.

    Args:
        source: The path of a file, or the YAML text itself.
        origin: The name of `source` in error messages.

    Raises:
        UserError: If `source` is unreadable, is not valid YAML or exceeds a limit.
    """
    content = _read_with_size_limit(source, origin)
    try:
        _check_limits(YAML(typ="safe", pure=True).parse(content), origin)
        return YAML(typ="safe", pure=True).load(content)
    except UserError:
        raise
    except Exception as error:  # ruamel also raises built-in errors, as for `2020-13-45` or `!!bool maybe`
        detail = str(error).replace("<byte string>", origin)[:1000]
        raise UserError(f"{origin} is not valid YAML: {detail}") from error


def _get_valid_keys(annotation: Any, location: Sequence[int | str]) -> list[str]:
    """Return the keys of the model that a pydantic error's `location` selects within `annotation`."""
    if isinstance(annotation, TypeAliasType):
        return _get_valid_keys(annotation.__value__, location)
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        fields = {field.alias or name: field.annotation for name, field in annotation.model_fields.items()}
        # A location also contains the labels of union members, which are not fields.
        for index, key in enumerate(location):
            if key in fields:
                return _get_valid_keys(fields[str(key)], location[index + 1 :])
        return list(fields)
    if get_origin(annotation) in (dict, list, tuple):
        location = location[1:]
    return next(filter(None, (_get_valid_keys(argument, location) for argument in get_args(annotation))), [])


def _format_error(expected_type: Any, error: ErrorDetails) -> str:
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] in ("extra_forbidden", "invalid_key") and (
        keys := _get_valid_keys(expected_type, error["loc"][:-1])
    ):
        message = f"unknown key (the valid keys are {', '.join(keys)})"
    return ": ".join(filter(None, [".".join(map(str, error["loc"])), message]))


def validate_content[T](expected_type: type[T], content: Any, origin: str) -> T:
    """Convert `content` to `expected_type`, or raise a `UserError` that names `origin` and each invalid key."""
    try:
        return TypeAdapter(expected_type).validate_python(content)
    except ValidationError as error:
        messages = [_format_error(expected_type, details) for details in error.errors()[:MAX_LISTED_ERRORS]]
        if error.error_count() > MAX_LISTED_ERRORS:
            messages.append(f"and {error.error_count() - MAX_LISTED_ERRORS} more errors")
        raise UserError(f"{origin}: " + "; ".join(messages)) from error
