"""The training loop, which the caller advances one epoch at a time."""

import math
import time
from collections import deque
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import distributed

from ectsearch.data.jets import Jets
from ectsearch.data.loader import JetLoader
from ectsearch.data.schema import LABEL
from ectsearch.device.random_state import use_generator, use_seed
from ectsearch.evaluation.auxiliary import compute_auxiliary_metrics
from ectsearch.evaluation.metrics import Scores, compute_basic_metrics
from ectsearch.evaluation.objective import compute_validation_metrics
from ectsearch.evaluation.scoring import Scorer
from ectsearch.models.heads import TargetScaler
from ectsearch.models.tagger import Tagger
from ectsearch.training import checkpoint
from ectsearch.training.config import TrialConfig
from ectsearch.training.device_epochs import DeviceEpochRunner
from ectsearch.training.epochs import BatchOutputs, EpochRunner, HostEpochRunner, concatenate_labels

NORMALIZATION_JET_COUNT = 100_000
# Training metrics use only the last jets of an epoch, so that memory use does not grow with the data set.
TRAIN_METRIC_JET_COUNT = 32_768
# The auxiliary metrics need a second forward pass, so they use only the first validation jets.
AUXILIARY_METRIC_JET_COUNT = 1024

_normalization_cache: dict[tuple[object, ...], list[dict[str, Any]]] = {}


class DivergenceError(Exception):
    """The model's parameters or scores are not finite."""


