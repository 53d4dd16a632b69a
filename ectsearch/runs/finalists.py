"""Ranks the configurations that a search retrained with several seeds."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ectsearch.runs.trials import Trial, get_best_trials

PAPER_CANDIDATE_NAME = "paper"


@dataclass(frozen=True)
class Candidate:
    """A retrained configuration.

    Attributes:
        name: The name of the search trial that it comes from, or `PAPER_CANDIDATE_NAME`.
        trials: One finalist trial per seed, best first.
    """

    name: str
    trials: list[Trial]

    @property
    def mean_value(self) -> float:
        """The mean validation objective over the seeds."""
        return statistics.fmean(trial.value for trial in self.trials)

    @property
    def standard_deviation(self) -> float | None:
        """The sample standard deviation of the validation objective, or None for a single seed."""
        return statistics.stdev(trial.value for trial in self.trials) if len(self.trials) > 1 else None

    @property
    def latency_us(self) -> float:
        """The latency in µs of the best trial, which is the one that can be selected."""
        return self.trials[0].cost["latency_us"]

    @property
    def is_objective_withheld(self) -> bool:
        """Whether the objective of any seed is withheld."""
        return any(trial.is_objective_withheld for trial in self.trials)


def rank_candidates(finalists: Sequence[Trial]) -> list[Candidate]:
    """Group `finalists` by candidate, sorted by ascending number of failed seeds and then by descending mean value."""
    failure_counts = Counter(trial.candidate_name for trial in finalists if trial.state == "failed")
    trials_by_name: dict[str, list[Trial]] = {}
    for trial in get_best_trials(finalists):
        trials_by_name.setdefault(trial.candidate_name, []).append(trial)
    candidates = [Candidate(name, trials) for name, trials in trials_by_name.items()]
    return sorted(candidates, key=lambda candidate: (failure_counts[candidate.name], -candidate.mean_value))
