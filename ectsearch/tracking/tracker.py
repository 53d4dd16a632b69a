"""Mirrors a run in MLflow. Each write synchronizes the store with the run, so writes may be repeated or skipped."""

import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag, ViewType
from mlflow.exceptions import MlflowException

from ectsearch.environment import set_default_environment
from ectsearch.errors import UserError, describe_error, list_causes
from ectsearch.runs.finalists import PAPER_CANDIDATE_NAME
from ectsearch.runs.run import TRUTH_WARNING, Run
from ectsearch.runs.trials import Trial
from ectsearch.storage.disk_space import is_disk_full
from ectsearch.storage.network import get_local_directory
from ectsearch.storage.paths import is_s3_path
from ectsearch.tracking import OFFLINE_VARIABLES
from ectsearch.tracking.signals import defer_signals
from ectsearch.tracking.sqlite_store import ARTIFACT_DIRECTORY, REBUILD_HINT, prepare_schema, relocate_artifacts

EXPERIMENT_NAME = "ectsearch"
RETRY_INTERVAL_SECONDS = 30.0
_MLFLOW_STATUSES = {
    "running": "RUNNING",
    "complete": "FINISHED",
    "pruned": "KILLED",
    "failed": "FAILED",
    "interrupted": "SCHEDULED",
}
_PARENT_KEY = "search"
_SQLITE_PREFIX = "sqlite:///"
_CLIENT_VARIABLES = OFFLINE_VARIABLES | {
    # An unreachable tracking server must not block a search.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
_LOG_LEVELS = {
    "mlflow": logging.ERROR,
    "alembic": logging.ERROR,
    "mlflow.store.db.utils": logging.CRITICAL,  # logs a traceback for each database error that it then raises
}

logger = logging.getLogger(__name__)


def get_default_store_uri(directory: Path) -> str:
    """Return the URI of the SQLite store that the runs in `directory` share."""
    return f"{_SQLITE_PREFIX}{directory.resolve() / 'mlflow.db'}"


def get_tracking_uri(run: Run) -> str:
    """Return MLFLOW_TRACKING_URI if it is set, and otherwise the URI of the default store of `run`."""
    return os.environ.get("MLFLOW_TRACKING_URI") or get_default_store_uri(get_local_directory(run.path).parent)


@contextmanager
def apply_client_settings() -> Iterator[None]:
    """Disable MLflow's telemetry, retries and console output until exit. The user's variables take precedence."""
    levels = {} if "MLFLOW_LOGGING_LEVEL" in os.environ else _LOG_LEVELS
    previous_levels = {name: logging.getLogger(name).level for name in levels}
    try:
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
        with set_default_environment(_CLIENT_VARIABLES):
            yield
    finally:
        for name, level in previous_levels.items():
            logging.getLogger(name).setLevel(level)


class _ClientProxy:
    """Calls the methods of `client` with the client settings applied, and optionally with signals deferred."""

    def __init__(self, client: MlflowClient, *, defers_signals: bool) -> None:
        self._client, self._defers_signals = client, defers_signals

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._client, name)

        def call_method(*args: Any, **kwargs: Any) -> Any:
            with defer_signals() if self._defers_signals else nullcontext(), apply_client_settings():
                return method(*args, **kwargs)

        return call_method


def _get_or_create_experiment(client: MlflowClient, artifact_uri: str | None) -> str:
    if not (experiment := client.get_experiment_by_name(EXPERIMENT_NAME)):
        return client.create_experiment(EXPERIMENT_NAME, artifact_uri)
    # A deleted experiment accepts no runs, and its name cannot be reused.
    if experiment.lifecycle_stage == "deleted":
        client.restore_experiment(experiment.experiment_id)
        logger.info("Restored the deleted MLflow experiment %r in order to log to it.", EXPERIMENT_NAME)
    return experiment.experiment_id


