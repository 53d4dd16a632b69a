"""Arithmetic formulas on columns. Formula text is parsed and interpreted, never executed as code."""

import ast
import keyword
import math
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ectsearch.errors import UserError
from ectsearch.ingest import columns as lists
from ectsearch.ingest.columns import Column, ListLengths, broadcast_columns


def negate_values(values: Any) -> Any:
    """Return the negative of `values` as floats, because unsigned and boolean dtypes have no negative values."""
    return values * -1.0


def compute_delta_phi(phi: Any, other_phi: Any) -> Any:
    """Return `phi - other_phi` wrapped to [-π, π), for arrays or tensors in radians."""
    return (phi - other_phi + math.pi) % math.tau - math.pi


MAX_FORMULA_DEPTH = 200
UFUNC_NAMES = (
    "abs sign floor ceil sqrt exp log log1p log10 sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arctanh "
    "arctan2 hypot minimum maximum isfinite isnan"
)
# Elementwise functions. Each must also be exportable to ONNX by `export.conventions.formulas`.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in UFUNC_NAMES.split()},
    "where": np.where,
    "clip": np.clip,
    "delta_phi": compute_delta_phi,
}
REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": lists.sum_lists,
    "mean": lists.average_lists,
    "min": lists.find_list_minima,
    "max": lists.find_list_maxima,
    "argmax": lists.find_maximum_indices,
    "len": lists.get_list_lengths,
    "count": lists.count_nonzero_elements,
}
# Functions of `Column` objects, which change the nesting.
LIST_FUNCTIONS = frozenset({*REDUCTIONS.values(), lists.take_elements, lists.take_from_end, lists.slice_lists})
ARGUMENT_COUNTS = {name: getattr(function, "nin", 1) for name, function in (FUNCTIONS | REDUCTIONS).items()} | {
    "where": 3,
    "clip": 3,
    "delta_phi": 2,
}
OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: np.divide,
    ast.Mod: np.remainder,
    ast.Pow: np.float_power,
    ast.USub: negate_values,
    ast.UAdd: lambda values: values,
    ast.Not: np.logical_not,
    ast.And: np.logical_and,
    ast.Or: np.logical_or,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


@dataclass(frozen=True)
class Operation:
    """An inner node of a formula, which applies `function` to the values of `operands`."""

    function: Callable[..., Any]
    operands: tuple[Formula, ...]


Formula = str | float | Operation  # a string is a column name


def parse_formula(text: str | float, known_columns: Collection[str] = ()) -> Formula:
    """Parse a column name, a number or an arithmetic expression.

    Args:
        text: The value from the layout.
        known_columns: The file's column names. A `text` that equals one of them is not parsed and needs no quotes.

    Raises:
        ValueError: If `text` uses unsupported syntax or exceeds a limit.
    """
    if not isinstance(text, str) or text in known_columns:
        return text
    try:
        tree = ast.parse(" ".join(text.split()), mode="eval").body
        _check_depth(tree)
        return _convert_node(tree)
    except SyntaxError as error:
        raise ValueError(
            f"{_abbreviate_text(text)} is neither a column of the file nor a formula. Within a formula, quote a column "
            "name that has characters other than letters, digits, _ and dots: -'Aux:d0'"
        ) from error
    except (RecursionError, MemoryError) as error:  # Python's parser raises either for deep nesting
        raise ValueError(
            f"{_abbreviate_text(text)} exceeds the limit of {MAX_FORMULA_DEPTH} nested operations. Shorten it"
        ) from error
    except OverflowError as error:
        raise ValueError(
            f"{_abbreviate_text(text)} contains a number outside the float64 range. Use a smaller number"
        ) from error


def quote_column(name: str) -> str:
    """Return the formula text that refers to the column `name`, with quotes only if they are required."""
    is_plain = name.isascii() and all(part.isidentifier() and not keyword.iskeyword(part) for part in name.split("."))
    return name if is_plain else repr(name)


def _abbreviate_text(text: str) -> str:
    return repr(text if len(text) <= 80 else f"{text[:77]}...")


