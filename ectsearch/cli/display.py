"""Terminal output: leaderboards, progress and run summaries."""

import logging
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ectsearch.evaluation.flat_metrics import read_measurements
from ectsearch.models.registry import get_user_module
from ectsearch.report.text_table import format_table
from ectsearch.runs.finalists import rank_candidates
from ectsearch.runs.run import TRUTH_WARNING, Run
from ectsearch.runs.trials import Trial, get_pareto_front, rank_trials

LIVE_ROW_COUNT = 12
SUMMARY_ROW_COUNT = 10

logger = logging.getLogger(__name__)


def format_value(name: str, value: Any) -> str:
    """Format `value` with the precision appropriate for the metric or setting `name`. None becomes a dash."""
    if value is None:
        return "-"
    if name == "parameters":
        return f"{int(value):,}"
    if not isinstance(value, float):
        return str(value)
    if name in ("auc", "f1", "loss", "accuracy", "r2") or name.endswith(("_accuracy", "_f1", "_r2")):
        return f"{value:.4f}"
    return f"{value:.1f}" if value >= 10 else f"{value:.3g}"


def format_key_values(values: dict[str, Any]) -> str:
    """Format `values` as one line of `name=value` pairs."""
    return "  ".join(f"{name}={format_value(name, value)}" for name, value in values.items())


def format_leaderboard(trials: Sequence[Trial]) -> str:
    """Format the state, metrics and parameters of `trials` as a table, in the given order."""
    if not trials:
        return "No trial has started."
    param_names = list(trials[0].params)
    secondary_names = ("bias", "resolution") if trials[0].objective == "r2" else ("auc", "f1")
    metric_names = list(dict.fromkeys([trials[0].objective, *secondary_names, "latency_us", "parameters"]))
    rows = (
        [str(trial.id), trial.state, str(trial.epoch_count)]
        + [format_value(name, read_measurements(trial.metrics).get(name)) for name in metric_names]
        + [format_value(name, trial.params.get(name)) for name in param_names]
        for trial in trials
    )
    return format_table(["id", "state", "epochs", *metric_names, *param_names], rows)


@contextmanager
def display_progress(live_table: bool) -> Iterator[Callable[[Trial], None]]:
    """Yield a callback that reports each trial update on standard error.

    Args:
        live_table: Whether to show a live leaderboard instead of one line per epoch. Applies only on a terminal.
    """
    try:
        if live_table and sys.stderr.isatty():
            with _display_live_leaderboard() as observe:
                yield observe
        else:
            yield _create_update_logger()
    except KeyboardInterrupt, SystemExit:
        logger.info("Interrupted. All completed epochs are saved. Repeat the command to resume.")
        raise


def print_run_summary(run: Run) -> None:
    """Print the results of the finished `run`, and the commands that use them."""
    config, winner = run.config, run.winner()
    if config.kind == "tune":
        _print_search_tables(run)
        print(f"Winner: {winner.name}  {format_key_values({name: winner.params[name] for name in config.space})}")
    print(f"Validation: {format_key_values(read_measurements(winner.metrics))}")
    print(f"Test: {format_key_values(read_measurements(run.selection['test']))}")
    if config.uses_truth:
        print(TRUTH_WARNING)
    print("\nNext:", *(f"  {command}" for command in _list_next_commands(run)), sep="\n")


def _format_metrics(metrics: dict[str, float], names: Sequence[str]) -> str:
    measurements = read_measurements(metrics)
    return format_key_values({name: measurements[name] for name in names if name in measurements})


def _log_update(trial: Trial) -> None:
    if trial.state != "running":
        metrics = _format_metrics(trial.metrics, (trial.objective, "latency_us"))
        logger.info("%s %s: %s", trial.name, trial.state, "  ".join(filter(None, [metrics, trial.reason])))
    elif trial.history:
        metrics = _format_metrics(trial.history[-1], ("train_loss", "loss", trial.objective, "train_jets_per_s"))
        logger.info("%s, epoch %d: %s", trial.name, trial.epoch_count, metrics)
    elif trial.cost:
        params = {} if trial.candidate_name else trial.params
        logger.info("%s begins: %s", trial.name, format_key_values(params | trial.cost))


def _create_update_logger() -> Callable[[Trial], None]:
    """Return a callback that logs each update once. A resumed or remeasured trial is published again unchanged."""
    logged_events: set[tuple[object, ...]] = set()

    def log_new_update(trial: Trial) -> None:
        event = (trial.name, trial.start_time, trial.state, trial.epoch_count, bool(trial.cost))
        if event not in logged_events:
            logged_events.add(event)
            _log_update(trial)

    return log_new_update


@contextmanager
def _display_live_leaderboard() -> Iterator[Callable[[Trial], None]]:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    trials_by_id: dict[int, Trial] = {}
    with Live(console=Console(stderr=True), auto_refresh=False, transient=True) as live:

        def update_leaderboard(updated_trial: Trial) -> None:
            if updated_trial.state != "running" or updated_trial.candidate_name:
                _log_update(updated_trial)
            if not updated_trial.candidate_name:
                trials_by_id[updated_trial.id] = updated_trial
                visible_trials = [
                    trial
                    for rank, trial in enumerate(rank_trials(trials_by_id.values()))
                    if rank < LIVE_ROW_COUNT or trial.state == "running"
                ]
                live.update(Text(format_leaderboard(visible_trials), no_wrap=True), refresh=True)

        yield update_leaderboard


def _print_search_tables(run: Run) -> None:
    trials, objective = run.read_trials(), run.config.objective
    states = [trial.state for trial in trials]
    state_counts = ", ".join(f"{states.count(state)} {state}" for state in ("complete", "pruned", "failed"))
    print(f"{len(trials)} trials: {state_counts}. Best trials on the validation split:")
    print(format_leaderboard(rank_trials(trials)[:SUMMARY_ROW_COUNT]), end="\n\n")
    if run.config.pareto:
        print("Pareto front of quality and latency (select a model with --trial ID):")
        print(format_leaderboard(get_pareto_front(trials)), end="\n\n")
    if candidates := rank_candidates(run.read_finalists()):
        rows = (
            [
                candidate.name,
                str(len(candidate.trials)),
                "too few jets" if candidate.is_objective_withheld else format_value(objective, candidate.mean_value),
                format_value("std", None if candidate.is_objective_withheld else candidate.standard_deviation),
                format_value("latency_us", candidate.latency_us),
            ]
            for candidate in candidates
        )
        print("Retrained finalists on the validation split:")
        print(format_table(["finalist", "seeds", f"mean {objective}", "std", "latency_us"], rows), end="\n\n")


def _list_next_commands(run: Run) -> list[str]:
    working_directory = Path.cwd()
    path = run.path.relative_to(working_directory) if run.path.is_relative_to(working_directory) else run.path
    user_module = get_user_module(run.config.model)
    program = f"ectsearch --import {user_module}" if user_module else "ectsearch"
    suffixes = {"ui": "", "evaluate": "", "report": " --out report.html", "predict": " FILE --out scores.parquet"}
    if not run.config.uses_truth:
        suffixes["export"] = " --out model.onnx"
    return [f"{program} {command} {shlex.quote(str(path))}{suffix}" for command, suffix in suffixes.items()]
