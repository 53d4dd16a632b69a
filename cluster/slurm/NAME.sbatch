#!/bin/bash
# Written by `ectsearch cluster slurm`. Pass a partition or an account as options to sbatch.
#SBATCH --job-name={{ name }}
#SBATCH --nodes={{ node_count }}
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task={{ cpu_count }}
{% if gpu_count %}
#SBATCH --gpus-per-node={{ gpu_count }}
{% endif %}
#SBATCH --mem={{ memory_gb }}G
#SBATCH --time={{ time_limit_hours }}:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

python={{ python | shell }}
command=({{ arguments | shell_words }})
cd {{ working_directory | shell }}

if ((SLURM_JOB_NUM_NODES > 1)); then
    # The token is valid only for this job, and is passed only through the environment.
    RAY_AUTH_TOKEN=$("$python" -c 'import secrets; print(secrets.token_hex(32))')
    export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
    # After the search there is no work to drain, but Ray would keep the nodes allocated for 30 s.
    export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0
    # Set HEAD_IP if the other nodes cannot reach this node by its Slurm name.
    head_ip=${HEAD_IP:-$(getent ahostsv4 "$SLURMD_NODENAME" | awk 'NR == 1 {print $1}')}
    port=$("$python" -c 'import socket; print(socket.create_server(("", 0)).getsockname()[1])')
    scratch=$(mktemp -d /tmp/ray.XXXXXX)
    trap 'kill $(jobs -p) 2>/dev/null || true; wait; rm -rf "$scratch"' EXIT

    # By default, Ray uses all of a node's cores and a third of its memory, regardless of the Slurm allocation.
    ray_start=("$python" -m ray.scripts.scripts start --block --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus={{ gpu_count }}
        --object-store-memory={{ memory_gb * 300_000_000 }} --min-worker-port=0 --max-worker-port=0
        --dashboard-agent-listen-port=0)
    # Ray's head node queries the cloud metadata endpoints unless this file exists in its HOME.
    echo '{}' >"$scratch/ray_bootstrap_config.yaml"
    ln -s "$HOME/.aws" "$HOME/.local" "$scratch"
    HOME=$scratch "${ray_start[@]}" --head --node-ip-address="$head_ip" --port="$port" --include-dashboard=false \
        --temp-dir="$scratch" >/dev/null &
    # The search continues after a node failure if sbatch is run with --no-kill.
    srun --nodes=$((SLURM_JOB_NUM_NODES - 1)) --ntasks=$((SLURM_JOB_NUM_NODES - 1)) --exclude="$SLURMD_NODENAME" \
        --cpus-per-task="$SLURM_CPUS_PER_TASK" --no-kill --kill-on-bad-exit=0 --wait=0 \
        "${ray_start[@]}" --address="$head_ip:$port" >/dev/null &
    "$python" -m ectsearch.cluster.gather "$head_ip:$port" "$SLURM_JOB_NUM_NODES"
    command+=(--address "$head_ip:$port")
fi

"$python" -m ectsearch "${command[@]}" &
driver_pid=$!
# Slurm requeues a preempted job. Before the time limit, the job requeues itself. In both cases the search resumes.
trap 'kill "$driver_pid"; wait "$driver_pid" || true; scontrol requeue "$SLURM_JOB_ID"; exit' USR1
trap 'kill "$driver_pid"; wait "$driver_pid"' TERM
wait "$driver_pid"