@apply_client_settings()
def connect_to_store(uri: str) -> tuple[Any, str]:
    """Open the store at `uri`, creating or migrating it if necessary.

    Returns:
        An object with the methods of `MlflowClient`, and the id of the ectsearch experiment.

    Raises:
        UserError: If a SQLite store has a schema revision that cannot be migrated automatically.
    """
    if not uri.startswith(_SQLITE_PREFIX):
        client = MlflowClient(uri)
        return _ClientProxy(client, defers_signals=False), _get_or_create_experiment(client, None)
    database = Path(uri.removeprefix(_SQLITE_PREFIX).partition("?")[0]).resolve()
    is_default_store = uri != os.environ.get("MLFLOW_TRACKING_URI")
    # Concurrent creation of the database crashes both processes. A signal during a write leaves it locked.
    with FileLock(f"{database}.lock"), defer_signals():
        prepare_schema(database, is_default_store=is_default_store)
        client = MlflowClient(uri)
        experiment_id = _get_or_create_experiment(client, database.with_name(ARTIFACT_DIRECTORY).as_uri())
        artifact_uri = client.get_experiment(experiment_id).artifact_location
        relocate_artifacts(database, artifact_uri, is_default_store=is_default_store)
    return _ClientProxy(client, defers_signals=True), experiment_id


def describe_store_error(error: Exception, uri: str) -> str:
    """Return a message with the cause of `error` in the store at `uri`, and its fix.

    A remote store's URI and error text may contain credentials, so they are omitted.
    """
    if isinstance(error, UserError):
        return str(error)
    if uri.startswith(_SQLITE_PREFIX):
        cause = list_causes(error)[-1]
        is_corrupt = getattr(cause, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT)
        hint = f"It is corrupt, so {REBUILD_HINT}" if is_corrupt else "Check its permissions and the free disk space"
        summary = describe_error(cause).splitlines()[0]
        return f"Cannot write to the MLflow store {uri.removeprefix(_SQLITE_PREFIX)} ({summary}). {hint}."
    if "mlflow db upgrade" in str(error):
        return (
            "The schema revision of the database at MLFLOW_TRACKING_URI does not match the installed MLflow. Back it "
            "up and run `mlflow db upgrade` on it, or upgrade MLflow if the database is newer."
        )
    error_name = error.error_code if isinstance(error, MlflowException) else type(error).__name__
    return (
        f"Cannot write to the MLflow store ({error_name}). Check MLFLOW_TRACKING_URI, its credentials, and that its "
        "server is running."
    )


def _get_trial_key(trial: Trial) -> str:
    return f"{trial.table}/{trial.id}"


def _iterate_epoch_metrics(trial: Trial, first_epoch: int) -> Iterator[Metric]:
    """Yield the metrics of each epoch from `first_epoch`, counted from 1.

    `val_*` metrics belong to the epoch. Unprefixed ones, such as `auc`, belong to the best epoch so far, so that their
    last value equals the leaderboard's.
    """
    for epoch in range(first_epoch, trial.epoch_count + 1):
        epoch_metrics, best_metrics = dict(trial.history[epoch - 1]), trial.get_best_epoch_metrics(epoch)
        timestamp_ms = int(1000 * epoch_metrics.pop("time"))
        values = {f"val_{name}" if name in best_metrics else name: value for name, value in epoch_metrics.items()}
        yield from (Metric(name, value, timestamp_ms, epoch) for name, value in (values | best_metrics).items())


class _LoggedState(NamedTuple):
    """The last values written to an MLflow run whose parameters are logged."""

    epoch_count: int = 0
    latency_us: float | None = None
    status: str = ""


