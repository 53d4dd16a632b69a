"""Tests of the plain-text table formatter."""

import subprocess
import sys

import pytest

from ectsearch.report.text_table import format_table


def test_columns_are_right_aligned_by_default():
    table = format_table(["id", "auc"], iter([["7", "0.91"], ["123", "-"]]))
    assert table.splitlines() == [" id   auc", "  7  0.91", "123     -"]


def test_last_alignment_applies_to_remaining_columns():
    table = format_table(["split", "jets", "b"], [["test", "1", "200"]], alignments="<>")
    assert table.splitlines() == ["split  jets    b", "test      1  200"]


def test_header_and_rows_are_optional():
    assert format_table([], [["a", "long"], ["bb", ""]], alignments="<") == "a   long\nbb"
    assert format_table(["id", "auc"], []) == "id  auc"
    assert format_table([], []) == ""


def test_long_lines_are_not_wrapped():
    assert format_table([], [["x" * 500, "y"]]) == "x" * 500 + "  y"


def test_rows_of_unequal_length_are_rejected():
    with pytest.raises(ValueError, match="shorter"):
        format_table(["id", "auc"], [["7"]])


@pytest.mark.slow
def test_import_loads_no_numerical_library():
    script = "import sys, ectsearch.report.text_table; assert not {'matplotlib', 'numpy', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
