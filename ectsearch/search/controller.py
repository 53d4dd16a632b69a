"""The state machine of a run's trials: their start order, and the transition after each step's result."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable

from ectsearch.data.tasks import get_task
from ectsearch.errors import UserError
from ectsearch.runs.run import Run
from ectsearch.runs.trials import Trial, TrialStatus, get_best_trials, get_pareto_front
from ectsearch.search.executor import Failure, FailureKind, StepResult, TrialSpec
from ectsearch.search.journal import Journal
from ectsearch.search.pruners import build_pruners, get_eligible_trials
from ectsearch.search.samplers import Sampler
from ectsearch.search.settings import build_trial_config
from ectsearch.storage.atomic import write_bytes

MAX_WORKER_LOSSES_PER_EPOCH = 3
MAX_IDENTICAL_FAILURES = 3


class SearchController:
    """Starts, prunes and finishes the trials of one journal. A `TrialExecutor` trains them.

    Args:
        run: The run that receives the trials' checkpoints.
        journal: The record of the trials. Those that it lists as running are resumed first.
        sampler: Creates each new trial.
        publish: Called with a trial whenever it changes.
        deadline: The value of `time.monotonic()` after which no trial starts and running ones are pruned.
    """

    def __init__(
        self,
        run: Run,
        journal: Journal,
        sampler: Sampler,
        publish: Callable[[Trial], None],
        deadline: float | None = None,
    ) -> None:
        self.run, self.config, self.journal = run, run.config, journal
        self.sampler, self.publish, self.deadline = sampler, publish, deadline
        self._is_searching = journal.table == "trials" and run.config.kind == "tune"
        self._pruners = build_pruners(run.config)
        self._pending_trials = deque(trial for trial in journal.trials if trial.state == "running")
        self._running_ids: set[int] = set()
        self._worker_loss_counts: Counter[tuple[int, int]] = Counter()  # by trial id and epoch count
        # For each trial that this controller has finished: its exception's type, or None if it raised none.
        self._exception_types: list[str | None] = []
        self._incomplete_trials_with_model: list[Trial] = []

    def has_pending_trial(self) -> bool:
        """Return whether `start_trial` has a trial to start. Samples a new one if necessary."""
        # A search attempts at least one trial, even after the deadline.
        has_attempt = self._running_ids or self._exception_types or get_best_trials(self.journal.trials)
        needs_trial = not self._pending_trials and not (self._is_past_deadline() and has_attempt)
        if needs_trial and (trial := self.sampler(self.journal)):
            self._pending_trials.append(trial)
        return bool(self._pending_trials)

    def is_finished(self) -> bool:
        """Return whether the executor may stop. The deadline also ends the wait for a cluster's lost nodes."""
        if self._running_ids:
            return False
        if self._is_past_deadline() and get_best_trials(self.journal.trials):
            return True
        return not self.has_pending_trial()

    def start_trial(self) -> tuple[Trial, TrialSpec]:
        """Mark the next pending trial as running, and return it with the specification for its workers."""
        trial = self._pending_trials.popleft()
        self._running_ids.add(trial.id)
        state_path = self.run.get_state_path(trial)
        spec = TrialSpec(
            build_trial_config(self.config, trial.params, trial.seed),
            get_task(self.config.task, self.config.schema),
            self.journal.latency_table.build_request(trial, self.journal.trials),
            state_path.read_bytes() if state_path.exists() else None,
        )
        self.publish(trial)
        return trial, spec

    def process_result(self, trial: Trial, result: StepResult) -> bool:
        """Record the `result` of a step of `trial`, and return whether the trial takes another step.

        Raises:
            UserError: If the failure of this step ends the whole run.
        """
        if result.failure:
            self._fail_trial(trial, result.failure)
            return False
        self._record_result(trial, result)
        if result.is_finished:
            self._finish_trial(trial, "complete")
        elif reason := self._get_prune_reason(trial):
            self._finish_trial(trial, "pruned", reason)
        else:
            self.publish(trial)
        return trial.state == "running"

    def process_worker_loss(self, trial: Trial, reason: str, was_worker_shared: bool = False) -> None:
        """Queue `trial` to resume from its last epoch, or fail it with `reason` after repeated losses in that epoch.

        The loss is not counted against `trial` if `was_worker_shared`, since another trial may have caused it.
        """
        key = trial.id, trial.epoch_count
        self._worker_loss_counts[key] += not was_worker_shared
        if self._worker_loss_counts[key] < MAX_WORKER_LOSSES_PER_EPOCH:
            self._running_ids.discard(trial.id)
            self._pending_trials.append(trial)
        else:
            self._fail_trial(trial, Failure(FailureKind.EXCEPTION, reason))

    def remove_unused_files(self, trials: Iterable[Trial]) -> None:
        """Remove the trainer state of each finished trial in `trials`, and the models of dominated pruned trials."""
        for trial in trials:
            if trial.state != "running":
                self.run.get_state_path(trial).unlink(missing_ok=True)
                if trial.state != "complete" and self.config.kind == "tune":
                    self._incomplete_trials_with_model.append(trial)
        front = get_pareto_front(get_eligible_trials(self.config, self.journal.trials))
        best_ids = {trial.id for trial in (front if self.config.pareto else front[:1])}
        for trial in [trial for trial in self._incomplete_trials_with_model if trial.id not in best_ids]:
            self.run.get_model_path(trial).unlink(missing_ok=True)
            self._incomplete_trials_with_model.remove(trial)

    def _is_past_deadline(self) -> bool:
        return self.deadline is not None and time.monotonic() > self.deadline

    def _record_result(self, trial: Trial, result: StepResult) -> None:
        self.journal.lock.acquire()  # a driver that lost its lease must not overwrite its successor's files
        # The state is written first, because a resumed trial can rebuild the model and the history from it.
        if result.state is not None:
            write_bytes(self.run.get_state_path(trial), result.state)
        if result.model is not None:
            write_bytes(self.run.get_model_path(trial), result.model)
        if result.latency is not None:
            for updated_trial in self.journal.record_latency(trial, result.latency):
                self.publish(updated_trial)
        for metrics in result.history[trial.epoch_count :]:
            self.journal.record_epoch(trial, metrics)

    def _get_prune_reason(self, trial: Trial) -> str | None:
        if not self._is_searching:
            return None
        for pruner in self._pruners:
            if reason := pruner.get_prune_reason(trial, self.journal.trials):
                return reason
        return "the time budget expired" if self._is_past_deadline() and trial.epoch_count else None

    def _fail_trial(self, trial: Trial, failure: Failure) -> None:
        match failure.kind:
            case FailureKind.USER_ERROR:
                raise UserError(failure.reason)
            case FailureKind.DIVERGED:  # depends on the trial's settings, so it predicts nothing about other trials
                self._finish_trial(trial, "failed", failure.reason)
            case FailureKind.EXCEPTION if self.config.kind == "train":
                raise UserError(f"Training failed. {failure.reason}\nRepeat the command to resume from its last epoch.")
            case FailureKind.EXCEPTION:
                self._finish_trial(trial, "failed", failure.reason, exception_type=failure.reason.partition(":")[0])
                failure_count = len(self._exception_types)
                if failure_count >= MAX_IDENTICAL_FAILURES and len(set(self._exception_types)) == 1:
                    raise UserError(
                        f"Stopped, because all {failure_count} trials raised the same exception type. {failure.reason}"
                    )

    def _finish_trial(
        self, trial: Trial, state: TrialStatus, reason: str = "", exception_type: str | None = None
    ) -> None:
        self._running_ids.discard(trial.id)
        self.journal.finish_trial(trial, state, reason)
        self.publish(trial)
        self.remove_unused_files([trial])
        self._exception_types.append(exception_type)
