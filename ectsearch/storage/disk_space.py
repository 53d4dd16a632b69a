"""Detects and describes a full disk, regardless of which library reports it."""

import errno
import os
import shutil
import tempfile

from ectsearch.errors import list_causes

MIN_TEMPORARY_BYTES = 32_000_000
# Arrow, torch and HDF5 embed the C library's message in other exception types. The last message is SQLite's.
_DISK_FULL_MESSAGES = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), "database or disk is full")


def is_disk_full(error: BaseException) -> bool:
    """Return whether `error` or one of its causes reports a full disk or an exceeded quota."""
    return any(message in str(cause) for cause in list_causes(error) for message in _DISK_FULL_MESSAGES)


def describe_full_disk(error: BaseException) -> str:
    """Return the user's message for an `error` for which `is_disk_full` is true."""
    causes = [cause for cause in list_causes(error) if isinstance(cause, OSError)]
    target = next((cause.filename for cause in causes if cause.filename), "the output directory or TMPDIR")
    is_over_quota = any(cause.errno == errno.EDQUOT for cause in causes)
    return (
        f"Cannot write to {target}: {os.strerror(errno.EDQUOT if is_over_quota else errno.ENOSPC)}. "
        "Free some space and run the command again. Previously written files are intact."
    )


def describe_full_temporary_directory() -> str | None:
    """Return a message if TMPDIR is almost full. Ray's processes then exit without reporting the cause."""
    directory = tempfile.gettempdir()
    if (free_bytes := shutil.disk_usage(directory).free) >= MIN_TEMPORARY_BYTES:
        return None
    return (
        f"The temporary directory {directory} has {free_bytes / 1e6:.1f} MB free, and needs at least "
        f"{MIN_TEMPORARY_BYTES / 1e6:.0f} MB. Free some space, or set TMPDIR to another directory."
    )
