"""The command-line interface. Commands defer their imports, so that `--help` is fast."""

import atexit
import gc
import importlib
import logging
import signal
import sys
from typing import Annotated, NoReturn

import typer

from ectsearch import __version__
from ectsearch.cli import cluster, data, export, paper, results, runs, search
from ectsearch.device.process import limit_spin_waiting, retain_freed_memory
from ectsearch.errors import UserError
from ectsearch.storage.disk_space import describe_full_disk, describe_full_temporary_directory, is_disk_full

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for command in (
    data.prepare,
    data.inspect,
    search.tune,
    search.train,
    runs.trials,
    results.evaluate,
    runs.predict,
    results.report,
    export.export,
    runs.ui,
    cluster.submit,
    cluster.cluster,
    paper.reproduce,
    data.download,
    paper.bench,
):
    app.command()(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


@app.callback()
def apply_global_options(
    modules: Annotated[
        list[str] | None, typer.Option("--import", metavar="MODULE", help="Trust and import a custom model's module.")
    ] = None,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find the best jet tagger for your data and latency budget."""
    for module in modules or ():
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise UserError(f"Cannot import {module} ({error}). Install it, or add it to PYTHONPATH.") from error


class _StandardErrorHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, because the live leaderboard replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def _exit_on_signal(signal_number: int, frame: object) -> NoReturn:
    # A batch system may send the signal twice, and the second one must not interrupt the cleanup.
    signal.signal(signal_number, lambda *_: None)
    sys.exit(128 + signal_number)


def _configure_process() -> None:
    limit_spin_waiting()  # no command module imports torch before it runs
    # Imports create about a million objects, and collecting them would take seconds at startup and at exit.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
    retain_freed_memory()
    package_logger = logging.getLogger("ectsearch")
    package_logger.handlers, package_logger.propagate = [_StandardErrorHandler()], False
    package_logger.setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, _exit_on_signal)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signal.signal(signal.SIGHUP, _exit_on_signal)


def main() -> None:
    """Configure this process, run the command in `sys.argv`, and print expected errors without a traceback."""
    _configure_process()
    try:
        app()
    except Exception as error:
        if is_disk_full(error):
            sys.exit(f"Error: {describe_full_disk(error)}")
        if isinstance(error, UserError):
            sys.exit(f"Error: {error}")
        if isinstance(error, OSError):
            sys.exit(f"Error: {error}. Check the path and its permissions, and run the command again.")
        if message := describe_full_temporary_directory():
            sys.exit(f"Error: {message}")
        raise
