"""Run the script of `ectsearch cluster slurm` on a private Slurm cluster, interrupt it, and verify the trials.

    python -m benchmarks.slurm DIRECTORY --nodes 1 --interrupt preemption
    python -m benchmarks.slurm DIRECTORY --nodes 2 --interrupt time-limit

Requires root, iproute2, munge, slurmctld, slurmd and slurm-client. DIRECTORY must not exist.
"""

import argparse
import os
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

from benchmarks.hosts import HEAD_ADDRESS, Host, enter_head_namespace
from ectsearch.runs.run import Run
from ectsearch.tracking.tracker import get_tracking_uri
from support.commands import run_ectsearch
from support.servers import run_server
from support.tiny_search import (
    build_tiny_search_command,
    check_progress_preserved,
    check_search_record,
    count_epochs,
    wait_until,
)

TRIAL_COUNT = 3
SLURM_CONFIG_TEMPLATE = """ClusterName=test
SlurmctldHost=node0
SlurmUser=root
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool-%n
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=node[0-{last_index}] CPUs=1 RealMemory=4096
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2
"""


def run_slurm_command(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def start_slurm(directory, node_count, servers):
    hosts = [Host(index) for index in range(1, node_count)]
    host_entries = [
        f"{address} node{index}" for index, address in enumerate([HEAD_ADDRESS, *(host.address for host in hosts)])
    ]
    (directory / "hosts").write_text("\n".join(["127.0.0.1 localhost", *host_entries, ""]))
    subprocess.run(["mount", "--bind", directory / "hosts", "/etc/hosts"], check=True)
    socket.sethostname("node0")
    (directory / "slurm.conf").write_text(SLURM_CONFIG_TEMPLATE.format(directory=directory, last_index=node_count - 1))
    os.environ["SLURM_CONF"] = str(directory / "slurm.conf")
    subprocess.run(["mungekey", "--create", f"--keyfile={directory}/munge.key"], check=True)
    munge_file_suffixes = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
    munge_command = [
        "munged",
        "--foreground",
        "--force",
        *(f"--{name}={directory}/munge.{suffix}" for name, suffix in munge_file_suffixes.items()),
    ]
    servers.enter_context(run_server(munge_command, directory / "munge.log", (directory / "munge.socket").exists))
    servers.enter_context(run_server(["slurmctld", "-D"], directory / "slurmctld.log", "Running as primary"))
    for index, prefix in enumerate([[], *(host.prefix for host in hosts)]):
        command = [*prefix, "slurmd", "-D", "-N", f"node{index}"]
        servers.enter_context(run_server(command, directory / f"slurmd{index}.log", "slurmd started"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--nodes", type=int, default=1)
    parser.add_argument("--interrupt", choices=["preemption", "time-limit"], default="preemption")
    options = parser.parse_args()
    enter_head_namespace()
    directory, node_count = options.directory.resolve(), options.nodes
    run_path = directory / "runs" / "it's a $(run) `name`"
    arguments = [*build_tiny_search_command(directory, out=run_path), "--trials", TRIAL_COUNT, "--workers", node_count]
    os.chdir(directory)
    run_ectsearch("cluster", "slurm", "--nodes", node_count, "--cpus", 1, "--memory-gb", 2, "--", *arguments)
    with ExitStack() as servers:
        start_slurm(directory, node_count, servers)
        job_id = run_slurm_command("sbatch", "--parsable", "ectsearch.sbatch")

        def get_job_state():
            return run_slurm_command("squeue", "--noheader", "--states=all", "--jobs", job_id, "--format=%T")

        def has_trained_two_epochs():
            assert get_job_state() in ("PENDING", "RUNNING"), (directory / f"slurm-{job_id}.out").read_text()
            return (run_path / "run.json").exists() and count_epochs(Run.open(run_path)) >= 2

        wait_until(has_trained_two_epochs, "the first trial")
        if options.interrupt == "preemption":
            run_slurm_command("sbatch", "--partition=high", "--wrap=true")
        else:
            run_slurm_command("scancel", "--batch", "--signal=USR1", job_id)  # Slurm's signal before the time limit
        wait_until(lambda: get_job_state() == "PENDING", "the job to be requeued")
        run = Run.open(run_path)
        trials_before_requeue = run.read_trials()
        assert not run.selection, "the search ended before it was interrupted"
        run_slurm_command("scontrol", "update", f"JobId={job_id}", "StartTime=now")
        wait_until(lambda: get_job_state() not in ("PENDING", "RUNNING", "COMPLETING"), "the job to end")
        print((directory / f"slurm-{job_id}.out").read_text())
        assert get_job_state() == "COMPLETED"
    check_progress_preserved(trials_before_requeue, run.read_trials())
    check_search_record(run, TRIAL_COUNT, get_tracking_uri(run))
    epoch_count = sum(trial.epoch_count for trial in trials_before_requeue)
    print(f"Requeued after {epoch_count} epochs. Each of {TRIAL_COUNT} trials and each epoch was recorded once.")


if __name__ == "__main__":
    main()
