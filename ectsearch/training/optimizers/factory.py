"""Optimizer construction and learning-rate schedules. No optimizer synchronizes the host, even to read `lr`."""

import math
from typing import Any

import torch
from torch import nn

from ectsearch.device.hardware import choose_precision
from ectsearch.training.config import TrainConfig
from ectsearch.training.optimizers.muon import Muon
from ectsearch.training.optimizers.ranger import Ranger

WARMUP_FRACTION = 0.05


def build_optimizers(module: nn.Module, config: TrainConfig) -> list[torch.optim.Optimizer]:
    """Return the optimizers that `config` selects, which together update all parameters of `module`.

    Muon updates only the weight matrices, and AdamW the other parameters. Only Ranger applies weight decay to those.
    """
    parameters = list(module.parameters())
    if config.optimizer == "ranger":
        return [Ranger(parameters, config.lr, config.weight_decay)]
    matrices = [parameter for parameter in parameters if parameter.ndim == 2 and min(parameter.shape) > 3]
    non_matrices = [parameter for parameter in parameters if not any(parameter is matrix for matrix in matrices)]
    if config.optimizer == "muon" and any(matrix.requires_grad for matrix in matrices):
        device = matrices[0].device
        is_bf16 = device.type == "cuda" and choose_precision(config.precision, device) == "bf16"
        muon = Muon(matrices, config.lr, config.weight_decay, torch.bfloat16 if is_bf16 else matrices[0].dtype)
        adam = torch.optim.AdamW(non_matrices, config.lr, weight_decay=0.0, fused=True)
        return [muon, adam]
    groups: list[dict[str, Any]] = [{"params": matrices}, {"params": non_matrices, "weight_decay": 0.0}]
    return [torch.optim.AdamW(groups, config.lr, weight_decay=config.weight_decay, fused=True)]


def compute_learning_rate(config: TrainConfig, step: int, total_step_count: int) -> float:
    """Return the learning rate of `config.schedule` at the zero-based `step` of `total_step_count` steps."""
    progress = step / total_step_count
    if config.schedule == "cosine":
        return config.lr * 0.5 * (1 + math.cos(math.pi * progress))
    if config.schedule == "one-cycle":
        warmup_factor = (step + 1) / (WARMUP_FRACTION * total_step_count)
        decay_factor = (1 - progress) / (1 - WARMUP_FRACTION)
        return config.lr * min(warmup_factor, decay_factor, 1)
    return config.lr
