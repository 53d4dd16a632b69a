"""Calls to private torch APIs, each with the reason why no public API replaces it.

No private name is resolved on import, so a torch release that removes one breaks only the feature that uses it.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

# CPU kernels


def has_cpu_bf16_instructions() -> bool:
    """Return whether the CPU supports AVX-512 BF16. The public `get_cpu_capability` omits this extension."""
    return torch.cpu._is_avx512_bf16_supported()


@cache
def get_fused_linear_dtypes() -> frozenset[torch.dtype]:
    """Return the dtypes that `apply_fused_linear` supports on this CPU. No public API reports oneDNN's bf16 support."""
    if not torch.backends.mkldnn.is_available():
        return frozenset()
    has_bf16 = torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return frozenset({torch.float32, torch.bfloat16} if has_bf16 else {torch.float32})


def reorder_linear_weight(weight: Tensor, row_count: int) -> Tensor:
    """Return `weight` [out_features, in_features] in oneDNN's blocked layout for inputs of about `row_count` rows.

    The public `functional.linear` cannot reuse a reordered weight between calls.
    """
    return torch.ops.mkldnn._reorder_linear_weight(weight, row_count)


def apply_fused_linear(values: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """Apply `weight` (from `reorder_linear_weight`), `bias` and `activation` to `values` in one oneDNN kernel.

    The only public API that calls this kernel is `torch.compile`, which takes about a minute. The kernel has no
    gradient and no ONNX translation.
    """
    return torch.ops.mkldnn._linear_pointwise.default(values, weight, bias, activation, [], "none")


# Batch normalization


def apply_batch_norm(
    values: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
) -> Tensor:
    """Return `(values - mean) / sqrt(variance + eps) * weight + bias` for `values` [N, C] and coefficients [C].

    This is the only affine kernel that takes half-precision values with fp32 coefficients. The public
    `functional.batch_norm` may dispatch to another backend, such as cuDNN.
    """
    return torch.native_batch_norm(values, weight, bias, mean, variance, False, 0.0, eps)[0]


def compute_batch_norm_gradients(*arguments: object) -> tuple[Tensor, Tensor, Tensor]:
    """Return the input, weight and bias gradients that `aten::native_batch_norm_backward` computes from `arguments`.

    The arguments are `(gradient, values, weight, running_mean, running_var, saved_mean, saved_inverse_std,
    is_training, eps, output_mask)`. No public function exposes this kernel, the only one that reduces half-precision
    values in fp32 in one pass.
    """
    return torch.ops.aten.native_batch_norm_backward.default(*arguments)


def compute_relu_gradient(gradient: Tensor, output: Tensor) -> Tensor:
    """Return `gradient` where ReLU's `output` is positive, and 0 elsewhere. The public equivalent takes two kernels."""
    return torch.ops.aten.threshold_backward.default(gradient, output, 0)


# Multi-tensor operations. The public equivalent of each is a loop, which launches one kernel per tensor.


def foreach_copy_(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each of `sources` into the corresponding tensor of `targets`."""
    torch._foreach_copy_(targets, sources)


def foreach_add_(targets: list[Tensor], addends: list[Tensor], alpha: float) -> None:
    """Add `alpha` times each of `addends` to the corresponding tensor of `targets`, in place."""
    torch._foreach_add_(targets, addends, alpha=alpha)


def foreach_sub(tensors: list[Tensor], subtrahends: list[Tensor]) -> list[Tensor]:
    """Return each of `tensors` minus the corresponding tensor of `subtrahends`."""
    return list(torch._foreach_sub(tensors, subtrahends))


def foreach_sub_(targets: list[Tensor], subtrahends: list[Tensor]) -> None:
    """Subtract each of `subtrahends` from the corresponding tensor of `targets`, in place."""
    torch._foreach_sub_(targets, subtrahends)


def foreach_mul(tensors: list[Tensor], factor: Tensor) -> list[Tensor]:
    """Return each of `tensors` multiplied by the scalar `factor`."""
    return list(torch._foreach_mul(tensors, factor))


def foreach_mul_(targets: list[Tensor], factor: Tensor | float) -> None:
    """Multiply each of `targets` by the scalar `factor`, in place."""
    torch._foreach_mul_(targets, factor)


def foreach_norm(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the L2 norm of each of `tensors`."""
    return list(torch._foreach_norm(list(tensors)))


# Optimizers


class OverflowAwareOptimizer(torch.optim.Optimizer):
    """Base class of an optimizer that skips a step itself if the scaled gradients overflowed.

    `GradScaler.step` sets the tensor attribute `found_inf` on such an optimizer. For any other optimizer it reads the
    flag on the host, which synchronizes the device and cannot be captured. Only a private attribute selects this.
    """

    _step_supports_amp_scaling = True


def collect_tensors(container: object) -> list[Tensor]:
    """Return the tensors in the nested lists, tuples and dicts of `container`. torch 2.11 has no public traversal."""
    from torch.utils._pytree import tree_leaves

    return [leaf for leaf in tree_leaves(container) if isinstance(leaf, Tensor)]


# torch.compile


def disable_recompile_limits(compiled_function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `compiled_function` without a recompilation limit. Only Dynamo's private config scopes this to a call."""
    limits: dict[str, Any] = {"recompile_limit": sys.maxsize, "accumulated_recompile_limit": sys.maxsize}
    return torch._dynamo.config.patch(limits)(compiled_function)


def get_compile_error_class() -> type[Exception]:
    """Return the base class of the errors that `torch.compile` raises. It has no public name."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


# CUDA graphs


def end_pool_allocation(device: torch.device, pool: Any) -> None:
    """Stop allocating from the graph memory `pool` on `device`. A failed `capture_end` may omit this."""
    torch._C._cuda_endAllocateToPool(device.index, pool)


def clear_cublas_workspaces() -> None:
    """Release the cached cuBLAS workspaces, so that the next matrix product allocates a new one. No public API does."""
    torch._C._cuda_clearCublasWorkspaces()
