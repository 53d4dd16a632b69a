"""Precision selection, and the emulation of CUDA's autocast policies that other tests use."""

import pytest
import torch

from ectsearch.device.hardware import choose_precision
from tests.helpers.cuda_rules import emulate_cuda


@pytest.mark.parametrize(("has_bf16", "expected"), [(True, "bf16"), (False, "fp32")])
def test_auto_precision_on_cpu_requires_bf16_instructions(has_bf16, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    assert choose_precision("auto", torch.device("cpu")) == expected


def test_cuda_emulation_changes_autocast_only_inside_its_context():
    values = torch.ones(1, dtype=torch.bfloat16)
    with torch.autocast("cpu"):
        with emulate_cuda():
            assert (1 / values).dtype == values.sum().dtype == torch.float32
        assert (1 / values).dtype == values.sum().dtype == torch.bfloat16
        assert values.is_cpu
