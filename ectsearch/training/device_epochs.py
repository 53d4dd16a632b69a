"""Epochs whose batches are built on the device. The host draws only the jet order and the reflection signs."""

from collections.abc import Iterator

import numpy as np

from ectsearch.batching.capacity import ShapePlanner
from ectsearch.data.loader import JetLoader
from ectsearch.data.schema import COLLECTION_INDEX, LABEL
from ectsearch.evaluation.device_scoring import DeviceScorer
from ectsearch.models.packed import select_constituents
from ectsearch.models.tagger import Tagger
from ectsearch.training.augment import MIRROR_COLUMN_GROUPS, draw_mirror_signs, mirror_columns
from ectsearch.training.config import TrialConfig
from ectsearch.training.device_data import ResidentSplit, StreamedSplit, get_resident_data
from ectsearch.training.device_step import DeviceStepper
from ectsearch.training.epochs import BatchOutputs, EpochRunner, Labels, get_labels

SHAPE_SAMPLE_JET_COUNT = 100_000
# Compilation takes one to two minutes, and saves a few milliseconds per step. A threshold based on measured time would
# make a trial's rounding depend on the machine's load.
MIN_COMPILED_STEP_COUNT = 50_000


class DeviceEpochRunner(EpochRunner):
    """Builds the same batches as `HostEpochRunner` on the device. It shares no random state with other trials."""

    stepper: DeviceStepper

    def __init__(self, model: Tagger, trial_config: TrialConfig, loader: JetLoader) -> None:
        super().__init__(model, trial_config, loader)
        config, device = trial_config.train, model.device
        self.resident_data = None if loader.is_streamed else get_resident_data(loader, model.config, device)
        self.split: ResidentSplit | StreamedSplit
        if self.resident_data:
            self.split = self.resident_data.train
            sample_track_counts = self.split.store.host_track_counts[:SHAPE_SAMPLE_JET_COUNT]
        else:
            self.split = StreamedSplit(loader, model.config, self.batch_size, device)
            columns = [name for name in ("track_pt", COLLECTION_INDEX, LABEL) if name in loader.dataset.columns]
            sample = loader.read_sample("train", SHAPE_SAMPLE_JET_COUNT, columns)
            sample_track_counts = select_constituents(sample, model.config).track_counts
        planner = ShapePlanner(sample_track_counts, self.batch_size, trial_config.model)
        is_compiled = device.type == "cuda" and trial_config.max_epochs * self.step_count >= MIN_COMPILED_STEP_COUNT
        self.stepper = DeviceStepper(model, config, self.split.store, planner, loader.worker_count, is_compiled)
        self.scorer = DeviceScorer(model, config.precision, config.cuda_graphs)

    def train_epoch(self, epoch: int, rng: np.random.Generator) -> Iterator[BatchOutputs]:
        self.stepper.graph_runner.generator.manual_seed(int(rng.integers(2**62)))
        epoch_shards, step = self.loader.get_epoch_shards(self.trial_config.seed, epoch), 0
        shard_offsets = self.split.load_shards([epoch_shard.shard for epoch_shard in epoch_shards])
        indices, signs = np.zeros(0, np.int64), np.zeros((len(MIRROR_COLUMN_GROUPS), 0), np.int8)
        for epoch_shard, shard_offset in zip(epoch_shards, shard_offsets, strict=True):
            order = epoch_shard.draw_order()
            indices = np.concatenate([indices, shard_offset + order])
            signs = np.concatenate([signs, draw_mirror_signs(rng, len(order))], axis=1)
            step_count = len(indices) // self.batch_size
            used_count = step_count * self.batch_size
            if step_count:
                logits = self.stepper.run_steps(
                    indices[:used_count].reshape(step_count, -1),
                    signs[:, :used_count].reshape(len(signs), step_count, -1).swapaxes(0, 1),
                    np.array([self.get_learning_rate(epoch, step + offset) for offset in range(step_count)]),
                )
                yield logits, self._get_training_labels(indices[:used_count], signs[:, :used_count])
            indices, signs = self.split.keep_jets(indices[used_count:]), signs[:, used_count:]
            step += step_count

    def _get_training_labels(self, indices: np.ndarray, signs: np.ndarray) -> Labels:
        """Return the labels at `indices`. A regression's target is reflected by `signs`, as it is in the batches."""
        labels = {name: values[indices] for name, values in self.split.labels.items()}
        if self.trial_config.train.mirror:
            labels |= mirror_columns(labels, signs, lambda per_jet: per_jet[:0], self.stepper.transformable_columns)
        return labels

    def score_validation_split(self) -> Iterator[BatchOutputs]:
        if self.resident_data is None:
            for jets in self.loader.iter_in_order("valid", self.validation_columns):
                yield self.scorer.score_jets(jets), get_labels(jets, self.loader.task)
        elif jet_range := self.loader.get_worker_range("valid"):
            split = self.resident_data.valid
            labels = {name: values[jet_range.start : jet_range.stop] for name, values in split.labels.items()}
            yield self.scorer.score_stored(split.store, jet_range), labels
