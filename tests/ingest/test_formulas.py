"""The syntax and the values of layout formulas."""

import math

import awkward as ak
import numpy as np
import pytest

from ectsearch.errors import UserError
from ectsearch.ingest.columns import Column
from ectsearch.ingest.layout.formulas import (
    broadcast_inputs,
    evaluate_formula,
    list_columns,
    parse_formula,
    quote_column,
)

NAN = math.nan
# Three events, of which the second is empty.
EVENTS = {
    "number": [7, 8, 9],
    "vertex_z": [[10.0, 50.0], [], [20.0]],
    "track_z": [[11.0, 13.0, 12.0], [], [24.0]],
    "covariance": [[[1.0, 4.0], [9.0], []], [], [[16.0, 25.0]]],
    "matrix": [[[1, 2], [3, 4]], [[5, 6]], []],
    "links": [[[2, 0], [3, -1]], [[0]], [[0]]],
    "begin": [[0, 2], [0], [-1]],
    "end": [[2, 9], [1], [1]],
}


def convert_to_column(values):
    array, lengths = ak.Array(values), []
    while array.ndim > 1:
        lengths.append(ak.to_numpy(ak.num(array)))
        array = ak.flatten(array)
    return Column(ak.to_numpy(array), tuple(lengths))


def evaluate_on_events(text):
    formula = parse_formula(text)
    inputs, lengths = broadcast_inputs([formula], {name: convert_to_column(EVENTS[name]) for name in EVENTS})
    values = evaluate_formula(formula, inputs)
    for level_lengths in reversed(lengths):
        values = ak.unflatten(values, level_lengths)
    return values.tolist()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("vertex_z[0]", [10, NAN, 20]),
        ("vertex_z[1]", [50, NAN, NAN]),
        ("vertex_z[-1]", [50, NAN, 20]),
        ("vertex_z[-2]", [10, NAN, NAN]),
        ("vertex_z[100000000000000000000]", [NAN, NAN, NAN]),
        ("track_z - vertex_z[0]", [[1, 3, 2], [], [4]]),
        ("sqrt(covariance[0])", [[1, 3, NAN], [], [4]]),
        ("'covariance'[1] + number", [[11, NAN, NAN], [], [34]]),
        ("matrix[0][1]", [2, 6, NAN]),
        ("matrix[1][0]", [3, NAN, NAN]),
        ("track_z[number - 7]", [11, NAN, NAN]),
        ("track_z[links]", [[[12, 11], [NAN, NAN]], [[NAN]], [[24]]]),
        ("track_z[links[0]]", [[12, NAN], [NAN], [24]]),
        ("covariance[begin][0]", [[1, NAN], [NAN], [NAN]]),
        ("track_z[1:]", [[13, 12], [], []]),
        ("track_z[:2]", [[11, 13], [], [24]]),
        ("track_z[begin:end]", [[[11, 13], [12]], [[]], [[]]]),
        ("track_z[begin:end][0]", [[11, 12], [NAN], [NAN]]),
        ("sum(track_z - 10)", [6, 0, 14]),
        ("sum(sum(covariance))", [14, 0, 41]),
        ("track_z - mean(track_z)", [[-1, 1, 0], [], [0]]),
        ("mean(track_z)", [12, NAN, 24]),
        ("min(covariance[0])", [1, NAN, 16]),
        ("max(covariance[0])", [9, NAN, 16]),
        ("argmax(track_z)", [1, NAN, 0]),
        ("track_z[argmax(track_z > 11)]", [13, NAN, 24]),
        ("len(covariance)", [[2, 1, 0], [], [2]]),
        ("count(track_z > 11)", [2, 0, 1]),
        ("count(covariance[1])", [1, 0, 1]),
    ],
)
def test_list_operations_apply_to_the_innermost_list(text, expected):
    np.testing.assert_equal(evaluate_on_events(text), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("number[0]", "formula on number is invalid: .* not a list"),
        ("sum(1) + number", "formula on numbers is invalid: .* not a list"),
        ("vertex_z[0][0]", "formula on vertex_z is invalid: .* not a list"),
        ("track_z[track_z > 1]", "index is a condition. Use `where`"),
        ("covariance[vertex_z]", "formula on covariance, vertex_z is invalid: .* different lengths"),
        ("covariance[0] + vertex_z", "vertex_z and the formula on covariance have different list lengths"),
    ],
)
def test_list_operation_on_the_wrong_nesting_is_rejected(text, message):
    with pytest.raises(UserError, match=message):
        evaluate_on_events(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x % 2", [0.5, 0.25, 1]),
        ("x // 2", [-1, 0, 1]),
        ("floor(x)", [-2, 0, 3]),
        ("ceil(x)", [-1, 1, 3]),
        ("where(x > 0, x, -9)", [-9, 0.25, 3]),
        ("clip(x, -1, 2)", [-1, 0.25, 2]),
        ("delta_phi(x, -3)", [1.5, 3.25 - math.tau, 6 - math.tau]),
        ("log1p(abs(x))", [math.log(2.5), math.log(1.25), math.log(4)]),
        ("event % 10", [1, 2, 3]),
    ],
)
def test_elementwise_functions_have_the_expected_values(text, expected):
    columns = {"x": np.array([-1.5, 0.25, 3]), "event": np.uint64([1, 2, 3]) + 10**15}
    assert evaluate_formula(parse_formula(text), columns).tolist() == pytest.approx(expected)


