"""Record schemas and versioning, shared by all stored formats."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from ectsearch.errors import UserError

VERSION_KEY = "format_version"

type Record = dict[str, Any]


class FormatError(Exception):
    """Stored content does not match its format. `translate_format_errors` converts it to a `UserError`."""


@contextmanager
def translate_format_errors(origin: object, hint: str) -> Iterator[None]:
    """Convert a `FormatError` to a `UserError` that names the file `origin` and ends with the sentence `hint`."""
    try:
        yield
    except FormatError as error:
        raise UserError(f"{origin} is damaged ({error}). {hint}") from error


def parse_json_object(data: bytes) -> Record:
    """Parse `data`, and raise `FormatError` unless it is a JSON object."""
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise FormatError(str(error)) from error
    if not isinstance(content, dict):
        raise FormatError("it is not a JSON object")
    return content


def rename_keys(content: Record, new_keys: Mapping[str, str]) -> Record:
    """Return a copy of `content` in which each key that `new_keys` contains is replaced by its value there."""
    return {new_keys.get(key, key): value for key, value in content.items()}


@dataclass(frozen=True)
class RecordSchema:
    """The stored keys of one dataclass, declared separately so that renaming a field cannot change a file.

    Only the outermost type of each value is checked. pydantic would double the startup time of `ectsearch trials`,
    and the GPU tests must run without it.

    Attributes:
        name: The record's name in error messages.
        key_types: The type of each stored key. All keys are required.
        field_names: The dataclass field of each stored key whose field has a different name.
    """

    name: str
    key_types: Mapping[str, Any]
    field_names: Mapping[str, str] = field(default_factory=dict)

    def serialize(self, fields: Mapping[str, Any]) -> Record:
        """Return the stored form of `fields`, which maps field names to values. Undeclared fields are omitted."""
        return {key: fields[self.field_names.get(key, key)] for key in self.key_types}

    def deserialize(self, content: Any) -> Record:
        """Return the values of `content` by field name. Raise `FormatError` for a missing, unknown or invalid key."""
        if not isinstance(content, dict):
            raise FormatError(f"its {self.name} is not a JSON object")
        for key in self.key_types:
            if key not in content:
                raise FormatError(f"its {self.name} lacks the key {key}")
        for key, value in content.items():
            if key not in self.key_types:
                raise FormatError(f"its {self.name} has the unknown key {key}")
            if not _has_type(value, self.key_types[key]):
                raise FormatError(f"{key} has the invalid value {value!r:.60}")
        return rename_keys(content, self.field_names)


def _has_type(value: Any, expected_type: Any) -> bool:
    if get_origin(expected_type) is Literal:
        return value in get_args(expected_type)
    if isinstance(expected_type, UnionType):
        return any(_has_type(value, member) for member in get_args(expected_type))
    return isinstance(value, int | float if expected_type is float else expected_type)


@dataclass(frozen=True)
class Format:
    """The version history of one kind of file.

    Attributes:
        name: The format's name in error messages.
        migrations: `migrations[0]` converts version 1 to version 2, and so on. Append only.
        is_version_optional: Whether content without a version is valid, as version 1.
    """

    name: str
    migrations: Sequence[Callable[[Record], Record]] = ()
    is_version_optional: bool = False

    @property
    def version(self) -> int:
        """The version that this release writes."""
        return len(self.migrations) + 1

    def add_version(self, content: Record) -> Record:
        """Return a copy of `content` with the current version as its first key."""
        return {VERSION_KEY: self.version, **content}

    def upgrade(self, content: Record, origin: object) -> Record:
        """Return `content`, which was read from `origin`, in the current version and without its version key.

        Raises:
            FormatError: If the version is invalid, or `content` does not match it.
            UserError: If a later release wrote `content`.
        """
        content = dict(content)
        version = content.pop(VERSION_KEY, 1 if self.is_version_optional else None)
        if not isinstance(version, int) or version < 1:
            raise FormatError(f"{VERSION_KEY} is {version!r}")
        if version > self.version:
            raise UserError(
                f"{origin} has {self.name} format {version}, and this release reads up to {self.version}. "
                "Upgrade ectsearch."
            )
        try:
            for migrate in self.migrations[version - 1 :]:
                content = migrate(content)
        except KeyError as error:
            raise FormatError(f"it lacks the key {error.args[0]}") from error
        except (TypeError, AttributeError) as error:
            raise FormatError(f"it does not match {self.name} format {version}: {error}") from error
        return content
