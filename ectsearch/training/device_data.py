"""Training data in device memory: resident splits that the trials of a process share, or one shard at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from weakref import WeakValueDictionary

import numpy as np
import torch

from ectsearch.batching.store import JetStore
from ectsearch.data import schema
from ectsearch.data.dataset import Shard
from ectsearch.data.jets import Jets
from ectsearch.data.loader import JetLoader
from ectsearch.device.random_state import EAGER_LOCK
from ectsearch.device.streams import QueueLimit, synchronize_stream
from ectsearch.models.config import ModelConfig
from ectsearch.models.packed import select_constituents
from ectsearch.training.epochs import Labels, concatenate_labels, get_labels
from ectsearch.training.loss import add_loss_columns

# The maximum fraction of GPU memory for resident splits. The remainder is for the trials' activations.
RESIDENT_MEMORY_FRACTION = 0.4
_STANDARD_COLUMNS = (
    *schema.JET_COLUMNS,
    *schema.TRACK_COLUMNS,
    *schema.ERROR_COLUMNS,
    *schema.VERTEX_COLUMNS,
    *schema.TRUTH_VERTEX_COLUMNS,
    schema.TRUTH_TRACK_VERTEX,
    schema.COLLECTION_INDEX,
    schema.JET_WEIGHT,
    schema.LABEL,
)


def _list_stored_columns(loader: JetLoader) -> list[str]:
    """Return every column of `loader` that any trial may need. A model receives only its inputs."""
    dataset = loader.dataset
    custom_keys = [column.key for column in dataset.schema.columns if column.role in ("feature", "target")]
    return [name for name in (*_STANDARD_COLUMNS, *custom_keys) if name in dataset.columns]


def _get_selection_key(config: ModelConfig) -> tuple[object, ...]:
    """Return what determines the stored constituents. `JetStore.build_batch` can truncate a single collection."""
    if len(config.schema.collections) == 1:
        return ()
    return tuple(config.collections), config.max_tracks


def _read_labelled_jets(loader: JetLoader, config: ModelConfig, shards: Sequence[Shard]) -> Iterator[Jets]:
    """Yield the jets of each of `shards`, with the loss's columns and the constituents that `config` selects."""
    for jets in loader.read_jets(shards, _list_stored_columns(loader)):
        jets = select_constituents(jets, config) if _get_selection_key(config) else jets
        yield add_loss_columns(jets, loader, is_reweighted=not config.regression_target)


class ResidentSplit:
    """All jets of `loader`'s task in `split`, selected by `config` and stored on `device` in the data set's order.

    Attributes:
        store: The jets.
        shard_offsets: The index in `store` of each shard's first jet, by file name.
        labels: The labels of the jets in `store`.
    """

    def __init__(self, loader: JetLoader, config: ModelConfig, split: str, device: torch.device) -> None:
        shards, queue_limit, labels = loader.dataset.splits[split], QueueLimit(device), []
        track_count = sum(shard.track_count for shard in shards)
        self.shard_offsets: dict[str, int] = {}
        for shard, jets in zip(shards, _read_labelled_jets(loader, config, shards), strict=True):
            if not self.shard_offsets:
                self.store = JetStore(jets, loader.count_jets(split), track_count, device)
            self.shard_offsets[shard.file_name] = self.store.jet_count
            self.store.append(jets)
            # A view would keep the shard's table in host memory.
            labels.append({name: values.copy() for name, values in get_labels(jets, loader.task).items()})
            queue_limit.wait_for_earlier_work()
        self.labels = concatenate_labels(labels)
        synchronize_stream(device)  # other trials read the store on other streams

    def load_shards(self, shards: Sequence[Shard]) -> Iterator[int]:
        """Yield the index in `store` of the first jet of each of `shards`."""
        return (self.shard_offsets[shard.file_name] for shard in shards)

    def keep_jets(self, indices: np.ndarray) -> np.ndarray:
        """Return `indices` unchanged, because resident jets never move."""
        return indices


class StreamedSplit:
    """The training split of `loader`, selected by `config` and copied to `device` one shard at a time.

    In `store`, each shard follows the unused jets of the previous shards, of which there are fewer than `batch_size`.
    """

    def __init__(self, loader: JetLoader, config: ModelConfig, batch_size: int, device: torch.device) -> None:
        shards = loader.dataset.splits["train"]
        (example,) = _read_labelled_jets(loader, config, shards[:1])
        jet_capacity = max(map(loader.task.count_jets, shards)) + batch_size
        track_capacity = max(shard.track_count for shard in shards) + batch_size * loader.dataset.max_track_count
        self.loader, self.config = loader, config
        self.store = JetStore(example, jet_capacity, track_capacity, device)
        self.loaded_jets = self.kept_jets = example.slice(0, 0)

    @property
    def labels(self) -> Labels:
        """The labels of the jets in `store`."""
        return get_labels(self.loaded_jets, self.loader.task)

    def load_shards(self, shards: Sequence[Shard]) -> Iterator[int]:
        """Load each of `shards` into `store` in turn, and yield the index of its first jet."""
        self.kept_jets = self.kept_jets.slice(0, 0)
        for jets in _read_labelled_jets(self.loader, self.config, shards):
            self.loaded_jets = Jets.concatenate([self.kept_jets, jets])
            self.store.clear()
            self.store.append(self.loaded_jets)
            yield len(self.kept_jets)

    def keep_jets(self, indices: np.ndarray) -> np.ndarray:
        """Keep the jets at `indices` when the next shard is loaded, and return their new indices."""
        self.kept_jets = self.loaded_jets.take(indices)
        return np.arange(len(indices))


@dataclass(frozen=True)
class ResidentData:
    """The training and validation splits in device memory, where they occupy about `byte_count` bytes."""

    train: ResidentSplit
    valid: ResidentSplit
    byte_count: int


# The data that running trials use, and a reference to the most recent data that keeps it for the next trial.
_resident_data: WeakValueDictionary[tuple[object, ...], ResidentData] = WeakValueDictionary()
_most_recent_data: list[ResidentData] = []


def _get_memory_limit(device: torch.device) -> float:
    return RESIDENT_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else math.inf


def _estimate_byte_count(loader: JetLoader) -> int:
    columns = _list_stored_columns(loader)
    track_column_count = sum(map(schema.is_track_column, columns))
    # Each jet also has its track range, its target and its weights.
    bytes_per_jet = 32 + 4 * (len(columns) - track_column_count)
    shards = [*loader.dataset.splits["train"], *loader.dataset.splits["valid"]]
    return sum(
        4 * track_column_count * shard.track_count + bytes_per_jet * loader.task.count_jets(shard) for shard in shards
    )


def get_resident_data(loader: JetLoader, config: ModelConfig, device: torch.device) -> ResidentData | None:
    """Return the training and validation splits of `loader` on `device`, or None if they exceed its memory limit.

    The trials of a process share one copy if their `config` selects the same constituents. The limit applies to the
    sum of all copies.
    """
    key = loader.dataset.fingerprint, loader.task, _get_selection_key(config), device
    with EAGER_LOCK:
        data = _resident_data.get(key)
        _most_recent_data.clear()
        if data is None:
            byte_count = _estimate_byte_count(loader)
            if byte_count + sum(other.byte_count for other in _resident_data.values()) > _get_memory_limit(device):
                return None
            train, valid = (ResidentSplit(loader, config, split, device) for split in ("train", "valid"))
            data = _resident_data[key] = ResidentData(train, valid, byte_count)
        _most_recent_data.append(data)
        return data
