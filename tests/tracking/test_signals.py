"""Signals that arrive during a write to a SQLite store."""

import signal
import sqlite3
from contextlib import closing

import pytest
from sqlalchemy import Engine, event

from ectsearch.tracking.tracker import connect_to_store, get_default_store_uri

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGURG])
def test_signal_is_deferred_until_the_write_commits(tmp_path, signal_number):
    client, experiment_id = connect_to_store(get_default_store_uri(tmp_path))
    run_id = client.create_run(experiment_id).info.run_id

    def send_signal(connection):
        signal.raise_signal(signal_number)

    previous_handler = signal.signal(signal_number, signal.default_int_handler)
    event.listen(Engine, "commit", send_signal)
    try:
        with pytest.raises(KeyboardInterrupt):
            client.set_tag(run_id, "state", "written")
        assert signal.getsignal(signal_number) is signal.default_int_handler
    finally:
        event.remove(Engine, "commit", send_signal)
        signal.signal(signal_number, previous_handler)
    with closing(sqlite3.connect(tmp_path / "mlflow.db", timeout=0)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        assert connection.execute("SELECT value FROM tags WHERE key = 'state'").fetchall() == [("written",)]
