"""Evaluation of layout formulas on tensors, with operators that can be exported to ONNX."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ectsearch.ingest.layout.formulas import Formula, Operation

# NumPy functions that torch names differently, or that cannot be exported at the experiments' opsets.
FUNCTION_REPLACEMENTS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    np.hypot: lambda x, y: (x * x + y * y).sqrt(),
    np.sinh: lambda x: (x.exp() - (-x).exp()) / 2,
    np.cosh: lambda x: (x.exp() + (-x).exp()) / 2,
    np.arcsinh: lambda x: x.sign() * (x.abs() + (x * x + 1).sqrt()).log(),
    np.arctanh: lambda x: ((1 + x) / (1 - x)).log() / 2,
    np.arcsin: torch.asin,
    np.arccos: torch.acos,
    np.arctan: torch.atan,
    np.arctan2: torch.atan2,
    np.absolute: torch.abs,
    np.divide: torch.div,
    np.float_power: torch.pow,
    np.where: lambda condition, x, y: torch.where(condition != 0, x, y),
    np.clip: lambda x, low, high: torch.minimum(torch.maximum(x, low), high),
    np.logical_not: lambda x: x == 0,
    np.logical_and: lambda x, y: (x != 0) & (y != 0),
    np.logical_or: lambda x, y: (x != 0) | (y != 0),
}


def evaluate_column(formula: Formula, variables: Mapping[str, Tensor]) -> Any:
    """Evaluate a built-in layout's `formula` on `variables`. Constants remain Python numbers."""
    if not isinstance(formula, Operation):
        return variables[formula] if isinstance(formula, str) else formula
    return _get_torch_function(formula.function)(*(evaluate_column(operand, variables) for operand in formula.operands))


def evaluate_condition(formula: Formula, columns: Mapping[str, Tensor]) -> Tensor:
    """Evaluate the selection `formula` on `columns`.

    Every intermediate value is a float32 tensor, because conditions mix booleans, constants and columns.
    """
    if not isinstance(formula, Operation):
        return columns[formula] if isinstance(formula, str) else torch.tensor(formula)
    function = FUNCTION_REPLACEMENTS.get(formula.function) or _get_torch_function(formula.function)
    return function(*(evaluate_condition(operand, columns) for operand in formula.operands)).float()


def _get_torch_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return getattr(torch, function.__name__) if isinstance(function, np.ufunc) else function
