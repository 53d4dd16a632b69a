"""Muon (Jordan et al., 2024), batched over matrices and scaled to use Adam's learning rates."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ectsearch.device import compat
from ectsearch.training.flatten import flatten_gradients, unflatten_like

MOMENTUM = 0.95
# On a GPU, kernel launches cost more than arithmetic, so all matrices are padded to one shape if the padded stack has
# at most this many elements.
MAX_PADDED_SIZE = 2**23


def _orthogonalize_matrices(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `matrices` with singular values near 1, computed by Newton-Schulz iterations in `dtype`.

    `matrices` has the shape [matrix_count, row_count, column_count], where row_count ≤ column_count.
    """
    matrices = (matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices


def _build_stack_indices(shapes: Sequence[torch.Size], is_padded: bool) -> list[Tensor]:
    """Return indices that gather the flattened matrices into stacks [matrix_count, row_count, column_count].

    Padding indexes the element after the last matrix. That element is 0, and stays 0 in the Newton-Schulz iterations.
    """
    sizes = [shape.numel() for shape in shapes]
    indices = [flat.view(shape) for flat, shape in zip(torch.arange(sum(sizes)).split(sizes), shapes, strict=True)]
    indices = [index if index.shape[0] <= index.shape[1] else index.T for index in indices]
    row_count, column_count = (-(-max(index.shape[axis] for index in indices) // 8) * 8 for axis in (0, 1))
    is_padded = is_padded and len(indices) * row_count * column_count <= MAX_PADDED_SIZE
    stacks = defaultdict(list)
    for index in indices:
        padding = (0, column_count - index.shape[1], 0, row_count - index.shape[0]) if is_padded else (0, 0)
        padded = functional.pad(index, padding, value=sum(sizes))
        stacks[padded.shape].append(padded)
    return [torch.stack(members) for members in stacks.values()]


class Muon(compat.OverflowAwareOptimizer):
    """Muon with one batched orthogonalization per matrix shape.

    `torch.optim.Muon` processes one matrix at a time, which on a CPU or a GPU takes longer than the rest of a small
    model's step.

    Args:
        matrices: The two-dimensional parameters to update.
        lr: The learning rate, on the scale of Adam's.
        weight_decay: The decoupled weight decay.
        dtype: The dtype of the Newton-Schulz iterations.
    """

    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})
        self.matrices = [matrix for matrix in self.param_groups[0]["params"] if matrix.requires_grad]
        self.dtype, first_matrix = dtype, self.matrices[0]
        shapes = [matrix.shape for matrix in self.matrices]
        stack_indices = _build_stack_indices(shapes, is_padded=not first_matrix.is_cpu)
        scales = [torch.full((matrix.numel(),), 0.2 * math.sqrt(max(matrix.shape))) for matrix in self.matrices]
        self.scale = torch.cat(scales).to(first_matrix.device)
        self.stack_indices = [index.to(first_matrix.device) for index in stack_indices]
        self.unstack_index = torch.cat([index.flatten() for index in self.stack_indices]).argsort()[: len(self.scale)]
        self.momentum = first_matrix.new_zeros(len(self.scale))
        self._link_state()

    def _link_state(self) -> None:
        """Make each matrix's momentum in `state` a view of the flat momentum, keeping any loaded values."""
        for matrix, momentum in zip(self.matrices, unflatten_like(self.momentum, self.matrices), strict=True):
            self.state[matrix]["momentum"] = momentum.copy_(self.state[matrix].get("momentum", momentum))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._link_state()

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        lr = group["lr"]
        gradient = flatten_gradients(self.matrices)
        if (found_inf := getattr(self, "found_inf", None)) is not None:
            gradient, lr = torch.where(found_inf == 0, gradient, self.momentum), lr * (found_inf == 0)
        update = functional.pad(gradient.lerp(self.momentum.lerp_(gradient, 1 - MOMENTUM), MOMENTUM), (0, 1))
        stacks = (update.index_select(0, index.flatten()).view_as(index) for index in self.stack_indices)
        orthogonalized = torch.cat([_orthogonalize_matrices(stack, self.dtype).flatten() for stack in stacks])
        compat.foreach_mul_(self.matrices, 1 - lr * group["weight_decay"])
        scaled_update = orthogonalized.index_select(0, self.unstack_index) * self.scale * lr
        compat.foreach_sub_(self.matrices, unflatten_like(scaled_update, self.matrices))
