"""Normalisation layers for packed batches. `ectsearch.models.packing` defines the shape symbols."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ectsearch.models.layers.dispatch import is_eager_cpu
from ectsearch.models.layers.linear import Activation, WeightAndBias, apply_activation, apply_linear
from ectsearch.models.layers.masked_norm import MaskedBatchNorm
from ectsearch.models.layers.prefix_norm import PrefixBatchNorm
from ectsearch.models.packing import Real

BF16_LANE_COUNT = 32


class BatchNorm(nn.BatchNorm1d):
    """Batch normalisation that excludes padding from its statistics, with an optional activation."""

    running_mean: Tensor
    running_var: Tensor
    momentum: float

    def compute_scale_and_shift(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scale [C] and shift [C] that this layer applies for the statistics `mean` and `variance` [C]."""
        scale = self.weight * (variance + self.eps).rsqrt()
        return scale, self.bias - mean * scale

    def fold_into_linear(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Fuse a preceding bias-free linear layer with this layer in eval mode.

        Args:
            weight: [C, in_features] of the linear layer.

        Returns:
            The weight [C, in_features] and bias [C] of the fused layer.
        """
        scale, shift = self.compute_scale_and_shift(self.running_mean, self.running_var)
        return weight * scale[:, None], shift

    def forward(self, values: Tensor, real: Real = None, activation: Activation = "none") -> Tensor:
        """Normalise `values` and apply `activation`.

        Args:
            values: [N, C].
            real: The entries that are not padding: `packing.real_jets`, `packing.real_tracks`, `packing.real_pairs`
                or `edges.real`, according to N.
            activation: Applied after the normalisation.

        Returns:
            [N, C]. The values of padding entries are unspecified.
        """
        needs_copy = self.training and isinstance(real, int)
        return self.forward_in_place(values.clone() if needs_copy else values, real, activation)

    def forward_in_place(self, values: Tensor, real: Real, activation: Activation) -> Tensor:
        """Return `forward(values, real, activation)` without a defensive copy: `values` [N, C] may be overwritten."""
        fuses_relu = activation == "relu"
        if self.training and isinstance(real, Tensor):
            real_count = real.sum().clamp(min=2)
            output, mean, variance = MaskedBatchNorm.apply(
                values, self.weight, self.bias, real, real_count, self.eps, fuses_relu
            )
            self.update_running_statistics(mean, variance, real_count)
            return output if fuses_relu else apply_activation(output, activation)
        if self.training and real is None and len(values) > 1:
            statistics = (self.running_mean, self.running_var)
            output = functional.batch_norm(values, *statistics, self.weight, self.bias, True, self.momentum, self.eps)
            return apply_activation(output, activation)
        if self.training and real is not None and real > 1:
            output = PrefixBatchNorm.apply(values, self.weight, self.bias, self, real, fuses_relu)
            return output if fuses_relu else apply_activation(output, activation)
        scale, shift = self.compute_scale_and_shift(self.running_mean, self.running_var)
        return apply_activation(torch.addcmul(shift, values, scale).to(values.dtype), activation)

    def update_running_statistics(self, mean: Tensor, variance: Tensor, count: Tensor | int) -> None:
        """Update the running statistics with the `mean` [C] and biased `variance` [C] of `count` entries."""
        self.running_mean.lerp_(mean, self.momentum)
        self.running_var.lerp_(variance * (count / (count - 1)), self.momentum)


class LayerNorm(nn.LayerNorm):
    """Layer normalisation that avoids a slow bf16 CPU kernel."""

    def forward(self, values: Tensor) -> Tensor:
        """Return `values` [..., C], normalised over C."""
        # Unless C is a multiple of the SIMD width, the bf16 kernel is up to four times slower than fp32 with two casts.
        if values.dtype == torch.bfloat16 and is_eager_cpu(values) and values.shape[-1] % BF16_LANE_COUNT:
            return super().forward(values.float()).bfloat16()
        return super().forward(values)


class NormedLinear(nn.Module):
    """A linear layer from `in_features` to `out_features`, then `BatchNorm`. In eval mode the two are fused."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, out_features, bias=False)
        self.norm = BatchNorm(out_features)

    def forward(self, values: Tensor, real: Real, activation: Activation = "none") -> Tensor:
        """Map `values` [N, in_features] to [N, out_features], with `real` and `activation` as in `BatchNorm`."""
        if self.training:
            return self.norm.forward_in_place(self.linear(values), real, activation)
        return apply_linear(values, self._get_folded_weights, activation)

    def _get_folded_weights(self) -> WeightAndBias:
        return self.norm.fold_into_linear(self.linear.weight)
