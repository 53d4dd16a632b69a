"""The working directory that is uploaded with a job: this copy of ectsearch, the search space and user code."""

import shutil
import sysconfig
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import ectsearch
from ectsearch.errors import UserError
from ectsearch.models.registry import get_user_module
from ectsearch.search.space import SPACES_DIRECTORY

SPACE_FILE_NAME = "space.yaml"


def find_model_sources(model: str) -> list[Path]:
    """Return the file or package to upload for `model`.

    The list is empty for a built-in model, and for a module in site-packages, which the cluster must also have.

    Raises:
        UserError: If the module of `model` cannot be found.
    """
    if (module_name := get_user_module(model)) is None:
        return []
    package_name = module_name.partition(".")[0]
    if not package_name or (spec := find_spec(package_name)) is None:
        raise UserError(f"Cannot find the module of {model}. Install it, or add its directory to PYTHONPATH.")
    source = Path(next(iter(spec.submodule_search_locations or [str(spec.origin)])))
    return [] if source.is_relative_to(sysconfig.get_path("purelib")) else [source]


def copy_job_files(directory: Path, space_file: Path | None, code_paths: Sequence[Path]) -> None:
    """Copy ectsearch, `space_file` and the modules or packages at `code_paths` into `directory`."""
    sources = {"ectsearch": Path(ectsearch.__file__).parent, "ectsearch/search_spaces": SPACES_DIRECTORY}
    sources |= {path.resolve().name: path for path in code_paths}
    if space_file:
        sources[SPACE_FILE_NAME] = space_file
    for name, source in sources.items():
        if not source.exists():
            raise UserError(f"{source} does not exist, so it cannot be uploaded to the cluster. Check the path.")
        if source.is_dir():
            ignore = shutil.ignore_patterns("__pycache__", ".*")
            shutil.copytree(source, directory / name, ignore=ignore, dirs_exist_ok=True)
        else:
            shutil.copyfile(source, directory / name)
