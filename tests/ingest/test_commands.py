"""The `download`, `prepare` and `inspect` commands."""

import json
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
import typer
from typer.testing import CliRunner

from ectsearch.cli import data
from ectsearch.data.dataset import MANIFEST_FILE_NAME, SAMPLE_DIRECTORY
from ectsearch.errors import UserError
from ectsearch.ingest.download import FILE_NAMES, download
from tests.helpers import files

JETS = files.load_sample_jets(120)


def run_command(command, *arguments):
    app = typer.Typer()
    app.command()(command)
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    served_directory = tmp_path / "served"
    served_directory.mkdir()
    for index, name in enumerate(FILE_NAMES):
        files.write_zenodo(served_directory / name, JETS.slice(40 * index, 40 * index + 40))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served_directory)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield served_directory, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.slow
def test_inspect_reports_counts_of_downloaded_and_prepared_files(tmp_path, mirror):
    train, valid, test = run_command(
        data.download, "--out", tmp_path / "raw", "--base-url", mirror[1]
    ).stdout.splitlines()
    output_directory = tmp_path / "[bold]data"
    assert (
        str(output_directory)
        in run_command(data.prepare, train, "--valid", valid, "--test", test, "--out", output_directory).stdout
    )
    flavours = JETS.jet["flavour"][40:80].tolist()
    assert json.loads(run_command(data.inspect, output_directory, "--json").stdout)["splits"]["valid"] == {
        "jets": 40,
        "tracks": JETS.track_counts[40:80].sum(),
        "flavours": {"b": flavours.count(0), "c": flavours.count(1), "light": flavours.count(2)},
    }


@pytest.mark.parametrize(("content", "message"), [(None, "404"), (b"<html>Log in</html>", "not a ROOT")])
@pytest.mark.slow
def test_failed_download_keeps_completed_files_and_resumes(tmp_path, mirror, content, message):
    served_directory, url = mirror
    (served_directory / FILE_NAMES[1]).rename(served_directory / "backup")
    if content:
        (served_directory / FILE_NAMES[1]).write_bytes(content)
    with pytest.raises(UserError, match=f"Cannot download .*{FILE_NAMES[1]}.*{message}"):
        download(tmp_path / "raw", url)
    assert [path.name for path in (tmp_path / "raw").iterdir()] == [FILE_NAMES[0]]
    (served_directory / "backup").replace(served_directory / FILE_NAMES[1])
    (served_directory / FILE_NAMES[0]).unlink()
    assert download(tmp_path / "raw", url)[1].read_bytes() == (served_directory / FILE_NAMES[1]).read_bytes()


def test_prepare_reports_missing_track_errors(tmp_path):
    path = files.write_alice(tmp_path / "alice.root", JETS)
    assert "No track errors" in run_command(data.prepare, path, "--out", tmp_path / "data").stdout


def test_inspect_defaults_to_the_bundled_sample():
    result = run_command(data.inspect, "--json")
    assert "bundled sample" in result.stderr
    assert [split["jets"] for split in json.loads(result.stdout)["splits"].values()] == [14_000, 3_000, 3_000]


def test_bundled_sample_is_small_and_stores_no_directory_name():
    assert sum(path.stat().st_size for path in SAMPLE_DIRECTORY.iterdir()) < 4_000_000
    assert (
        json.loads((SAMPLE_DIRECTORY / MANIFEST_FILE_NAME).read_text())["origin"]["files"][0]["path"]
        == "training_data.root"
    )


@pytest.mark.slow
def test_prepared_data_modules_import_no_file_reader():
    program = (
        "import sys, ectsearch.data.dataset, ectsearch.data.weights, ectsearch.data.summary;"
        "print(*{'uproot', 'awkward', 'h5py', 'pydantic', 'tqdm', 'torch'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "\n"
