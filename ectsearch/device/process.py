"""Process-wide performance settings for the CLI and for worker processes. This module does not import torch."""

import ctypes
import os
import platform
import sys

# By default, GNU OpenMP threads spin 300,000 times at a barrier before they sleep. If another process has preempted one
# thread, the others waste their time slices at every operator. `python -m benchmarks.load threads` compares values.
SPIN_COUNT = 100
# torch allocates streams of equal priority round-robin from a pool of this size.
MAX_STREAM_COUNT = 32
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_MAX = -1, -2, -4


def get_spin_wait_environment() -> dict[str, str]:
    """Return the variables that limit OpenMP's spin-waiting, or none if the user has configured it."""
    is_configured = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    return {} if is_configured else {"GOMP_SPINCOUNT": str(SPIN_COUNT)}


def limit_spin_waiting() -> None:
    """Limit OpenMP's spin-waiting in this process and its children. Call it before importing torch."""
    os.environ.update(get_spin_wait_environment())


def retain_freed_memory() -> None:
    """Stop glibc from returning freed blocks to the system, which causes page faults in every training step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        # Non-main threads, including a Ray Train worker's, allocate from 64 MB heaps. glibc unmaps an empty heap
        # regardless of the trim threshold, unless the remaining free space would be less than this padding.
        mallopt(_M_TOP_PAD, 2**27)


def allow_concurrent_streams() -> None:
    """Configure this process to launch CUDA work from several threads. Call it before initializing CUDA."""
    # By default, a thread may wait 5 ms for the GIL between launches, and all streams share eight hardware queues.
    sys.setswitchinterval(0.0005)
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", str(MAX_STREAM_COUNT))
