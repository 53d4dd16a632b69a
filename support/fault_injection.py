"""Kills a search's driver, worker or raylet, or fills its disk, and checks that its record stays intact. Linux only."""

import ctypes
import random
import shutil
import subprocess
import time
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass

import psutil

from ectsearch.runs.run import Run
from ectsearch.tracking.tracker import get_default_store_uri
from support.commands import COMMAND, get_environment
from support.tiny_search import (
    TIMEOUT_SECONDS,
    build_tiny_search_command,
    check_progress_preserved,
    check_search_record,
    wait_until,
)

FAULT_WEIGHTS = {"worker": 3, "driver": 1, "raylet": 1}
PROCESS_TITLES = {"worker": "ray::RayTrainWorker", "raylet": "raylet/raylet"}
STARTUP_FAULT_FRACTION, MAX_STARTUP_DELAY_SECONDS, MAX_EPOCH_DELAY_SECONDS = 0.3, 10, 1.5
PR_SET_CHILD_SUBREAPER = 36


@dataclass(frozen=True)
class Fault:
    """A fault of `kind`, `delay_seconds` after the driver's start if `is_during_startup`, else after an epoch."""

    kind: str
    is_during_startup: bool
    delay_seconds: float


def sample_faults(seed, fault_count=None, kinds=None):
    """Return faults of the given `kinds`, or else `fault_count` random ones and one full disk, using `seed`."""
    generator = random.Random(seed)
    if not kinds:
        kinds = generator.choices(list(FAULT_WEIGHTS), FAULT_WEIGHTS.values(), k=fault_count)
        kinds.insert(generator.randrange(1, fault_count), "disk")
    startup_flags = [kind in ("driver", "raylet") and generator.random() < STARTUP_FAULT_FRACTION for kind in kinds]
    return [
        Fault(kind, flag, generator.uniform(0, MAX_STARTUP_DELAY_SECONDS if flag else MAX_EPOCH_DELAY_SECONDS))
        for kind, flag in zip(kinds, startup_flags, strict=True)
    ]


@contextmanager
def mount_small_disk(directory):
    """Move the content of `directory` to a 32 MB file system for the block. Requires root."""
    backup_directory = directory.rename(directory.with_name("backup"))
    directory.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", directory], check=True)
    try:
        shutil.copytree(backup_directory, directory, dirs_exist_ok=True)
        yield
    finally:
        (directory / "padding").unlink(missing_ok=True)
        shutil.rmtree(backup_directory)
        shutil.copytree(directory, backup_directory)
        subprocess.run(["umount", directory], check=True)
        backup_directory.replace(directory)


class FaultInjector:
    """A context manager for a tiny search in `directory`. On exit it kills the search's remaining processes."""

    def __init__(self, directory):
        self.directory, self.arguments = directory, build_tiny_search_command(directory)
        self.run_directory, self.log_path = directory / "runs/search", directory / "driver.log"
        self.checked_trials, self.driver = [], None
        # Existing children, such as multiprocessing's resource tracker, do not belong to the search.
        self.unrelated_processes = set(psutil.Process().children(recursive=True))

    def __enter__(self):
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)  # orphans become children, so that they are listed
        return self

    def __exit__(self, *exception_info):
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 0)

    def inject_fault(self, fault):
        """Inject `fault`, wait until the search recovers or exits, and check that it has lost no progress."""
        if fault.kind == "disk" and self.driver:
            self._wait_for_epoch()
            self._stop_driver()
        with mount_small_disk(self.directory / "runs") if fault.kind == "disk" else nullcontext():
            if not self.driver:
                self._start_driver(trial_count=1_000_000)
            if not fault.is_during_startup:
                self._wait_for_epoch()
            time.sleep(fault.delay_seconds)
            self._check_progress()
            self._trigger_fault(fault.kind)
            if fault.kind == "worker":
                self._wait_for_epoch()
            else:
                assert self._wait_for_exit() != 0
        self._check_progress()

    def finish_search(self):
        """Run two more trials without faults, check the whole record, and return the run."""
        if self.driver:
            self._stop_driver()
        trial_count = len(self._read_trials()) + 2
        self._start_driver(trial_count)
        assert self._wait_for_exit() == 0, self.log_path.read_text()
        self._check_progress()
        run = Run.open(self.run_directory)
        check_search_record(run, trial_count, get_default_store_uri(self.directory / "runs"))
        return run

    def list_processes(self, title=""):
        """Return the search's running processes whose title contains `title`."""
        processes = []
        for process in set(psutil.Process().children(recursive=True)) - self.unrelated_processes:
            with suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_ZOMBIE and title in (process.cmdline() or [""])[0]:
                    processes.append(process)
        return processes

    def _read_trials(self):
        return Run.open(self.run_directory).read_trials() if (self.run_directory / "run.json").exists() else []

    def _count_epochs(self):
        return sum(trial.epoch_count for trial in self._read_trials())

    def _start_driver(self, trial_count):
        with self.log_path.open("ab") as log_file:
            command = [*COMMAND, *self.arguments, "--trials", str(trial_count), "--concurrent", "1"]
            self.driver = subprocess.Popen(command, stdout=log_file, stderr=log_file, env=get_environment())

    def _stop_driver(self):
        self.driver.terminate()
        self._wait_for_exit()

    def _wait_for_epoch(self):
        # After a kill, trial.json lags the journal by up to one epoch, so only a second epoch is certainly new.
        expected_count = self._count_epochs() + 2

        def has_trained():
            assert self.driver.poll() is None, f"The driver exited:\n{self.log_path.read_text()}"
            return self._count_epochs() >= expected_count

        wait_until(has_trained, "an epoch")

    def _wait_for_exit(self):
        exit_code, self.driver = self.driver.wait(TIMEOUT_SECONDS), None
        wait_until(lambda: not self.list_processes(), "the driver's processes to exit", 60)
        return exit_code

    def _check_progress(self):
        trials = self._read_trials()
        check_progress_preserved(self.checked_trials, trials)
        self.checked_trials = trials

    def _trigger_fault(self, kind):
        if kind == "driver":
            self.driver.kill()
        elif kind == "disk":
            with suppress(OSError), (self.directory / "runs/padding").open("wb", buffering=0) as padding_file:
                while self.driver.poll() is None:
                    with suppress(OSError):
                        padding_file.write(bytes(shutil.disk_usage(self.directory / "runs").free))
                    time.sleep(0.01)
            assert "No space left on device" in self.log_path.read_text().splitlines()[-1]
        else:
            wait_until(lambda: self.list_processes(PROCESS_TITLES[kind]), f"a {kind}")[0].kill()
