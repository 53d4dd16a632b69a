"""Training-mode batch normalisation of the leading rows of a tensor, optimised for CPUs.

EdgeConv's activations are the largest tensors of a training step, and on a CPU the elementwise passes over them take
half as long as their matrix products. Slicing off the padding would add a copy to both the forward and backward pass.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ectsearch.device import compat

# The number of channels from which torch's kernels are fully vectorised.
MIN_VECTORISED_WIDTH = 256
MEAN_ESTIMATE_ROW_COUNT = 256


class _RowTiler:
    """Operations on a tensor [N, C] viewed as [N / tile_count, tile_count * C]. Torch vectorises a small C poorly."""

    def __init__(self, tile_count: int, channel_count: int, dtype: torch.dtype, device: torch.device) -> None:
        self.tile_count, self.width = tile_count, tile_count * channel_count
        self.channel_indices = torch.arange(self.width, device=device) % channel_count
        self.zeros = torch.zeros(self.width, dtype=dtype, device=device)
        self.ones = self.zeros + 1

    def tile_channels(self, per_channel: Tensor) -> Tensor:
        """Repeat `per_channel` [C] to [tile_count * C]."""
        return per_channel.index_select(0, self.channel_indices)

    def compute_sums(self, first: Tensor, second: Tensor, centre: Tensor) -> Tensor:
        """Return [2, C]: the column sums of `first * (second - centre)` and of `first`, for operands [N, C] and [C].

        These are the weight and bias gradients of batch normalisation, whose kernel sums bf16 in fp32 in one pass.
        """
        operands = first.view(-1, self.width), second.view(-1, self.width)
        gradients = compat.compute_batch_norm_gradients(
            *operands, self.ones, None, None, self.tile_channels(centre), self.ones, True, 0, [False, True, True]
        )
        return torch.cat(gradients[1:]).view(2, self.tile_count, -1).sum(1)

    def apply_affine(self, values: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        """Return `values * scale + shift` in the tiled shape, for `values` [N, C] and `scale` and `shift` [C]."""
        weight, bias = self.tile_channels(scale), self.tile_channels(shift)
        return compat.apply_batch_norm(values.view(-1, self.width), weight, bias, self.zeros, self.ones, 0)


_get_row_tiler = cache(_RowTiler)


def _view_bf16_as_int16(values: Tensor) -> Tensor:
    """Return an int16 view of bf16 `values`, which has the same signs, and on which ReLU is four times faster.

    ReLU then maps a NaN with the sign bit set to 0. The NaN remains in the layer's parameters or running statistics,
    which the training loop checks. Other dtypes are returned unchanged.
    """
    return values.view(torch.int16) if values.dtype == torch.bfloat16 else values


class PrefixBatchNorm(torch.autograd.Function):
    """Batch normalisation with an optional fused ReLU, for batches whose real rows precede their padding."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, weight: Tensor, bias: Tensor, layer: Any, real_count: int, fuses_relu: bool
    ) -> Tensor:
        """Normalise `values` with the statistics of its first `real_count` rows.

        Args:
            ctx: The autograd context.
            values: [N, C]. Overwritten.
            weight: [C] scale.
            bias: [C] shift.
            layer: The `BatchNorm` that provides `eps`, and whose running statistics are updated.
            real_count: The number of leading rows that are not padding.
            fuses_relu: Whether to apply ReLU to the output.

        Returns:
            [N, C], with 0 in the padding rows.
        """
        values = values.contiguous()
        row_count, channel_count = values.shape
        tile_count = math.gcd(row_count, 2 ** ((MIN_VECTORISED_WIDTH - 1) // channel_count).bit_length())
        tiler = _get_row_tiler(tile_count, channel_count, weight.dtype, values.device)
        # With a large mean, rounding errors in the sums would dominate the variance. fp32 sums of half-precision values
        # have extra bits, so centring one factor suffices. Full-precision values are centred in an additional pass.
        if values.dtype == weight.dtype:
            shift, centre = values[: min(real_count, MEAN_ESTIMATE_ROW_COUNT)].mean(0), tiler.zeros[:channel_count]
            values.view(-1, tiler.width).sub_(tiler.tile_channels(shift))
        else:
            shift, centre = tiler.zeros[:channel_count], values[0].to(weight.dtype)
        values[real_count:].zero_()
        second_moment, mean = tiler.compute_sums(values, values, centre).div_(real_count).unbind()
        variance = second_moment.addcmul_(mean, centre - mean).relu_()
        layer.update_running_statistics(mean + shift, variance, real_count)
        inverse_std = variance.add_(layer.eps).rsqrt_()
        scale = weight * inverse_std
        # Detached, because autograd forbids in-place operations on a custom function's output if it is a view.
        output = tiler.apply_affine(values, scale, torch.addcmul(bias, mean, scale, value=-1)).view_as(values).detach()
        output[real_count:].zero_()
        if fuses_relu:
            _view_bf16_as_int16(output).relu_()
        ctx.save_for_backward(values, output if fuses_relu else None)
        ctx.intermediates = tiler, real_count, scale, mean, inverse_std
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of `values`, `weight` and `bias`, from the output gradient `gradients[0]` [N, C]."""
        values, relu_output = ctx.saved_tensors
        tiler, real_count, scale, mean, inverse_std = ctx.intermediates
        if relu_output is None:
            gradient = gradients[0].clone(memory_format=torch.contiguous_format)
            gradient[real_count:].zero_()
        else:
            gradient = compat.compute_relu_gradient(
                _view_bf16_as_int16(gradients[0].contiguous()), _view_bf16_as_int16(relu_output)
            ).view(values.dtype)
        centred_product_sum, bias_gradient = tiler.compute_sums(gradient, values, mean).unbind()
        weight_gradient = centred_product_sum * inverse_std
        # The gradient of `values` is `scale * gradient + slope * values + offset`. `scale` is rounded before `slope`
        # and `offset` are derived from it, so that this gradient sums to 0 over the rows.
        scale = scale.to(values.dtype)
        factor = scale.to(mean.dtype) / -real_count
        slope = factor * inverse_std * weight_gradient
        offset = torch.addcmul(factor * bias_gradient, slope, mean, value=-1)
        tiled_gradient = tiler.apply_affine(values, slope, offset)
        tiled_gradient.addcmul_(gradient.view_as(tiled_gradient), tiler.tile_channels(scale))
        values_gradient = tiled_gradient.view_as(values)
        values_gradient[real_count:].zero_()
        return values_gradient, weight_gradient, bias_gradient, None, None, None
