"""Detection of usable GPUs, with torch's CUDA functions mocked."""

import pytest
import torch

from ectsearch.device import gpus
from ectsearch.device.gpus import find_usable_gpus


@pytest.fixture
def logged_warnings(monkeypatch):
    messages = []
    monkeypatch.setattr(gpus.logger, "warning", lambda text, *values: messages.append(text % values))
    return messages


def test_gpu_with_outdated_driver_is_skipped(monkeypatch, logged_warnings):
    def raise_driver_error():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020).")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", raise_driver_error)
    assert find_usable_gpus() == []
    (warning,) = logged_warnings
    assert "Using the CPU" in warning
    assert "driver on your system is too old" in warning


def test_gpus_without_compatible_kernels_are_skipped(monkeypatch, logged_warnings):
    capabilities = [(7, 0), (8, 9), (9, 0), (10, 0), (13, 0)]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
    monkeypatch.setattr(torch.cuda, "init", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
    monkeypatch.setattr(torch.cuda, "get_device_name", "Device {}".format)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_86", "sm_90a", "compute_120"])
    assert find_usable_gpus() == [1, 2, 4]
    assert "GPU 0 (Device 0)" in logged_warnings[0]
    assert "compute capability 10.0" in logged_warnings[1]