class Trainer:
    """Builds and trains the model of one trial, on one of its data-parallel workers.

    Args:
        trial_config: The trial's settings, seed and objective.
        loader: This worker's loader.
        device: The device to train on.
        epoch_runner_class: Defaults to `HostEpochRunner` on a CPU, and to `DeviceEpochRunner` otherwise.

    Attributes:
        model: The model, with its current weights.
        history: The metrics of each completed epoch.
        best_model: The serialized checkpoint of `best_epoch`. It is empty before the first epoch.
    """

    def __init__(
        self,
        trial_config: TrialConfig,
        loader: JetLoader,
        device: torch.device,
        epoch_runner_class: type[EpochRunner] | None = None,
    ) -> None:
        self.trial_config, self.loader = trial_config, loader
        epoch_runner_class = epoch_runner_class or (HostEpochRunner if device.type == "cpu" else DeviceEpochRunner)
        with use_seed(trial_config.seed):
            self.model = Tagger(trial_config.model)
            _fit_normalization(self.model, loader)
            self.epoch_runner = epoch_runner_class(self.model.to(device), trial_config, loader)
        self.history: list[dict[str, float]] = []
        self.best_model = b""

    @property
    def best_epoch(self) -> int:
        """The one-based index of the epoch with the highest validation objective."""
        return 1 + int(np.argmax([metrics[self.trial_config.objective] for metrics in self.history]))

    @property
    def is_finished(self) -> bool:
        """Whether `max_epochs` is reached, or the objective has not improved for `patience` epochs."""
        epoch_count = len(self.history)
        if epoch_count >= self.trial_config.max_epochs:
            return True
        return epoch_count > 0 and epoch_count - self.best_epoch >= self.trial_config.train.patience

    def run_epoch(self) -> dict[str, float]:
        """Train and validate for one epoch, append its metrics to `history`, and return them.

        Raises:
            DivergenceError: A parameter or buffer is NaN, or a score is not finite.
        """
        start_time = time.perf_counter()
        train_scores = self._train_epoch()
        train_seconds = time.perf_counter() - start_time
        validation_scores = self._gather_scores(list(self.epoch_runner.score_validation_split()))
        epoch_seconds = time.perf_counter() - start_time
        self._check_finite(train_scores, validation_scores)
        metrics = compute_validation_metrics(validation_scores, self.trial_config.objective)
        metrics |= self._measure_auxiliary_tasks()
        if train_scores.is_measurable:
            metrics |= {f"train_{name}": value for name, value in compute_basic_metrics(train_scores).items()}
        metrics |= {
            "train_jets_per_s": self.epoch_runner.jet_count * self.loader.worker_count / train_seconds,
            "step_seconds": epoch_seconds,
        }
        self.history.append(metrics)
        if self.best_epoch == len(self.history):
            self.best_model = checkpoint.serialize_model(self.model, self.loader)
        return metrics

    def serialize_state(self) -> bytes:
        """Return the state that `restore_state` needs to resume after the last completed epoch."""
        best_model = torch.frombuffer(bytearray(self.best_model), dtype=torch.uint8)
        stepper_state = self.epoch_runner.stepper.state_dict()
        return checkpoint.serialize_state({"stepper": stepper_state, "history": self.history, "best_model": best_model})

    def restore_state(self, state: bytes) -> None:
        """Load `state` from `serialize_state`. Call this before the first `run_epoch`."""
        content = checkpoint.deserialize_state(state, "The interrupted trial's state")
        self.epoch_runner.stepper.load_state_dict(content["stepper"])
        self.history, self.best_model = content["history"], content["best_model"].numpy().tobytes()

    def gather_from_workers[Value](self, local_value: Value) -> list[Value]:
        """Return every worker's `local_value`, ordered by rank. All workers must call this."""
        values = [local_value] * self.loader.worker_count
        if self.loader.worker_count > 1:
            distributed.all_gather_object(values, local_value)
        return values

    def _train_epoch(self) -> Scores:
        """Run the next epoch's steps, and return the scores of its last `TRAIN_METRIC_JET_COUNT` jets."""
        epoch, batch_size = len(self.history), self.epoch_runner.batch_size
        # Seeding each epoch separately makes a resumed training identical to an uninterrupted one.
        rng = np.random.default_rng([self.trial_config.seed, epoch, 0, self.loader.rank + 1])
        metric_jet_count = batch_size * math.ceil(TRAIN_METRIC_JET_COUNT / batch_size / self.loader.worker_count)
        recent_outputs: deque[BatchOutputs] = deque()
        buffered_jet_count = 0
        for outputs in self.epoch_runner.train_epoch(epoch, rng):
            recent_outputs.append(outputs)
            buffered_jet_count += len(outputs[0])
            while buffered_jet_count - len(recent_outputs[0][0]) >= metric_jet_count:
                buffered_jet_count -= len(recent_outputs.popleft()[0])
        self._average_buffers()
        logits = torch.cat([batch_logits for batch_logits, _ in recent_outputs])[-metric_jet_count:]
        labels = concatenate_labels([batch_labels for _, batch_labels in recent_outputs])
        labels = {name: values[-metric_jet_count:] for name, values in labels.items()}
        return self._gather_scores([(self.model.convert_to_scores(logits), labels)])

    @cached_property
    def _auxiliary_sample(self) -> Jets:
        columns = dict.fromkeys([*self.epoch_runner.validation_columns, *self.model.config.target_columns])
        return self.loader.read_sample("valid", AUXILIARY_METRIC_JET_COUNT, list(columns))

    def _measure_auxiliary_tasks(self) -> dict[str, float]:
        """Return each auxiliary task's validation metric. Rank 0 computes them for all workers."""
        config, metrics = self.model.config, dict[str, float]()
        if not config.auxiliary_tasks:
            return metrics
        if self.loader.rank == 0:
            jets, scorer = self._auxiliary_sample, Scorer(self.model, self.trial_config.train.precision)
            # A custom model may sample in eval mode too.
            with use_generator(torch.Generator(self.model.device).manual_seed(self.trial_config.seed)):
                _, predictions = scorer.predict_all(jets)
            metrics = compute_auxiliary_metrics(jets, predictions, config)
        return self.gather_from_workers(metrics)[0]

    def _average_buffers(self) -> None:
        """Average the batch-norm statistics, which each worker accumulates separately during an epoch."""
        if self.loader.worker_count > 1:
            for buffer in self.model.network.buffers():
                if buffer.is_floating_point():
                    distributed.all_reduce(buffer)
                    buffer /= self.loader.worker_count

    def _gather_scores(self, outputs: list[BatchOutputs]) -> Scores:
        """Return the scores of all workers, so that every worker computes the same metrics and stops together."""
        outputs_by_rank = self.gather_from_workers([(scores.cpu().numpy(), labels) for scores, labels in outputs])
        batches = [batch for rank_outputs in outputs_by_rank for batch in rank_outputs]
        all_scores = np.concatenate([scores for scores, _ in batches])
        return Scores.from_columns(self.loader.task, all_scores, concatenate_labels([labels for _, labels in batches]))

    def _check_finite(self, *all_scores: Scores) -> None:
        # The scores are not sufficient, because a ReLU kernel can map a layer's NaN outputs to 0.
        state = torch.cat([tensor.detach().flatten() for tensor in (*self.model.parameters(), *self.model.buffers())])
        if state.isnan().any() or not all(np.isfinite(scores.probabilities).all() for scores in all_scores):
            epoch, lr = len(self.history) + 1, self.trial_config.train.lr
            raise DivergenceError(f"Non-finite parameters or scores in epoch {epoch} with lr={lr:g}. Reduce lr.")


def _fit_normalization(model: Tagger, loader: JetLoader) -> None:
    """Fit the input and target scales of `model` to training jets. Trials with the same columns reuse the result."""
    config = model.config
    modules = [model.features, *(module for module in model.modules() if isinstance(module, TargetScaler))]
    input_key = (config.columns, tuple(config.collections), config.features, config.vertices, config.max_tracks)
    key = (loader.dataset.fingerprint, loader.task, config.schema, input_key, config.target_columns)
    if key not in _normalization_cache:
        jets = loader.read_sample("train", NORMALIZATION_JET_COUNT, [*config.columns, *config.target_columns, LABEL])
        model.features.fit(jets)
        model.fit_targets(jets)
        _normalization_cache[key] = [deepcopy(module.state_dict()) for module in modules]
    for module, state in zip(modules, _normalization_cache[key], strict=True):
        module.load_state_dict(state)
