"""Features from the columns that a layout defines."""

import torch
from torch import Tensor

from ectsearch.data.schema import Column
from ectsearch.models.features import Features
from ectsearch.models.geometry import soft_log

# `log` clamps `value / scale` to this, so that a non-positive value stays finite.
MIN_LOG_ARGUMENT = 1e-6


def is_present(column: Column, values: Tensor) -> Tensor:
    """Return whether each of the raw `values` [N] of `column` is finite and not its sentinel."""
    is_finite = values.abs() < torch.inf
    return is_finite if column.sentinel is None else is_finite & (values != column.sentinel)


def apply_transform(column: Column, values: Tensor) -> Tensor:
    """Return the raw `values` [N] of `column` after its transform. Missing values are replaced by its median."""
    values = torch.where(is_present(column, values), values, column.median)
    if column.transform == "log":
        return (values / column.scale).clamp(min=MIN_LOG_ARGUMENT).log()
    return soft_log(values / column.scale) if column.transform == "soft_log" else values


def invert_transform(column: Column, values: Tensor) -> Tensor:
    """Return the transformed `values` of `column`, of any shape, in its original unit."""
    if column.transform == "log":
        return values.exp() * column.scale
    return values.sign() * (values.abs().exp() - 1) * column.scale if column.transform == "soft_log" else values


def compute_custom_features(column: Column, values: Tensor) -> Features:
    """Return the features, [N] each, of the raw `values` [N] of `column`.

    Categories are one-hot, so the network's first linear layer embeds them.
    """
    if column.categories:
        return {f"{column.key}={category:g}": (values == category).to(values.dtype) for category in column.categories}
    features = {column.key: apply_transform(column, values)}
    if column.has_missing:
        features[f"{column.key} present"] = is_present(column, values).to(values.dtype)
    return features
