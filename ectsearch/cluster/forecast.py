"""The dry run of a search: validates its paths and resources, and estimates its time and disk usage."""

import itertools
import shutil
import statistics
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import optuna
import torch

from ectsearch.data.dataset import DataSet
from ectsearch.data.loader import JetLoader
from ectsearch.data.tasks import get_task
from ectsearch.device import hardware
from ectsearch.errors import UserError
from ectsearch.execution.ray.runtime import plan_allocation
from ectsearch.execution.resources import Allocation, count_available_cores
from ectsearch.models.tagger import Tagger
from ectsearch.options import TuneOptions
from ectsearch.runs.directory import locate_run
from ectsearch.runs.run import SearchConfig
from ectsearch.search.journal import silence_optuna
from ectsearch.search.pruners import REDUCTION_FACTOR, get_rungs
from ectsearch.search.settings import build_trial_config
from ectsearch.search.space import build_distributions, find_valid_combinations, get_config_error
from ectsearch.storage.paths import is_s3_path
from ectsearch.training.bench import build_workloads, measure_throughputs

TIMED_MODEL_COUNT = 5
MAX_SAMPLE_COUNT = 100
TIMED_JET_COUNT = 4096
TIMING_SECONDS = 0.2
BYTES_PER_PARAMETER = 4
# The state of a running trial contains the current weights, the best weights and two optimizer moments.
TRAINER_STATE_COPY_COUNT = 4


@dataclass(frozen=True)
class Forecast:
    """The estimated cost of a search.

    Attributes:
        output_directory: The run's directory.
        finished_trial_count: The number of trials that the run has already finished.
        remaining_trial_count: The number of trials left, or None if only the time budget limits it.
        allocation: The resources that the search would use.
        epoch_seconds: The time per epoch for each timed configuration.
        device_description: The device used for timing.
        epochs_per_trial: The mean number of epochs with maximal pruning, and the number without pruning.
        checkpoint_bytes: An estimate of the maximum disk usage of checkpoints.
    """

    output_directory: Path
    finished_trial_count: int
    remaining_trial_count: int | None
    allocation: Allocation
    epoch_seconds: list[float]
    device_description: str
    epochs_per_trial: tuple[float, int]
    checkpoint_bytes: int

    @property
    def training_seconds(self) -> list[float]:
        """The total training time for each value of `epochs_per_trial`, excluding startup and finalists."""
        sequential_trial_count = (self.remaining_trial_count or 0) / self.allocation.concurrent_trial_count
        mean_epoch_seconds = statistics.fmean(self.epoch_seconds)
        return [sequential_trial_count * epoch_count * mean_epoch_seconds for epoch_count in self.epochs_per_trial]


def build_forecast(config: SearchConfig, dataset: DataSet, options: TuneOptions) -> Forecast:
    """Estimate the cost of the search `config` on `dataset`, with the directory, budget and resources of `options`.

    Raises:
        UserError: If a data file is missing, the resources are insufficient, or the output directory is unusable.
    """
    location = locate_run(config, dataset, options.out)
    config = location.config
    finished_count = sum(trial.state != "running" for trial in location.run.read_trials()) if location.run else 0
    remaining_count = None if options.max_trial_count is None else max(0, options.max_trial_count - finished_count)
    for shard in itertools.chain(*dataset.splits.values()):
        if not (path := dataset.path / shard.file_name).exists():
            raise UserError(f"{path} is missing. Copy or prepare the data set again.")
    allocation = plan_allocation(options, options.max_concurrent_trial_count)

    loader, device = JetLoader.from_disk(dataset, get_task(config.task, config.schema)), hardware.get_default_device()
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(min(allocation.thread_count, count_available_cores()))
    try:
        device_description = hardware.describe_device(device)
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            costs = [
                _measure_cost(config, params, loader, allocation.worker_count, device)
                for params in _sample_params(config)
            ]
    finally:
        torch.set_num_threads(previous_thread_count)
    model_copy_count = (remaining_count or 0) + TRAINER_STATE_COPY_COUNT * allocation.concurrent_trial_count
    checkpoint_bytes = max(model_bytes for _, model_bytes in costs) * model_copy_count
    _check_output_directory(location.path, checkpoint_bytes)
    return Forecast(
        output_directory=location.path,
        finished_trial_count=finished_count,
        remaining_trial_count=remaining_count,
        allocation=allocation,
        epoch_seconds=[seconds for seconds, _ in costs],
        device_description=device_description,
        epochs_per_trial=(_compute_pruned_epoch_count(config), config.max_epochs),
        checkpoint_bytes=checkpoint_bytes,
    )


def _sample_params(config: SearchConfig) -> list[dict[str, Any]]:
    """Return up to `TIMED_MODEL_COUNT` valid random points of the search space."""
    with silence_optuna():
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(config.seed))
    distributions = build_distributions(config)
    samples = [study.ask(distributions).params for _ in range(MAX_SAMPLE_COUNT if config.space else 1)]
    valid_samples = [params for params in samples if not get_config_error(config, params)]
    # In a sparse space, every sample can be invalid.
    repaired_samples = (
        params | combination for params, combination in zip(samples, find_valid_combinations(config), strict=False)
    )
    return list(itertools.islice(valid_samples or repaired_samples, TIMED_MODEL_COUNT))


def _measure_cost(
    config: SearchConfig, params: dict[str, Any], loader: JetLoader, worker_count: int, device: torch.device
) -> tuple[float, int]:
    """Return the seconds per epoch and the model size in bytes of a trial with `params`."""
    trial_config = build_trial_config(config, params, config.seed)
    jets = loader.dataset.read_sample("train", TIMED_JET_COUNT)
    tagger = Tagger(trial_config.model)
    tagger.features.fit(jets)
    tagger.fit_targets(jets)
    training_step, scoring_step = build_workloads(tagger.to(device), trial_config.train, jets)
    batch_size = max(2, trial_config.train.batch_size // worker_count)
    throughputs = measure_throughputs(
        {"train": training_step, "valid": scoring_step}, len(jets), batch_size, TIMING_SECONDS, device
    )
    seconds = sum(loader.count_jets(split) / worker_count / throughput for split, throughput in throughputs.items())
    return seconds, BYTES_PER_PARAMETER * tagger.parameter_count


def _compute_pruned_epoch_count(config: SearchConfig) -> float:
    """Return the mean epochs per trial if exactly 1/`REDUCTION_FACTOR` of the trials pass each rung."""
    boundaries = [0, *(get_rungs(config.max_epochs) if config.kind == "tune" else []), config.max_epochs]
    return sum(
        (end - start) / REDUCTION_FACTOR**rung_count
        for rung_count, (start, end) in enumerate(itertools.pairwise(boundaries))
    )


def _check_output_directory(output_directory: Path, required_bytes: int) -> None:
    """Check that `output_directory` or its nearest existing ancestor is writable and has `required_bytes` free."""
    is_s3 = is_s3_path(output_directory)
    ancestors = (output_directory, *output_directory.parents)
    directory = output_directory if is_s3 else next(path for path in ancestors if path.exists())
    probe_file = directory / f".{uuid.uuid4().hex[:12]}.partial"
    try:
        probe_file.write_bytes(b"?")
        probe_file.unlink()
    except OSError as error:
        raise UserError(f"Cannot write to {directory}: {error.strerror or error}. Choose another --out.") from error
    if not is_s3 and (free_bytes := shutil.disk_usage(directory).free) < required_bytes:
        raise UserError(
            f"{directory} has {free_bytes / 1e6:.1f} MB free, but checkpoints may need {required_bytes / 1e6:.1f} MB. "
            "Choose another --out."
        )
