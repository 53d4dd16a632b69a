"""Conversion between a list of tensors and one flat vector."""

from collections.abc import Sequence

import torch
from torch import Tensor


def flatten_gradients(parameters: Sequence[Tensor], out: Tensor | None = None) -> Tensor:
    """Concatenate the gradients of `parameters` into one vector, in `out` if given. A missing gradient counts as 0."""
    gradients = (torch.zeros_like(parameter) if parameter.grad is None else parameter.grad for parameter in parameters)
    return torch.cat([gradient.flatten() for gradient in gradients], out=out)


def unflatten_like(vector: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Split `vector` into views that have the shapes of `tensors`."""
    segments = vector.split([tensor.numel() for tensor in tensors])
    return [segment.view_as(tensor) for segment, tensor in zip(segments, tensors, strict=True)]
