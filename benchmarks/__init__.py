"""Speed and quality measurements. See docs/benchmarks.md."""

from ectsearch.device.process import limit_spin_waiting

limit_spin_waiting()  # as the command line does, before torch is imported
