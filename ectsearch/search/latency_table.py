"""The driver's table of `latency_us`: one result per architecture and device, stored in the journal."""

import hashlib
import json
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import optuna
from optuna.storages import BaseStorage

from ectsearch.models.registry import get_model_spec
from ectsearch.runs.run import SearchConfig
from ectsearch.runs.trials import Trial
from ectsearch.search.executor import Cost, LatencyRequest, LatencyResult
from ectsearch.search.settings import build_trial_config
from ectsearch.storage.formats.run_v1_defaults import V1_SETTINGS

if TYPE_CHECKING:
    from ectsearch.training.config import TrialConfig

_COSTS_PREFIX = "costs "
_DEVICE_ATTRIBUTE = "latency device"


class LatencyTable:
    """The latencies of the architectures of `config`, read from every study in `storage` and written to `study`.

    All trials are compared on one reference device: the first that reports during the latest command. Measurements are
    attributes of the study, because Optuna does not allow a finished trial to change.
    """

    def __init__(self, config: SearchConfig, storage: BaseStorage, study: optuna.Study) -> None:
        self._config, self._study = config, study
        self._reference_device: str = study.user_attrs.get(_DEVICE_ATTRIBUTE, "")
        self._is_device_confirmed = False
        self._costs: dict[str, dict[str, Cost]] = {}  # by device name and architecture key
        self._trial_configs: dict[str, TrialConfig] = {}  # by architecture key
        self._keys: dict[int, str] = {}  # by trial id
        # Finalists reuse the measurements of the trials that they retrain.
        for stored_study in storage.get_all_studies():
            for name, attribute in stored_study.user_attrs.items():
                if name.startswith(_COSTS_PREFIX):
                    self._costs.setdefault(attribute["device_name"], {}).update(attribute["costs"])

    def build_request(self, trial: Trial, trials: Iterable[Trial]) -> LatencyRequest:
        """Return the request for `trial`. It includes the earlier `trials`, so that a new device measures them too."""
        keys = [self._get_key(other) for other in trials if other.cost or other is trial]
        trial_configs = {key: self._trial_configs[key] for key in keys}
        measured_keys = {device_name: set(costs) for device_name, costs in self._costs.items()}
        return LatencyRequest(self._config.latency, self._config.max_latency_us, trial_configs, measured_keys)

    def record_result(self, result: LatencyResult) -> None:
        """Store the costs in `result`. If several workers measure one architecture, the first result is kept."""
        device_costs = self._costs.setdefault(result.device_name, {})
        if new_costs := {key: cost for key, cost in result.costs.items() if key not in device_costs}:
            attribute = {"device_name": result.device_name, "costs": new_costs}
            self._study.set_user_attr(_COSTS_PREFIX + _hash_json(attribute), attribute)
            device_costs |= new_costs
        if not self._is_device_confirmed and result.device_name != self._reference_device:
            self._study.set_user_attr(_DEVICE_ATTRIBUTE, result.device_name)
            self._reference_device = result.device_name
        self._is_device_confirmed = True

    def update_cost(self, trial: Trial) -> bool:
        """Set the cost of `trial` from the table, and return whether it changed.

        On a cluster of mixed hardware, another device's measurement is used until the reference device has one.
        """
        key, previous = self._get_key(trial), (trial.cost, trial.latency_device)
        for device_name in (self._reference_device, *self._costs):
            if cost := self._costs.get(device_name, {}).get(key):
                trial.cost, trial.latency_device = cost, device_name
                break
        return (trial.cost, trial.latency_device) != previous

    def _get_key(self, trial: Trial) -> str:
        if trial.id not in self._keys:
            architecture = get_stored_architecture(self._config.model, self._config.settings | trial.params)
            key = self._keys[trial.id] = _hash_json(architecture)
            self._trial_configs[key] = build_trial_config(self._config, trial.params, trial.seed)
        return self._keys[trial.id]


def get_stored_architecture(model: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return the `settings` that define the architecture of `model`, whose hash is the architecture key.

    A setting that older journals lack is omitted if it has its default value, so that their keys stay valid.
    """
    spec = get_model_spec(model)
    stored_names = {*V1_SETTINGS, *spec.custom_settings}
    return {
        name: value
        for name, value in spec.get_architecture(settings).items()
        if name in stored_names or value != spec.default_settings[name]
    }


def _hash_json(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
