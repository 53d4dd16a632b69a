"""The `ui` command."""

import subprocess
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import psutil
import pytest

from support.commands import COMMAND, get_environment
from tests.helpers.stored_runs import copy_stored_run

pytestmark = pytest.mark.slow

API = "/api/2.0/mlflow"


def get_status(port, path, method="GET"):
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        body = '{"experiment_id": "1"}' if method == "POST" else None
        connection.request(method, path, body, {"Content-Type": "application/json"})
        return connection.getresponse().status


def test_store_is_reachable_only_through_the_printed_link(tmp_path):
    run = copy_stored_run(tmp_path / "run")
    with subprocess.Popen([*COMMAND, "ui", run.path], stdout=subprocess.PIPE, text=True, env=get_environment()) as ui:
        try:
            link = urlsplit(ui.stdout.readline().split()[-1])
            secret, port = link.path.strip("/"), link.port
            [server] = psutil.Process(ui.pid).children(recursive=True)
            for prefix in ("", f"/{secret[:-1]}", f"/{secret}0", f"/{'0' * len(secret)}"):
                assert get_status(port, f"{prefix}/") == 403
                assert get_status(port, f"{prefix}{API}/experiments/get?experiment_id=1") == 403
                assert get_status(port, f"{prefix}{API}/experiments/delete", "POST") == 403
            assert get_status(port, f"/{secret}") == 307
            assert get_status(port, f"/{secret}/") == 200
            assert get_status(port, f"/{secret}{API}/experiments/get?experiment_id=1") == 200
            assert get_status(port, f"/{secret}{API}/experiments/delete", "POST") == 200

            connections = [*server.net_connections(), *psutil.Process(ui.pid).net_connections()]
            addresses = [tuple(connection.laddr) for connection in connections if connection.status == "LISTEN"]
            assert addresses == [("127.0.0.1", port)]
            assert secret not in f"{server.cmdline()} {server.environ()} {(tmp_path / 'mlflow-server.log').read_text()}"
        finally:
            ui.kill()
    # The server exits even if the command is killed.
    assert psutil.wait_procs([server], timeout=20)[1] == [] or server.status() == psutil.STATUS_ZOMBIE
