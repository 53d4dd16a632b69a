"""Measures `latency_us` on a worker, for the architectures that have no result on its device."""

from dataclasses import replace

import torch

from ectsearch.data.loader import JetLoader
from ectsearch.data.schema import LABEL
from ectsearch.device.graphs import use_device_exclusively
from ectsearch.evaluation.latency import PAPER_BATCH_SIZE, get_device_name, measure_batch_latency
from ectsearch.evaluation.scoring import Scorer
from ectsearch.models.tagger import Tagger
from ectsearch.search.executor import Cost, LatencyRequest, LatencyResult
from ectsearch.training.config import TrialConfig

# Trials that start together receive their requests before the driver has any of their results.
_cost_cache: dict[tuple[object, ...], Cost] = {}


def measure_costs(request: LatencyRequest, loader: JetLoader, device: torch.device) -> LatencyResult:
    """Measure the architectures of `request` on `device`, with validation jets from `loader`.

    The caller must hold `EAGER_LOCK`: this draws random weights, and changes torch's thread count while it runs.
    """
    if request.mode == "single":
        device = torch.device("cpu")
    device_name, costs = get_device_name(device), {}
    for architecture_key, trial_config in request.trial_configs.items():
        if architecture_key not in request.measured_keys.get(device_name, ()):
            cache_key = (loader.dataset.fingerprint, loader.task, request.mode, device_name, architecture_key)
            if cache_key not in _cost_cache:
                _cost_cache[cache_key] = _measure_cost(trial_config, request, loader, device)
            costs[architecture_key] = _cost_cache[cache_key]
    return LatencyResult(device_name, costs)


def _measure_cost(config: TrialConfig, request: LatencyRequest, loader: JetLoader, device: torch.device) -> Cost:
    jets = loader.read_sample("valid", PAPER_BATCH_SIZE, [*config.model.columns, LABEL])
    with torch.random.fork_rng(devices=[]):
        model = Tagger(replace(config.model, auxiliary_tasks=()))  # the main outputs do not use the heads
    model.features.fit(jets)
    if request.mode == "single":
        from ectsearch.export.latency import measure_single_jet_latency

        latency = measure_single_jet_latency(model, jets, request.max_latency_us)
    else:
        scorer = Scorer(model.to(device), config.train.precision, config.train.cuda_graphs)
        with use_device_exclusively(device):
            latency = measure_batch_latency(scorer, jets, request.max_latency_us)
    return {
        "latency_us": latency.microseconds,
        "latency_spread_us": latency.spread_microseconds,
        "parameters": model.parameter_count,
    }
