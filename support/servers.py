"""Server processes for tests and benchmarks: Ray nodes and SeaweedFS's S3 API."""

import json
import os
import secrets
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil

STARTUP_TIMEOUT_SECONDS = 300


def find_free_ports(count):
    """Return `count` distinct loopback ports that are currently unused."""
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def run_server(command, log_file, ready_condition, **popen_options):
    """Start `command`, yield its process once it is ready, and kill its process tree on exit.

    `ready_condition` is either a predicate or a string that must appear in `log_file`.
    """
    with log_file.open("wb") as output:
        server = psutil.Popen(list(map(str, command)), stdout=output, stderr=subprocess.STDOUT, **popen_options)
    try:
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while not (ready_condition() if callable(ready_condition) else ready_condition in log_file.read_text()):
            assert server.poll() is None and time.monotonic() < deadline, log_file.read_text()
            time.sleep(0.2)
        yield server
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        server.wait()


def run_ray_node(home_directory, token, *options, prefix=(), **variables):
    """Return a context manager that runs `ray start` with `options`, without this project on its PYTHONPATH.

    Args:
        home_directory: The node's HOME and temporary directory. It contains Unix sockets, so its path must be short.
        token: Ray's authentication token.
        *options: Additional options of `ray start`.
        prefix: A command to run the node under, such as `nsenter`.
        **variables: Additional environment variables.
    """
    home_directory.mkdir(exist_ok=True)
    # Without this file, Ray's head node queries the cloud metadata endpoints.
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}\n")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    environment |= {
        "HOME": str(home_directory),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token,
        "PYTHONUNBUFFERED": "1",
    }
    environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": "disabled"}
    environment |= {"RAY_enable_worker_prestart": "0", "RAY_enable_metrics_collection": "0", "RAY_worker_niceness": "0"}
    environment |= {
        f"RAY_DASHBOARD_{suffix}": "280" for suffix in ("STARTUP_TIMEOUT_S", "SUBPROCESS_MODULE_WAIT_READY_TIMEOUT")
    }
    command = [*prefix, sys.executable, "-m", "ray.scripts.scripts", "start", "--block", *options]
    command += [f"--temp-dir={home_directory}", "--dashboard-agent-listen-port=0"]
    command += ["--object-store-memory=200000000", "--min-worker-port=0", "--max-worker-port=0"]
    return run_server(command, home_directory / "start.log", "Ray runtime started", env=environment, cwd=home_directory)


@contextmanager
def run_s3_server(directory, bucket):
    """Run SeaweedFS in `directory` with an empty `bucket`, and yield the environment variables for clients."""
    from pyarrow.fs import S3FileSystem

    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    directory.mkdir(parents=True, exist_ok=True)
    access_key, secret_key = "tester", secrets.token_hex(16)
    user = {
        "name": access_key,
        "credentials": [{"accessKey": access_key, "secretKey": secret_key}],
        "actions": ["Admin"],
    }
    (directory / "users.json").write_text(json.dumps({"identities": [user]}))
    port_options = [
        f"{server}.port{suffix}" for server in ("master", "volume", "filer", "s3") for suffix in ("", ".grpc")
    ]
    ports = dict(zip(port_options, find_free_ports(len(port_options)), strict=True))
    command = ["weed", "server", f"-dir={directory}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-s3", f"-s3.config={directory / 'users.json'}", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64"]
    command += ["-volume.max=32", "-master.raftHashicorp", "-master.electionTimeout=1s"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    url, region = f"http://127.0.0.1:{ports['s3.port']}", "us-east-1"
    with run_server(command, directory / "weed.log", "Start Seaweed S3 API Server", cwd=directory):
        client = S3FileSystem(
            access_key=access_key,
            secret_key=secret_key,
            endpoint_override=url,
            region=region,
            allow_bucket_creation=True,
        )
        client.create_dir(bucket)
        yield {"AWS_ENDPOINT_URL": url, "AWS_ACCESS_KEY_ID": access_key, "AWS_SECRET_ACCESS_KEY": secret_key}
