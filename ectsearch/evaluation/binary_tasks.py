"""Projection of a model's scores onto binary tasks: its signal versus one background flavour, or versus all."""

from dataclasses import replace

import numpy as np

from ectsearch.data.schema import Schema
from ectsearch.data.tasks import Task, get_task
from ectsearch.evaluation.metrics import MIN_PROBABILITY, Scores


def get_binary_task(task: Task, background: str) -> Task:
    """Return the task of the signal of `task` versus `background`, which is a flavour or the union of all others."""
    name = f"{task.classes[0]}-vs-{background if background in task.flavour_names else 'all'}"
    return get_task(name, Schema(classes=task.flavour_names))


def project_to_binary_task(scores: Scores, binary_task: Task) -> Scores:
    """Restrict `scores` to the flavours of `binary_task`, and renormalise over its signal and its background."""
    selected_scores = scores.select_jets(np.isin(scores.flavours, binary_task.flavours))
    background_flavours = [code for code in binary_task.flavours if binary_task.class_of_flavour[code]]
    background_classes = np.unique(scores.task.get_targets(np.array(background_flavours)))
    probabilities = selected_scores.probabilities.astype(np.float64).clip(min=MIN_PROBABILITY)
    projected = np.stack([probabilities[:, 0], probabilities[:, background_classes].sum(1)], axis=1)
    return replace(selected_scores, task=binary_task, probabilities=projected / projected.sum(1, keepdims=True))
