"""Serves MLflow's UI for the runs' store, on loopback and under a secret path."""

import json
import os
import secrets
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from itertools import chain
from pathlib import Path
from urllib.parse import quote, urlsplit

from filelock import Timeout

from ectsearch.errors import UserError
from ectsearch.runs.directory import create_run_lock
from ectsearch.runs.run import RUN_FILE_NAME, Run
from ectsearch.runs.trials import rank_trials
from ectsearch.storage.lease import is_leased
from ectsearch.storage.network import get_local_directory, is_on_network_storage
from ectsearch.storage.paths import resolve_path
from ectsearch.tracking import OFFLINE_VARIABLES
from ectsearch.tracking.best_trial import log_best_trial
from ectsearch.tracking.tracker import Tracker, connect_to_store, describe_store_error, get_tracking_uri

HOST = "127.0.0.1"
DEFAULT_PORT = 5000
COMPARED_TRIAL_COUNT = 8
START_TIMEOUT_SECONDS = 90


@dataclass(frozen=True)
class UiSession:
    """Links into a running MLflow UI.

    Attributes:
        runs_url: The table of all runs.
        comparison_url: The comparison of the best trials, or None if there are no trials.
        server: The server process, or None if the store is a remote tracking server.
    """

    runs_url: str
    comparison_url: str | None
    server: subprocess.Popen[bytes] | None


def _synchronize_run(run: Run, uri: str) -> list[str]:
    """Update the store unless the driver of `run` is doing so, and return its trials' MLflow run ids, best first."""
    trials = run.read_trials()
    with suppress(Timeout), create_run_lock(run.path):
        is_shared = is_on_network_storage(run.path)
        has_remote_driver = is_shared and is_leased(run.path)
        if not (has_remote_driver and os.environ.get("MLFLOW_TRACKING_URI")):
            tracker = Tracker(run, uri)
            all_trials = [*trials, *run.read_trials("finalists")]
            tracker.log_trials(*all_trials)
            if not is_shared:  # on network storage, each machine has a separate store with different ids
                run.update_mlflow_ids(all_trials)
            if run.selection:
                log_best_trial(run, tracker)
            else:
                tracker.try_write(lambda: tracker.set_search_state("running" if has_remote_driver else "interrupted"))
    return [trial.mlflow_run_id for trial in rank_trials(trials) if trial.mlflow_run_id]


def _create_listener(port: int | None) -> socket.socket:
    for candidate in (DEFAULT_PORT, 0) if port is None else (port,):
        with suppress(OSError, OverflowError):
            return socket.create_server((HOST, candidate))
    raise UserError(f"Cannot listen on --port {port}. Choose another port.")


def _wait_until_ready(port: int, log_file: Path) -> None:
    """Send a request, which stays in the socket's backlog until the server accepts it or exits."""
    try:
        with closing(HTTPConnection(HOST, port, timeout=START_TIMEOUT_SECONDS)) as connection:
            connection.request("HEAD", "/")
            connection.getresponse()
    except (OSError, HTTPException) as error:
        raise UserError(f"MLflow's server did not start. See {log_file}.") from error


@contextmanager
def _run_server(uri: str, port: int | None, log_file: Path) -> Iterator[tuple[str, subprocess.Popen[bytes]]]:
    """Yield the server's base URL, which contains its secret, and its process."""
    secret = secrets.token_hex(24)
    environment = OFFLINE_VARIABLES | {"MLFLOW_LOGGING_LEVEL": "ERROR"} | os.environ
    environment["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    # The server inherits the socket, so no other process can take the port and receive the secret.
    with _create_listener(port) as listener, log_file.open("wb") as log_stream:
        settings = {"uri": uri, "secret": secret, "descriptor": listener.fileno()}
        bound_port = listener.getsockname()[1]
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", "ectsearch.tracking.ui_server"],
            env=environment,
            stdin=subprocess.PIPE,
            stdout=log_stream,
            stderr=log_stream,
            bufsize=0,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    with server:
        try:
            assert server.stdin
            server.stdin.write(json.dumps(settings).encode() + b"\n")
            _wait_until_ready(bound_port, log_file)
            yield f"http://{HOST}:{bound_port}/{secret}", server
        finally:
            server.terminate()


def _open_runs(path: Path) -> list[Run]:
    """Return the runs at `path` in order of creation, with trainings before searches."""
    if (path / RUN_FILE_NAME).exists():
        return [Run.open(path)]
    if not (runs := [Run.open(file.parent) for file in path.glob(f"*/{RUN_FILE_NAME}")]):
        raise UserError(f"{path} contains no run. Create one with `ectsearch tune ect`, or pass a run directory.")
    return sorted(runs, key=lambda run: (run.config.kind == "tune", run.provenance.get("created", "")))


@contextmanager
def serve_ui(path: Path, port: int | None) -> Iterator[UiSession]:
    """Synchronize the store with the runs at `path`, and serve MLflow's UI until exit.

    Args:
        path: A run directory or a directory of runs. The newest search is compared, or all trainings if there is none.
        port: Loopback port. If None, `DEFAULT_PORT` or any free port.

    Raises:
        UserError: If there is no run, the store cannot be opened, or the server does not start.
    """
    runs = _open_runs(resolve_path(path))
    uri = get_tracking_uri(runs[0])
    try:
        _, experiment_id = connect_to_store(uri)
    except Exception as error:
        raise UserError(describe_store_error(error, uri)) from error
    ids_by_run = [_synchronize_run(run, uri) for run in runs]
    compared_ids = ids_by_run[-1] if runs[-1].config.kind == "tune" else list(chain.from_iterable(ids_by_run))
    query = "&".join(
        f"{name}={quote(json.dumps(values, separators=(',', ':')))}"
        for name, values in {"runs": compared_ids[:COMPARED_TRIAL_COUNT], "experiments": [experiment_id]}.items()
    )

    def build_session(base_url: str, server: subprocess.Popen[bytes] | None) -> UiSession:
        comparison_url = f"{base_url}/#/compare-runs?{query}" if compared_ids else None
        return UiSession(f"{base_url}/#/experiments/{experiment_id}/runs", comparison_url, server)

    if (url := urlsplit(uri)).scheme in ("http", "https"):
        url_without_credentials = url._replace(netloc=url.netloc.rpartition("@")[2]).geturl()
        yield build_session(url_without_credentials.rstrip("/"), None)
    else:
        log_file = get_local_directory(runs[0].path).parent / "mlflow-server.log"
        with _run_server(uri, port, log_file) as (base_url, server):
            yield build_session(base_url, server)
