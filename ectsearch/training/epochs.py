"""The interface for one worker's epochs, and its implementation that builds batches on the host."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ectsearch.data.jets import Jets, rebatch_jets
from ectsearch.data.loader import JetLoader
from ectsearch.data.schema import LABEL
from ectsearch.data.tasks import Task
from ectsearch.device.random_state import use_generator
from ectsearch.evaluation.metrics import list_scoring_columns
from ectsearch.evaluation.scoring import Scorer
from ectsearch.models.tagger import Tagger
from ectsearch.training.augment import get_transformable_columns, mirror_jets
from ectsearch.training.config import TrialConfig
from ectsearch.training.loss import WEIGHT, add_loss_columns, get_flavour_weights, multiply_weights
from ectsearch.training.optimizers.factory import compute_learning_rate
from ectsearch.training.step import Stepper

type Labels = dict[str, np.ndarray]  # the columns [jet_count] of `list_scoring_columns`, in host memory
type BatchOutputs = tuple[Tensor, Labels]  # logits or scores [jet_count, class_count], and their labels
VALIDATION_BATCH_SIZE = 4096


def get_labels(jets: Jets, task: Task) -> Labels:
    """Return the columns of `jets` that the metrics of `task` read."""
    return {name: jets.jet[name] for name in list_scoring_columns(task, jets.columns)}


def concatenate_labels(batches: Sequence[Labels]) -> Labels:
    """Concatenate the labels of one or more `batches`."""
    return {name: np.concatenate([labels[name] for labels in batches]) for name in batches[0]}


class EpochRunner(ABC):
    """Trains and validates `model` on this worker's jets from `loader`, as `trial_config` specifies.

    Attributes:
        stepper: Runs the training steps.
        batch_size: Jets per step on this worker.
        step_count: Steps per epoch.
        jet_count: Training jets per epoch on this worker.
        validation_columns: The columns of the model's inputs and of the labels.
    """

    stepper: Stepper

    def __init__(self, model: Tagger, trial_config: TrialConfig, loader: JetLoader) -> None:
        self.trial_config, self.loader = trial_config, loader
        jets_per_worker = loader.count_jets("train") // loader.worker_count
        self.batch_size = max(1, min(trial_config.train.batch_size // loader.worker_count, jets_per_worker))
        self.step_count = jets_per_worker // self.batch_size
        self.jet_count = self.step_count * self.batch_size
        self.validation_columns = [*model.config.columns, *list_scoring_columns(loader.task, loader.dataset.columns)]

    def get_learning_rate(self, epoch: int, step: int) -> float:
        """Return the learning rate at `step` of `epoch`. Both are zero-based."""
        total_step_count = self.trial_config.max_epochs * self.step_count
        return compute_learning_rate(self.trial_config.train, epoch * self.step_count + step, total_step_count)

    @abstractmethod
    def train_epoch(self, epoch: int, rng: np.random.Generator) -> Iterator[BatchOutputs]:
        """Run the steps of one epoch, and yield their logits and labels.

        Args:
            epoch: The zero-based epoch index.
            rng: Provides the seed for dropout, and then the reflection signs.
        """

    @abstractmethod
    def score_validation_split(self) -> Iterator[BatchOutputs]:
        """Yield the scores and labels of this worker's validation jets, in the data set's order."""


class HostEpochRunner(EpochRunner):
    """Builds batches with NumPy, without static shapes, which is the fastest method on a CPU."""

    def __init__(self, model: Tagger, trial_config: TrialConfig, loader: JetLoader) -> None:
        super().__init__(model, trial_config, loader)
        self.stepper = Stepper(model, trial_config.train, loader.worker_count)
        self.scorer = Scorer(model, trial_config.train.precision)
        self.generator = torch.Generator()

    def train_epoch(self, epoch: int, rng: np.random.Generator) -> Iterator[BatchOutputs]:
        self.generator.manual_seed(int(rng.integers(2**62)))
        batches = rebatch_jets(self._read_training_chunks(epoch, rng), self.batch_size)
        for step, jets in enumerate(islice(batches, self.step_count)):
            with use_generator(self.generator):
                logits = self.stepper(jets, self.get_learning_rate(epoch, step))
            yield logits, get_labels(jets, self.loader.task)

    def _read_training_chunks(self, epoch: int, rng: np.random.Generator) -> Iterator[Jets]:
        model_config, config = self.trial_config.model, self.trial_config.train
        columns = list(dict.fromkeys([*self.validation_columns, *model_config.target_columns]))
        flavour_weights = get_flavour_weights(model_config.schema.classes, config.charm_weight)
        for jets in self.loader.iter_shuffled(self.trial_config.seed, epoch, columns):
            jets = add_loss_columns(jets, self.loader, config.reweight)
            weights = multiply_weights(flavour_weights[jets.jet[LABEL]], jets.jet, config.reweight)
            jets = replace(jets, jet=jets.jet | {WEIGHT: weights})
            yield mirror_jets(jets, rng, get_transformable_columns(model_config)) if config.mirror else jets

    def score_validation_split(self) -> Iterator[BatchOutputs]:
        chunks = self.loader.iter_in_order("valid", self.validation_columns)
        for jets in rebatch_jets(chunks, VALIDATION_BATCH_SIZE):
            with use_generator(self.generator):  # a custom model may sample in eval mode too
                scores = self.scorer.score_on_device(jets)
            yield scores, get_labels(jets, self.loader.task)
