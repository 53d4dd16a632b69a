"""Expand file, directory and glob arguments to input files."""

import glob
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from ectsearch.data.dataset import MANIFEST_FILE_NAME, DataSet
from ectsearch.errors import UserError
from ectsearch.ingest.sources import SUFFIXES

logger = logging.getLogger(__name__)

type Paths = Path | str | Sequence[Path | str]


def find_files(patterns: Paths) -> list[Path]:
    """Expand `patterns`, each a file, a directory or a glob, in order. The files of one pattern are sorted by path.

    Raises:
        UserError: If a pattern matches no input file.
    """
    if isinstance(patterns, str | os.PathLike):
        patterns = [patterns]
    return [file for pattern in patterns for file in _expand_pattern(os.path.expanduser(pattern))]  # noqa: PTH111


def _expand_pattern(pattern: str) -> list[Path]:
    matches = [pattern] if os.path.lexists(pattern) else sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207
    if not matches or not Path(matches[0]).exists():
        raise UserError(f"{pattern}: no such file or directory, and no match as a glob. Check the path.")
    files = [file for match in map(Path, matches) for file in (_list_input_files(match) if match.is_dir() else [match])]
    if not files:
        raise UserError(f"{pattern} contains no file with a suffix in {', '.join(SUFFIXES)}. Pass the file paths.")
    return _skip_prepared_shards(list(dict.fromkeys(files)))


def _skip_prepared_shards(files: list[Path]) -> list[Path]:
    """Remove data set shards that are mixed with other `files`, because they would duplicate those files' jets."""
    directories = sorted({file.parent for file in files})
    datasets = {directory: DataSet.find_by_file(directory / MANIFEST_FILE_NAME) for directory in directories}
    dataset_files = {
        directory / name for directory, dataset in datasets.items() if dataset for name in dataset.file_names
    }
    if dataset_files.issuperset(files):
        return files
    for directory in filter(datasets.get, directories):
        logger.info("Skipping the prepared data set %s. Pass it as a separate argument to read it.", directory)
    return [file for file in files if file not in dataset_files]


def _list_input_files(directory: Path) -> list[Path]:
    return sorted(
        path
        for path in directory.rglob("*")
        if re.sub(r"\.\d+$", "", path.name.lower()).endswith(SUFFIXES)  # grid jobs append a counter: name.root.1
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
        and path.is_file()
    )
