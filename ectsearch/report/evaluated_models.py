"""Evaluation of the winners and finalists that a report shows."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ectsearch.data.dataset import SAMPLE_DIRECTORY, DataSet
from ectsearch.data.schema import JET_WEIGHT, LABEL
from ectsearch.device.hardware import get_default_device
from ectsearch.evaluation.metrics import Scores
from ectsearch.evaluation.working_points import WorkingPointCuts, compute_cuts
from ectsearch.runs.evaluate import Evaluation, compute_fp32_scores, evaluate_checkpoint
from ectsearch.runs.finalists import PAPER_CANDIDATE_NAME, rank_candidates
from ectsearch.runs.other_data import adapt_dataset
from ectsearch.runs.overlap import remove_used_jets
from ectsearch.runs.run import Run
from ectsearch.runs.trials import Trial
from ectsearch.training.checkpoint import Checkpoint

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class EvaluatedModel:
    """A model with its test results.

    Attributes:
        base_name: Name without warning tags, unique in the report.
        trial: Trial that trained the model.
        dataset: Data set on which the model was evaluated.
        test_scores: Scores of the test split.
        evaluation: Metrics of `test_scores`.
        cuts: Working point cuts, computed on the validation split. A regression has none.
    """

    base_name: str
    trial: Trial
    dataset: DataSet
    test_scores: Scores
    evaluation: Evaluation
    cuts: WorkingPointCuts

    @property
    def tags(self) -> str:
        """The prefixes of the evaluation's warnings in brackets, such as ` [unfinished]`."""
        return "".join(f" [{warning.partition(':')[0].lower()}]" for warning in self.evaluation.warnings)

    @property
    def name(self) -> str:
        """Display name for tables and legends, with warning tags."""
        return self.base_name + self.tags

    def read_test_pt(self) -> np.ndarray:
        """Read the pT in GeV of each jet of `test_scores`."""
        columns = ["jet_pt", LABEL, *([JET_WEIGHT] if JET_WEIGHT in self.dataset.columns else [])]
        tables = [self.dataset.read_shard(shard, columns) for shard in self.dataset.splits["test"]]
        values = {name: np.concatenate([table[name].to_numpy() for table in tables]) for name in columns}
        is_scored = np.isin(values[LABEL], self.test_scores.task.flavours) & (values.get(JET_WEIGHT, 1) != 0)
        return values["jet_pt"][is_scored]


@dataclass(frozen=True)
class EvaluatedRun:
    """A `run` with its `winner` and its `other_finalists`, each represented by its best seed on validation."""

    run: Run
    winner: EvaluatedModel
    other_finalists: list[EvaluatedModel]


def evaluate_runs(runs: Sequence[Run], data_path: Path | None, allow_mismatch: bool = False) -> list[EvaluatedRun]:
    """Evaluate the winner and the other finalists of each run.

    Args:
        runs: Runs to evaluate. Duplicates are ignored.
        data_path: Data set to test on, or None for the training data set of each run.
        allow_mismatch: Whether to warn instead of raising if the data set does not match a model's training inputs.

    Raises:
        UserError: A run has no model, or a data set is missing or incompatible.
    """
    runs = list({run.path: run for run in runs}.values())
    # Open and validate all inputs first, so that errors are raised before the slow scoring starts.
    winners = [run.winner() for run in runs]
    datasets = _open_datasets(runs, data_path)
    checkpoints = [run.load_checkpoint(winner, get_default_device()) for run, winner in zip(runs, winners, strict=True)]
    datasets = [
        adapt_dataset(run, checkpoint, dataset, allow_mismatch)
        for run, checkpoint, dataset in zip(runs, checkpoints, datasets, strict=True)
    ]

    names = _get_unique_names([run.path for run in runs])
    evaluated_runs = []
    for name, run, winner, checkpoint, dataset in zip(names, runs, winners, checkpoints, datasets, strict=True):
        evaluated_winner = _evaluate_model(name, run, winner, checkpoint, dataset)
        other_finalists = []
        for candidate in rank_candidates(run.read_finalists()):
            if candidate.name != winner.candidate_name:
                finalist_name, trial = f"{name}: {format_candidate_name(candidate.name)}", candidate.trials[0]
                finalist_checkpoint = run.load_checkpoint(trial, get_default_device())
                other_finalists.append(_evaluate_model(finalist_name, run, trial, finalist_checkpoint, dataset))
        evaluated_runs.append(EvaluatedRun(run, evaluated_winner, other_finalists))
    return evaluated_runs


def format_candidate_name(name: str) -> str:
    """Return the display name of the finalist candidate `name`."""
    return "paper's configuration" if name == PAPER_CANDIDATE_NAME else name


def format_dataset_name(dataset: DataSet) -> str:
    """Return the display name of `dataset`."""
    return "the bundled sample" if dataset.path == SAMPLE_DIRECTORY.resolve() else str(dataset.path)


def _open_datasets(runs: Sequence[Run], data_path: Path | None) -> list[DataSet]:
    """Return the data set of each run, without the jets used in training.

    The same jets are removed for all runs on one data set, so that their differences remain paired.
    """
    datasets = [run.open_dataset(data_path) for run in runs]
    reduced_datasets: dict[str, DataSet] = {}
    for dataset in datasets:
        if (fingerprint := dataset.fingerprint) not in reduced_datasets:
            dataset_runs = [run for run, other in zip(runs, datasets, strict=True) if other.fingerprint == fingerprint]
            reduced_datasets[fingerprint] = remove_used_jets(dataset, dataset_runs, ("valid", "test"))
    return [reduced_datasets[dataset.fingerprint] for dataset in datasets]


def _get_unique_names(paths: Sequence[Path]) -> list[str]:
    """Return the shortest suffix of each path that distinguishes it from the other `paths`."""
    names: dict[Path, str] = {}
    for depth in range(1, 1 + max(len(path.parts) for path in paths)):
        suffixes = {path: str(Path(*path.parts[-depth:])) for path in paths}
        suffix_counts = Counter(suffixes.values())
        names = {path: suffix for path, suffix in suffixes.items() if suffix_counts[suffix] == 1} | names
    return [names[path] for path in paths]


def _evaluate_model(name: str, run: Run, trial: Trial, checkpoint: Checkpoint, dataset: DataSet) -> EvaluatedModel:
    logger.info("Scoring %s.", name)
    cuts = WorkingPointCuts({}, {}, "")
    if not checkpoint.task.regression_target:
        cuts = compute_cuts(compute_fp32_scores(checkpoint, dataset, "valid"))
    evaluation, test_scores = evaluate_checkpoint(run, trial, checkpoint, dataset)
    for warning in evaluation.warnings:
        logger.warning("%s: %s", name, warning)
    return EvaluatedModel(name, trial, dataset, test_scores, evaluation, cuts)
