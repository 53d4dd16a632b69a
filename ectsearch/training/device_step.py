"""Training steps that build their batches on the device, and run as CUDA graphs on a GPU."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ectsearch.batching.capacity import ShapePlanner
from ectsearch.batching.step_table import StepTable
from ectsearch.batching.store import JetStore
from ectsearch.data.schema import LABEL
from ectsearch.device import compat
from ectsearch.device.compilation import OptionalCompiler
from ectsearch.device.graphs import GraphRunner
from ectsearch.device.hardware import autocast
from ectsearch.models.indices import BatchShape
from ectsearch.models.packing import Batch
from ectsearch.models.tagger import Tagger
from ectsearch.training.augment import get_transformable_columns, mirror_columns
from ectsearch.training.config import TrainConfig
from ectsearch.training.loss import WEIGHT, get_flavour_weights, multiply_weights
from ectsearch.training.step import Stepper


class DeviceStepper(Stepper):
    """A `Stepper` that gathers its batches from device memory.

    Args:
        model: The model to train, on its device.
        config: The training settings.
        store: The training jets, after `loss.add_loss_columns` and `select_constituents`.
        planner: Assigns a static shape to each batch.
        worker_count: The number of data-parallel workers.
        is_compiled: Whether to apply `torch.compile` to batches of the common shape.
    """

    def __init__(
        self,
        model: Tagger,
        config: TrainConfig,
        store: JetStore,
        planner: ShapePlanner,
        worker_count: int = 1,
        is_compiled: bool = False,
    ) -> None:
        super().__init__(model, config, worker_count)
        self.store, self.planner, self.compiler = store, planner, OptionalCompiler(is_compiled)
        self.step_table = StepTable(self.device)
        self.graph_runner = GraphRunner(self.device, config.cuda_graphs, self._get_state)
        flavour_weights = get_flavour_weights(model.config.schema.classes, config.charm_weight)
        self.flavour_weights = torch.from_numpy(flavour_weights).to(self.device)
        self.transformable_columns = get_transformable_columns(model.config)

    def run_steps(self, jet_indices: np.ndarray, mirror_signs: np.ndarray, lrs: np.ndarray) -> Tensor:
        """Queue consecutive steps on the device.

        Args:
            jet_indices: Indices into `store`, [step_count, batch_size].
            mirror_signs: Reflection signs, [step_count, 2, batch_size].
            lrs: Learning rates, [step_count].

        Returns:
            The logits [step_count * batch_size, class_count] before each update, on the device.
        """
        shapes = self.planner.get_shapes(self.store.host_track_counts[jet_indices])
        inputs = {"jet_indices": jet_indices, "mirror_signs": mirror_signs, "lr": lrs.astype(np.float32)}
        return self.step_table.run_steps(inputs, lambda step: self._run_step(shapes[step])).flatten(0, 1)

    def _get_state(self) -> list[Tensor]:
        """Return every tensor that a step writes."""
        optimizer_states = [optimizer.state_dict() for optimizer in self.optimizers]
        return [
            *compat.collect_tensors([optimizer_states, vars(self.scaler)]),
            *self.step_table.get_state(),
            *self.parameters,
            *self.loss.buffers(),
            *([self.flat_gradient] if self.worker_count > 1 else []),
        ]

    def _run_step(self, shape: BatchShape) -> None:
        if self.worker_count == 1:
            self.graph_runner.run(shape, partial(self.run_full_step, shape))
        else:
            # The all-reduce stays outside the graphs, because workers capture their shapes at different steps.
            self.graph_runner.run(shape, partial(self._run_forward_backward, shape))
            self.sum_gradients()
            self.graph_runner.run("update", self.update_weights)

    def run_full_step(self, shape: BatchShape) -> None:
        """Compute the gradients of the step table's current batch, padded to `shape`, and update the weights."""
        self._run_forward_backward(shape)
        self.update_weights()

    def _run_forward_backward(self, shape: BatchShape) -> None:
        def run_passes(compute_loss: Callable[..., tuple[Tensor, Tensor]]) -> None:
            self.begin_step()
            inputs = self.step_table.read_input("jet_indices"), self.step_table.read_input("mirror_signs")
            # Run the backward pass in this thread: its cuBLAS handle is initialized, and a thread-local capture detects
            # only this thread's errors.
            with torch.autograd.set_multithreading_enabled(False):
                loss, logits = compute_loss(self, *inputs, shape)
                self.compute_gradients(loss)
            self.lr.copy_(self.step_table.read_input("lr"))
            self.step_table.write_output(logits)

        if shape == self.planner.common_shape:
            self.compiler.call_with_fallback(DeviceStepper.compute_loss, run_passes)
        else:
            run_passes(DeviceStepper.compute_loss)

    def build_batch(self, jet_indices: Tensor, mirror_signs: Tensor, shape: BatchShape) -> Batch:
        """Return the weighted jets at `jet_indices` [batch_size], reflected by `mirror_signs`, padded to `shape`."""
        batch = self.store.build_batch(jet_indices, shape, self.model.config.max_constituent_count)
        columns = dict(batch.columns)
        weights = self.flavour_weights[columns[LABEL].long()] * columns["real_jets"][:, 0]
        columns[WEIGHT] = multiply_weights(weights, columns, self.config.reweight)
        if self.config.mirror:
            signs = functional.pad(mirror_signs, (0, shape.jet_count - len(jet_indices)), value=1)
            columns |= mirror_columns(columns, signs, batch.packing.to_tracks, self.transformable_columns)
        return Batch(columns, batch.packing)

    def compute_loss(self, jet_indices: Tensor, mirror_signs: Tensor, shape: BatchShape) -> tuple[Tensor, Tensor]:
        """Run the forward pass on the batch that `build_batch` builds from `jet_indices`, `mirror_signs` and `shape`.

        Returns:
            The scalar loss, and the logits [batch_size, class_count].
        """
        batch = self.build_batch(jet_indices, mirror_signs, shape)
        with autocast(self.precision, self.device):
            loss, logits = self.loss(batch)
        return loss, logits.detach()[: len(jet_indices)]
