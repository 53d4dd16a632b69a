"""Rewrite weaver's Python expressions as formulas. They are parsed, and never executed."""

import ast
import math
from collections.abc import Mapping

from ectsearch.ingest.layout.formulas import ARGUMENT_COUNTS, FUNCTIONS, parse_formula, quote_column
from ectsearch.ingest.translation.draft import TranslationError

# Variables that each use the previous one twice grow exponentially when they are inlined.
MAX_FORMULA_LENGTH = 10_000
MODULES = ("np", "numpy", "ak", "awkward", "math")
CONSTANTS = {"pi": repr(math.pi), "e": repr(math.e), "inf": "1e999"}
ALIASES = {
    **dict.fromkeys(["absolute", "fabs"], "abs"),
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "tanh")},
    "_clip": "clip",
}
# Functions that formulas do not define. Each {} is an argument in parentheses.
TEMPLATES = {
    **dict.fromkeys(["to_numpy", "asarray", "array", "float32", "float64"], "{0}"),
    "ones_like": "where({0}, 1, 1)",
    "zeros_like": "where({0}, 0, 0)",
    "full_like": "where({0}, {1}, {1})",
    "square": "{0} ** 2",
    "power": "{0} ** {1}",
    "log2": "log({0}) / log(2)",
    "expm1": "exp({0}) - 1",
    "negative": "-{0}",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "mod": "{0} % {1}",
    "logical_and": "{0} and {1}",
    "logical_or": "{0} or {1}",
    "logical_not": "not {0}",
    "nan_to_num": "where(isnan({0}), 0, {0})",
    "fill_none": "where(isnan({0}), {1}, {0})",
    "firsts": "{0}[0]",
}
REDUCTION_TEMPLATES = {
    **{name: f"{name}({{0}})" for name in ("sum", "mean", "min", "max", "argmax")},
    **dict.fromkeys(["num", "count"], "len({0})"),
    "count_nonzero": "count({0})",
    "any": "count({0}) > 0",
    "all": "count({0}) == len({0})",
}
OPERATOR_SYMBOLS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.Pow: "**",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.USub: "-",
    ast.UAdd: "+",
    ast.Invert: "not ",
}


