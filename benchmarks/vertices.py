"""Measure the vertex finder's efficiency, fake rate and throughput: `python -m benchmarks.vertices DATA [SPLIT]`.

`support.vertex_matching` defines findable, matched and fake vertices.
"""

import sys
import time
from pathlib import Path

import numpy as np

from ectsearch.data.dataset import DataSet
from ectsearch.data.schema import FLAVOURS, LABEL
from ectsearch.models.vertices import VertexFinder
from support.vertex_matching import build_geometry, count_vertices

MAX_JET_COUNT = 30_000
BATCH_SIZE = 2048


def main(data_directory, split="test"):
    jets = DataSet.open(Path(data_directory)).read_sample(split, MAX_JET_COUNT)
    counts = np.concatenate([count_vertices(batch) for batch in jets.iter_batches(BATCH_SIZE)])
    counts_by_flavour = {name: counts[jets.jet[LABEL] == label] for label, name in enumerate(FLAVOURS)}
    print("jets   efficiency  fake rate  jets with a vertex")
    for name, flavour_counts in (counts_by_flavour | {"all": counts}).items():
        findable_count, matched_count, found_count, fake_count = flavour_counts.sum(0)
        efficiency, fake_rate = matched_count / findable_count, fake_count / found_count
        print(f"{name:6} {efficiency:10.1%} {fake_rate:10.1%} {(flavour_counts[:, 2] > 0).mean():19.1%}")
    start_time = time.perf_counter()
    for batch in jets.iter_batches(BATCH_SIZE):
        VertexFinder()(build_geometry(batch))
    print(f"{len(jets) / (time.perf_counter() - start_time):,.0f} jets/s, including packing")


if __name__ == "__main__":
    main(*sys.argv[1:])
