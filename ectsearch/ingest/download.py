"""Download the paper's data set."""

from pathlib import Path

import pooch

from ectsearch.errors import UserError
from ectsearch.ingest.sources import open_tables

ZENODO_URL = "https://zenodo.org/record/4044628/files"
FILE_NAMES = ("training_data.root", "valid_data.root", "test_data.root")


def download(out: Path, base_url: str = ZENODO_URL) -> list[Path]:
    """Download the paper's data set (Zenodo record 4044628), skipping files that already exist.

    Args:
        out: The output directory.
        base_url: The URL of the record's files, or of a mirror.

    Returns:
        The paths of the training, validation and test files.

    Raises:
        UserError: If a download fails or is not a readable data file.
    """
    return [_download_file(f"{base_url.rstrip('/')}/{name}?download=1", Path(out) / name) for name in FILE_NAMES]


def _download_file(url: str, path: Path) -> Path:
    if path.exists():
        return path
    try:
        pooch.retrieve(url, None, path.name, path.parent, downloader=_download_and_validate)
    except (OSError, ValueError, UserError) as error:
        raise UserError(
            f"Cannot download {url} to {path.parent}: {str(error).rstrip('.')}. "
            "Run the command again to resume from this file, or set --base-url to a mirror."
        ) from error
    return path


def _download_and_validate(url: str, temporary_path: str, registry: pooch.Pooch | None) -> None:
    pooch.HTTPDownloader(progressbar=True, chunk_size=1 << 20)(url, temporary_path, registry)
    # Validate before pooch renames the file, so that a proxy's error page is never treated as a completed download.
    with open_tables(Path(temporary_path)):
        pass
