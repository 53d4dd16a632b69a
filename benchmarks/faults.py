"""Injects seeded random faults into one search, fills its disk once, and checks its record.

    python -m benchmarks.faults DIRECTORY [--seed 0] [--faults 30]

It needs Linux, and root for the full disk.
"""

import argparse
import time
from collections import Counter
from pathlib import Path

from support.fault_injection import FAULT_WEIGHTS, FaultInjector, sample_faults
from support.tiny_search import count_epochs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--kinds", nargs="+", choices=[*FAULT_WEIGHTS, "disk"], help="these instead of random faults")
    options = parser.parse_args()
    faults = sample_faults(options.seed, options.faults, options.kinds)
    with FaultInjector(options.directory.resolve()) as injector:
        for fault in faults:
            start_time = time.monotonic()
            injector.inject_fault(fault)
            print(f"{fault}: {time.monotonic() - start_time:.1f} s, {len(injector.checked_trials)} trials", flush=True)
        run = injector.finish_search()
    fault_counts = dict(Counter(fault.kind for fault in faults))
    print(f"Recovered from {fault_counts}: {len(run.read_trials())} trials and {count_epochs(run)} epochs, each once.")


if __name__ == "__main__":
    main()
