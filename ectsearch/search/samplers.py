"""Samplers, which decide the hyperparameters and the seed of each new trial."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import TrialState

from ectsearch.models.registry import get_model_spec
from ectsearch.runs.run import SearchConfig
from ectsearch.runs.trials import Trial
from ectsearch.search.journal import Journal, silence_optuna
from ectsearch.search.pruners import is_over_latency_budget
from ectsearch.search.space import build_distributions, contains_value, find_valid_combinations, get_config_error

# Creates the next trial in the journal, or returns None if there is no further one.
type Sampler = Callable[[Journal], Trial | None]

RANDOM_TRIAL_COUNT = 3
# Proposals per trial. After MAX_TPE_PROPOSALS rejected ones, the rest are random.
MAX_TPE_PROPOSALS, MAX_PROPOSALS = 8, 300
# A latency above this multiple of the budget is not measurement noise, so it excludes every larger model too.
LATENCY_EXCLUSION_FACTOR = 1.3

logger = logging.getLogger(__name__)


class SearchSampler:
    """Samples the space of `config` until the journal has `max_trial_count` trials, or without limit for None.

    The first trial is the recipe's configuration, if the space contains it. Random trials follow, and then Optuna's
    TPE. Duplicates, invalid configurations and models known to exceed the latency budget are rejected.
    """

    def __init__(self, config: SearchConfig, max_trial_count: int | None) -> None:
        self._config, self._max_trial_count = config, max_trial_count
        self._model_spec = get_model_spec(config.model)
        self._distributions = build_distributions(config)
        self._is_exhausted = False

    @silence_optuna()
    def __call__(self, journal: Journal) -> Trial | None:
        config, study = self._config, journal.study
        if self._is_exhausted or (self._max_trial_count is not None and len(journal.trials) >= self._max_trial_count):
            return None
        recipe_params = {name: config.settings[name] for name in config.space}
        if not journal.trials and all(contains_value(config.space[name], recipe_params[name]) for name in config.space):
            study.enqueue_trial(recipe_params)
        for attempt in range(MAX_PROPOSALS if config.space else 1):
            # The seed depends on the study's length, so a resumed search proposes what an uninterrupted one would.
            seed = int(np.random.default_rng([config.seed, len(study.get_trials(deepcopy=False))]).integers(2**32))
            uses_tpe = attempt < MAX_TPE_PROPOSALS and len(journal.trials) >= RANDOM_TRIAL_COUNT
            study.sampler = TPESampler(seed=seed, n_startup_trials=1) if uses_tpe else RandomSampler(seed)
            if attempt == MAX_PROPOSALS - 1:  # random proposals can miss every valid point of a sparse space
                study.enqueue_trial(next(find_valid_combinations(config)))
            proposal = study.ask(self._distributions)
            params = {name: proposal.params[name] for name in config.space}
            if any(trial.params == params for trial in journal.trials):
                study.tell(proposal, state=TrialState.FAIL)  # TPE ignores failed proposals
            elif get_config_error(config, params) or any(
                self._implies_over_budget(trial, params) for trial in journal.trials
            ):
                study.tell(proposal, state=TrialState.PRUNED)  # TPE learns to avoid pruned proposals
            else:
                return journal.create_trial(proposal, params, config.seed)
        self._is_exhausted = True
        logger.info("The search space has no untried configuration after %d trials.", len(journal.trials))
        return None

    def _implies_over_budget(self, trial: Trial, params: dict[str, Any]) -> bool:
        """Return whether the latency of `trial` shows that a model with `params` would exceed the budget."""
        if not is_over_latency_budget(self._config, trial):
            return False
        architecture = self._model_spec.get_architecture(params)
        if not is_over_latency_budget(self._config, trial, LATENCY_EXCLUSION_FACTOR):
            return architecture == self._model_spec.get_architecture(trial.params)
        return all(
            value >= trial.params[name] if name in self._model_spec.size_settings else value == trial.params[name]
            for name, value in architecture.items()
        )


class FinalistSampler:
    """Creates one trial for each of `candidates`, which are parameters by name, and each of `seeds`."""

    def __init__(self, candidates: dict[str, dict[str, Any]], seeds: list[int]) -> None:
        self._candidates = candidates
        self._requested_keys = [(name, seed) for name in candidates for seed in seeds]

    def __call__(self, journal: Journal) -> Trial | None:
        existing_keys = {(trial.candidate_name, trial.seed) for trial in journal.trials}
        for name, seed in self._requested_keys:
            if (name, seed) not in existing_keys:
                return journal.create_trial(journal.study.ask(), self._candidates[name], seed, name)
        return None

    def is_requested(self, trial: Trial) -> bool:
        """Return whether this sampler has the candidate and seed of `trial`, which may be from an earlier command."""
        return (trial.candidate_name, trial.seed) in self._requested_keys
