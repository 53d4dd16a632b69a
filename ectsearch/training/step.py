"""The training step for one or more data-parallel workers. It never synchronizes the host with the device."""

from typing import Any

import torch
from torch import Tensor, distributed

from ectsearch.data.jets import Jets
from ectsearch.device.hardware import autocast, choose_precision
from ectsearch.models.packed import HostBatch
from ectsearch.models.tagger import Tagger
from ectsearch.training.config import TrainConfig
from ectsearch.training.flatten import flatten_gradients, unflatten_like
from ectsearch.training.loss import Loss
from ectsearch.training.optimizers.factory import build_optimizers


class Stepper:
    """Runs training steps, and owns the loss, the optimizers and the gradient scaler.

    Args:
        model: The model to train, on its device.
        config: The training settings.
        worker_count: The number of data-parallel workers. More than 1 requires an initialized torch process group.
    """

    def __init__(self, model: Tagger, config: TrainConfig, worker_count: int = 1) -> None:
        self.model, self.config, self.worker_count, self.device = model, config, worker_count, model.device
        self.precision = choose_precision(config.precision, self.device)
        self.loss = Loss(model, config.task_weights).to(self.device)
        self.parameters = [parameter for parameter in self.loss.parameters() if parameter.requires_grad]
        if worker_count > 1:
            for parameter in self.loss.parameters():
                distributed.broadcast(parameter.detach(), 0)
            self.flat_gradient = torch.cat([parameter.detach().flatten() for parameter in self.parameters])
        self.lr = torch.zeros((), device=self.device)
        self.optimizers = build_optimizers(self.loss, config)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")

    def __call__(self, jets: Jets, lr: float) -> Tensor:
        """Run one step.

        Args:
            jets: A batch in host memory, with the columns `loss.TARGET` and `loss.WEIGHT`.
            lr: The learning rate.

        Returns:
            The logits [jet_count, class_count] before the update.
        """
        batch = HostBatch.from_jets(jets, self.model.config)
        if self.precision != "fp32":
            batch = batch.pad_to(batch.shape.round_up())
        self.begin_step()
        with autocast(self.precision, self.device):
            loss, logits = self.loss(batch.to(self.device))
        self.compute_gradients(loss)
        self.sum_gradients()
        self.lr.fill_(lr)
        self.update_weights()
        return logits.detach()[: len(jets)]

    def begin_step(self) -> None:
        """Switch to training mode, and clear the gradients."""
        if not self.model.training:
            self.loss.train()
        for parameter in self.parameters:
            parameter.grad = None

    def compute_gradients(self, loss: Tensor) -> None:
        """Backpropagate `loss`. With several workers, the gradients become views of `flat_gradient`."""
        self.scaler.scale(loss if self.worker_count == 1 else loss / self.worker_count).backward()
        if self.worker_count > 1:
            flatten_gradients(self.parameters, out=self.flat_gradient)
            gradients = unflatten_like(self.flat_gradient, self.parameters)
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                parameter.grad = gradient

    def sum_gradients(self) -> None:
        """Sum the gradients over all workers. This is the only collective operation in a step."""
        if self.worker_count > 1:
            distributed.all_reduce(self.flat_gradient)

    def update_weights(self) -> None:
        """Apply the gradients at the learning rate in `self.lr`."""
        is_capturing = self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group.update(lr=self.lr, capturable=is_capturing)
            self.scaler.unscale_(optimizer)
            self.scaler.step(optimizer)
        self.scaler.update()

    def state_dict(self) -> dict[str, Any]:
        """Return the weights and the states of the optimizers and the gradient scaler."""
        optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
        return {"weights": self.loss.state_dict(), "optimizers": optimizers, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load `state` from `state_dict`. Call this before the first step: it replaces tensors that graphs capture."""
        self.loss.load_state_dict(state["weights"])
        for optimizer, optimizer_state in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer_state)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
