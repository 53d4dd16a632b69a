"""Every elementwise formula has the same values in NumPy and in an ONNX graph."""

import io
import warnings

import numpy as np
import onnxruntime
import pytest
import torch

from ectsearch.export.conventions.formulas import evaluate_condition
from ectsearch.ingest.layout.formulas import ARGUMENT_COUNTS, FUNCTIONS, evaluate_formula, parse_formula

TEXTS = [
    *(f"{name}({', '.join('xyz'[: ARGUMENT_COUNTS[name]])})" for name in FUNCTIONS),
    *("y % 2", "y % -2", "y // 2", "where(x > 0, 1, y)", "clip(y, -1, 2)", "delta_phi(3, y)"),
]
COLUMNS = {
    "x": np.float32([-0.75, 0, 0.25, 0.5, 0.875]),
    "y": np.float32([-3.5, 2, -0.5, 0.75, 4.5]),
    "z": np.float32([-1, 3, 0, 1, 5]),
}


class FormulaModule(torch.nn.Module):
    def forward(self, *values):
        columns = dict(zip(COLUMNS, values, strict=True))
        return tuple(evaluate_condition(parse_formula(text), columns) for text in TEXTS)


@pytest.mark.slow
def test_every_elementwise_function_is_exported_at_the_lowest_opset():
    buffer, example_inputs = io.BytesIO(), tuple(torch.ones(5) for _ in COLUMNS)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            FormulaModule(), example_inputs, buffer, input_names=list(COLUMNS), opset_version=15, dynamo=False
        )
    outputs = onnxruntime.InferenceSession(buffer.getvalue()).run(None, COLUMNS)
    for text, actual in zip(TEXTS, outputs, strict=True):
        with np.errstate(all="ignore"):
            expected = evaluate_formula(parse_formula(text), COLUMNS)
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, err_msg=text)
