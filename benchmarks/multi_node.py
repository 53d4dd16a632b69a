"""Submit a DDP search to a head and two worker nodes, fail one worker node, and verify the recorded trials.

    python -m benchmarks.multi_node DIRECTORY

The data set and the run are stored in SeaweedFS on the head's loopback interface. Requires root, iproute2 and `weed`.
DIRECTORY must not exist, and its path must be short.
"""

import os
import secrets
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.hosts import HEAD_ADDRESS, Host, enter_head_namespace
from ectsearch.ingest.prepare import prepare
from ectsearch.runs.run import Run
from ectsearch.storage.paths import resolve_path
from ectsearch.tracking.tracker import get_default_store_uri, get_tracking_uri
from support.commands import COMMAND, get_environment, run_ectsearch
from support.servers import run_ray_node, run_s3_server, run_server
from support.tiny_search import (
    build_tiny_search_command,
    check_progress_preserved,
    check_search_record,
    count_epochs,
    wait_until,
)

DATA_URL, RUN_URL, TRIAL_COUNT = "s3://jets/data", "s3://jets/runs/search", 4
SUBMIT_COMMAND = ["submit", "--address", "http://127.0.0.1:8265"]


def are_workers_connected(host, peer):
    connections = subprocess.check_output([*host.prefix, "ss", "--tcp", "--processes", "dst", peer.address], text=True)
    return "ray::RayTrainWo" in connections


def run_search_with_node_failure(arguments, hosts):
    arguments = [*arguments, "--trials", TRIAL_COUNT, "--workers", 2]
    job_id = run_ectsearch(*SUBMIT_COMMAND, "--python", sys.executable, "--detach", "--", *arguments).stdout.strip()
    wait_until((resolve_path(Path(RUN_URL)) / "run.json").exists, "the run")
    run = Run.open(Path(RUN_URL))
    wait_until(lambda: count_epochs(run) >= 8, "the second trial")
    assert are_workers_connected(*hosts), "DDP does not span the nodes"
    hosts[1].simulate_power_failure()
    failure_time, trials_before_failure = time.monotonic(), run.read_trials()
    assert any(trial.state == "running" for trial in trials_before_failure)
    expected_epoch_count = count_epochs(run) + 2
    wait_until(lambda: count_epochs(run) >= expected_epoch_count, "training to resume")
    print(f"Training resumed {time.monotonic() - failure_time:.0f} s after the node was lost.", flush=True)
    print(run_ectsearch(*SUBMIT_COMMAND, "--attach", job_id).stdout, flush=True)
    check_progress_preserved(trials_before_failure, run.read_trials())
    check_search_record(run, TRIAL_COUNT, get_tracking_uri(run))
    return run


def check_run_without_local_store(run, directory):
    directory.mkdir()
    print(run_ectsearch("evaluate", RUN_URL, "--no-latency", TMPDIR=str(directory)).stdout)
    with run_server(
        [*COMMAND, "ui", RUN_URL], directory / "ui.log", "best trials", env=get_environment(TMPDIR=str(directory))
    ):
        (store,) = directory.rglob("mlflow.db")
        check_search_record(run, TRIAL_COUNT, get_default_store_uri(store.parent))


def main():
    enter_head_namespace()
    directory, token = Path(sys.argv[1]).resolve(), secrets.token_hex(32)
    directory.mkdir(parents=True)
    arguments, hosts = build_tiny_search_command(directory, DATA_URL, RUN_URL), [Host(1), Host(2)]
    with run_s3_server(directory / "s3", "jets") as credentials:
        os.environ.update(credentials, RAY_AUTH_TOKEN=token)
        prepare(
            [directory / "train.parquet"],
            Path(DATA_URL),
            valid=[directory / "valid.parquet"],
            test=[directory / "test.parquet"],
        )
        with ExitStack() as nodes:
            nodes.enter_context(
                run_ray_node(directory / "0", token, "--head", f"--node-ip-address={HEAD_ADDRESS}", "--num-cpus=0")
            )
            for host_index, host in enumerate(hosts, 1):
                options = [f"--address={HEAD_ADDRESS}:6379", f"--node-ip-address={host.address}", "--num-cpus=1"]
                nodes.enter_context(run_ray_node(directory / str(host_index), token, *options, prefix=host.prefix))
            run = run_search_with_node_failure(arguments, hosts)
        check_run_without_local_store(run, directory / "other_machine")
    secret_key = credentials["AWS_SECRET_ACCESS_KEY"]
    grep_command = ["grep", "-rlF", "-D", "skip", "--exclude-dir=s3", "-e", token, "-e", secret_key]
    grep_result = subprocess.run(
        [*grep_command, directory, get_tracking_uri(run).removeprefix("sqlite:///")], capture_output=True
    )
    assert grep_result.returncode == 1, grep_result
    print(f"Each of {TRIAL_COUNT} trials and each epoch was recorded once.")
    print("No log or MLflow store contains the token or the S3 key.")


if __name__ == "__main__":
    main()
