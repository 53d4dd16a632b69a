"""Creates an MLflow store in SQLite, and keeps it usable after a move or a change of MLflow version."""

import logging
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.request import url2pathname

import sqlalchemy

from ectsearch.errors import UserError, describe_error
from ectsearch.storage.atomic import write_atomically
from ectsearch.storage.disk_space import is_disk_full
from ectsearch.tracking import compat

ARTIFACT_DIRECTORY = "mlartifacts"
REBUILD_HINT = "rename the file and run `ectsearch ui`, which rebuilds it from the runs"
_ARTIFACT_URI_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)

logger = logging.getLogger(__name__)


def _open_database(database: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(database, timeout=20))


def _read_revision(database: Path) -> str | None:
    """Return the schema revision, or None if the database has no tables."""
    with _open_database(database) as connection:
        if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            return None
        has_version = connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'").fetchone()
        row = connection.execute("SELECT version_num FROM alembic_version").fetchone() if has_version else None
        return row[0] if row else "base"


def _copy_database(source: Path, destination: Path) -> None:
    """Copy in one transaction, which is safe while other processes have either file open."""
    with _open_database(source) as reader, _open_database(destination) as writer:
        reader.backup(writer)


def _upgrade_schema(database: Path) -> None:
    """Migrate an in-memory copy, so that a kill or a full disk cannot leave `database` partially migrated."""
    with _open_database(database) as stored, closing(sqlite3.connect(":memory:")) as upgraded:
        stored.backup(upgraded)
        engine = sqlalchemy.create_engine("sqlite://", creator=lambda: upgraded, poolclass=sqlalchemy.StaticPool)
        compat.create_or_upgrade_schema(engine)
        upgraded.backup(stored)


def prepare_schema(database: Path, *, is_default_store: bool) -> None:
    """Create the schema of `database` if it is empty, or migrate it after writing a backup.

    Args:
        database: Path of the SQLite file.
        is_default_store: Only a default store is migrated, because another MLflow version may share a user's store.

    Raises:
        UserError: If the schema revision is unknown or must be migrated by the user, or if the migration fails.
    """
    if (revision := _read_revision(database)) is None:
        _upgrade_schema(database)
        return
    migrations = compat.load_migrations()
    if revision == (expected := migrations.get_current_head()):
        return
    mismatch = f"The MLflow store {database} has schema revision {revision}, and the installed MLflow needs {expected}."
    if revision not in {"base", *(script.revision for script in migrations.walk_revisions())}:
        raise UserError(f"{mismatch} Upgrade MLflow to the version that wrote it, or {REBUILD_HINT}.")
    if not is_default_store:
        raise UserError(f"{mismatch} Back it up, and run `mlflow db upgrade sqlite:///{database}`.")
    backup_path = database.with_name(f"{database.name}.{revision}.backup")
    with write_atomically(backup_path) as temporary_path:
        _copy_database(database, temporary_path)
    try:
        _upgrade_schema(database)
    except Exception as error:
        if is_disk_full(error):
            raise
        cause = describe_error(error).splitlines()[0]
        raise UserError(f"{mismatch} Its migration failed ({cause}), so {REBUILD_HINT}.") from error
    logger.info("Migrated %s to schema revision %s. The previous version is %s.", database, expected, backup_path)


def relocate_artifacts(database: Path, stored_uri: str, *, is_default_store: bool) -> None:
    """Rewrite the absolute artifact URIs of a moved or copied store to the artifact directory next to it.

    Args:
        database: Path of the SQLite file.
        stored_uri: The experiment's artifact location in the database.
        is_default_store: If false, the URIs are rewritten only if `stored_uri` no longer exists.
    """
    directory = database.with_name(ARTIFACT_DIRECTORY)
    if stored_uri == directory.as_uri() or not (stored_uri.startswith("file:") and stored_uri.endswith(directory.name)):
        return
    previous_directory = Path(url2pathname(stored_uri, require_scheme=True))
    if previous_directory.exists() and not is_default_store:
        return
    with _open_database(database) as connection, connection:
        # Some artifacts are only at the previous location if the database was moved alone, or written to after a move.
        for (run_id,) in connection.execute("SELECT run_uuid FROM runs").fetchall():
            if (source := previous_directory / run_id).exists():
                shutil.copytree(source, directory / run_id, copy_function=_copy_if_missing, dirs_exist_ok=True)
        for table, column in _ARTIFACT_URI_COLUMNS:
            connection.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE instr({column} || '/', :old || '/') = 1",
                {"old": stored_uri, "new": directory.as_uri()},
            )


def _copy_if_missing(source: str, destination: str) -> None:
    if not Path(destination).exists():
        with write_atomically(Path(destination)) as temporary_path:
            shutil.copyfile(source, temporary_path)
