"""Check and time the device path within eight minutes: `python -m benchmarks.gpu [--data DIRECTORY] [NAME...]`.

Each job runs in a separate process, so that a failure does not affect other jobs. Checks, compilation and warm-up run
concurrently, and the measurements then run one at a time. This requires torch, numpy, pyarrow and scikit-learn. Two of
the baselines also require weaver.
"""

import argparse
import multiprocessing
import os
import sys
import time
import traceback
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import torch

from benchmarks import gpu_throughput
from ectsearch.data.dataset import DataSet
from ectsearch.device.hardware import choose_precision, describe_device, get_default_device
from ectsearch.device.process import allow_concurrent_streams
from ectsearch.models.registry import BUILTIN_MODELS
from support import gpu_checks

SETUP_TIMEOUT_SECONDS, TOTAL_TIMEOUT_SECONDS = 330, 460
CHECK_JET_COUNT = 512


def truncate_dataset(dataset):
    """Return `dataset` with at most two shards per split."""
    return replace(dataset, splits={split: shards[:2] for split, shards in dataset.splits.items()})


def check_models(dataset, device):
    jets, failures = dataset.read_sample("train", CHECK_JET_COUNT), []
    cases = product(BUILTIN_MODELS, [("paper", 16), ("best", 4)], ["fp32", "bf16", "fp16"])
    for model, (recipe, k), precision in cases:
        try:
            gpu_checks.check_against_host(model, recipe, jets, device, precision, k=k)
        except Exception:
            failures.append(f"{model}, {recipe}, {precision}: {traceback.format_exc(-3)}")
    assert not failures, "\n".join(failures)


def check_compiled_model(dataset, device):
    jets = dataset.read_sample("train", CHECK_JET_COUNT)
    gpu_checks.check_against_host("ect", "best", jets, device, "fp32", is_compiled=True, k=4, depth=1)


def check_variants(dataset, device):
    for optimizer, precision in (("muon", "auto"), ("ranger", "fp16"), ("adam", "fp32")):
        settings = {"optimizer": optimizer, "precision": precision, "dropout": 0.1, "batch_size": 1024}
        gpu_checks.check_variants_agree(truncate_dataset(dataset), device, **settings)


def check_concurrent_trials(dataset, device):
    gpu_checks.check_trial_isolation(truncate_dataset(dataset), device, gpu_checks.MIXED_TRIALS)


def get_jobs():
    """Return the jobs by name. A job takes a data set and a device, and returns None or a measurement function."""
    jobs = {
        "check: gradients and scores match the CPU": check_models,
        "check: compiled gradients match the CPU": check_compiled_model,
        "check: graphs, streaming and resuming give identical weights": check_variants,
        "check: concurrent trials are isolated": check_concurrent_trials,
        "check: an uncapturable model runs eagerly": gpu_checks.check_uncapturable_model,
        "check: two workers have identical weights": gpu_checks.check_two_workers,
        "check: steps do not synchronize the host": gpu_checks.check_no_synchronization,
        "concurrent default trials": partial(gpu_throughput.prepare_concurrent_trials, trial_counts=(1, 4, 8, 16)),
    }
    prepare_training = partial(gpu_throughput.prepare_training, recipe="paper")
    for model, baseline_name in (("ect", "dense"), ("particlenet", "particlenet"), ("part", "part")):
        jobs[f"{model} scoring"] = partial(gpu_throughput.prepare_scoring, model=model, recipe="paper")
        for mode, is_compiled in (("uncompiled", False), ("compiled", True)):
            jobs[f"{model} {mode}"] = partial(prepare_training, model=model, is_compiled=is_compiled)
            if baseline_name == "dense" or find_spec("weaver"):
                name = f"dense ect {mode}" if baseline_name == "dense" else f"weaver's {model} {mode}"
                jobs[name] = partial(
                    gpu_throughput.prepare_baseline, baseline_name=baseline_name, is_compiled=is_compiled
                )
    jobs["ect streamed"] = partial(
        prepare_training, model="ect", is_compiled=False, loader_overrides={"is_streamed": True}
    )
    return jobs


def _run_job(job, data_directory, connection, setup_semaphore):
    allow_concurrent_streams()
    torch.set_num_threads(1)
    try:
        with setup_semaphore:
            start_time = time.perf_counter()
            run_measurement = job(DataSet.open(data_directory), get_default_device())
            setup_seconds = time.perf_counter() - start_time
        torch.cuda.empty_cache()
        if run_measurement is None:
            connection.send(("passed", f"in {setup_seconds:.0f} s"))
            return
        connection.send(("ready", ""))
        connection.recv()
        throughputs = ", ".join(f"{name} {throughput:,.0f}" for name, throughput in run_measurement().items())
        connection.send(("measured", f"{throughputs} jets/s, after {setup_seconds:.0f} s of setup"))
    except Exception:
        connection.send(("FAILED", traceback.format_exc()))


def _receive_result(process, connection, deadline):
    try:
        has_result = connection.poll(max(deadline - time.monotonic(), 0))
        status, message = connection.recv() if has_result else ("TIMED OUT", "")
    except EOFError:
        status, message = "FAILED", "The process exited without a result."
    if status != "ready":
        process.kill()
    return status, message


def run_jobs(jobs, data_directory, setup_timeout=SETUP_TIMEOUT_SECONDS, total_timeout=TOTAL_TIMEOUT_SECONDS):
    """Run `jobs` on the data set in `data_directory`, print each result, and return whether all succeeded."""
    context, start_time = multiprocessing.get_context("spawn"), time.monotonic()
    setup_semaphore = context.Semaphore(2 * os.cpu_count())
    running_jobs, statuses = {}, {}
    for name, job in jobs.items():
        connection, job_connection = context.Pipe()
        process = context.Process(target=_run_job, args=(job, data_directory, job_connection, setup_semaphore))
        process.start()
        job_connection.close()
        running_jobs[name] = process, connection

    def collect_result(name, timeout):
        statuses[name], message = _receive_result(*running_jobs[name], start_time + timeout)
        if statuses[name] != "ready":
            print(f"{name}: {statuses[name]} {message}", flush=True)

    for name in jobs:
        collect_result(name, setup_timeout)
    for name in [name for name in jobs if statuses[name] == "ready"]:
        running_jobs[name][1].send("measure")
        collect_result(name, total_timeout)
    print(f"Total time: {time.monotonic() - start_time:.0f} s")
    return set(statuses.values()) <= {"passed", "measured"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the jobs whose names contain one of these strings")
    parser.add_argument("--data", type=Path, help="a prepared data set; the bundled sample by default")
    options, device = parser.parse_args(), get_default_device()
    if device.type != "cuda":
        sys.exit("torch found no usable GPU. To run the checks on a CPU, run `pytest tests/training`.")
    print(f"{describe_device(device)}, torch {torch.__version__}, {choose_precision('auto', device)}")
    patterns = options.names or [""]
    jobs = {name: job for name, job in get_jobs().items() if any(pattern in name for pattern in patterns)}
    sys.exit(not run_jobs(jobs, options.data))


if __name__ == "__main__":
    main()