class Tracker:
    """Logs a `train` run as one MLflow run, and a search as a parent run with one child run per trial.

    Attributes:
        run: The run to log.
        uri: The store's URI; `get_tracking_uri(run)` by default.
        client: The MLflow client, or None before the first write and after a failed write.
        experiment_id: The id of the ectsearch experiment, once connected.
        run_ids: MLflow run ids by key, which is `search` for the parent run and `TABLE/ID` for a trial.
        pending_trials: Trials that have changed since they were last written, by key.
    """

    def __init__(self, run: Run, uri: str | None = None) -> None:
        self.run, self.uri = run, uri or get_tracking_uri(run)
        self.client: Any = None
        self.experiment_id = ""
        self.run_ids: dict[str, str] = {}
        self.pending_trials: dict[str, Trial] = {}
        self._logged_states: dict[str, _LoggedState] = {}
        self._deleted_keys: set[str] = set()  # of runs that a user deleted in MLflow
        self._next_retry_time = 0.0
        self._logged_warnings: set[str] = set()

    @property
    def main_run_id(self) -> str:
        """The id of a search's parent run, or of a training's only run. Raises `UserError` if it is deleted."""
        key = _PARENT_KEY if self.run.config.kind == "tune" else "trials/0"
        if key in self._deleted_keys:
            raise UserError(
                f"The MLflow run of {self.run.path} is deleted, so its model cannot be logged. Restore it in MLflow's "
                f"UI, or with `mlflow runs restore --run-id {self.run_ids[key]}`."
            )
        return self.run_ids[key]

    def prepare_store(self) -> None:
        """Create or open a SQLite store in advance, which takes seconds. The first write reports any error."""
        if self.client is None and self.uri.startswith(_SQLITE_PREFIX):
            with suppress(Exception):
                connect_to_store(self.uri)

    def log_trials(self, *trials: Trial) -> None:
        """Write `trials` and set their `mlflow_run_id`, or only queue them if a write has failed recently."""
        self.pending_trials |= {_get_trial_key(trial): trial for trial in trials}
        if time.monotonic() >= self._next_retry_time:
            self.try_write(lambda: None)

    def try_write(self, write: Callable[[], object]) -> bool:
        """Write the pending trials, call `write`, and return whether both succeeded.

        A store error is logged as a warning, so that it cannot fail a trial.
        """
        try:
            with apply_client_settings():
                self._write_pending_trials()
                write()
        except Exception as error:
            self.client, self._next_retry_time = None, time.monotonic() + RETRY_INTERVAL_SECONDS
            # A default store is on the run's disk, so the run's next write would fail with a second message.
            if (
                is_disk_full(error)
                and not is_s3_path(self.run.path)
                and self.uri == get_default_store_uri(self.run.path.parent)
            ):
                raise
            if (warning := describe_store_error(error, self.uri)) not in self._logged_warnings:
                self._logged_warnings.add(warning)
                logger.warning("%s The run is intact: after the fix, repeat the command to update MLflow.", warning)
            return False
        return True

    def set_search_state(self, state: str) -> None:
        """Set the parent run's `state`. Unless it is `running`, also mark the running trials as interrupted."""
        try:
            if _PARENT_KEY in self.run_ids and _PARENT_KEY not in self._deleted_keys:
                self._set_run_state(self.run_ids[_PARENT_KEY], state)
            if state != "running":
                self._interrupt_running_trials()
        except Exception as error:
            # A failed or interrupted search is already reporting an error.
            if state in ("running", "complete") or not is_disk_full(error):
                raise

    def _interrupt_running_trials(self) -> None:
        for key, logged_state in self._logged_states.items():
            if logged_state.status == "RUNNING" and key not in (_PARENT_KEY, *self._deleted_keys):
                self._set_run_state(self.run_ids[key], "interrupted")
                self._logged_states[key] = logged_state._replace(status=_MLFLOW_STATUSES["interrupted"])

    def _write_pending_trials(self) -> None:
        if self.client is None:
            self.client, self.experiment_id = connect_to_store(self.uri)
            self._read_existing_runs()
            if self.run.config.kind == "tune":
                self._ensure_parent_run()
        for key, trial in list(self.pending_trials.items()):
            self._write_trial(trial)
            del self.pending_trials[key]

    def _read_existing_runs(self) -> None:
        query, page_token = f"tags.`ectsearch.run` = '{self.run.id}'", None
        self.run_ids, self._logged_states, self._deleted_keys = {}, {}, set()
        while True:
            page = self.client.search_runs([self.experiment_id], query, ViewType.ALL, page_token=page_token)
            for mlflow_run in page:
                key, metrics = mlflow_run.data.tags["ectsearch.key"], mlflow_run.data.metrics
                self.run_ids[key] = mlflow_run.info.run_id
                if mlflow_run.info.lifecycle_stage == "deleted":
                    self._deleted_keys.add(key)
                if mlflow_run.data.params:
                    self._logged_states[key] = _LoggedState(
                        int(metrics.get("epochs", 0)), metrics.get("latency_us"), mlflow_run.info.status
                    )
            if not (page_token := page.token):
                break

    def _ensure_parent_run(self) -> None:
        config = self.run.config
        space_params = {f"space.{name}": entry for name, entry in config.space.items()}
        fixed_params = {name: value for name, value in config.settings.items() if name not in config.space}
        params = fixed_params | space_params | {"seed": config.seed}
        self._ensure_run(_PARENT_KEY, self.run.path.name, params, {}, time.time())

    def _ensure_run(self, key: str, name: str, params: dict[str, Any], tags: dict[str, str], start_time: float) -> None:
        """Create the MLflow run for `key` and log its parameters, skipping whichever step is already done."""
        config = self.run.config
        if key not in self.run_ids:
            tags = tags | self.run.provenance | {"ectsearch.run": self.run.id, "ectsearch.key": key}
            if config.uses_truth:
                name = f"{name} [TRUTH VERTICES]"
                tags |= {"truth_vertices": "true", "mlflow.note.content": TRUTH_WARNING}
            mlflow_run = self.client.create_run(self.experiment_id, int(1000 * start_time), tags, name)
            self.run_ids[key] = mlflow_run.info.run_id
        if key not in self._logged_states and key not in self._deleted_keys:
            common_params = {
                "model": config.model,
                "task": config.task,
                "recipe": config.recipe,
                "max_epochs": config.max_epochs,
                "objective": config.objective,
            }
            params = common_params | params | {"data_fingerprint": config.data_fingerprint}
            self.client.log_batch(self.run_ids[key], params=[Param(name, str(value)) for name, value in params.items()])
            self._logged_states[key] = _LoggedState()

    def _write_trial(self, trial: Trial) -> None:
        key = _get_trial_key(trial)
        params = self.run.get_trial_settings(trial) | {"seed": trial.seed}
        params |= {"recipe": PAPER_CANDIDATE_NAME} if trial.candidate_name == PAPER_CANDIDATE_NAME else {}
        if self.run.config.kind == "tune":
            tags = {"mlflow.parentRunId": self.run_ids[_PARENT_KEY]}
            self._ensure_run(key, trial.name, params, tags, trial.start_time)
        else:
            self._ensure_run(key, self.run.path.name, params, {}, trial.start_time)
        run_id = trial.mlflow_run_id = self.run_ids[key]
        if key in self._deleted_keys:
            return
        logged_state = self._logged_states[key]
        state = _LoggedState(trial.epoch_count, trial.cost.get("latency_us"), _MLFLOW_STATUSES[trial.state])
        if state.latency_us != logged_state.latency_us:
            # The current timestamp makes a measurement on another device supersede the earlier one.
            cost_metrics = [Metric(name, value, int(1000 * time.time()), 0) for name, value in trial.cost.items()]
            self.client.log_batch(run_id, cost_metrics, tags=[RunTag("latency_device", trial.latency_device)])
        if state.epoch_count > logged_state.epoch_count or (trial.cost and logged_state.latency_us is None):
            # MLflow deduplicates identical points and `epochs` is written last, so a partial batch is resent safely.
            timestamp_ms = int(1000 * (trial.history[-1]["time"] if trial.history else trial.start_time))
            metrics = list(_iterate_epoch_metrics(trial, logged_state.epoch_count + 1))
            metrics.append(Metric("epochs", state.epoch_count, timestamp_ms, state.epoch_count))
            self.client.log_batch(run_id, metrics)
        if state.status != logged_state.status:
            self._set_run_state(run_id, trial.state, trial.reason)
        self._logged_states[key] = state

    def _set_run_state(self, run_id: str, state: str, reason: str = "") -> None:
        self.client.set_tag(run_id, "state", state)
        if reason:
            self.client.set_tag(run_id, "reason", reason)
        if state == "running":
            self.client.update_run(run_id, _MLFLOW_STATUSES[state])
        else:
            self.client.set_terminated(run_id, _MLFLOW_STATUSES[state])