class ExpressionTranslator:
    """Translates the expressions of one weaver config.

    Args:
        variables: Its `new_variables`, which are inlined.
        substitutions: Its `branch_magic`: the substrings to replace in column names.
    """

    def __init__(self, variables: Mapping[str, str], substitutions: Mapping[str, str]) -> None:
        self._variables = {name: text for name, text in variables.items() if name != text}
        self._substitutions = substitutions
        self._formulas: dict[str, str] = {}
        self._pending_names: list[str] = []

    def translate_expression(self, text: str) -> str:
        """Return the formula for the Python expression `text`, or raise `TranslationError`."""
        self._pending_names = []
        try:
            formula = ast.unparse(ast.parse(self._convert_text(text), mode="eval"))
            parse_formula(formula)
        except TranslationError:
            raise
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise TranslationError(f"{text[:80]!r} is not a valid expression, or is nested too deeply") from error
        return formula

    def _convert_text(self, text: str) -> str:
        return self._convert_node(ast.parse(text.strip(), mode="eval").body)

    def _convert_node(self, node: ast.expr) -> str:
        """Return the formula for `node`, in a form that needs no further parentheses."""
        formula = self._convert_operation(node)
        if len(formula) > MAX_FORMULA_LENGTH:
            raise TranslationError(f"with its new_variables inlined, it exceeds {MAX_FORMULA_LENGTH:,} characters")
        return formula if isinstance(node, ast.Name | ast.Constant) else f"({formula})"

    def _convert_operation(self, node: ast.expr) -> str:
        convert = self._convert_node
        match node:
            case ast.Constant(value=int(number) | float(number)):
                return repr(number + 0)  # converts a boolean
            case ast.Name(id=name):
                return self._convert_name(name)
            case ast.Attribute(ast.Name(id=module), name) if module in MODULES and name in CONSTANTS:
                return CONSTANTS[name]
            case ast.UnaryOp(op, operand) if type(op) in OPERATOR_SYMBOLS:
                return OPERATOR_SYMBOLS[type(op)] + convert(operand)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in OPERATOR_SYMBOLS:
                return f"{convert(left)} {OPERATOR_SYMBOLS[type(op)]} {convert(right)}"
            case ast.BinOp(left, ast.RShift(), ast.Constant(value=int(shift))):
                return f"{convert(left)} // 2 ** {shift}"
            case ast.BinOp(left, ast.BitAnd(), ast.Constant(value=int(mask))) if mask.bit_count() == 1:
                return f"{convert(left)} // {mask} % 2 * {mask}"
            case ast.BinOp(op=ast.BitAnd() | ast.BitOr()):
                return self._convert_logical_operation(node)
            case ast.Subscript(value, ast.Tuple([ast.Slice(None, None, None), index])) if _is_integer(index):
                return f"{convert(value)}[{ast.unparse(index)}]"
            case ast.Call(ast.Name(id=name) | ast.Attribute(ast.Name(), name)):
                if formula := self._convert_call(name, node):
                    return formula
        raise self._build_error(node)

    def _build_error(self, node: ast.expr) -> TranslationError:
        location = f" in new_variables.{self._pending_names[-1]}" if self._pending_names else ""
        return TranslationError(f"{ast.unparse(node)[:80]!r}{location} has no equivalent in a formula")

    def _convert_name(self, name: str) -> str:
        if name == "aux_training_":
            raise TranslationError("it uses aux_training_, and a data set has the same values in every split")
        if name not in self._variables:
            for old, new in self._substitutions.items():
                name = name.replace(old, new)
            return quote_column(name)
        if name in self._pending_names:
            raise TranslationError(f"new_variables.{name} depends on itself")
        if name not in self._formulas:
            self._pending_names.append(name)
            self._formulas[name] = self._convert_text(self._variables[name])
            self._pending_names.pop()
        return self._formulas[name]

    def _convert_logical_operation(self, node: ast.BinOp) -> str:
        """Convert a chain of `&` or of `|` to one flat operation, because a list of labels can be very long."""
        operands: list[ast.expr] = []
        first: ast.expr = node
        while isinstance(first, ast.BinOp) and type(first.op) is type(node.op):
            operands.append(first.right)
            first = first.left
        operands.append(first)
        for operand in operands:
            # On a number or a shifted value, the operator is bitwise instead of logical.
            if _is_integer(operand) or isinstance(getattr(operand, "op", None), ast.LShift | ast.RShift):
                raise self._build_error(node)
        separator = " and " if isinstance(node.op, ast.BitAnd) else " or "
        return separator.join(map(self._convert_node, reversed(operands)))

    def _convert_call(self, name: str, node: ast.Call) -> str | None:
        """Return the formula for the call `node` of the function `name`, or None if there is none."""
        match node.func, name, node.args:
            case ast.Attribute(ast.Name(id=module)), _, _ if module not in MODULES:
                return None
            case _, "values_astype", [value, dtype]:
                return self._convert_cast(value, ast.unparse(dtype))
            case _, "isin", [value, ast.List(members) | ast.Tuple(members)] if not node.keywords:
                return " or ".join(f"{self._convert_node(value)} == {self._convert_node(item)}" for item in members)
        if name in REDUCTION_TEMPLATES:
            axes = [*map(ast.unparse, node.args[1:]), *map(ast.unparse, node.keywords)]
            # Without an axis, a reduction spans all jets.
            if node.args and (axes in (["1"], ["-1"], ["axis=1"], ["axis=-1"]) or (name == "num" and not axes)):
                return REDUCTION_TEMPLATES[name].format(self._convert_node(node.args[0]))
            return None
        name = ALIASES.get(name, name)
        if node.keywords or (name not in FUNCTIONS and name not in TEMPLATES):
            return None
        arguments = [self._convert_node(argument) for argument in node.args]
        if name in FUNCTIONS:
            return f"{name}({', '.join(arguments)})" if len(arguments) == ARGUMENT_COUNTS[name] else None
        argument_count = 2 if "{1}" in TEMPLATES[name] else 1
        return TEMPLATES[name].format(*arguments) if len(arguments) == argument_count else None

    def _convert_cast(self, value: ast.expr, dtype: str) -> str | None:
        formula = self._convert_node(value)
        if "bool" in dtype:
            return f"{formula} != 0"
        if "int" in dtype:
            return f"sign({formula}) * floor(abs({formula}))"
        return formula if "float" in dtype else None


def _is_integer(node: ast.expr) -> bool:
    match node:
        case ast.Constant(value=int()) | ast.UnaryOp(ast.USub(), ast.Constant(value=int())):
            return True
    return False
