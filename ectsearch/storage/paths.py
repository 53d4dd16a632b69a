"""Paths on S3-compatible storage, with the part of the `pathlib` interface that data sets and runs need.

They use Arrow's S3 client. universal-pathlib with s3fs would add seven packages and pin botocore, and its paths are not
instances of `pathlib.Path`.
"""

import io
import os
import re
import threading
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PosixPath
from typing import TYPE_CHECKING, Any, NoReturn, Self

from ectsearch.environment import set_default_environment
from ectsearch.errors import UserError

if TYPE_CHECKING:
    from pyarrow.fs import FileInfo, FileSystem

MAX_READ_ERRORS = 3
_ENVIRONMENT_LOCK = threading.Lock()


def is_s3_path(path: Path) -> bool:
    """Return whether `path` is an S3 URL. `Path("s3://bucket/key")` drops one slash, so its first part is `s3:`."""
    return path.parts[:1] == ("s3:",)


def resolve_path(path: Path) -> Path:
    """Return `path` as an absolute local path or an `S3Path`. Raise `UserError` for a malformed S3 URL."""
    if not is_s3_path(path):
        return path.resolve()
    # The URL appears in logs and reports, so it must not contain credentials. For that reason the message omits it.
    if len(path.parts) < 2 or not re.fullmatch(r"[\w.-]+", path.parts[1]) or re.search(r"[?@]", str(path)):
        raise UserError(
            "An S3 URL must have the form s3://BUCKET/PREFIX. Set the endpoint and credentials in AWS_ENDPOINT_URL, "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    return S3Path(*path.parts)


def raise_if_unreachable(path: Path, error: Exception) -> None:
    """Raise `UserError` if `error` shows that the S3 server of `path` is down or rejects the credentials."""
    if is_s3_path(path) and isinstance(error, OSError) and not isinstance(error, FileNotFoundError):
        raise UserError(f"Cannot reach {path}: {error}. Check AWS_ENDPOINT_URL and the credentials.") from error


def fetch_if_remote(path: Path) -> Path | io.BytesIO:
    """Return a local `path` unchanged, or the content of an S3 `path` as an in-memory file."""
    return io.BytesIO(path.read_bytes()) if is_s3_path(path) else path


@cache
def _get_file_system(bucket: str) -> "FileSystem":
    from pyarrow.fs import FileSystem

    # Outside AWS, the client would query the EC2 metadata service until it times out. Arrow has no parameter that
    # disables this, and the client reads the variable only during its construction.
    variables = {"AWS_EC2_METADATA_DISABLED": "true"} if "AWS_ENDPOINT_URL" in os.environ else {}
    with _ENVIRONMENT_LOCK, set_default_environment(variables):
        # With a delayed open, writing a small file takes one request instead of three.
        return FileSystem.from_uri(f"s3://{bucket}?allow_delayed_open=true")[0]


class S3Path(PosixPath):
    """An S3 object or prefix. Only the `Path` methods overridden here are supported for I/O.

    Writes are atomic, and need no parent directory.
    """

    def __str__(self) -> str:
        return re.sub("^s3:/+", "s3://", super().__str__())

    def __fspath__(self) -> NoReturn:
        raise TypeError(f"{self} is not a local path.")

    @property
    def _file_system(self) -> "FileSystem":
        return _get_file_system(self.parts[1])

    @property
    def _key(self) -> str:
        return "/".join(self.parts[1:])

    def _fetch_info(self) -> "FileInfo":
        return self._file_system.get_file_info(self._key)

    def open(self, *_: Any, **__: Any) -> Any:
        """Open the object for binary reading, regardless of the arguments."""
        return self._file_system.open_input_file(self._key)

    def read_bytes(self) -> bytes:
        error_count = 0
        while True:
            with self.open() as file:
                try:
                    content = file.read()
                except OSError:
                    # Arrow cannot retry a transient error whose response is longer than the object.
                    error_count += 1
                    if error_count == MAX_READ_ERRORS:
                        raise
                    continue
            # Arrow requests the size before the content, so it truncates an object that grew in between.
            if self._fetch_info().size in (len(content), None):
                return content

    def write_bytes(self, data: Any) -> int:
        def upload_data() -> int:
            with self._file_system.open_output_stream(self._key, compression=None) as stream:
                return stream.write(data)

        # On the main thread, a signal handler's exception would close the stream early and store an empty object.
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(upload_data).result()

    def exists(self, **_: Any) -> bool:
        return self._fetch_info().type.name != "NotFound"

    def is_dir(self, **_: Any) -> bool:
        return self._fetch_info().type.name == "Directory"

    def stat(self, **_: Any) -> os.stat_result:
        info = self._fetch_info()
        return os.stat_result((0,) * 6 + (info.size,) + (info.mtime_ns / 1e9,) * 3)

    def mkdir(self, *_: Any, **__: Any) -> None:
        self._file_system.create_dir(self._key)

    def unlink(self, missing_ok: bool = False) -> None:
        if not missing_ok or self.exists():
            self._file_system.delete_file(self._key)

    def iterdir(self) -> Generator[Self, None, None]:
        return self.glob("*")

    def glob(self, pattern: Any, **_: Any) -> Generator[Self, None, None]:
        """Yield the paths that match the relative `pattern`, which must not contain `**`."""
        from pyarrow.fs import FileSelector

        depth = pattern.count("/")
        selector = FileSelector(self._key, allow_not_found=True, recursive=depth > 0)
        for info in self._file_system.get_file_info(selector):
            relative_path = info.path.removeprefix(f"{self._key}/")
            if relative_path.count("/") == depth and fnmatchcase(relative_path, pattern):
                yield self / relative_path
