"""The single record of a search: Optuna's journal. The run's `trial.json` files and MLflow mirror it."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import optuna
from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend, JournalFileBackend
from optuna.trial import FrozenTrial, TrialState

from ectsearch.evaluation.flat_metrics import drop_withheld
from ectsearch.runs.run import Run
from ectsearch.runs.trials import Trial, TrialStatus, TrialTable, deserialize_trial_identity, serialize_trial_identity
from ectsearch.search.executor import Cost, LatencyResult
from ectsearch.search.journal_segments import SegmentBackend, merge_segments
from ectsearch.search.latency_table import LatencyTable
from ectsearch.search.pruners import get_rung_value
from ectsearch.storage.lease import verify_lease
from ectsearch.storage.network import is_on_network_storage
from ectsearch.storage.paths import is_s3_path

_OPTUNA_STATES: dict[TrialStatus, TrialState] = {
    "running": TrialState.RUNNING,
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}


@contextmanager
def silence_optuna() -> Iterator[None]:
    """Limit Optuna's logging to errors inside the block."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class _LeaseLock:
    """Replaces Optuna's lock file, which would outlive a killed driver. The driver already holds the run's lock."""

    def __init__(self, run_directory: Path) -> None:
        self._run_directory, self._has_lease = run_directory, is_on_network_storage(run_directory)

    def acquire(self) -> bool:
        if self._has_lease:
            verify_lease(self._run_directory)
        return True

    def release(self) -> None:
        pass


def _open_backend(path: Path, lock: _LeaseLock) -> BaseJournalBackend:
    merge_segments(path)
    if is_s3_path(path):
        return SegmentBackend(path)
    if path.exists():
        # A kill or a full disk can leave a partial last line, which would corrupt the next entry.
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
    return JournalFileBackend(str(path), lock)  # type: ignore[arg-type]


class Journal:
    """The trials of one `table` of `run`, as an Optuna study.

    The study also contains rejected proposals, so Optuna's trial numbers differ from `Trial.id`.

    Attributes:
        study: The Optuna study, for samplers.
        trials: The trials in order of their ids. The methods of this class update them in place.
        latency_table: The latency of each architecture.
        lock: Its `acquire` raises `UserError` if another driver has taken over the run.
    """

    @silence_optuna()
    def __init__(self, run: Run, table: TrialTable) -> None:
        self.config, self.table = run.config, table
        self.lock = _LeaseLock(run.path)
        self._path = run.path / "journal.log"
        storage = JournalStorage(_open_backend(self._path, self.lock))
        directions: Any = ["maximize", "minimize"] if run.config.pareto else ["maximize"]
        self.study = optuna.create_study(storage=storage, study_name=table, directions=directions, load_if_exists=True)
        self.trials: list[Trial] = []
        self._optuna_trials: dict[int, optuna.Trial] = {}  # of running trials, by id
        study_id = storage.get_study_id_from_name(table)
        for frozen_trial in self.study.get_trials(deepcopy=False):
            if frozen_trial.user_attrs.get("trial"):
                self.trials.append(self._read_trial(frozen_trial))
                if frozen_trial.state == TrialState.RUNNING:
                    storage_id = storage.get_trial_id_from_study_id_trial_number(study_id, frozen_trial.number)
                    self._optuna_trials[self.trials[-1].id] = optuna.Trial(self.study, storage_id)
            elif frozen_trial.state == TrialState.RUNNING:
                self.study.tell(frozen_trial.number, state=TrialState.FAIL)
        self.latency_table = LatencyTable(run.config, storage, self.study)
        self._update_costs()

    def create_trial(
        self, proposal: optuna.Trial, params: dict[str, Any], seed: int, candidate_name: str = ""
    ) -> Trial:
        """Record `proposal` as a running trial with `params` and `seed`. A finalist has a `candidate_name`."""
        trial = Trial(
            len(self.trials),
            params,
            seed,
            self.config.objective,
            self.table,
            candidate_name=candidate_name,
            start_time=time.time(),
        )
        proposal.set_user_attr("trial", serialize_trial_identity(trial))
        self.trials.append(trial)
        self._optuna_trials[trial.id] = proposal
        return trial

    def discard_last_trial(self) -> None:
        """Undo the last `create_trial`. The trial must not have been published."""
        optuna_trial = self._optuna_trials.pop(self.trials.pop().id)
        optuna_trial.set_user_attr("trial", None)
        self.study.tell(optuna_trial, state=TrialState.FAIL)

    def record_latency(self, trial: Trial, result: LatencyResult) -> list[Trial]:
        """Record the measurements `result` of `trial`, and return the earlier trials whose cost they change."""
        self.latency_table.record_result(result)
        if not trial.cost:
            self.latency_table.update_cost(trial)
            self.record_cost(trial, trial.cost)
        return self._update_costs()

    def record_cost(self, trial: Trial, cost: Cost) -> None:
        """Record the latency and parameter count in `cost` for `trial`."""
        self._optuna_trials[trial.id].set_user_attr("cost", cost)
        trial.cost = cost

    def record_epoch(self, trial: Trial, metrics: dict[str, float]) -> None:
        """Record the `metrics` of the next epoch of `trial`, with the current Unix time."""
        optuna_trial, metrics = self._optuna_trials[trial.id], drop_withheld(metrics) | {"time": time.time()}
        optuna_trial.set_user_attr(f"epoch {trial.epoch_count + 1}", metrics)
        trial.history.append(metrics)
        if not self.config.pareto:  # Optuna has no intermediate values for several objectives
            optuna_trial.report(get_rung_value(trial, trial.epoch_count), trial.epoch_count)

    def finish_trial(self, trial: Trial, state: TrialStatus, reason: str = "") -> None:
        """Record the final `state` of `trial`, and the `reason` if it was pruned or failed."""
        optuna_trial = self._optuna_trials.pop(trial.id)
        if reason:
            optuna_trial.set_user_attr("reason", reason)
        values = [trial.value, trial.cost["latency_us"]][: len(self.study.directions)] if state == "complete" else None
        self.study.tell(optuna_trial, values, _OPTUNA_STATES[state])
        trial.state, trial.reason = state, reason

    def _update_costs(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.cost and self.latency_table.update_cost(trial)]

    def _read_trial(self, frozen_trial: FrozenTrial) -> Trial:
        attributes = frozen_trial.user_attrs
        state = next(name for name, optuna_state in _OPTUNA_STATES.items() if optuna_state == frozen_trial.state)
        return Trial(
            **deserialize_trial_identity(attributes["trial"], self._path),
            objective=self.config.objective,
            table=self.table,
            state=state,
            history=[metrics for name, metrics in attributes.items() if name.startswith("epoch ")],
            cost=attributes.get("cost", {}),
            reason=attributes.get("reason", "") if state != "running" else "",
        )
