"""Every use of a private MLflow API. Check all of them when upgrading MLflow.

MLflow's public interface creates or migrates a schema only in place, from a database URL. Its migrations are not
transactional, so `sqlite_store` applies them to an in-memory copy, and needs the functions below.
"""

import sqlalchemy
from alembic.script import ScriptDirectory
from mlflow.store.db import utils as database_utils


def load_migrations() -> ScriptDirectory:
    """Return the schema migrations of the installed MLflow."""
    return ScriptDirectory.from_config(database_utils._get_alembic_config(""))


def create_or_upgrade_schema(engine: sqlalchemy.Engine) -> None:
    """Bring the database of `engine`, which may be empty, to the installed MLflow's schema revision."""
    if database_utils._is_empty_database(engine):
        database_utils._initialize_tables(engine)
    else:
        database_utils._upgrade_db(engine)
