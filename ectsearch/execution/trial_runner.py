"""The steps of a trial, as one worker runs them."""

import gc
import hashlib

import torch

from ectsearch.data.dataset import DataSet
from ectsearch.data.loader import JetLoader, ShardReader
from ectsearch.device.graphs import is_device_error
from ectsearch.device.random_state import EAGER_LOCK
from ectsearch.errors import UserError, describe_error
from ectsearch.execution.latency import measure_costs
from ectsearch.execution.resources import Allocation
from ectsearch.search.executor import Failure, FailureKind, StepResult, TrialSpec
from ectsearch.training.device_epochs import DeviceEpochRunner
from ectsearch.training.trainer import DivergenceError, Trainer


class TrialRunner:
    """Runs one trial after another on `device`, as worker `rank` of `allocation`. Only rank 0 reports results."""

    def __init__(self, rank: int, allocation: Allocation, device: torch.device) -> None:
        self.rank, self.allocation, self.device = rank, allocation, device
        self._trainer: Trainer | None = None

    def start_trial(self, spec: TrialSpec, dataset: DataSet, read_shards: ShardReader) -> StepResult:
        """Build or restore the trainer of `spec` on `dataset`, read through `read_shards`, and measure latency."""
        with EAGER_LOCK:
            self._trainer = None
            gc.collect()  # frees the previous trial's memory before the next is allocated
        allocation = self.allocation
        loader = JetLoader(dataset, spec.task, read_shards, self.rank, allocation.worker_count, allocation.is_streamed)
        epoch_runner_class = DeviceEpochRunner if allocation.slot_count > 1 else None
        self._trainer = trainer = Trainer(spec.config, loader, self.device, epoch_runner_class)
        if spec.state is not None:
            trainer.restore_state(spec.state)
        if self.rank:
            return StepResult()
        with EAGER_LOCK:
            latency = measure_costs(spec.latency_request, loader, self.device)
        return StepResult(trainer.history, trainer.is_finished, latency, model=trainer.best_model or None)

    def run_epoch(self) -> StepResult:
        """Train the current trial for one epoch."""
        trainer = self._trainer
        assert trainer is not None
        trainer.run_epoch()
        if self.allocation.worker_count > 1 and len(set(trainer.gather_from_workers(_hash_weights(trainer.model)))) > 1:
            raise RuntimeError(f"The workers' weights differ after epoch {len(trainer.history)}.")
        if self.rank:
            return StepResult()
        model = trainer.best_model if trainer.best_epoch == len(trainer.history) else None
        return StepResult(trainer.history, trainer.is_finished, state=trainer.serialize_state(), model=model)

    def classify_error(self, error: Exception) -> Failure | None:
        """Return `error` as the failure of the current trial, or None if the worker must restart."""
        if isinstance(error, DivergenceError):
            return Failure(FailureKind.DIVERGED, f"Diverged: {error}")
        # Other ranks may be waiting for this one, and a CUDA error would fail every later trial. A trial that runs out
        # of memory with the device to itself leaves the device usable.
        is_recoverable = isinstance(error, torch.OutOfMemoryError) and self.allocation.slot_count == 1
        if self.allocation.worker_count > 1 or (is_device_error(error) and not is_recoverable):
            return None
        if isinstance(error, UserError):
            return Failure(FailureKind.USER_ERROR, str(error))
        return Failure(FailureKind.EXCEPTION, describe_error(error))


def _hash_weights(model: torch.nn.Module) -> str:
    weights = torch.cat([values.flatten().float() for values in model.state_dict().values()])
    return hashlib.sha256(weights.cpu().numpy().tobytes()).hexdigest()
