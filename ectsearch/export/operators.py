"""Replacements for operators that PyTorch's exporter does not support or expands into many small ONNX nodes.

For one jet, the overhead of a node is comparable to its arithmetic, so nodes that compute shapes are avoided.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

HYPERBOLIC_FUNCTIONS = ("sinh", "cosh", "asinh", "acosh", "atanh")


class _HyperbolicFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, values: Tensor) -> Tensor:
        return getattr(torch, name)(values)

    @staticmethod
    def symbolic(graph: Any, name: str, values: Any) -> Any:
        return graph.op(name.capitalize(), values)


class _ReshapeTrailingAxes(torch.autograd.Function):
    """Reshapes all but the first `leading_count` axes. In ONNX's Reshape, a size of 0 copies the input's size."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, leading_count: int, trailing_shape: tuple[int, ...]) -> Tensor:
        return values.reshape(*values.shape[:leading_count], *trailing_shape)

    @staticmethod
    def symbolic(graph: Any, values: Any, leading_count: int, trailing_shape: tuple[int, ...]) -> Any:
        return graph.op(
            "Reshape", values, graph.op("Constant", value_t=torch.tensor([0] * leading_count + list(trailing_shape)))
        )


def _unflatten(input: Tensor, dim: int, sizes: tuple[int, ...]) -> Tensor:
    if dim in (-1, input.ndim - 1) and all(isinstance(size, int) for size in sizes):
        # The exporter accepts a shape that contains 0 only if it also contains -1.
        return _ReshapeTrailingAxes.apply(input, input.ndim - 1, tuple(sizes) if -1 in sizes else (*sizes[:-1], -1))
    return torch.unflatten(input, dim, sizes)


def _flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    if end_dim == -1 and start_dim >= 0:
        return _ReshapeTrailingAxes.apply(input, start_dim, (-1,))
    return torch.flatten(input, start_dim, end_dim)


def _compute_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    if any(args) or kwargs or (attn_mask is not None and attn_mask.dtype == torch.bool):
        return functional.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)
    logits = query @ key.transpose(-1, -2) * int(query.shape[-1]) ** -0.5
    return (logits if attn_mask is None else logits + attn_mask).softmax(-1) @ value


REPLACEMENTS: dict[Callable[..., Tensor], Callable[..., Tensor]] = {
    Tensor.unflatten: _unflatten,
    Tensor.flatten: _flatten,
    functional.scaled_dot_product_attention: _compute_attention,
    **{
        getattr(namespace, name): partial(_HyperbolicFunction.apply, name)
        for name in HYPERBOLIC_FUNCTIONS
        for namespace in (torch, Tensor)
    },
}


class ExportOperatorMode(TorchFunctionMode):
    """A context in which the functions of `REPLACEMENTS` are substituted."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return REPLACEMENTS.get(function, function)(*args, **kwargs or {})
