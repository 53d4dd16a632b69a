"""Transformer blocks whose attention is restricted to the tracks of each jet."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ectsearch.models.layers.dropout import Dropout
from ectsearch.models.layers.linear import Activation, Linear, WeightAndBias, apply_linear
from ectsearch.models.normalised import BatchNorm, LayerNorm, NormedLinear
from ectsearch.models.packing import Packing


class _Block(nn.Module):
    """The parameters of a pre-norm transformer block, and its computation after the attention.

    `Transformer` documents the arguments.
    """

    def __init__(self, width: int, heads: int, dropout: float, normformer: bool) -> None:
        super().__init__()
        self.width, self.heads = width, heads
        build_extra_norm: Callable[[int], nn.Module] = LayerNorm if normformer else nn.Identity
        self.attention_norm = LayerNorm(width)
        self.qkv = Linear(width, 3 * width)
        self.output_projection = Linear(width, width)
        self.head_scale = nn.Parameter(torch.ones(heads)) if normformer else None
        self.post_attention_norm = build_extra_norm(width)
        self.feed_forward_norm = LayerNorm(width)
        self.up_projection = Linear(width, 4 * width)
        self.activation: Activation = "gelu" if normformer else "relu"
        self.hidden_norm = build_extra_norm(4 * width)
        self.down_projection = Linear(4 * width, width)
        self.residual_scale = nn.Parameter(torch.ones(width)) if normformer else None
        self.dropout = Dropout(dropout)

    def _get_output_weights(self) -> WeightAndBias:
        if self.head_scale is None:
            return self.output_projection.get_weights()
        scale = self.head_scale[:, None].expand(-1, self.width // self.heads).flatten()
        return self.output_projection.weight * scale[:, None], self.output_projection.bias * scale

    def _update_tokens(self, tokens: Tensor, attention_output: Tensor) -> Tensor:
        """Add the projected `attention_output` to `tokens`, both [N, width], then apply the feed-forward sublayer."""
        projected = apply_linear(attention_output, self._get_output_weights)
        tokens = tokens + self.dropout(self.post_attention_norm(projected))
        hidden = self.hidden_norm(self.dropout(self.up_projection(self.feed_forward_norm(tokens), self.activation)))
        update = self.dropout(self.down_projection(hidden))
        if self.residual_scale is None:
            return tokens + update
        return torch.addcmul(update, tokens, self.residual_scale.to(tokens.dtype))


def _compute_weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    """Return [R, heads, queries, D] from `weights` [R, heads, keys, queries] and `values` [R, heads, keys, D]."""
    return weights.transpose(2, 3) @ values


class _WeightedSum(torch.autograd.Function):
    """`_compute_weighted_sum` with a contiguous `weights` gradient. Autograd's is transposed, so softmax copies it."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(weights, values)
        return _compute_weighted_sum(weights, values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        weights, values = ctx.saved_tensors
        return values @ gradients[0].transpose(2, 3), weights @ gradients[0]


class SelfAttention(_Block):
    """A transformer block in which each track attends to the tracks of its jet."""

    def forward(self, tracks: Tensor, packing: Packing, mask: Tensor | None) -> Tensor:
        """Map `tracks` [T, width] to [T, width], with a `mask` [R, 1 or heads, L, L] from `packing.attention_mask`."""
        query, key, value = packing.to_heads(self.qkv(self.attention_norm(tracks)), 3, self.heads).unbind()
        if mask is not None:
            # For short rows, this is three times faster than torch's fused kernel on a CPU, and deterministic on a GPU.
            # The logits are [keys, queries], which the symmetric mask allows, so that softmax vectorises over queries.
            logits = torch.add(mask, key @ query.transpose(2, 3), alpha=(self.width // self.heads) ** -0.5)
            weights = self.dropout(logits.softmax(2).to(value.dtype))
            output = _WeightedSum.apply(weights, value) if self.training else _compute_weighted_sum(weights, value)
        else:
            dropout = self.dropout.p if self.training else 0.0
            output = functional.scaled_dot_product_attention(query, key, value, None, dropout)
        return self._update_tokens(tracks, packing.from_heads(output))


class ClassAttention(_Block):
    """A transformer block in which a jet's class token attends to itself and to the jet's tracks, if it has any.

    Attributes:
        head_mask: [width, heads] 1 where a channel belongs to a head. A matrix product with it sums within each head,
            and with its transpose broadcasts over each head. A head has too few channels to vectorise otherwise.
    """

    head_mask: Tensor

    def __init__(self, width: int, heads: int, dropout: float, normformer: bool) -> None:
        super().__init__(width, heads, dropout, normformer)
        self.register_buffer("head_mask", torch.eye(heads).repeat_interleave(width // heads, 0), persistent=False)

    def _get_query_weights(self) -> WeightAndBias:
        scale = (self.width // self.heads) ** -0.5
        return self.qkv.weight[: self.width] * scale, self.qkv.bias[: self.width] * scale

    def _get_key_value_weights(self) -> WeightAndBias:
        return self.qkv.weight[self.width :], self.qkv.bias[self.width :]

    def forward(self, class_tokens: Tensor, tracks: Tensor, packing: Packing) -> Tensor:
        """Return `class_tokens` [B, width], updated from the `tracks` [T, width] that `packing` assigns to each jet."""
        queries = apply_linear(class_tokens, self._get_query_weights)

        def compute_logits_and_values(tokens: Tensor, token_queries: Tensor) -> tuple[Tensor, Tensor]:
            keys_and_values = apply_linear(self.attention_norm(tokens), self._get_key_value_weights)
            keys, values = keys_and_values.split(self.width, dim=1)
            return ((keys * token_queries) @ self.head_mask).to(class_tokens.dtype), values

        class_logits, class_values = compute_logits_and_values(class_tokens, queries)
        track_logits, track_values = compute_logits_and_values(tracks, packing.to_tracks(queries))
        # A softmax over each jet's class token and tracks.
        max_logits = packing.jet_max(track_logits, class_logits)
        class_weights = (class_logits - max_logits).exp()
        track_weights = (track_logits - packing.to_tracks(max_logits)).exp()
        track_sum = packing.jet_sum(track_weights @ self.head_mask.T * track_values)
        numerator = track_sum + class_weights @ self.head_mask.T * class_values
        denominator = (packing.jet_sum(track_weights) + class_weights) @ self.head_mask.T
        return self._update_tokens(class_tokens, numerator / denominator)


class Transformer(nn.Module):
    """Self-attention among tracks, followed by class attention that pools them into one vector per jet.

    Args:
        width: Channels per track and per jet.
        heads: The number of attention heads, which must divide `width`.
        depth: The number of self-attention blocks.
        class_depth: The number of class-attention blocks.
        dropout: The dropout probability in the self-attention blocks.
        normformer: Whether to use ParT's additional layer norms and learned scales, and GELU instead of ReLU.
    """

    def __init__(self, width: int, heads: int, depth: int, class_depth: int, dropout: float, normformer: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(SelfAttention(width, heads, dropout, normformer) for _ in range(depth))
        self.class_blocks = nn.ModuleList(ClassAttention(width, heads, 0.0, normformer) for _ in range(class_depth))
        self.class_token = nn.Parameter(nn.init.trunc_normal_(torch.empty(width), std=0.02))
        self.norm = LayerNorm(width)

    def forward(self, tracks: Tensor, packing: Packing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Encode the jets and tracks of a batch.

        Args:
            tracks: [T, width].
            packing: The structure of the batch.
            bias: [P, heads] added to the self-attention logits.

        Returns:
            The jet encodings [B, width] and the track encodings [T, width].
        """
        mask = packing.attention_mask(bias)
        for block in self.blocks:
            tracks = block(tracks, packing, mask)
        class_tokens = self.class_token.expand(packing.counts.shape[0], -1)
        for block in self.class_blocks:
            class_tokens = block(class_tokens, tracks, packing)
        return self.norm(class_tokens), tracks


class PairBias(nn.Module):
    """ParT's pair embedding: a perceptron from `in_features` through `hidden_sizes` to one bias for each of `heads`."""

    def __init__(self, in_features: int, hidden_sizes: list[int], heads: int) -> None:
        super().__init__()
        self.norm = BatchNorm(in_features)
        self.layers = nn.ModuleList(NormedLinear(*sizes) for sizes in pairwise([in_features, *hidden_sizes, heads]))

    def forward(self, pairs: Tensor, packing: Packing) -> Tensor:
        """Map the features `pairs` [P, in_features] of the batch with `packing` to the attention bias [P, heads]."""
        pairs = self.norm(pairs, packing.real_pairs)
        for layer in self.layers:
            pairs = layer(pairs, packing.real_pairs, "none" if layer is self.layers[-1] else "gelu")
        return pairs
