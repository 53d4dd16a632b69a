"""Time `prepare` against a plain uproot read of the same branches: python benchmarks/prepare.py FILE.root

For a file with one entry per jet, also measure throughput and peak memory on two generated files, with one and with ten
copies of its jets. These use zlib, so they show the overhead of `prepare` when decompression is cheap.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import uproot

from ectsearch.ingest.layout.formulas import list_columns
from ectsearch.ingest.prepare import prepare
from ectsearch.ingest.reading import open_jet_file

ENTRIES_PER_BASKET = 10_000


def time_read_and_prepare(
    path: Path, tree_name: str, branches: list[str], output_directory: Path, repeat_count: int
) -> tuple[float, float]:
    """Return the median seconds of an uproot read and of `prepare`, interleaved, after one warm-up iteration."""
    durations = []
    for _ in range(repeat_count + 1):
        read_start = time.perf_counter()
        with uproot.open(path) as file:
            file[tree_name].arrays(filter_name=branches)
        prepare_start = time.perf_counter()
        prepare([path], output_directory, overwrite=True)
        durations.append((prepare_start - read_start, time.perf_counter() - prepare_start))
    read_seconds, prepare_seconds = map(statistics.median, zip(*durations[1:], strict=True))
    return read_seconds, prepare_seconds


def measure_peak_megabytes(path: Path, output_directory: Path) -> float:
    """Prepare `path` into `output_directory`, and return the peak resident memory of this process."""
    prepare([path], output_directory, overwrite=True)
    # getrusage would include the peak inherited from the parent process.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1000


def write_copies(
    source: Path, target: Path, tree_name: str, branches: list[str], pt_branch: str, copy_count: int
) -> None:
    """Write `copy_count` copies of the jets in `source`, scaling `pt_branch` so that they are not duplicates."""
    with uproot.open(source) as file:
        arrays = file[tree_name].arrays(filter_name=branches, how=dict)
    with uproot.recreate(target) as file:
        tree = file.mktree(tree_name, {name: values.type.content for name, values in arrays.items()})
        for copy_index in range(copy_count):
            scaled_arrays = arrays | {pt_branch: arrays[pt_branch] * np.float32(1 + copy_index / 1000)}
            for start in range(0, len(arrays[pt_branch]), ENTRIES_PER_BASKET):
                stop = start + ENTRIES_PER_BASKET
                tree.extend({name: values[start:stop] for name, values in scaled_arrays.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with open_jet_file(arguments.file, None, labels=True, truth=True) as file:
        tree_name, branches = file.table.name, file.resolved_layout.file_columns
        pt_branch = list_columns(file.resolved_layout.formulas["jet"]["jet_pt"])[0]
        input_jet_count = sum(len(chunk.jets) for chunk in file.iter_chunks())
        has_entry_per_jet = file.layout.association is None
    print(f"{'input':<12}{'jets':>10}{'read s':>9}{'prepare s':>11}{'ratio':>7}{'jets/s':>11}{'peak MB':>9}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory = Path(temporary_directory) / "data"
        cases = [("original", arguments.file, input_jet_count)]
        for copy_count in (1, 10) if has_entry_per_jet else ():
            path = Path(temporary_directory) / f"{copy_count}.root"
            write_copies(arguments.file, path, tree_name, branches, pt_branch, copy_count)
            cases.append((f"zlib, {copy_count}x", path, copy_count * input_jet_count))
        for name, path, jet_count in cases:
            read_seconds, prepare_seconds = time_read_and_prepare(
                path, tree_name, branches, output_directory, arguments.repeats
            )
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
                peak_megabytes = executor.submit(measure_peak_megabytes, path, output_directory).result()
            print(
                f"{name:<12}{jet_count:>10,}{read_seconds:>9.2f}{prepare_seconds:>11.2f}"
                f"{prepare_seconds / read_seconds:>7.2f}{jet_count / prepare_seconds:>11,.0f}{peak_megabytes:>9.0f}"
            )


if __name__ == "__main__":
    main()
