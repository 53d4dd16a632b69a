"""Control of autocast for the operations that need full precision."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def disable_autocast(values: Tensor) -> AbstractContextManager[object]:
    """Return a context that disables autocast on the device of `values`."""
    return torch.autocast(values.device.type, enabled=False)


def disable_autocast_in_eval(inputs: Tensor, training: bool) -> AbstractContextManager[object]:
    """Return a context for a network's first layers that disables autocast on the device of `inputs` unless `training`.

    A few outliers dominate the standard deviation of the paper's impact parameters, so typical normalised values differ
    by about 0.01. Rounding them to bf16 before the first layers amplify these differences changes scores by up to 0.1.
    In training, that rounding error is harmless noise.
    """
    return nullcontext() if training else disable_autocast(inputs)


def get_compute_dtype(values: Tensor) -> torch.dtype:
    """Return the dtype of a matrix product with `values` under the current autocast state."""
    device_type = values.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else values.dtype
