"""Temporary changes to this process's environment variables."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


def _apply_variables(variables: Mapping[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def set_environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set `variables`, or unset those whose value is None, and restore their previous values on exit.

    The change is visible to every thread, and is inherited by processes that start inside the block.
    """
    previous_values = {name: os.environ.get(name) for name in variables}
    try:
        _apply_variables(variables)
        yield
    finally:
        _apply_variables(previous_values)


@contextmanager
def set_default_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set those of `variables` that are not set yet, and unset them on exit."""
    with set_environment({name: value for name, value in variables.items() if name not in os.environ}):
        yield
