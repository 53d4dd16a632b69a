"""Selects a run's best trial on validation metrics, and only then scores it on the test split."""

import logging
from typing import Any

import torch

from ectsearch.data.dataset import DataSet
from ectsearch.device.hardware import get_default_device
from ectsearch.errors import UserError, describe_error
from ectsearch.evaluation.flat_metrics import flatten_measurements, mask_withheld
from ectsearch.evaluation.metrics import Scores
from ectsearch.evaluation.quality import measure_summary
from ectsearch.evaluation.scoring import Scorer
from ectsearch.evaluation.splits import score_split
from ectsearch.runs.finalists import PAPER_CANDIDATE_NAME, rank_candidates
from ectsearch.runs.overlap import remove_used_jets
from ectsearch.runs.run import Run
from ectsearch.runs.trials import Trial, get_best_trials
from ectsearch.search.pruners import get_eligible_trials, is_over_latency_budget
from ectsearch.search.settings import get_recipe_settings
from ectsearch.search.space import contains_value

# Settings that restrict a model's inputs or arithmetic. The paper's candidate may win, so it must respect them too.
CONSTRAINT_SETTINGS = (
    "exclude_inputs",
    "track_errors",
    "max_tracks",
    "vertices",
    "jet_inputs",
    "precision",
    "cuda_graphs",
)

logger = logging.getLogger(__name__)


def get_finalist_candidates(
    run: Run, dataset: DataSet, trials: list[Trial], finalist_count: int
) -> dict[str, dict[str, Any]]:
    """Return the parameters to retrain, by name: the best `finalist_count` `trials` and the paper's on `dataset`."""
    config, eligible_trials = run.config, get_eligible_trials(run.config, trials)
    paper_settings = get_recipe_settings("paper", config.model, config.task, dataset, config.uses_truth)
    for name in CONSTRAINT_SETTINGS:
        if name in config.space:
            if eligible_trials and not contains_value(config.space[name], paper_settings[name]):
                paper_settings[name] = eligible_trials[0].params[name]
        elif name in config.explicit_names:
            paper_settings[name] = config.settings[name]
    candidates = {trial.name: trial.params for trial in eligible_trials[:finalist_count]}
    return candidates | {PAPER_CANDIDATE_NAME: paper_settings}


def select_best_trial(run: Run, trials: list[Trial], finalists: list[Trial]) -> Trial:
    """Return the best seed of the best candidate among `finalists` or, if there are none, the best of `trials`.

    Raises:
        UserError: If no model of `run` is within its latency budget.
    """
    max_latency_us = run.config.max_latency_us or float("inf")
    for candidate in rank_candidates(finalists):
        if candidate.latency_us <= max_latency_us:
            return candidate.trials[0]
    if finalists:
        raise UserError(
            f"No finalist finished within the latency budget. See {run.path / 'finalists'}, or remove --finalists."
        )
    for trial in get_eligible_trials(run.config, trials):
        if run.get_model_path(trial).exists():
            return trial
    if slow_trials := [trial for trial in get_best_trials(trials) if is_over_latency_budget(run.config, trial)]:
        raise UserError(
            f"No model of {run.path} is within --max-latency-us {max_latency_us:g} on {slow_trials[0].latency_device}. "
            "Raise --trials to continue the search, or choose another --out and a larger budget."
        )
    cause = f"The last one ended with: {trials[-1].reason}" if trials else "No trial was started."
    raise UserError(f"No trial of {run.path} produced a model. {cause}")


def is_selection_current(run: Run, trials: list[Trial], finalists: list[Trial]) -> bool:
    """Return whether the winner of `run` was selected from all `trials` and at least these `finalists`."""
    selection = run.selection
    return selection.get("trials") == len(trials) and {trial.id for trial in finalists} <= set(selection["finalists"])


def save_best_trial(run: Run, dataset: DataSet, trials: list[Trial], finalists: list[Trial]) -> None:
    """Select the winner of `run` from `trials` and `finalists`, and store it with its test metrics on `dataset`."""
    winner = select_best_trial(run, trials, finalists)
    scores = _score_test_split(run, remove_used_jets(dataset, [run]), winner)
    measurements = measure_summary(scores, run.config.objective)
    run.write_selection(
        {
            "table": winner.table,
            "id": winner.id,
            "trials": len(trials),
            "finalists": [trial.id for trial in finalists],
            "test": mask_withheld(flatten_measurements(measurements), None),
        }
    )


def _score_test_split(run: Run, dataset: DataSet, winner: Trial) -> Scores:
    def score_on_device(device: torch.device) -> Scores:
        checkpoint = run.load_checkpoint(winner, device)
        return score_split(Scorer(checkpoint.model, "fp32"), dataset, checkpoint.task, "test")

    if (device := get_default_device()).type != "cpu":
        try:
            return score_on_device(device)
        except RuntimeError as error:  # the workers may still hold the GPU's memory, or its only context
            logger.info("Scoring the test split on the CPU (%s).", describe_error(error).partition("\n")[0])
    return score_on_device(torch.device("cpu"))
