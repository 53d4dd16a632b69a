"""Finds, creates and locks the directory of a command's run."""

import hashlib
import json
import logging
import platform
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock, Timeout

from ectsearch import __version__
from ectsearch.data.dataset import SAMPLE_DIRECTORY, DataSet
from ectsearch.errors import UserError
from ectsearch.runs.identity import build_resumed_config, count_explicit_mismatches, list_differences
from ectsearch.runs.overlap import record_used_jets
from ectsearch.runs.parent_directory import get_runs_directory
from ectsearch.runs.run import RUN_FILE_NAME, Run, SearchConfig
from ectsearch.storage.lease import LEASE_FILE_NAME, hold_lease, is_leased
from ectsearch.storage.network import get_local_directory, is_on_network_storage
from ectsearch.storage.paths import is_s3_path, resolve_path

LOCK_FILE_NAME = "driver.lock"
_DIGEST_LENGTH = 8
_RECORDED_PACKAGES = ("torch", "ray", "optuna", "mlflow", "scikit-learn", "numpy")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunLocation:
    """Where a command runs, and with which config.

    Attributes:
        path: The run's resolved directory, which may not exist yet.
        config: The effective config: that of `run`, or the requested config for a new run.
        run: The stored run that the command resumes, if any.
    """

    path: Path
    config: SearchConfig
    run: Run | None


def locate_run(
    config: SearchConfig,
    dataset: DataSet,
    out: Path | str | None = None,
    *,
    parent: Path | None = None,
    suffix: str = "",
) -> RunLocation:
    """Find the run that a command resumes, or the directory of its new run. Nothing is written.

    Args:
        config: The requested config, resolved with this release's defaults.
        dataset: The data set of `config`.
        out: The run's directory. By default, it is `parent/KIND-MODEL-DIGEST` followed by `suffix`.
        parent: The directory of the default directories. Defaults to `get_runs_directory()`.
        suffix: Appended to the default directory's name.

    Raises:
        UserError: If the directory contains a run with different options, or files that are not a run.
    """
    if out is None:
        path = _find_default_directory(config, dataset, resolve_path(parent or get_runs_directory()), suffix)
    else:
        path = resolve_path(Path(out))
    if not (path / RUN_FILE_NAME).exists():
        if _has_unrelated_content(path):
            raise UserError(f"{path} exists and is not a run. Choose another --out.")
        return RunLocation(path, config, None)
    run = Run.open(path)
    if differences := list_differences(run.config, config, dataset):
        raise UserError(
            f"Cannot resume {path}: {'; '.join(differences)}. Repeat its original command, or choose another --out."
        )
    return RunLocation(path, build_resumed_config(run.config, config, dataset), run)


def _find_default_directory(config: SearchConfig, dataset: DataSet, parent: Path, suffix: str) -> Path:
    """Return the directory in `parent` of the stored run that matches `config`, or else that of a new run.

    The digest depends on the defaults of the release that created a run, so existing runs are matched by content.
    """
    prefix = f"{config.kind}-{config.model.rpartition(':')[2]}-"
    matching_runs = []
    for path in parent.glob(f"{prefix}{'[0-9a-f]' * _DIGEST_LENGTH}{suffix}"):
        if (path / RUN_FILE_NAME).exists():
            try:
                run = Run.open(path)
            except UserError as error:
                logger.warning("Skipping a run in %s: %s", parent, error)
                continue
            if not list_differences(run.config, config, dataset):
                matching_runs.append(run)
    if not matching_runs:
        return parent / f"{prefix}{_hash_config(config)}{suffix}"

    def get_sort_key(run: Run) -> tuple[int, str, str]:
        # After a change of defaults, another command's run can match too.
        return count_explicit_mismatches(run.config, config, dataset), run.provenance.get("created", ""), run.path.name

    return min(matching_runs, key=get_sort_key).path


def _hash_config(config: SearchConfig) -> str:
    """Hash `config` without `explicit`, so that equivalent concurrent commands lock the same directory."""
    content = json.dumps(replace(config, explicit=None).serialize(), sort_keys=True)
    return hashlib.sha256(content.encode()).hexdigest()[:_DIGEST_LENGTH]


def _has_unrelated_content(path: Path) -> bool:
    if not path.exists():
        return False
    if not path.is_dir():
        return True
    names = {entry.name for entry in path.iterdir() if entry.suffix != ".partial"} - {LOCK_FILE_NAME, LEASE_FILE_NAME}
    # A concurrent driver may have created `run.json` since the caller checked for it.
    return bool(names) and RUN_FILE_NAME not in names


def create_run_lock(path: Path) -> FileLock:
    """Return the non-blocking lock that excludes other drivers on this machine from the run at `path`."""
    return FileLock(get_local_directory(path) / LOCK_FILE_NAME, timeout=0)


@contextmanager
def _exclude_other_drivers(path: Path) -> Iterator[None]:
    in_use_error = UserError(f"{path} is locked by another ectsearch process. Wait for it, or choose another --out.")
    with ExitStack() as stack:
        try:
            stack.enter_context(create_run_lock(path))
        except Timeout as error:
            raise in_use_error from error
        if is_on_network_storage(path):
            if is_leased(path):
                raise in_use_error
            stack.enter_context(hold_lease(path))
        yield


def _collect_provenance() -> dict[str, str]:
    versions = {"python": platform.python_version(), "ectsearch": __version__}
    versions |= {package: version(package) for package in _RECORDED_PACKAGES}
    provenance = {"created": datetime.now(UTC).isoformat(timespec="seconds"), "platform": platform.platform()}
    return provenance | {f"version.{package}": number for package, number in versions.items()}


def _log_retained_defaults(run: Run, requested: SearchConfig) -> None:
    stored_values, requested_values = (
        config.settings | config.space | {"max_epochs": config.max_epochs} for config in (run.config, requested)
    )
    if retained := [f"{name}={value}" for name, value in stored_values.items() if value != requested_values.get(name)]:
        logger.info("%s keeps the defaults that it started with: %s.", run.path, ", ".join(retained))


@contextmanager
def acquire_run(out: Path | str | None, config: SearchConfig, dataset: DataSet) -> Iterator[Run]:
    """Create or resume a run, and exclude other drivers from it until the context exits.

    Args:
        out: The run's directory, or None for the default directory.
        config: The requested config, resolved with this release's defaults.
        dataset: The data set of `config`.

    Yields:
        The run, whose `config` is the effective config. A resumed run keeps the defaults that it started with.

    Raises:
        UserError: If another driver is using the directory, or `locate_run` rejects it.
    """
    path = locate_run(config, dataset, out).path
    path.mkdir(parents=True, exist_ok=True)
    with _exclude_other_drivers(path):
        location = locate_run(config, dataset, path)  # another driver may have created the run before the lock
        data_path = None if dataset.path == SAMPLE_DIRECTORY.resolve() else str(dataset.path)
        run = location.run or Run(path, uuid.uuid4().hex, config, data_path, _collect_provenance())
        # The file keeps the explicit options of the first command, so that this command always resumes the run.
        run = replace(run, config=replace(location.config, explicit=run.config.explicit), data_path=data_path)
        run.write_run_file()
        run.remove_damaged_files()
        for partial_file in () if is_s3_path(path) else path.rglob(".*.partial"):
            partial_file.unlink(missing_ok=True)
        record_used_jets(run, dataset)
        _log_retained_defaults(run, config)
        yield replace(run, config=location.config)
