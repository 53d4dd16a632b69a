"""Runs a `SearchController` behind Ray Tune's interfaces: its sampler is a `Searcher`, and its pruners a scheduler."""

import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import ray
from ray import tune
from ray.tune.callback import CallbackList
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from ectsearch.execution.ray.trainable import TaggerTrainable, write_route
from ectsearch.execution.ray.worker_group import WorkerSlot
from ectsearch.runs.trials import Trial
from ectsearch.search.controller import SearchController


class _DriverOnlyMixin:
    """Excludes an object from the copies that Tune makes for `Tuner.restore`. Runs resume from their journal."""

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class TuneSession(_DriverOnlyMixin):
    """Maps Tune's trials to the trials of `controller`, and runs each in one of `slots`.

    Args:
        controller: Samples, prunes and records the trials.
        slots: The worker slots, all free.
        shard_reader_ref: The object reference through which workers read the data set.
        route_directory: A directory on this node, in which a trial's actor finds its slot.
    """

    def __init__(
        self,
        controller: SearchController,
        slots: Sequence[WorkerSlot],
        shard_reader_ref: ray.ObjectRef,
        route_directory: Path,
    ) -> None:
        self._controller, self._shard_reader_ref, self._route_directory = controller, shard_reader_ref, route_directory
        self._free_slots = list(slots)
        self._busy_slots: dict[str, WorkerSlot] = {}  # by Tune's trial id
        self.trials: dict[str, Trial] = {}  # by Tune's trial id
        self.error: Exception | None = None

    def run_tuner(self, callbacks: Sequence[tune.Callback], storage_directory: Path) -> None:
        """Run all trials, report them to the user's `callbacks`, and write Tune's files to `storage_directory`."""
        # Tune schedules only a trial's actor, not its workers. That actor must be on the driver's node, which is the
        # only one that cannot be preempted.
        resources = tune.PlacementGroupFactory([{"CPU": 0, f"node:{ray.util.get_node_ip_address()}": 0.001}])
        trainable = tune.with_parameters(TaggerTrainable, route_directory=self._route_directory)
        tune.Tuner(
            tune.with_resources(trainable, resources),
            tune_config=tune.TuneConfig(
                search_alg=_ControllerSearcher(self),
                scheduler=_ControllerScheduler(self),
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=lambda tune_trial: self.trials[tune_trial.trial_id].name,
                trial_dirname_creator=self._get_directory_name,
            ),
            run_config=tune.RunConfig(
                name=f"{self._controller.journal.table}-{uuid.uuid4().hex[:8]}",
                storage_path=str(storage_directory),
                verbose=0,
                stop=_ErrorStopper(self),
                callbacks=[_EpochCallbacks(self, callbacks)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
        if self.error:
            raise self.error

    def call_storing_error(self, function: Callable[[], Any], default: Any) -> Any:
        """Return `function()`, or `default` once any call has raised. The first exception is stored in `error`.

        Tune would attribute the exception to one trial and continue, but an error of the driver must end the run.
        """
        try:
            return default if self.error else function()
        except Exception as error:
            self.error = error
            return default

    def start_trial(self, tune_trial_id: str) -> dict[str, Any] | str | None:
        """Start a trial as `tune_trial_id`, and return what `Searcher.suggest` returns."""
        controller = self._controller
        slot = next((slot for slot in self._free_slots if slot.group.prepare_slot(slot.index)), None)
        if slot is None or not controller.has_pending_trial():
            return Searcher.FINISHED if controller.is_finished() else None
        trial, spec = controller.start_trial()
        self._free_slots.remove(slot)
        self._busy_slots[tune_trial_id], self.trials[tune_trial_id] = slot, trial
        slot.group.assign_trial(slot.index, spec, self._shard_reader_ref)
        write_route(self._route_directory, tune_trial_id, slot.group.queue_name, slot.index)
        # The `train` command searches nothing, so its config shows all settings.
        return dict(trial.params or controller.config.settings)

    def process_step(self, tune_trial_id: str) -> bool:
        """Pass the last step of `tune_trial_id` to the controller, and return whether the trial continues."""
        trial, slot = self.trials[tune_trial_id], self._busy_slots[tune_trial_id]
        if (result := slot.group.take_result(slot.index)) is None:
            self._controller.process_worker_loss(trial, slot.group.exit_reason, slot.group.was_shared)
        elif self._controller.process_result(trial, result):
            return True
        slot.group.release_slot(slot.index)
        self._free_slots.append(self._busy_slots.pop(tune_trial_id))
        return False

    def process_error(self, tune_trial_id: str) -> None:
        """Pass the last step of `tune_trial_id` to the controller, after Tune has reported that it failed."""
        if self.process_step(tune_trial_id):
            raise RuntimeError("Ray lost a trial's actor after a step. Repeat the command to resume.")

    def _get_directory_name(self, tune_trial: TuneTrial) -> str:
        return f"{self.trials[tune_trial.trial_id].id:04d}-{tune_trial.trial_id}"


class _ControllerSearcher(Searcher):
    def __init__(self, session: TuneSession) -> None:
        super().__init__()
        self._session = session

    def suggest(self, trial_id: str) -> Any:
        return self._session.call_storing_error(lambda: self._session.start_trial(trial_id), Searcher.FINISHED)

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        if error:
            self._session.call_storing_error(lambda: self._session.process_error(trial_id), None)

    def save(self, checkpoint_path: str) -> None:
        pass


class _ControllerScheduler(FIFOScheduler):
    def __init__(self, session: TuneSession) -> None:
        super().__init__()
        self._session = session

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: dict[str, Any]) -> str:
        should_continue = self._session.call_storing_error(lambda: self._session.process_step(trial.trial_id), False)
        return self.CONTINUE if should_continue else self.STOP


class _ErrorStopper(tune.Stopper):
    def __init__(self, session: TuneSession) -> None:
        self._session = session

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self._session.error is not None


class _EpochCallbacks(_DriverOnlyMixin, CallbackList):
    """Adds the driver's fields to each result, and forwards the epoch results to the user's callbacks."""

    def __init__(self, session: TuneSession, callbacks: Sequence[tune.Callback]) -> None:
        super().__init__(list(callbacks))
        self._session = session

    def on_trial_result(self, **info: Any) -> None:  # type: ignore[override]
        trial, result = self._session.trials[info["trial"].trial_id], info["result"]
        result |= trial.cost | {"trial_number": trial.id, "state": trial.state}
        # The set-up step has no validation metrics, and Tune's CSV logger takes its columns from the first result.
        if result["iterations_since_restore"] > 1:
            super().on_trial_result(**info)
