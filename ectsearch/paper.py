"""Reproduction of Table 4 of the paper."""

import itertools
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from ectsearch.data.dataset import DataSet
from ectsearch.data.schema import TRUTH_VERTEX_COLUMNS
from ectsearch.device.hardware import get_default_device
from ectsearch.evaluation.latency import PAPER_BATCH_SIZE, measure_paper_latency
from ectsearch.evaluation.scoring import Scorer
from ectsearch.execution.ray.worker_pool import WorkerPool
from ectsearch.options import TuneOptions
from ectsearch.runner import execute_run
from ectsearch.runs.directory import locate_run
from ectsearch.runs.run import Run
from ectsearch.runs.trials import Trial
from ectsearch.search.config import build_search_config
from ectsearch.storage.atomic import write_json

TASKS = ("b-vs-c", "b-vs-light", "b-vs-all")
METRIC_NAMES = ("loss", "accuracy", "auc", "f1", "latency_us")
PUBLISHED_METRICS = {
    ("ect", "b-vs-c"): (0.4303, 0.8172, 0.8853, 0.8183, 60.0),
    ("ect", "b-vs-light"): (0.1195, 0.9605, 0.9883, 0.9599, 57.0),
    ("ect", "b-vs-all"): (0.3080, 0.8775, 0.9333, 0.8146, 57.0),
    ("particlenet", "b-vs-c"): (0.5402, 0.7347, 0.8023, 0.7545, 12231.0),
    ("particlenet", "b-vs-light"): (0.2728, 0.8908, 0.9451, 0.8973, 17882.0),
    ("particlenet", "b-vs-all"): (0.3789, 0.8439, 0.8904, 0.8872, 13043.0),
    ("part", "b-vs-c"): (0.4670, 0.7885, 0.8634, 0.7778, 146.0),
    ("part", "b-vs-light"): (0.1243, 0.9594, 0.9876, 0.9589, 160.0),
    ("part", "b-vs-all"): (0.3325, 0.8592, 0.9216, 0.7814, 222.0),
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TableRow:
    """One row of Table 4. The field names are the keys of `reproduce --json`.

    Attributes:
        model: The model name.
        task: The binary task.
        truth_vertices: Whether the model's vertex inputs are generator truth.
        epochs: The number of trained epochs.
        parameters: The model's parameter count.
        measured: The values of `METRIC_NAMES` on the test split.
        published: The paper's values of `METRIC_NAMES`.
    """

    model: str
    task: str
    truth_vertices: bool
    epochs: int
    parameters: int
    measured: dict[str, float]
    published: dict[str, float]


def _get_latency(run: Run) -> float:
    """Return the latency of the winner of `run` in µs per jet, measuring it on first use and caching it in the run."""
    cache_file = run.path / "latency.json"
    if not cache_file.exists():
        logger.info("Timing %s with the paper's protocol.", run.path.name)
        scorer = Scorer(run.load_checkpoint(device=get_default_device()).model, cuda_graphs=True)
        write_json(
            cache_file, measure_paper_latency(scorer, run.open_dataset().read_sample("test", PAPER_BATCH_SIZE))[0]
        )
    return float(json.loads(cache_file.read_bytes()))


def reproduce_table(
    data: Path | None = None,
    out: Path | None = None,
    *,
    max_epochs: int | None = None,
    seed: int = 0,
    workers: int = 1,
    observe: Callable[[Trial], None] | None = None,
) -> list[TableRow]:
    """Train each model of the paper on each task, and return the rows of Table 4.

    Each training is a separate run, so a repeated call skips finished runs and resumes an interrupted run.

    Args:
        data: The prepared data set. Default: the bundled sample.
        out: The parent directory of the runs. Default: the runs directory.
        max_epochs: The maximum number of epochs per run. Default: the value of the `paper` recipe.
        seed: The seed of every run.
        workers: The number of data-parallel workers.
        observe: Called with each trial update.
    """
    dataset = DataSet.open(data)
    variants = [("ect", False), ("ect", True), ("particlenet", False), ("part", False)]
    if TRUTH_VERTEX_COLUMNS[0] not in dataset.columns:
        logger.info("%s has no generator vertices, so the rows with truth vertices are omitted.", dataset.path)
        variants.remove(("ect", True))
    runs = {}
    common_options = TuneOptions(
        "ect", recipe="paper", max_epochs=max_epochs, seed=seed, trials=1, workers=workers, observe=observe
    )
    with WorkerPool(dataset, common_options) as worker_pool:
        for (model, uses_truth), task in itertools.product(variants, TASKS):
            options = replace(common_options, model=model, task=task, truth_vertices=uses_truth)
            config = build_search_config("train", options, dataset)
            directory = locate_run(config, dataset, parent=out, suffix=f"{'-truth' * uses_truth}-{task}").path
            logger.info("Training %s.", directory)
            runs[model, uses_truth, task] = execute_run(config, dataset, replace(options, out=directory), worker_pool)
    rows = []
    for (model, uses_truth, task), run in runs.items():
        # The three tasks share one architecture, so it is timed once.
        metrics = run.selection["test"] | {"latency_us": _get_latency(runs[model, uses_truth, TASKS[0]])}
        trial, published = run.winner(), dict(zip(METRIC_NAMES, PUBLISHED_METRICS[model, task], strict=True))
        measured = {name: metrics[name] for name in METRIC_NAMES}
        rows.append(
            TableRow(model, task, uses_truth, trial.epoch_count, int(trial.cost["parameters"]), measured, published)
        )
    return rows
