"""A trial as Ray Tune runs it. This module imports no torch, so that the trial's actor starts quickly."""

import json
from pathlib import Path
from typing import Any

import ray
from ray.tune import Trainable


def write_route(route_directory: Path, tune_trial_id: str, queue_name: str, slot_index: int) -> None:
    """Record in `route_directory` that `tune_trial_id` runs in the slot `slot_index` of the actor `queue_name`.

    Tune passes a trial nothing but its config, which holds only hyperparameters. Its actor runs on the driver's node.
    """
    (route_directory / tune_trial_id).write_text(json.dumps([queue_name, slot_index]))


class TaggerTrainable(Trainable):
    """Advances a trial on persistent workers. `training_iteration` is its epoch, and 0 is its set-up."""

    def setup(self, config: dict[str, Any], route_directory: Path | None = None) -> None:
        assert route_directory is not None
        self._route_directory = route_directory

    def step(self) -> dict[str, Any]:
        if self.iteration == 0:
            route_path = self._route_directory / self.trial_id
            queue_name, self._slot_index = json.loads(route_path.read_text())
            route_path.unlink()
            self._queue = ray.get_actor(queue_name)
        metrics: Any = ray.get(self._queue.run_step.remote(self._slot_index))
        return metrics | {"training_iteration": metrics["epoch"]}

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True

    def log_result(self, result: dict[str, Any]) -> None:
        pass  # the driver records results
