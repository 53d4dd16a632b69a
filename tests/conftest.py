import os

import pytest

from ectsearch.device.process import limit_spin_waiting
from support.commands import create_small_dataset

limit_spin_waiting()
# Some test modules import MLflow directly, which reads this on import.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


@pytest.fixture(scope="session")
def small_dataset(tmp_path_factory):
    return create_small_dataset(tmp_path_factory.mktemp("small"))
