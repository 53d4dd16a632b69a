"""Linear layers that fuse the matrix product, bias and activation into one kernel for inference on a CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from ectsearch.device import compat
from ectsearch.models.layers.dispatch import is_eager_cpu
from ectsearch.models.layers.precision import get_compute_dtype

Activation = Literal["none", "relu", "gelu"]
WeightAndBias = tuple[Tensor, Tensor | None]
WeightGetter = Callable[[], WeightAndBias]
WeightCache = dict[tuple[WeightGetter, torch.dtype], WeightAndBias]

_weight_cache: ContextVar[WeightCache | None] = ContextVar("weight_cache", default=None)
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "none": lambda values: values,
    "relu": torch.relu_,
    "gelu": functional.gelu,
}


def apply_activation(values: Tensor, activation: Activation) -> Tensor:
    """Apply `activation` elementwise to `values`. ReLU overwrites `values`."""
    return _ACTIVATIONS[activation](values)


@contextmanager
def use_weight_cache(cache: WeightCache) -> Iterator[None]:
    """Enable the fused CPU kernel, which has no gradient, in `apply_linear`.

    Args:
        cache: Receives the weights in the kernel's dtype and layout. Discard it when the model's weights change.
    """
    token = _weight_cache.set(cache)
    try:
        yield
    finally:
        _weight_cache.reset(token)


def apply_linear(values: Tensor, get_weights: WeightGetter, activation: Activation = "none") -> Tensor:
    """Apply a linear layer and `activation`.

    Args:
        values: [N, in_features].
        get_weights: Returns the weight [out_features, in_features] and the bias [out_features] or None. It is also
            the key in the weight cache, so it should be a bound method of a module.
        activation: Applied to the output.

    Returns:
        [N, out_features].
    """
    cache = _weight_cache.get() if is_eager_cpu(values) else None
    dtype = get_compute_dtype(values)
    if cache is None or dtype not in compat.get_fused_linear_dtypes() or not len(values):
        return apply_activation(functional.linear(values, *get_weights()), activation)
    if (get_weights, dtype) not in cache:
        weight, bias = get_weights()
        cache[get_weights, dtype] = (
            compat.reorder_linear_weight(weight.to(dtype).contiguous(), len(values)),
            None if bias is None else bias.to(dtype).contiguous(),
        )
    return compat.apply_fused_linear(values.to(dtype).contiguous(), *cache[get_weights, dtype], activation)


class Linear(nn.Linear):
    """`nn.Linear` with an optional activation, computed by `apply_linear`."""

    def get_weights(self) -> WeightAndBias:
        """Return the weight [out_features, in_features] and the bias [out_features]."""
        return self.weight, self.bias

    def forward(self, values: Tensor, activation: Activation = "none") -> Tensor:
        """Map `values` [N, in_features] to [N, out_features] and apply `activation`."""
        return apply_linear(values, self.get_weights, activation)
