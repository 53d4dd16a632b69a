"""Imports every module and calls every offline `api` function, then prints the changes to process-wide state as JSON.

    python -m tests.helpers.global_state DIRECTORY

A change that happens while a third-party module is being imported belongs to that module, and is not reported.
"""

import ctypes
import faulthandler
import gc
import importlib
import json
import logging
import os
import pkgutil
import platform
import signal
import sys
import threading
import warnings
from collections import defaultdict
from pathlib import Path


class MallocInfo(ctypes.Structure):
    _fields_ = [
        ("before", ctypes.c_size_t * 3),
        ("mapped_block_count", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 6),
    ]


def are_large_blocks_mapped():
    """Return whether glibc serves a large allocation with mmap, as it does by default."""
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype, libc.malloc.restype, libc.free.argtypes = MallocInfo, ctypes.c_void_p, [ctypes.c_void_p]
    block = libc.malloc(2**30)
    block_count = libc.mallinfo2().mapped_block_count
    libc.free(block)
    return libc.mallinfo2().mapped_block_count < block_count


def read_library_state():
    if torch := sys.modules.get("torch"):
        yield "torch thread count", torch.get_num_threads()
        yield "torch random state", hash(tuple(torch.get_rng_state().tolist()))
    if numpy_random := sys.modules.get("numpy.random"):
        yield "numpy random state", hash(repr(numpy_random.get_state()))
    if matplotlib := sys.modules.get("matplotlib"):
        yield from ((f"rcParams {name}", value) for name, value in dict.items(matplotlib.rcParams) if name != "backend")
    if ray_data := sys.modules.get("ray.data"):
        context = ray_data.DataContext.get_current()
        yield "Ray Data context", (context.execution_options.preserve_order, context.target_max_block_size)


def read_state():
    """Return the process-wide state as a flat dictionary of strings. Default logger attributes are omitted."""
    state = dict(read_library_state())  # first, because Ray imports modules when it creates its context
    state |= {f"environment {name}": value for name, value in os.environ.items()}
    state |= {f"warning filter {entry}": True for entry in warnings.filters}
    state |= {f"signal handler {number!r}": signal.getsignal(number) for number in signal.valid_signals()}
    for name, logger in [("root", logging.root), *logging.root.manager.loggerDict.copy().items()]:
        # Alembic executes MLflow's migration scripts without importing them, and one configures its logger.
        if isinstance(logger, logging.Logger) and not name.endswith("_py"):
            attributes = {
                "level": logger.level,
                "handlers": [id(handler) for handler in logger.handlers],
                "disabled": logger.disabled,
                "does not propagate": not logger.propagate,
            }
            state |= {f"logger {name} {attribute}": value for attribute, value in attributes.items() if value}
    state |= {"gc threshold": gc.get_threshold(), "switch interval": sys.getswitchinterval(), "directory": Path.cwd()}
    state["faulthandler"] = faulthandler.is_enabled()
    if platform.libc_ver()[0] == "glibc":
        state["large blocks are mapped"] = are_large_blocks_mapped()
        # Native code can replace a handler without Python noticing.
        caught_mask = int(Path("/proc/self/status").read_text().partition("SigCgt:")[2].split()[0], 16)
        state |= {f"catches signal {number}": True for number in range(1, 32) if caught_mask >> (number - 1) & 1}
    return {key: repr(value) for key, value in state.items()}


class StateMonitor:
    def __init__(self):
        self.initial_state = read_state()
        self.third_party_values = defaultdict(set)
        self.thread_state = threading.local()
        self.find_and_load = importlib._bootstrap._find_and_load
        importlib._bootstrap._find_and_load = self.record_import

    def record_import(self, name, *args, **kwargs):
        is_first_party = name.partition(".")[0] in ("ectsearch", "support", "tests")
        if is_first_party or getattr(self.thread_state, "is_importing", False):
            return self.find_and_load(name, *args, **kwargs)
        self.thread_state.is_importing = True
        state_before = read_state()
        try:
            return self.find_and_load(name, *args, **kwargs)
        finally:
            state_after = read_state()
            for key in state_before | state_after:
                if state_before.get(key) != state_after.get(key):
                    self.third_party_values[key].add(state_after.get(key))
            self.thread_state.is_importing = False

    def find_changes(self):
        state = read_state()
        return {
            key: state.get(key)
            for key in self.initial_state | state
            if state.get(key) not in {self.initial_state.get(key), *self.third_party_values[key]}
        }


def run_steps(directory):
    """Yield the name and the result of each step."""
    import ectsearch

    for module in pkgutil.walk_packages(ectsearch.__path__, "ectsearch."):
        importlib.import_module(module.name)
    yield "import", None

    import psutil
    import yaml

    from ectsearch import api
    from support.commands import create_small_dataset
    from support.tiny_search import SPACE

    data_path = create_small_dataset(directory, (600, 200, 200)).path
    yield "prepare", None

    listening_hosts = set()

    def record_listening_hosts(trial):
        listening_hosts.update(
            connection.laddr.ip
            for connection in psutil.net_connections("tcp")
            if connection.status == psutil.CONN_LISTEN and connection.pid in list_process_ids()
        )

    def list_process_ids():
        return [os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]

    (space_path := directory / "space.yaml").write_text(SPACE)
    options = {"space": space_path, "trials": 1, "max_epochs": 1, "observe": record_listening_hosts}
    run = api.tune("ect", data_path, directory / "search", **options)
    yield "tune", sorted(listening_hosts)

    api.trials(run)
    api.evaluate(run)
    yield "evaluate", None
    api.predict(run, directory / "test.parquet", directory / "scores.parquet")
    yield "predict", None
    api.report(run, directory / "report.html")
    yield "report", None
    api.export(run, directory / "model.onnx")
    yield "export", None

    def kill_raylet(trial):
        for child in psutil.Process().children():
            if trial.epoch_count and child.name() == "raylet":
                child.kill()

    settings = yaml.safe_load(SPACE) | {"lr": 1e-3}
    try:
        api.train("ect", data_path, directory / "training", settings=settings, max_epochs=1000, observe=kill_raylet)
    except api.UserError as error:
        yield "train", str(error)


def main():
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    monitor = StateMonitor()
    steps = run_steps(Path(sys.argv[1]))
    print(json.dumps({name: {"result": result, "changes": monitor.find_changes()} for name, result in steps}))


if __name__ == "__main__":
    main()
