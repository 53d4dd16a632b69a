"""Dropout with cached random numbers. On a CPU, generating them would take a quarter of ParT's training step."""

from functools import lru_cache

import torch
from torch import Tensor, nn

from ectsearch.models.layers.dispatch import is_eager_cpu

MIN_OFFSET_COUNT = 2**20


@lru_cache(maxsize=8)
def _get_mask_buffer(p: float, dtype: torch.dtype, length: int) -> Tensor:
    """Return [length] independent samples that are 0 with probability `p`, and `1 / (1 - p)` otherwise."""
    is_kept = torch.rand(length, generator=torch.Generator().manual_seed(0)) >= p
    return (is_kept / (1 - p)).to(dtype)


class Dropout(nn.Dropout):
    """Dropout whose mask, on a CPU, is a slice at a random offset of a cached buffer of independent samples."""

    def forward(self, values: Tensor) -> Tensor:
        """Apply dropout to `values` of any shape."""
        if not self.training or not self.p or not is_eager_cpu(values):
            return super().forward(values)
        element_count = values.numel()
        buffer = _get_mask_buffer(self.p, values.dtype, 2 ** (element_count + MIN_OFFSET_COUNT).bit_length())
        offset = int(torch.randint(len(buffer) - element_count, ()))
        return values * buffer[offset : offset + element_count].view(values.shape)