def _check_depth(tree: ast.expr) -> None:
    nodes = [tree]
    for _ in range(MAX_FORMULA_DEPTH + 1):
        nodes = [child for node in nodes for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
    if nodes:
        raise RecursionError


def join_conditions(conditions: Sequence[Formula]) -> Formula:
    """Return the logical conjunction of `conditions`."""
    return _reduce_terms(np.logical_and, conditions)


def _reduce_terms(function: Callable[..., Any], terms: Sequence[Formula]) -> Formula:
    """Combine `terms` with `function` in a balanced tree, whose depth is logarithmic in the number of terms."""
    if len(terms) == 1:
        return terms[0]
    midpoint = len(terms) // 2
    return Operation(function, (_reduce_terms(function, terms[:midpoint]), _reduce_terms(function, terms[midpoint:])))


def split_conditions(formula: Formula) -> list[Formula]:
    """Return the conditions whose conjunction is `formula`. This is the inverse of `join_conditions`."""
    if isinstance(formula, Operation) and formula.function is np.logical_and:
        return [condition for operand in formula.operands for condition in split_conditions(operand)]
    return [formula]


def _convert_node(node: ast.expr) -> Formula:
    match node:
        case ast.Constant(value=str(name)) | ast.Name(id=name):
            return name
        case ast.Constant(value=int(number) | float(number)):
            return float(number)
        case ast.Attribute(value=parent, attr=field) if isinstance(prefix := _convert_node(parent), str):
            return f"{prefix}.{field}"
        case ast.UnaryOp(op=op, operand=operand) if type(op) in OPERATORS:
            return Operation(OPERATORS[type(op)], (_convert_node(operand),))
        case ast.BinOp(left, ast.FloorDiv(), right):
            return Operation(np.floor, (Operation(np.divide, (_convert_node(left), _convert_node(right))),))
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in OPERATORS:
            return Operation(OPERATORS[type(op)], (_convert_node(left), _convert_node(right)))
        case ast.BoolOp(op=boolean_op, values=terms):
            return _reduce_terms(OPERATORS[type(boolean_op)], [_convert_node(term) for term in terms])
        case ast.Subscript():
            return _convert_subscripts(node)
        case ast.Call(ast.Name(id=name), arguments, []) if name in ARGUMENT_COUNTS:
            if len(arguments) != ARGUMENT_COUNTS[name]:
                hint = f". For the elementwise function, use {name}imum" if name in ("min", "max") else ""
                raise ValueError(
                    f"{_abbreviate_text(ast.unparse(node))} is not allowed in a formula: the argument count of {name} "
                    f"is {ARGUMENT_COUNTS[name]}{hint}"
                )
            return Operation((FUNCTIONS | REDUCTIONS)[name], tuple(map(_convert_node, arguments)))
    raise ValueError(
        f"{_abbreviate_text(ast.unparse(node))} is not allowed in a formula. Use columns, numbers, + - * / // % **, "
        f"unchained comparisons, and, or, not, [index], [start:stop] and the functions {', '.join(ARGUMENT_COUNTS)}"
    )


def _convert_subscripts(node: ast.expr) -> Formula:
    """Convert `matrix[row][column]`. An index consumes the innermost list, so the last index is applied first."""
    indices = []
    while isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Slice):
        indices.append(node.slice)
        node = node.value
    match node:
        case ast.Subscript(value, ast.Slice(start, stop, None)):
            bounds = (_convert_bound(start, 0.0), _convert_bound(stop, math.inf))
            formula: Formula = Operation(lists.slice_lists, (_convert_node(value), *bounds))
        case ast.Subscript():
            raise ValueError(f"{_abbreviate_text(ast.unparse(node))} is not allowed in a formula. Remove the step")
        case _:
            formula = _convert_node(node)
    for index in indices:
        match index:
            case ast.UnaryOp(ast.USub(), ast.Constant(value=int(offset))) if offset:
                formula = Operation(lists.take_from_end, (formula, float(offset)))
            case ast.Constant(value=float()) | ast.UnaryOp(operand=ast.Constant(value=float())):
                raise ValueError(f"the index {ast.unparse(index)} is not allowed in a formula. Use an integer")
            case _:
                formula = Operation(lists.take_elements, (formula, _convert_node(index)))
    return formula


