"""A lease that excludes drivers on other machines from a run on network storage. It needs no synchronised clocks.

filelock's `SoftFileLease` requires a POSIX file system, so it cannot protect a run on S3.
"""

import itertools
import logging
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ectsearch.errors import UserError
from ectsearch.storage.atomic import write_bytes

LEASE_FILE_NAME = "driver.lease"
RENEWAL_SECONDS = 2.0
EXPIRY_SECONDS = 12.0
_PROCESS_TOKEN = uuid.uuid4().hex.encode()

logger = logging.getLogger(__name__)


def _read_lease(directory: Path) -> bytes:
    try:
        return (directory / LEASE_FILE_NAME).read_bytes()
    except FileNotFoundError:
        return b""


def is_leased(directory: Path) -> bool:
    """Return whether a driver is renewing the lease of `directory`.

    A killed driver leaves a lease that no longer changes. Detecting that takes `EXPIRY_SECONDS`.
    """
    if not (initial_content := _read_lease(directory)):
        return False
    logger.info("Checking whether the previous driver of %s is still running.", directory)
    deadline = time.monotonic() + EXPIRY_SECONDS
    while time.monotonic() < deadline:
        time.sleep(RENEWAL_SECONDS / 4)
        if (content := _read_lease(directory)) != initial_content:
            return bool(content)
    return False


def verify_lease(directory: Path) -> None:
    """Raise `UserError` unless this process owns the lease of `directory`.

    A driver that was suspended or disconnected for longer than `EXPIRY_SECONDS` may have been replaced, and must then
    stop writing.
    """
    if not _read_lease(directory).startswith(_PROCESS_TOKEN):
        raise UserError(f"Another ectsearch process has taken over {directory}. Monitor it with `ectsearch trials`.")


@contextmanager
def hold_lease(directory: Path) -> Iterator[None]:
    """Acquire the lease of `directory` unconditionally, and renew it in a thread until the context exits."""
    lease_path, release_event = directory / LEASE_FILE_NAME, threading.Event()

    def renew_until_released() -> None:
        for renewal_count in itertools.count(1):
            if release_event.wait(RENEWAL_SECONDS):
                return
            # The cause of a failed renewal also stops the driver, at its next write.
            with suppress(OSError, UserError):
                verify_lease(directory)
                write_bytes(lease_path, b"%b %d" % (_PROCESS_TOKEN, renewal_count))

    write_bytes(lease_path, _PROCESS_TOKEN)
    renewal_thread = threading.Thread(target=renew_until_released, daemon=True)
    renewal_thread.start()
    try:
        yield
    finally:
        release_event.set()
        renewal_thread.join()
        with suppress(OSError, UserError):
            verify_lease(directory)
            lease_path.unlink()
