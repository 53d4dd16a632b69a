"""Training-mode batch normalisation of the entries that a mask selects, in few kernels and memory passes."""

from typing import Any

import torch
from torch import Tensor

from ectsearch.device import compat


class MaskedBatchNorm(torch.autograd.Function):
    """Batch normalisation with an optional fused ReLU, for batches whose padding is marked by a mask."""

    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        weight: Tensor,
        bias: Tensor,
        mask: Tensor,
        real_count: Tensor,
        eps: float,
        fuses_relu: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Normalise `values` with the statistics of its real entries.

        Args:
            ctx: The autograd context.
            values: [N, C].
            weight: [C] scale.
            bias: [C] shift.
            mask: [N, 1] 1 for real entries and 0 for padding.
            real_count: The number of real entries, as a scalar tensor.
            eps: Added to the variance.
            fuses_relu: Whether to apply ReLU to the output.

        Returns:
            The output [N, C], the mean [C] and the biased variance [C]. The statistics are not differentiable.
        """
        mask = mask.to(values.dtype)
        values = values * mask
        mean = values.sum(0, dtype=weight.dtype) / real_count
        if values.dtype == weight.dtype:
            variance = ((values - mean) * mask).square().sum(0) / real_count
        else:
            # fp32 sums of half-precision values have enough extra bits to subtract the squared mean afterwards.
            mean_square = torch.linalg.vector_norm(values, dim=0, dtype=weight.dtype).square() / real_count
            variance = torch.addcmul(mean_square, mean, mean, value=-1).relu()
        output = compat.apply_batch_norm(values, weight, bias, mean, variance, eps)
        output = output.relu() if fuses_relu else output
        ctx.save_for_backward(values, output if fuses_relu else None, weight, mean, variance, mask, real_count)
        ctx.eps = eps
        ctx.mark_non_differentiable(mean, variance)
        return output, mean, variance

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of `values`, `weight` and `bias`. The output `gradient` [N, C] must be 0 for padding."""
        values, relu_output, weight, mean, variance, mask, real_count = ctx.saved_tensors
        gradient = gradient.contiguous() if relu_output is None else compat.compute_relu_gradient(gradient, relu_output)
        inverse_std = (variance + ctx.eps).rsqrt()
        # In eval mode, the CPU kernel reads `mean` and `variance`, and the CUDA kernel `mean` and `inverse_std`.
        direct_gradient, weight_gradient, bias_gradient = compat.compute_batch_norm_gradients(
            gradient, values, weight, mean, variance, mean, inverse_std, False, ctx.eps, [True, True, True]
        )
        # The gradient through the statistics is an affine function of the normalised values.
        factor = weight * inverse_std / -real_count
        indirect_gradient = compat.apply_batch_norm(
            values, factor * weight_gradient, factor * bias_gradient, mean, variance, ctx.eps
        )
        values_gradient = torch.addcmul(direct_gradient, indirect_gradient, mask)
        return values_gradient, weight_gradient, bias_gradient, None, None, None, None
