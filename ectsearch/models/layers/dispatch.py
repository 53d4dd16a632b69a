"""Selects between equivalent implementations of a layer."""

import torch
from torch import Tensor


def is_eager_cpu(values: Tensor) -> bool:
    """Return whether `values` is on a CPU and outside `torch.compile`, where CPU-specific implementations apply."""
    return not torch.compiler.is_compiling() and values.is_cpu
