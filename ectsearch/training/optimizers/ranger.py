"""Ranger: RAdam wrapped in Lookahead, with the constants of the ParT publication."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ectsearch.device import compat

BETAS = (0.95, 0.999)
EPSILON = 1e-5
SYNC_INTERVAL = 6  # steps between Lookahead updates
SLOW_STEP_SIZE = 0.5
# At this step count, Adam's bias corrections equal 1. Ranger includes the corrections in the learning rate instead.
_SATURATED_STEP = 1e9


def _may_be_nonzero(factor: Tensor) -> bool:
    """Return False if `factor` is 0 and on the CPU. Reading it on another device would synchronize the host."""
    return not factor.is_cpu or bool(factor)


class Ranger(torch.optim.AdamW):
    """Ranger for `parameters`, with the learning rate `lr` and decoupled `weight_decay`.

    `torch.optim.RAdam` has no fused kernel, so each RAdam step runs as a fused Adam step with a rescaled learning rate.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(parameters, lr, BETAS, EPSILON, weight_decay, fused=True)
        (group,) = self.param_groups
        group.update(steps=0, slow=[parameter.detach().clone() for parameter in group["params"]])
        self._initialize_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._initialize_state()

    def _initialize_state(self) -> None:
        (group,) = self.param_groups
        device = group["params"][0].device
        steps = torch.as_tensor(group["steps"], dtype=torch.float64, device=device)
        group.update(steps=steps, slow=[slow.to(device) for slow in group["slow"]], eps=EPSILON)
        for parameter in group["params"]:
            moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            step = torch.tensor(_SATURATED_STEP, dtype=torch.float32, device=device)
            self.state[parameter] = moments | self.state[parameter] | {"step": step}

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        lr, weight_decay = group["lr"], group["weight_decay"]
        trained_indices = [index for index, parameter in enumerate(group["params"]) if parameter.grad is not None]
        fast_weights, slow_weights = ([group[name][index] for index in trained_indices] for name in ("params", "slow"))
        # GradScaler sets `found_inf`, and relies on a fused optimizer to skip a step whose gradients overflowed.
        is_valid = torch.ones_like(group["steps"]) * (getattr(self, "found_inf", 0) == 0)
        step = group["steps"].add_(is_valid).clamp(min=1)
        rates = is_valid * lr * _get_rate_factors(step)
        adaptive_rate, momentum_rate, decay_rate = rates.to(fast_weights[0].dtype).unbind()
        if weight_decay:
            compat.foreach_mul_(fast_weights, 1 - decay_rate * weight_decay)
        group.update(lr=adaptive_rate, weight_decay=0.0)
        super().step()
        group.update(lr=lr, weight_decay=weight_decay)
        if _may_be_nonzero(momentum_rate):
            moments = [self.state[parameter]["exp_avg"] for parameter in fast_weights]
            compat.foreach_sub_(fast_weights, compat.foreach_mul(moments, momentum_rate))
        if _may_be_nonzero(is_sync := (is_valid * (step % SYNC_INTERVAL == 0)).to(decay_rate.dtype)):
            differences = compat.foreach_sub(fast_weights, slow_weights)
            compat.foreach_mul_(differences, is_sync)
            compat.foreach_add_(slow_weights, differences, alpha=SLOW_STEP_SIZE)
            compat.foreach_add_(fast_weights, differences, alpha=SLOW_STEP_SIZE - 1)


def _get_rate_factors(step: Tensor) -> Tensor:
    """Return the `lr` factors [3] at `step` for the adaptive update, the initial momentum update and weight decay."""
    first_correction, second_correction = (1 - beta**step for beta in BETAS)
    max_length = 2 / (1 - BETAS[1]) - 1
    length = max_length - 2 * step * (1 - second_correction) / second_correction
    rectifier = (length - 4) * (length - 2) / length * (max_length / ((max_length - 4) * (max_length - 2)))
    adaptive = torch.where(length > 5, (rectifier * second_correction).sqrt(), 0)
    return torch.stack([adaptive, length <= 5, first_correction]) / first_correction
