"""Small run directories in the format of `tune` and `train`, created without Ray."""

import time
import uuid
from dataclasses import replace

import torch

from ectsearch.data.dataset import DataSet
from ectsearch.data.loader import JetLoader
from ectsearch.data.tasks import get_task
from ectsearch.evaluation.objective import get_default_objective
from ectsearch.runs.finalists import PAPER_CANDIDATE_NAME, rank_candidates
from ectsearch.runs.overlap import record_used_jets
from ectsearch.runs.run import Run, SearchConfig
from ectsearch.runs.trials import Trial, get_best_trials
from ectsearch.storage.atomic import write_bytes, write_json
from ectsearch.training.config import TrialConfig
from ectsearch.training.recipes import build_configs, get_default_settings
from ectsearch.training.trainer import Trainer

TINY_MODEL_SETTINGS = {"k": 4, "depth": 1, "heads": 2, "width": 16, "class_depth": 1, "features": "rich"}
FAST_TRAINING_SETTINGS = {"lr": 1e-2, "batch_size": 128, "precision": "fp32"}


def create_small_run(
    path,
    *,
    model="ect",
    task="flavour",
    trial_count=1,
    data=None,
    epoch_count=1,
    step_count=12,
    seed=0,
    finalist_seed_count=0,
    **overrides,
):
    """Create a finished run with synthetic latencies.

    Args:
        path: Run directory.
        model: Model name.
        task: Task name.
        trial_count: 1 creates a `train` run; a larger count creates a `tune` run over `lr`.
        data: Data set directory, or None for the bundled sample.
        epoch_count: Epochs per trial.
        step_count: Optimizer steps per epoch. With 0, the model is only calibrated.
        seed: Seed of the first trial.
        finalist_seed_count: Seeds per candidate. The candidates are the best trial and a substitute for the paper's
            configuration.
        **overrides: Model and training settings.
    """
    dataset = DataSet.open(data)
    settings = get_default_settings(model, task, dataset.schema)
    assert overrides.keys() <= settings.keys(), f"Unknown settings: {sorted(overrides.keys() - settings.keys())}"
    settings |= TINY_MODEL_SETTINGS | FAST_TRAINING_SETTINGS
    settings |= {"track_errors": "track_d0_error" in dataset.columns} | overrides
    space = {"lr": {"low": 1e-3, "high": 1e-1, "log": True}} if trial_count > 1 else {}
    kind, objective = "tune" if space else "train", get_default_objective(get_task(task, dataset.schema))
    config = SearchConfig(kind, model, task, dataset.fingerprint, "best", settings, space, seed, epoch_count, objective)
    config = replace(config, schema=dataset.schema)
    run = Run(path.resolve(), uuid.uuid4().hex, config, data and str(dataset.path), {"torch": torch.__version__})
    run.write_run_file()
    record_used_jets(run, dataset)

    for trial_id in range(trial_count):
        params = {"lr": settings["lr"] / (1 + trial_id)} if space else {}
        _train_trial(run, Trial(trial_id, params, seed + trial_id, objective), step_count)
    winner = get_best_trials(run.read_trials())[0]

    candidates = [(winner.name, winner.params), (PAPER_CANDIDATE_NAME, {"features": "paper"})]
    finalist_ids = list(range(len(candidates) * finalist_seed_count))
    for trial_id in finalist_ids:
        candidate_index, seed_index = divmod(trial_id, finalist_seed_count)
        name, params = candidates[candidate_index]
        finalist = Trial(trial_id, params, 100 + seed_index, objective, "finalists", candidate_name=name)
        _train_trial(run, finalist, step_count)
    if finalist_ids:
        winner = rank_candidates(run.read_trials("finalists"))[0].trials[0]
    write_json(run.selection_path, {"table": winner.table, "id": winner.id, "finalists": finalist_ids})
    return run


def _train_trial(run, trial, step_count):
    config = run.config
    model_config, train_config = build_configs(config.model, run.get_trial_settings(trial), config.task, config.schema)
    if not step_count:
        train_config = replace(train_config, lr=1e-12)
    trial_config = TrialConfig(model_config, train_config, config.max_epochs, trial.seed, config.objective)
    loader = JetLoader.from_disk(run.open_dataset(), get_task(config.task, config.schema))
    trainer = Trainer(trial_config, loader, torch.device("cpu"))
    trainer.epoch_runner.step_count = min(max(step_count, 1), trainer.epoch_runner.step_count)
    trial.start_time = time.time()
    while not trainer.is_finished:
        trial.history.append(trainer.run_epoch() | {"time": time.time()})
    trial.state = "complete"
    trial.cost = {"latency_us": 50.0 - trial.id, "parameters": trainer.model.parameter_count}
    write_bytes(run.get_model_path(trial), trainer.best_model)
    run.write_trial(trial)
