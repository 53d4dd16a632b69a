"""Inference: computes scores, which are class probabilities or regressed values, on any device."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from ectsearch.data.jets import Jets
from ectsearch.data.schema import COLLECTION_INDEX
from ectsearch.device.hardware import Precision, autocast
from ectsearch.evaluation.device_scoring import DeviceScorer, estimate_edge_counts
from ectsearch.models.layers.linear import WeightCache, use_weight_cache
from ectsearch.models.packed import HostBatch, select_constituents
from ectsearch.models.packing import Batch
from ectsearch.models.tagger import Tagger

# Edge count times model width per CPU batch. This amortises Python overhead and fits in the last-level cache.
CPU_BATCH_ACTIVATION_COUNT = 2_500_000
_ITEM_INDEX = "track_item_index"


class Scorer:
    """Computes scores with a model.

    On a CPU, prepared weights are cached. The cache is cleared when a call finds the model in training mode. If the
    weights change while the model is in evaluation mode, create a new scorer.

    Args:
        model: Tagger to evaluate, on any device.
        precision: Autocast precision.
        cuda_graphs: Whether to capture and replay batches as CUDA graphs on a GPU.
    """

    def __init__(self, model: Tagger, precision: Precision = "auto", cuda_graphs: bool = False) -> None:
        self.model, self.precision = model, precision
        self.prepared_weights: WeightCache = {}
        self.device_scorer = None if model.device.type == "cpu" else DeviceScorer(model, precision, cuda_graphs)

    def __call__(self, jets: Jets) -> np.ndarray:
        """Return the scores of `jets`, `[jet_count, class_count]`. Class 0 is the signal."""
        if not len(jets):
            return np.empty((0, self.model.config.classes), np.float32)
        return self.score_on_device(jets).cpu().numpy()

    def score_on_device(self, jets: Jets) -> Tensor:
        """Return the scores of `jets`, `[jet_count, class_count]`, on the device without synchronising it."""
        return self._score_on_cpu(jets) if self.device_scorer is None else self.device_scorer.score_jets(jets)

    def predict_all(self, jets: Jets) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Return the scores of `jets`, and the outputs of each auxiliary head by task name. No CUDA graph is used.

        The channels of a task's array are its head's `output_names`. A per-jet task has one row per jet. A per-item
        task has one row for every item of its collection in `jets`, in order, which is NaN if the model does not read
        the item: it is beyond `max_tracks`, or in an excluded collection.
        """
        config, heads, item_count = self.model.config, self.model.get_heads(), int(jets.offsets[-1])
        scores = [np.empty((0, config.classes), np.float32)]
        outputs = {
            name: np.full((item_count if head.collection else len(jets), len(head.output_names)), np.nan, np.float32)
            for name, head in heads.items()
        }
        inputs = jets.select_columns(config.columns)
        inputs = select_constituents(replace(inputs, track=inputs.track | {_ITEM_INDEX: np.arange(item_count)}), config)
        for start, batch in self._iter_batches(inputs) if len(jets) else ():
            batch_scores, predictions = self._run_model(self.model.predict_all, batch)
            scores.append(batch_scores[: len(batch)].cpu().numpy())
            for name, values in predictions.items():
                rows = batch.track[_ITEM_INDEX] if heads[name].collection else np.arange(start, start + len(batch))
                outputs[name][rows] = values[: len(rows)].cpu().numpy()
        for name, head in heads.items():
            if head.collection and COLLECTION_INDEX in jets.track:
                collection_index = config.schema.get_collection_index(head.collection)
                outputs[name] = outputs[name][jets.track[COLLECTION_INDEX] == collection_index]
        return np.concatenate(scores), outputs

    @torch.inference_mode()
    def _score_on_cpu(self, jets: Jets) -> Tensor:
        batches = self._iter_batches(jets.select_columns(self.model.config.columns))
        logits = torch.cat([self._run_model(self.model, batch)[: len(batch)] for _, batch in batches])
        return self.model.convert_to_scores(logits)

    def _iter_batches(self, jets: Jets) -> Iterator[tuple[int, Jets]]:
        """Yield `jets` in batches of about `CPU_BATCH_ACTIVATION_COUNT` activations, with each one's start index."""
        config = self.model.config
        cumulative_counts = np.cumsum(estimate_edge_counts(jets.track_counts, config) * config.width)
        batch_count = max(1, round(cumulative_counts[-1] / CPU_BATCH_ACTIVATION_COUNT))
        thresholds = np.arange(1, batch_count) * cumulative_counts[-1] / batch_count
        for start, stop in pairwise(
            np.unique([0, *np.searchsorted(cumulative_counts, thresholds), len(jets)]).tolist()
        ):
            yield start, jets.slice(start, stop)

    @torch.inference_mode()
    def _run_model[Output](self, forward: Callable[[Batch], Output], jets: Jets) -> Output:
        """Return the result of `forward` on a padded batch of `jets`, in evaluation mode."""
        if self.model.training:
            self.model.eval()
            self.prepared_weights.clear()
        batch, device = HostBatch.from_jets(jets, self.model.config), self.model.device
        with autocast(self.precision, device), use_weight_cache(self.prepared_weights):
            return forward(batch.pad_to(batch.shape.round_up()).to(device))