def test_formulas_evaluate_dotted_and_quoted_names():
    columns = {"a.b": np.array([1, 4], np.uint32), "column name": np.array([3.0, 3.0])}
    assert evaluate_formula(parse_formula("-a.b + hypot('column name', 4) ** 2 / 5"), columns).tolist() == [4, 1]
    assert evaluate_formula(parse_formula("a.b > 2 and not 'column name' == 0"), columns).tolist() == [False, True]
    assert parse_formula(" a\N{NO-BREAK SPACE}+\n1") == parse_formula("a + 1")
    assert parse_formula("column name", columns) == "column name"


@pytest.mark.parametrize("name", ["pt", "jets.pt", "Aux:d0", "tracks.lambda", "2nd", "it's", "Jet#0.index", "\u00b5"])
def test_quoted_name_refers_to_its_column(name):
    assert list_columns(parse_formula(f"-{quote_column(name)}[0]")) == [name]
    assert (quote_column(name) == name) == (name in ("pt", "jets.pt"))


@pytest.mark.parametrize(
    "text",
    ["a.sum()", "lambda: 1", "sqrt(a, a)", "1 < a < 2", "(a + 1).real", "a[0.5]", "a[::2]", "a[-2:]", "a[0, 1]"],
)
def test_unsupported_formula_syntax_is_rejected(text):
    with pytest.raises(ValueError, match="not allowed"):
        parse_formula(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("flag - (flag == 0)", [1, -1]),
        ("sign(flag)", [1, 0]),
        ("small - large", [-199, -98]),
        ("large * large", [4e4, 1e4]),
    ],
)
def test_boolean_and_narrow_integer_arithmetic_is_exact(text, expected):
    columns = {"flag": np.array([True, False]), "small": np.uint8([1, 2]), "large": np.uint8([200, 100])}
    assert evaluate_formula(parse_formula(text), columns).tolist() == expected


@pytest.mark.parametrize(
    "text", ["a" + "+0" * 201, "a" + "+0" * 30_000, "-" * 30_000 + "a", "a" + "[0]" * 201], ids=len
)
def test_formula_above_the_depth_limit_is_rejected(text):
    with pytest.raises(ValueError, match="limit of 200 nested operations"):
        parse_formula(text)


@pytest.mark.parametrize("text", ["sum(track_z" + "//1" * 199 + ")", "sum(track_z" + "[:]" * 198 + ")"], ids=len)
def test_formula_at_the_depth_limit_is_evaluated(text):
    assert evaluate_on_events(text) == [36, 0, 24]
