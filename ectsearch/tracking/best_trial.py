"""Logs a finished run's best trial to MLflow: its metrics, its model and the report."""

import logging
import tempfile
from pathlib import Path

import mlflow.pyfunc
from mlflow.entities import Metric

from ectsearch.errors import describe_error
from ectsearch.evaluation.flat_metrics import mask_withheld
from ectsearch.report.page import write_report
from ectsearch.runs.run import Run
from ectsearch.search import pyfunc
from ectsearch.tracking.tracker import Tracker, apply_client_settings

logger = logging.getLogger(__name__)


def log_best_trial(run: Run, tracker: Tracker) -> None:
    """Mark `run` as complete in the store of `tracker`, and log its best trial unless that is already logged."""
    selection = run.selection
    # Stored in the `winner` tag. A change of wording would make every existing run upload its artifacts again.
    winner_tag = f"{run.winner().name} of {selection['trials']} trials and {len(selection['finalists'])} retrainings"
    tags: dict[str, str] = {}

    def mark_complete() -> None:
        tracker.set_search_state("complete")
        tags.update(tracker.client.get_run(tracker.main_run_id).data.tags)

    def upload_results() -> None:
        tracker.client.log_batch(tracker.main_run_id, _list_best_trial_metrics(run))
        tracker.client.log_artifacts(tracker.main_run_id, directory)
        if has_all_artifacts:
            tracker.client.set_tag(tracker.main_run_id, "winner", winner_tag)

    if tracker.try_write(mark_complete) and tags.get("winner") != winner_tag:
        with tempfile.TemporaryDirectory() as directory:
            # Outside `try_write`, which would report errors of these two calls as store errors.
            save_mlflow_model(run.get_model_path(run.winner()), Path(directory) / "model")
            has_all_artifacts = run.config.kind != "tune" or _try_write_report(run, Path(directory) / "report.html")
            tracker.try_write(upload_results)


@apply_client_settings()
def save_mlflow_model(checkpoint_path: Path, output_directory: Path) -> None:
    """Save the checkpoint at `checkpoint_path` as an MLflow pyfunc model in `output_directory`."""
    with tempfile.TemporaryDirectory() as directory:
        local_path = Path(directory) / checkpoint_path.name  # the run may be on S3
        local_path.write_bytes(checkpoint_path.read_bytes())
        mlflow.pyfunc.save_model(
            str(output_directory),
            loader_module=pyfunc.__name__,
            data_path=str(local_path),
            # ectsearch is not on PyPI, so listing it could make MLflow install an unrelated package of that name.
            pip_requirements=["torch"],
            model_config={"allow_mismatch": False, "layout": ""},
        )


def _list_best_trial_metrics(run: Run) -> list[Metric]:
    metrics = {f"test_{name}": value for name, value in mask_withheld(run.selection["test"]).items()}
    metrics |= run.winner().metrics if run.config.kind == "tune" else {}
    timestamp_ms = int(1000 * run.selection_path.stat().st_mtime)
    return [Metric(name, value, timestamp_ms, 0) for name, value in metrics.items()]


def _try_write_report(run: Run, path: Path) -> bool:
    """Return whether the report was written. A failure must not prevent printing the result or logging the model."""
    logger.info("Writing the report.")
    try:
        write_report([run], path)
    except Exception as error:
        logger.warning(
            "The report could not be written (%s). The run is intact; repeat the command to retry.",
            describe_error(error),
        )
        return False
    return True
