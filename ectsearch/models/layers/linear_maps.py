"""Gathers and segment sums along dimension 0, with gradients that are gathers and segment sums too.

Autograd's default gradient of a gather is a scatter-add, which is slower, and nondeterministic on a GPU.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ectsearch.models.layers.dispatch import is_eager_cpu

# A linear function from [input_count, C] to [output_count, C].
LinearMap = Callable[[Tensor], Tensor]


class _LinearMapFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, linear_map: LinearMap, adjoint: LinearMap) -> Tensor:
        ctx.adjoint = adjoint
        return linear_map(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(gradient), None, None


def apply_linear_map(values: Tensor, linear_map: LinearMap, adjoint: LinearMap) -> Tensor:
    """Return `linear_map(values)` for `values` [input_count, C], with `adjoint` as the backward function."""
    return _LinearMapFunction.apply(values, linear_map, adjoint) if values.requires_grad else linear_map(values)


def build_gather(indices: Tensor) -> LinearMap:
    """Return the map from `values` to `values[indices]`, for `indices` [output_count]."""
    return lambda values: values.index_select(0, indices)


def build_segment_sum(members: Tensor, offsets: Tensor, max_size: int, weights: Tensor | None = None) -> LinearMap:
    """Return the map whose output `i` is the weighted sum of the inputs `members[offsets[i]:offsets[i + 1]]`.

    Args:
        members: [member_count] input indices, ordered by segment.
        offsets: [output_count + 1] segment boundaries in `members`.
        max_size: The maximum number of members per segment. Only a padding segment may exceed it, and its sum is then
            unspecified but finite.
        weights: [member_count] factors. None means 1.
    """

    def sum_with_embedding_bag(values: Tensor) -> Tensor:
        table = values.detach().contiguous()
        return functional.embedding_bag(
            members, table, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
        )

    def sum_with_index_table(values: Tensor) -> Tensor:
        # The compiler fuses this implementation with adjacent operations, and never materialises the table.
        table = offsets[:-1, None] + torch.arange(max_size, device=offsets.device)
        is_member, table = table < offsets[1:, None], table.clamp(max=len(members) - 1)
        terms = values[members[table]] if weights is None else values[members[table]] * weights[table, None]
        return torch.where(is_member[..., None], terms, 0).sum(1, dtype=values.dtype)

    return sum_with_index_table if torch.compiler.is_compiling() else sum_with_embedding_bag


def build_group_sum(members: Tensor, group_size: int, weights: Tensor | None = None) -> LinearMap:
    """Return `build_segment_sum` for `members` and `weights` [output_count * group_size] in equal segments."""
    if is_eager_cpu(members):
        offsets = torch.arange(0, len(members) + 1, group_size, device=members.device)
        return build_segment_sum(members, offsets, group_size, weights)

    def sum_with_gather(values: Tensor) -> Tensor:
        terms = values.index_select(0, members)
        terms = terms if weights is None else terms * weights[:, None]
        first_term, *other_terms = terms.unflatten(0, (-1, group_size)).unbind(1)
        return sum(other_terms, first_term)

    return sum_with_gather


def build_group_sum_adjoint(members: Tensor, group_size: int, input_count: int, max_group_count: int) -> LinearMap:
    """Return the adjoint of `build_group_sum(members, group_size)`.

    Args:
        members: [output_count * group_size] input indices, ordered by group.
        group_size: Members per group.
        input_count: The length of the group sum's input, and so of the adjoint's output.
        max_group_count: The maximum number of times that a real input occurs in `members`.
    """
    sorted_members, order = members.int().sort(stable=True)
    input_indices = torch.arange(input_count + 1, dtype=sorted_members.dtype, device=sorted_members.device)
    offsets = torch.bucketize(input_indices, sorted_members)
    return build_segment_sum(order // group_size, offsets, max_group_count)
