"""Atomic writes: a file has either its previous or its new content, even if the process is killed."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ectsearch.errors import UserError
from ectsearch.storage.paths import S3Path, is_s3_path


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces the local file `path` if the block exits without an error."""
    if is_s3_path(path):
        raise UserError("Only data sets and runs can be written to S3. Set --out to a local path.")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:12]}.partial")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        # The error of a failed write has no file name, and the temporary name would not identify the file to the user.
        if error.errno and str(error.filename or temporary_path) == str(temporary_path):
            error.filename = str(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    """Write `content` atomically to `path`, which is local or an `S3Path`."""
    if isinstance(path, S3Path):
        path.write_bytes(content)
        return
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    """Write `content` atomically to `path` as strict JSON. NaN and infinity raise `ValueError`."""
    write_bytes(path, json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")
