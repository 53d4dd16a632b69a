"""The pins, and the choices of scripts/install.sh against a stub of uv."""

import shutil
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.commands import ROOT

PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
UV_STUB = """#!/bin/sh
case "$*" in *--dry-run*) exit "$INDEX_STATUS" ;; esac
echo "backend=$UV_TORCH_BACKEND $*"
"""


def test_every_dependency_is_pinned_within_its_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    for requirement in map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["test"]]):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier


def test_the_image_has_the_required_python():
    assert f"FROM python:{PYTHON_VERSION}-" in (ROOT / "cluster/docker/Dockerfile").read_text()


def run_installer(directory, venv=".venv", venv_version=PYTHON_VERSION, **variables):
    (directory / venv / "bin").mkdir(parents=True)
    (directory / venv / "pyvenv.cfg").touch()
    shutil.copy(ROOT / ".python-version", directory)
    for name, text in {"uv": UV_STUB, f"{venv}/bin/python": f"#!/bin/sh\necho Python {venv_version}.1"}.items():
        (directory / name).write_text(text)
        (directory / name).chmod(0o700)
    variables = {"PATH": f"{directory}:/usr/bin:/bin", "INDEX_STATUS": "0"} | variables
    command = ["bash", ROOT / "scripts/install.sh", venv, "."]
    return subprocess.run(command, cwd=directory, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("variables", "backend"), [({}, "auto"), ({"INDEX_STATUS": "2"}, ""), ({"UV_TORCH_BACKEND": "cu130"}, "cu130")]
)
def test_torch_comes_from_its_own_index_where_that_is_reachable(tmp_path, variables, backend):
    expected = f"backend={backend} pip install --python .venv/bin/python --constraint constraints.txt .\n"
    assert run_installer(tmp_path, **variables).stdout == expected


def test_only_the_default_venv_is_replaced_for_its_python_version(tmp_path):
    assert f"--python {PYTHON_VERSION} --clear .venv" in run_installer(tmp_path, venv_version="3.11").stdout
    result = run_installer(tmp_path, "own", "3.11")
    assert (result.returncode, result.stdout) == (1, "")
    assert f"VENV=own does not have Python {PYTHON_VERSION}" in result.stderr
