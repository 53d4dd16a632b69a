"""Streaming shards through Ray Data."""

import subprocess
import sys

import pytest

from support.commands import get_environment

pytestmark = pytest.mark.slow

# With a consumer that has stopped reading, the scheduler must keep calling the pause callback.
STREAM_SCRIPT = """
import os, pathlib, threading, types
from ectsearch.data.dataset import DataSet
from ectsearch.execution.ray import compat
from ectsearch.execution.ray.datasource import RayShardReader
from ectsearch.execution.ray.runtime import start_ray
from ectsearch.options import ResourceRequest

pauses, sleep = threading.Semaphore(0), compat.time.sleep

def record_pause(seconds):
    pauses.release()
    sleep(seconds)

compat.time = types.SimpleNamespace(sleep=record_pause)
dataset = DataSet.open(None)
shards = [dataset.splits["train"][0], dataset.splits["valid"][0]] * 20
with start_ray(ResourceRequest(), 1, pathlib.Path(os.devnull)):
    tables = RayShardReader(dataset, None)(shards)
    row_counts = [len(next(tables)) for _ in range(4)]
    while pauses.acquire(blocking=False):
        pass
    assert all(pauses.acquire(timeout=120) for _ in range(20))
    assert row_counts + [len(table) for table in tables] == [sum(shard.flavour_counts) for shard in shards]
"""


def test_stream_keeps_shard_order_and_pauses_while_ahead_of_its_consumer():
    command = [sys.executable, "-c", STREAM_SCRIPT]
    result = subprocess.run(command, capture_output=True, text=True, env=get_environment())
    assert result.returncode == 0, result.stderr
