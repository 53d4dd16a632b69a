"""MLflow tracking of runs, and the server behind `ectsearch ui`."""

from ectsearch.environment import set_default_environment

OFFLINE_VARIABLES = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}

# On import, MLflow would otherwise create a telemetry client, store an installation id and possibly print a hint.
with set_default_environment(OFFLINE_VARIABLES | {"MLFLOW_DISABLE_AGENT_HINT": "1"}):
    import mlflow  # noqa: F401
