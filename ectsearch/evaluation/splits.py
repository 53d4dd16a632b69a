"""Scoring of one split of a data set."""

from collections.abc import Callable

import numpy as np

from ectsearch.data.dataset import DataSet
from ectsearch.data.jets import Jets
from ectsearch.data.loader import JetLoader
from ectsearch.data.tasks import Task
from ectsearch.errors import UserError
from ectsearch.evaluation.auxiliary import AuxiliaryMetrics
from ectsearch.evaluation.metrics import Scores, list_scoring_columns
from ectsearch.evaluation.scoring import Scorer


def score_split(
    scorer: Scorer,
    dataset: DataSet,
    task: Task,
    split: str,
    select_tracks: Callable[[Jets], Jets] | None = None,
    auxiliary_metrics: AuxiliaryMetrics | None = None,
) -> Scores:
    """Score the jets of a split in storage order.

    Args:
        scorer: Scorer of the model.
        dataset: Prepared data set.
        task: Task of the model. Jets of other flavours are skipped.
        split: `train`, `valid` or `test`.
        select_tracks: Track selection to apply before scoring.
        auxiliary_metrics: Receives the predictions of each auxiliary task whose target `dataset` has.

    Raises:
        UserError: `dataset` lacks an input column of the model or a regression's target, or `split` lacks jets of a
            class of `task`.
    """
    config = scorer.model.config
    if missing_columns := [name for name in config.columns if name not in dataset.columns]:
        raise UserError(
            f"The data set {dataset.path} lacks the model's input columns {', '.join(missing_columns)}. "
            "Set --data to a data set that has these columns."
        )
    if task.regression_target and task.regression_target.key not in dataset.columns:
        raise UserError(
            f"The data set {dataset.path} lacks the target {task.name}. Prepare it with jets.targets.{task.name} in "
            "the layout, or use `ectsearch predict`, which needs no target."
        )
    task.check_dataset(dataset, (split,))
    probabilities = []
    chunks: dict[str, list[np.ndarray]] = {name: [] for name in list_scoring_columns(task, dataset.columns)}
    auxiliary_columns = [
        name for name in config.target_columns if auxiliary_metrics and name in dataset.columns and name not in chunks
    ]
    for jets in JetLoader.from_disk(dataset, task).iter_in_order(split, [*config.columns, *chunks, *auxiliary_columns]):
        jets = select_tracks(jets) if select_tracks else jets
        if auxiliary_metrics and auxiliary_columns:
            outputs, predictions = scorer.predict_all(jets)
            auxiliary_metrics.add_jets(jets, predictions)
        else:
            outputs = scorer(jets)
        probabilities.append(outputs)
        for name, arrays in chunks.items():
            arrays.append(jets.jet[name].copy())
    columns = {name: np.concatenate(arrays) for name, arrays in chunks.items()}
    scores = Scores.from_columns(task, np.concatenate(probabilities), columns)
    if not (class_counts := np.bincount(scores.targets, minlength=len(task.classes))).all():
        raise UserError(
            f"Every {task.classes[class_counts.argmin()]} jet in the {split} split of {dataset.path} has the weight 0. "
            "Correct jets.weight in the layout, or choose another --task."
        )
    return scores