def _convert_bound(node: ast.expr | None, default: float) -> Formula:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        raise ValueError(f"the slice bound {ast.unparse(node)} is not allowed in a formula. Use a non-negative bound")
    return default if node is None else _convert_node(node)


def is_list_operation(formula: Formula) -> bool:
    """Return whether the root of `formula` indexes, slices or reduces lists, and is therefore not elementwise."""
    return isinstance(formula, Operation) and formula.function in LIST_FUNCTIONS


def list_columns(*formulas: Formula) -> list[str]:
    """Return the distinct column names in `formulas`, in order of first occurrence."""
    names: list[str] = []
    for formula in formulas:
        if isinstance(formula, Operation):
            names += list_columns(*formula.operands)
        elif isinstance(formula, str):
            names.append(formula)
    return list(dict.fromkeys(names))


def broadcast_inputs(
    formulas: Iterable[Formula], chunk: Mapping[str, Column]
) -> tuple[dict[Formula, np.ndarray], ListLengths]:
    """Evaluate the list operations of `formulas`, and broadcast their results and the other columns to one nesting.

    Args:
        formulas: Formulas that use at least one column in total.
        chunk: Consecutive entries of the columns that `formulas` use.

    Returns:
        The flat inputs of `evaluate_formula`, by column name or list operation, and their common list lengths.

    Raises:
        UserError: If the list lengths of the columns are incompatible, or a list operation is applied to a scalar.
    """
    inputs = dict.fromkeys(node for formula in formulas for node in _iter_inputs(formula))
    return broadcast_columns({node: _evaluate_nested(node, chunk) for node in inputs}, _describe_input)


def _iter_inputs(formula: Formula) -> Iterator[Formula]:
    if isinstance(formula, str) or is_list_operation(formula):
        yield formula
    elif isinstance(formula, Operation):
        for operand in formula.operands:
            yield from _iter_inputs(operand)


def _describe_input(formula: Formula) -> str:
    return formula if isinstance(formula, str) else f"the formula on {', '.join(list_columns(formula)) or 'numbers'}"


def _evaluate_nested(formula: Formula, chunk: Mapping[str, Column]) -> Column:
    """Evaluate `formula` to a column with its own nesting. A constant is repeated for each entry."""
    if isinstance(formula, str):
        return chunk[formula]
    if isinstance(formula, Operation) and is_list_operation(formula):
        operands = [_evaluate_nested(operand, chunk) for operand in formula.operands]
        try:
            return formula.function(*operands)
        except ValueError as error:
            raise UserError(f"{_describe_input(formula)} is invalid: {error}.") from error
    if not list(_iter_inputs(formula)):
        return Column(np.full(next(iter(chunk.values())).entry_count, evaluate_formula(formula, {})))
    inputs, lengths = broadcast_inputs([formula], chunk)
    return Column(evaluate_formula(formula, inputs), lengths)


def evaluate_formula(formula: Formula, columns: Mapping[Any, np.ndarray]) -> Any:
    """Evaluate `formula` elementwise. The result is a scalar if `formula` uses no column.

    Args:
        formula: The formula to evaluate.
        columns: Flat arrays by column name. If `formula` has list operations, the result of `broadcast_inputs`.
    """
    if isinstance(formula, str) or is_list_operation(formula):
        return columns[formula]
    if isinstance(formula, Operation):
        return formula.function(*_widen_integers([evaluate_formula(operand, columns) for operand in formula.operands]))
    return formula


def _widen_integers(operands: list[Any]) -> list[Any]:
    """Cast NumPy `operands` to int64, unless one of them has a float dtype.

    In NumPy, the sum of booleans is their `or`, narrow integers overflow, and their square root is float16.
    """
    kinds = [operand.dtype.kind if isinstance(operand, np.ndarray | np.generic) else None for operand in operands]
    if "f" in kinds:
        return operands
    return [
        operand.astype(np.int64, copy=False) if kind else operand for operand, kind in zip(operands, kinds, strict=True)
    ]
