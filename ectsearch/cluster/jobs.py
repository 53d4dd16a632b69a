"""Submission of searches to a running cluster through Ray's Jobs API."""

import asyncio
import logging
import os
import shlex
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobSubmissionClient

from ectsearch.cluster.command import Command
from ectsearch.cluster.packaging import SPACE_FILE_NAME, copy_job_files, find_model_sources
from ectsearch.environment import set_environment
from ectsearch.errors import UserError
from ectsearch.execution.ray.runtime import TOKEN_HINT
from ectsearch.runs.parent_directory import RUNS_DIRECTORY_VARIABLE, get_runs_directory
from ectsearch.storage.paths import resolve_path

STOP_TIMEOUT_SECONDS = 15
POLL_INTERVAL_SECONDS = 0.5
_COMMAND_METADATA_KEY = "ectsearch.command"


@dataclass(frozen=True)
class Job:
    """A snapshot of a submitted job.

    Attributes:
        id: Ray's submission id.
        status: `pending`, `running`, `succeeded`, `failed` or `stopped`.
        is_finished: Whether `status` is terminal.
        command: The submitted `tune` or `train` command line.
        message: Ray's status message, without the log excerpt.
    """

    id: str
    status: str
    is_finished: bool
    command: str
    message: str

    @classmethod
    def from_details(cls, details: JobDetails) -> Self:
        """Convert Ray's `details` of a job."""
        command = (details.metadata or {}).get(_COMMAND_METADATA_KEY, details.entrypoint)
        status, message = details.status, (details.message or "").partition(", last available logs")[0]
        return cls(str(details.submission_id), status.value.lower(), status.is_terminal(), command, message)


def build_entrypoint(command: Command, python: str) -> str:
    """Return the shell command that runs `command` with the interpreter `python` on the cluster.

    A job starts in a temporary directory, so the path options are appended again with absolute paths. The last
    occurrence of an option takes precedence.
    """
    arguments = [python, "-m", "ectsearch", *command.arguments, "--address", "auto"]
    for option, path in (("--data", command.data), ("--out", command.out)):
        if path:
            arguments += [option, str(resolve_path(path))]
    if command.space:
        arguments += ["--space", SPACE_FILE_NAME]
    return f"exec {shlex.join(arguments)}"


def build_job_environment() -> dict[str, str]:
    """Return the environment variables of a job. Ray logs them and shows them to all users of the cluster.

    Raises:
        UserError: If `MLFLOW_TRACKING_URI` may contain a password.
    """
    environment = {
        RUNS_DIRECTORY_VARIABLE: str(resolve_path(get_runs_directory())),
        "RAY_JOB_STOP_WAIT_TIME_S": str(STOP_TIMEOUT_SECONDS),
    }
    if uri := os.environ.get("MLFLOW_TRACKING_URI"):
        if "@" in uri or "?" in uri:
            raise UserError(
                "MLFLOW_TRACKING_URI may contain a password, which Ray would log. Unset it here, and set it in the "
                "environment of the cluster's head node."
            )
        environment["MLFLOW_TRACKING_URI"] = uri
    return environment


@contextmanager
def _suppress_info_logs() -> Iterator[None]:
    """Disable INFO messages temporarily. Ray's job client sets the level of each of its loggers to INFO."""
    previous_level = logging.root.manager.disable
    logging.disable(max(previous_level, logging.INFO))
    try:
        yield
    finally:
        logging.disable(previous_level)


class JobClient:
    """A client for the Ray dashboard at the URL `address`. Failed requests raise `UserError`."""

    def __init__(self, address: str) -> None:
        url = urlsplit(address)
        if url.scheme not in ("http", "https") or "@" in address or url.query:
            # The value is omitted because it may contain a password.
            raise UserError(
                "--address must be the dashboard's URL without credentials or a query, as in http://127.0.0.1:8265."
            )
        self.address = address
        # In Ray's client, this environment variable and RAY_ADDRESS take precedence over the argument.
        with self._translate_errors(), set_environment({"RAY_API_SERVER_ADDRESS": address}):
            self._client = JobSubmissionClient(address)

    def submit_job(self, command: Command, python: str = "python", code_paths: Sequence[Path] = ()) -> str:
        """Upload the code and start a job, and return the job's id.

        Args:
            command: The command to run.
            python: The cluster's interpreter, which must have ectsearch's dependencies.
            code_paths: Additional modules or packages that the job imports.
        """
        environment = build_job_environment()
        with tempfile.TemporaryDirectory() as directory:
            copy_job_files(Path(directory), command.space, [*find_model_sources(command.model), *code_paths])
            with self._translate_errors():
                return self._client.submit_job(
                    entrypoint=build_entrypoint(command, python),
                    submission_id=f"ectsearch-{uuid.uuid4().hex[:8]}",
                    runtime_env={"working_dir": directory, "env_vars": environment},
                    metadata={_COMMAND_METADATA_KEY: shlex.join(command.arguments)},
                )

    def get_job(self, job_id: str) -> Job:
        """Return the current state of the job `job_id`."""
        with self._translate_errors():
            return Job.from_details(self._client.get_job_info(job_id))

    def list_jobs(self) -> list[Job]:
        """Return the jobs that ectsearch submitted, oldest first."""
        with self._translate_errors():
            jobs = [job for job in self._client.list_jobs() if _COMMAND_METADATA_KEY in (job.metadata or {})]
        return [Job.from_details(job) for job in sorted(jobs, key=lambda job: job.start_time or 0)]

    def stream_log(self, job_id: str, write_text: Callable[[str], object]) -> Job:
        """Pass the entire log of the job `job_id` to `write_text` as it grows, and return the finished job."""

        async def forward_log() -> None:
            async for text in self._client.tail_job_logs(job_id):
                write_text(text)

        self.get_job(job_id)  # raises for an unknown id
        with self._translate_errors():
            asyncio.run(forward_log())
        return self._wait_for_job(job_id)

    def stop_job(self, job_id: str) -> Job:
        """Stop the job `job_id`, and return it once it has finished."""
        with self._translate_errors():
            self._client.stop_job(job_id)
        return self._wait_for_job(job_id)

    def _wait_for_job(self, job_id: str) -> Job:
        while not (job := self.get_job(job_id)).is_finished:
            time.sleep(POLL_INTERVAL_SECONDS)
        return job

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Convert the exceptions of Ray's client to `UserError`, and suppress its INFO messages."""
        try:
            with _suppress_info_logs():
                yield
        except AuthenticationError as error:
            raise UserError(f"The cluster at {self.address} requires a valid token. {TOKEN_HINT}") from error
        except (OSError, aiohttp.ClientError) as error:
            raise UserError(
                f"Cannot connect to a Ray dashboard at {self.address}. Check --address, and any tunnel to it."
            ) from error
        except RuntimeError as error:
            raise UserError(f"{self.address}: {error} `ectsearch submit --list` shows its jobs.") from error
