"""Kills a local Ray's processes and removes its scratch directory, even if the driver is killed.

Ray's workers exit when their raylet's process disappears, which never happens in a container without an init process.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

# Ray appends about 70 bytes to the directory's path, and a socket path is limited to 107 bytes.
MAX_TEMP_PATH_BYTES = 22
MAX_KILL_ROUNDS = 5
_MARKER_VARIABLE = "ECTSEARCH_SCRATCH"


def get_marker_environment(scratch_directory: Path) -> dict[str, str]:
    """Return the environment variables that mark a process to be killed when `scratch_directory` is removed."""
    # Without SPT_NOENV, setproctitle overwrites a process's environment with its title.
    return {_MARKER_VARIABLE: str(scratch_directory), "SPT_NOENV": "1"}


def find_marked_processes(scratch_directory: Path) -> Iterator[psutil.Process]:
    """Yield the processes that were started with `get_marker_environment(scratch_directory)`."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(_MARKER_VARIABLE) == str(scratch_directory):
                yield process


def _remove_scratch_directory(scratch_directory: Path) -> None:
    # A raylet or the fork server can start another process after the listing and before it is killed.
    for _ in range(MAX_KILL_ROUNDS):
        if not (processes := list(find_marked_processes(scratch_directory))):
            break
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(processes, timeout=2)
    shutil.rmtree(scratch_directory, ignore_errors=True)


@contextmanager
def create_scratch_directory() -> Iterator[Path]:
    """Create a temporary directory. On exit, kill the processes that are marked with it, and remove it.

    Only the user can access it, because it contains Ray's sockets and the fork server's, which receives Ray's token.
    """
    is_short = len(tempfile.gettempdir().encode()) <= MAX_TEMP_PATH_BYTES
    scratch_directory = Path(tempfile.mkdtemp(prefix="ect", dir=None if is_short else "/tmp"))
    # The watchdog's standard input closes when this process dies. Its new session excludes it from terminal signals.
    with subprocess.Popen(
        [sys.executable, "-P", __file__, scratch_directory],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as watchdog:
        try:
            yield scratch_directory
        finally:
            _remove_scratch_directory(scratch_directory)
            watchdog.kill()


if __name__ == "__main__":
    sys.stdin.read()
    _remove_scratch_directory(Path(sys.argv[1]))
