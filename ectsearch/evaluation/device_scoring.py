"""Inference with batches that are built on the model's device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ectsearch.batching.capacity import ShapePlanner
from ectsearch.batching.step_table import StepTable
from ectsearch.batching.store import JetStore
from ectsearch.data.jets import Jets
from ectsearch.device.compilation import OptionalCompiler
from ectsearch.device.graphs import GraphRunner
from ectsearch.device.hardware import Precision, autocast, choose_precision
from ectsearch.models.config import ModelConfig
from ectsearch.models.indices import BatchShape
from ectsearch.models.packed import select_constituents
from ectsearch.models.tagger import Tagger

# Edge count times model width per batch. This amortises kernel launches and uses about 1 GB of memory.
BATCH_ACTIVATION_COUNT = 2**26
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 64, 8192


def estimate_edge_counts(track_counts: np.ndarray, config: ModelConfig) -> np.ndarray:
    """Return the edge count per jet for `track_counts` under `config`, plus 1 so that an empty jet has a cost."""
    truncated_counts = np.minimum(track_counts, config.max_constituent_count)
    return truncated_counts * np.minimum(truncated_counts, config.k) + 1


@dataclass(frozen=True)
class _GraphContext:
    """The CUDA graphs of one store and batch size, with the buffers that they read and write."""

    store: JetStore
    planner: ShapePlanner
    table: StepTable
    runner: GraphRunner


class DeviceScorer:
    """Computes scores on the model's device. Weights are not cached, so they may change between calls.

    Args:
        model: Tagger to evaluate.
        precision: Autocast precision.
        cuda_graphs: Whether to capture and replay batches as CUDA graphs.
        is_compiled: Whether to use `torch.compile` for batches of the common shape.
    """

    def __init__(self, model: Tagger, precision: Precision, cuda_graphs: bool, is_compiled: bool = False) -> None:
        self.model, self.precision = model, choose_precision(precision, model.device)
        self.cuda_graphs, self.compiler = cuda_graphs, OptionalCompiler(is_compiled)
        self.staging_store: JetStore | None = None
        self.contexts_by_batch_size: dict[int, _GraphContext] = {}

    def score_jets(self, jets: Jets) -> Tensor:
        """Copy `jets` to the device, and return their scores `[jet_count, class_count]` on the device."""
        jets, store = (
            select_constituents(jets.select_columns(self.model.config.columns), self.model.config),
            self.staging_store,
        )
        if store is None or len(jets) > store.jet_capacity or jets.offsets[-1] > store.track_capacity:
            # Allocate twice the required capacity, because a new store invalidates the captured graphs.
            store = self.staging_store = JetStore(jets, 2 * len(jets), 2 * int(jets.offsets[-1]), self.model.device)
        store.clear()
        store.append(jets)
        return self.score_stored(store, range(len(jets)))

    def score_stored(self, store: JetStore, jet_range: range) -> Tensor:
        """Return the scores `[jet_count, class_count]` of the jets of `store` in `jet_range`."""
        track_counts = store.host_track_counts[jet_range.start : jet_range.stop]
        batch_size = self._choose_batch_size(track_counts)
        contexts = self.contexts_by_batch_size
        if any(context.store is not store for context in contexts.values()):
            contexts.clear()
        if batch_size not in contexts:
            planner, table = ShapePlanner(track_counts, batch_size, self.model.config), StepTable(store.device)
            runner = GraphRunner(store.device, self.cuda_graphs, table.get_state)
            contexts[batch_size] = _GraphContext(store, planner, table, runner)
        context = contexts[batch_size]
        # The last batch is padded with the first jets, so that it has the common shape.
        batch_count = -(-len(track_counts) // batch_size)
        jet_indices = np.resize(np.arange(jet_range.start, jet_range.stop), (batch_count, batch_size))
        shapes = context.planner.get_shapes(store.host_track_counts[jet_indices])

        def run_step(step: int) -> None:
            context.runner.run(shapes[step], partial(self._score_batch, context, shapes[step]))

        return context.table.run_steps({"jet_indices": jet_indices}, run_step).flatten(0, 1)[: len(track_counts)]

    def _choose_batch_size(self, track_counts: np.ndarray) -> int:
        """Return a power of two, which limits the number of distinct batch sizes."""
        config = self.model.config
        mean_edge_count = np.mean(estimate_edge_counts(track_counts[:MAX_BATCH_SIZE], config))
        target_batch_size = BATCH_ACTIVATION_COUNT / (mean_edge_count * config.width)
        exponent = min(np.floor(np.log2(target_batch_size)), np.ceil(np.log2(len(track_counts))))
        return int(np.clip(2**exponent, MIN_BATCH_SIZE, MAX_BATCH_SIZE))

    @torch.no_grad()
    def _score_batch(self, context: _GraphContext, shape: BatchShape) -> None:
        def write_scores(compute_scores: Callable[..., Tensor]) -> None:
            jet_indices = context.table.read_input("jet_indices")
            context.table.write_output(compute_scores(self, context.store, jet_indices, shape))

        self.model.eval()
        if shape == context.planner.common_shape:
            self.compiler.call_with_fallback(DeviceScorer.compute_scores, write_scores)
        else:
            write_scores(DeviceScorer.compute_scores)

    def compute_scores(self, store: JetStore, jet_indices: Tensor, shape: BatchShape) -> Tensor:
        """Score the jets of `store` at `jet_indices` in one batch of `shape`, and return `[jet_count, class_count]`."""
        batch = store.build_batch(jet_indices, shape, self.model.config.max_constituent_count)
        with autocast(self.precision, self.model.device):
            logits = self.model(batch)
        return self.model.convert_to_scores(logits[: len(jet_indices)])
