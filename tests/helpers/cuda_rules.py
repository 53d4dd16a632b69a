"""Emulation of CUDA semantics on a CPU: CUDA's autocast policies, and the layers' branches for non-CPU devices."""

import re
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_map_only


def _read_autocast_operators(policy):
    """Return the (name, overload) pairs of an autocast `policy`, from the header of the installed torch version."""
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    (body,) = re.findall(rf"#define AT_FORALL_{policy}\(_\)(.*?)\n\n", header, re.DOTALL)
    return re.findall(r"_\((\w+)(?:, (\w+))?\)", body)


def _call_in_fp32(operator, *args, **kwargs):
    args = tree_map_only(torch.Tensor, lambda tensor: tensor.float() if tensor.is_floating_point() else tensor, args)
    with torch.autocast("cpu", enabled=False):
        return operator(*args, **kwargs)


def _compute_cuda_batch_norm_gradients(
    gradient, values, weight, mean, variance, saved_mean, inverse_std, is_training, eps, output_mask
):
    """Emulate the CUDA kernel, which uses the saved statistics in eval mode too, if they are given."""
    if not is_training and inverse_std is not None and inverse_std.numel():
        mean, variance = saved_mean, inverse_std**-2 - eps
    return torch.ops.aten.native_batch_norm_backward.default(
        gradient, values, weight, mean, variance, saved_mean, inverse_std, is_training, eps, output_mask
    )


@contextmanager
def emulate_cuda():
    """Apply CUDA's autocast policies to CPU tensors, and make `Tensor.is_cpu` false."""
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        patch.object(torch.Tensor, "is_cpu", False),
        patch("ectsearch.device.compat.compute_batch_norm_gradients", _compute_cuda_batch_norm_gradients),
    ):
        for name, overload in _read_autocast_operators("FP32") + _read_autocast_operators("FP32_SET_OPT_DTYPE"):
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            if not operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.AutocastCPU):
                library.impl(operator, partial(_call_in_fp32, operator), "AutocastCPU")
        yield
