"""Loader that `mlflow.pyfunc.load_model` calls for a logged tagger.

Stored MLflow models contain this module's path, so it must not move.
"""

import tempfile
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from ectsearch.runs.predict import build_score_schema, score_files
from ectsearch.training.checkpoint import Checkpoint


class _PyfuncModel:
    def __init__(
        self, checkpoint: Checkpoint, allow_mismatch: bool = False, layout: str = "", auxiliary: bool = False
    ) -> None:
        self.auxiliary = auxiliary
        self.checkpoint, self.allow_mismatch, self.layout = checkpoint, allow_mismatch, layout or None

    def predict(self, model_input: pd.DataFrame, params: Any = None) -> pd.DataFrame:
        """Score `model_input`, which is decoded like an input file of `ectsearch predict`.

        Args:
            model_input: One row per jet, with a list in each column of a collection.
            params: Unused; part of MLflow's interface.
        """
        with tempfile.TemporaryDirectory() as directory:
            input_path = Path(directory) / "input.parquet"
            model_input.to_parquet(input_path, index=False)
            tables = score_files(
                self.checkpoint, input_path, self.layout, allow_mismatch=self.allow_mismatch, auxiliary=self.auxiliary
            )
            scores = pa.concat_tables([build_score_schema(self.checkpoint, self.auxiliary).empty_table(), *tables])
        return scores.to_pandas()


# MLflow looks this function up by name.
def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> _PyfuncModel:
    return _PyfuncModel(Checkpoint.load(Path(path)), **model_config or {})
