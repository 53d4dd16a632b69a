"""Executes a run from its stored state: searches, retrains finalists, selects the winner, and logs to MLflow."""

import logging
import time
from pathlib import Path
from threading import Thread

from ectsearch.data.dataset import DataSet
from ectsearch.options import TuneOptions
from ectsearch.runs.directory import acquire_run
from ectsearch.runs.run import Run, SearchConfig
from ectsearch.runs.trials import Trial, TrialTable, get_best_trials
from ectsearch.search.controller import SearchController
from ectsearch.search.executor import TrialExecutor
from ectsearch.search.journal import Journal
from ectsearch.search.samplers import FinalistSampler, Sampler, SearchSampler
from ectsearch.search.selection import get_finalist_candidates, is_selection_current, save_best_trial
from ectsearch.storage.network import get_local_directory
from ectsearch.tracking.best_trial import log_best_trial
from ectsearch.tracking.tracker import Tracker

# An unresponsive MLflow store must not exhaust the grace period of a batch system.
SHUTDOWN_TIMEOUT_SECONDS = 5

logger = logging.getLogger(__name__)


def execute_run(config: SearchConfig, dataset: DataSet, options: TuneOptions, executor: TrialExecutor) -> Run:
    """Create or resume a run, train its remaining trials, and select its winner.

    Args:
        config: The search configuration. A resumed run keeps the defaults that it started with.
        dataset: The data set that `config` was built for.
        options: Specifies the run's directory, the budget and the observer.
        executor: Trains the trials. It is not started if no trial is pending.
    """
    with acquire_run(None if options.out is None else Path(options.out), config, dataset) as run:
        _SearchRunner(run, dataset, options, executor).run_search()
    return run


class _SearchRunner:
    def __init__(self, run: Run, dataset: DataSet, options: TuneOptions, executor: TrialExecutor) -> None:
        self.run, self.dataset, self.options, self.executor = run, dataset, options, executor
        self.deadline = self._get_deadline()
        self.tracker = Tracker(run)

    def run_search(self) -> None:
        run = self.run
        try:
            trials = self._run_table("trials", SearchSampler(run.config, self.options.max_trial_count), self.deadline)
            finalists = self._run_finalists(trials) if self.options.finalists and get_best_trials(trials) else []
            if not is_selection_current(run, trials, finalists):
                if not finalists and run.read_trials("finalists"):
                    logger.warning("Selecting among the trials only. Add --finalists to include retrained models.")
                save_best_trial(run, self.dataset, trials, finalists)
        except BaseException as error:
            self._log_final_state("failed" if isinstance(error, Exception) else "interrupted")
            raise
        log_best_trial(run, self.tracker)
        run.update_mlflow_ids([*trials, *finalists])

    def _get_deadline(self) -> float | None:
        if self.options.time_budget is None:
            return None
        # A job that is preempted often would otherwise spend a new budget each time, and never finish its finalists.
        if self.options.finalists and self._was_interrupted_in_finalists():
            logger.info("Resuming the interrupted finalists. To continue the search, repeat the command afterwards.")
            return time.monotonic()
        return time.monotonic() + self.options.time_budget

    def _was_interrupted_in_finalists(self) -> bool:
        trials = [*self.run.read_trials(), *self.run.read_trials("finalists")]
        latest_trial = max(trials, key=lambda trial: trial.start_time, default=None)
        return latest_trial is not None and latest_trial.table == "finalists" and not self.run.selection

    def _run_finalists(self, trials: list[Trial]) -> list[Trial]:
        # The best trials were selected with the search's seed, so that seed would overestimate them.
        seeds = [self.run.config.seed + 1 + offset for offset in range(self.options.finalist_seeds)]
        sampler = FinalistSampler(
            get_finalist_candidates(self.run, self.dataset, trials, self.options.finalists), seeds
        )
        return [trial for trial in self._run_table("finalists", sampler) if sampler.is_requested(trial)]

    def _run_table(self, table: TrialTable, sampler: Sampler, deadline: float | None = None) -> list[Trial]:
        run, journal, log_directory = self.run, Journal(self.run, table), get_local_directory(self.run.path)
        controller = SearchController(run, journal, sampler, self._publish_trial, deadline)
        stored_trials = list(journal.trials)
        if stored_trials:
            logger.info("%s already has %d of its %s.", run.path, len(stored_trials), table)
        if has_pending_trial := controller.has_pending_trial():
            try:
                self.executor.start(log_directory, on_starting=self.tracker.prepare_store)
            except BaseException:
                # A rejected command must leave a finished search unchanged.
                if len(journal.trials) > len(stored_trials):
                    journal.discard_last_trial()
                raise
            run.selection_path.unlink(missing_ok=True)
        mlflow_run_ids = {trial.id: trial.mlflow_run_id for trial in run.read_trials(table)}
        for trial in stored_trials:
            trial.mlflow_run_id = mlflow_run_ids.get(trial.id)
            self._publish_trial(trial)
        controller.remove_unused_files(stored_trials)
        if has_pending_trial:
            self.tracker.try_write(lambda: self.tracker.set_search_state("running"))
            self.executor.run_trials(controller, log_directory)
        return journal.trials

    def _publish_trial(self, trial: Trial) -> None:
        self.tracker.log_trials(trial)
        self.run.write_trial(trial)
        if self.options.observe:
            self.options.observe(trial)

    def _log_final_state(self, state: str) -> None:
        if self.tracker.client is not None:
            thread = Thread(
                target=self.tracker.try_write, args=[lambda: self.tracker.set_search_state(state)], daemon=True
            )
            thread.start()
            thread.join(SHUTDOWN_TIMEOUT_SECONDS)
