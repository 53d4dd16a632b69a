"""CUDA streams and asynchronous host-to-device copies, with synchronous equivalents on a CPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Literal

import numpy as np
import torch
from torch import Tensor


@cache
def get_side_stream(device: torch.device, purpose: Literal["copy", "capture"]) -> torch.cuda.Stream:
    """Return this process's stream for `purpose` on `device`.

    It comes from the high-priority pool, so it never aliases a trial's stream.
    """
    return torch.cuda.Stream(device, priority=-1)


@contextmanager
def use_new_stream(device: torch.device) -> Iterator[None]:
    """Make a new stream on `device` the current stream of the calling thread, until the context exits."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        yield


def synchronize_stream(device: torch.device) -> None:
    """Wait for the current stream of `device`. A device-wide synchronization would invalidate concurrent captures."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def upload_rows(rows: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Stack `rows` and copy them to `device`. The copy overlaps the kernels queued on the current stream."""
    dtype = torch.from_numpy(np.empty(0, rows[0].dtype)).dtype
    host_tensor = torch.empty((len(rows), *rows[0].shape), dtype=dtype, pin_memory=device.type == "cuda")
    np.stack(rows, out=host_tensor.numpy())
    if device.type != "cuda":
        return host_tensor
    compute_stream, copy_stream = torch.cuda.current_stream(device), get_side_stream(device, "copy")
    with torch.cuda.stream(copy_stream):
        device_tensor = host_tensor.to(device, non_blocking=True)
    compute_stream.wait_stream(copy_stream)
    device_tensor.record_stream(compute_stream)
    return device_tensor


class QueueLimit:
    """Bounds the work that the host queues on `device`, and thus the memory that pending copies occupy."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.previous_event: torch.cuda.Event | None = None

    def wait_for_earlier_work(self) -> None:
        """Block until the work that was queued before the previous call has completed."""
        if self.device.type == "cuda":
            previous_event, self.previous_event = self.previous_event, torch.cuda.Event(blocking=True)
            self.previous_event.record(torch.cuda.current_stream(self.device))
            if previous_event is not None:
                previous_event.synchronize()
