"""Process-wide allocator settings."""

import platform
import subprocess
import sys

import pytest

from support.commands import get_environment

PAGE_FAULT_SCRIPT = """
import resource, threading
from ectsearch.device.process import retain_freed_memory

def run_steps():
    retain_freed_memory()
    for _ in range(3):
        initial_fault_count = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        arrays = [b"1" * 20_000_000 for _ in range(12)]
        del arrays
        print(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - initial_fault_count)

thread = threading.Thread(target=run_steps)
thread.start()
thread.join()
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="The allocator settings require glibc.")
def test_retained_memory_avoids_repeated_page_faults_in_thread():
    output = subprocess.check_output([sys.executable, "-c", PAGE_FAULT_SCRIPT], env=get_environment())
    first_fault_count, _, last_fault_count = map(int, output.split())
    assert last_fault_count < first_fault_count / 10
