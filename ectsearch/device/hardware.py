"""Selection of the device and the floating-point precision."""

import platform
from contextlib import AbstractContextManager
from typing import Literal

import torch

from ectsearch.device import compat
from ectsearch.device.gpus import find_usable_gpus

Precision = Literal["auto", "fp32", "bf16", "fp16"]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def get_default_device() -> torch.device:
    """Return the current CUDA device if it is usable, and the CPU otherwise."""
    is_usable = torch.cuda.is_available() and torch.cuda.current_device() in find_usable_gpus()
    return torch.device("cuda", torch.cuda.current_device()) if is_usable else torch.device("cpu")


def choose_precision(precision: Precision, device: torch.device) -> Precision:
    """Return `precision`, with "auto" resolved to a precision that `device` supports natively.

    Emulated bf16 is ten times slower than fp32.
    """
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if compat.has_cpu_bf16_instructions() else "fp32"


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[object]:
    """Return a `torch.autocast` context for `precision` on `device`. It is disabled for fp32."""
    precision = choose_precision(precision, device)
    is_mixed = precision != "fp32"
    # A CUDA graph would capture cached casts of the weights as constants.
    return torch.autocast(device.type, DTYPES[precision] if is_mixed else None, enabled=is_mixed, cache_enabled=False)


def describe_device(device: torch.device) -> str:
    """Return the name of a GPU `device`, or the architecture, instruction set and thread count of the CPU."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"
