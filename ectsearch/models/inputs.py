"""Computes normalised network inputs from raw columns inside the model, so that inference matches training."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ectsearch.data import schema
from ectsearch.data.jets import Jets
from ectsearch.data.schema import Collection
from ectsearch.models import features
from ectsearch.models.column_defaults import ConstantColumns, get_collection_mask, reset_unmapped_quantities
from ectsearch.models.config import ModelConfig
from ectsearch.models.custom_features import compute_custom_features
from ectsearch.models.features import Features
from ectsearch.models.geometry import Geometry, soft_log
from ectsearch.models.packed import HostBatch
from ectsearch.models.packing import Batch, Packing
from ectsearch.models.vertices import VertexFinder

# In standard deviations. An outlier track could otherwise overflow, which would corrupt the other jets in its row.
MAX_ABS_INPUT = 200.0
FIT_BATCH_SIZE = 4096


@dataclass(frozen=True)
class Inputs:
    """The input of a `Network`. `ectsearch.models.packing` defines the shape symbols.

    Attributes:
        tracks: [T, sizes.tracks] normalised features of the items of all collections. Each collection has separate
            channels, which are 0 for other items, so a linear layer embeds each collection with separate weights.
        jets: [B, sizes.jets] normalised jet features.
        pairs: [P, sizes.pairs] pair features of order 1, or None unless the setting `crossings` is true.
        geometry: The unnormalised track parameters, in GeV, mm and radians.
    """

    tracks: Tensor
    jets: Tensor
    pairs: Tensor | None
    geometry: Geometry

    @property
    def packing(self) -> Packing:
        """The structure of the batch."""
        return self.geometry.packing


@dataclass(frozen=True)
class InputSizes:
    """The feature counts of `Inputs`.

    Attributes:
        tracks: Features per track.
        jets: Features per jet.
        pairs: Features per track pair, or 0 unless the setting `crossings` is true.
    """

    tracks: int
    jets: int
    pairs: int


class Scaler(nn.Module):
    """Normalise the features called `names` as `(values - shift) * scale`.

    Attributes:
        shift: [len(names)] in the unit of each feature.
        scale: [len(names)] in the inverse unit of each feature.
    """

    shift: Tensor
    scale: Tensor

    def __init__(self, names: Iterable[str]) -> None:
        super().__init__()
        self.names = list(names)
        self.register_buffer("shift", torch.zeros(len(self.names)))
        self.register_buffer("scale", torch.ones(len(self.names)))

    def fit(self, values: Tensor, min_max_names: Iterable[str] = (), channels: slice = slice(None)) -> None:
        """Fit `channels` to `values` [N, len(names)]: min-max scaling to [0, 1] for `min_max_names`, else z-scores."""
        values = values[:, channels] if len(values) else values.new_zeros(1, values.shape[1])[:, channels]
        is_min_max = torch.tensor([name in min_max_names for name in self.names[channels]], dtype=torch.bool)
        divisor = torch.where(is_min_max, values.amax(0) - values.amin(0), values.double().std(0, correction=0))
        self.shift[channels] = torch.where(is_min_max, values.amin(0), values.double().mean(0))
        # A feature that is constant in training has untrained weights, so a scale of 0 disables it permanently.
        # A custom column can have any unit, so its threshold is relative.
        is_custom = torch.tensor([schema.KEY_SEPARATOR in name for name in self.names[channels]], dtype=torch.bool)
        min_divisor = 1e-6 * torch.where(is_custom, values.abs().amax(0), 1.0)
        self.scale[channels] = torch.where(divisor > min_divisor, 1 / divisor, 0.0)

    def forward(self, values: Tensor) -> Tensor:
        """Return `values` [N, len(names)], normalised and clamped to ±`MAX_ABS_INPUT`."""
        return ((values - self.shift) * self.scale).clamp(-MAX_ABS_INPUT, MAX_ABS_INPUT)


def stack_features(named_features: Features) -> Tensor:
    """Stack `named_features`, [N] each, into a contiguous tensor [N, len(named_features)]."""
    return torch.stack(list(named_features.values())).T.contiguous()


class InputFeatures(nn.Module):
    """Compute and normalise the features that `config` selects. Call `fit` or load a state before use.

    Attributes:
        sizes: The feature counts of the resulting `Inputs`.
        channels: The channels of `Inputs.tracks` that belong to each collection, by its index in the schema.
    """

    channel_masks: Tensor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.vertex_finder, self.constant_columns = VertexFinder(), ConstantColumns(config.columns)
        per_track, per_jet, per_pair = self.compute_features(self.build_geometry(_build_dummy_batch(config)))
        self.track_scaler, self.jet_scaler = Scaler(per_track), Scaler(per_jet)
        self.channels, start = {}, 0
        for index, collection in config.collections.items():
            channel_count = sum(name.startswith(self._get_prefix(collection)) for name in per_track)
            self.channels[index], start = slice(start, start + channel_count), start + channel_count
        # One more channel for each collection after the first gives it a separate bias.
        channel_masks = torch.zeros(len(config.schema.collections), len(per_track) + len(self.channels) - 1)
        for rank, (index, channels) in enumerate(self.channels.items()):
            channel_masks[index, channels] = 1
            if rank:
                channel_masks[index, len(per_track) + rank - 1] = 1
        self.register_buffer("channel_masks", channel_masks, persistent=False)
        self.sizes = InputSizes(channel_masks.shape[1], len(per_jet), len(per_pair))
        self.register_load_state_dict_pre_hook(InputFeatures._migrate_state)

    def _migrate_state(self, state: dict[str, Tensor], prefix: str, *_: object) -> None:
        """Add the constant columns, which format version 1 lacks. A scale of 0 in `state` implies a constant charge."""
        if (key := f"{prefix}constant_columns.values") not in state:
            state[key] = torch.full_like(self.constant_columns.values, math.inf)
            if "charge" in (names := self.track_scaler.names):
                shift, scale = (
                    state[f"{prefix}track_scaler.{name}"][names.index("charge")] for name in ("shift", "scale")
                )
                state[key][self.constant_columns.names.index("track_charge")] = math.inf if scale else shift

    def build_geometry(self, batch: Batch) -> Geometry:
        """Return the geometry of `batch` with only the model's input columns, and so without labels or targets."""
        columns = self.constant_columns({name: batch.columns[name] for name in self.config.columns})
        columns = reset_unmapped_quantities(columns, batch.packing, self.config)
        has_ties = any(
            not {"eta", "phi"} <= set(collection.quantities) for collection in self.config.collections.values()
        )
        return Geometry(Batch(columns, batch.packing), self.config.track_errors, has_ties)

    def compute_features(self, geometry: Geometry) -> tuple[Features, Features, Features]:
        """Return the unnormalised track [T], jet [B] and pair [P] features of `geometry`."""
        per_pair = self._compute_pair_features(geometry) if self.config.crossings else {}
        return self._compute_track_features(geometry), self._compute_jet_features(geometry), per_pair

    def _get_prefix(self, collection: Collection) -> str:
        return f"{collection.name}/" if len(self.config.collections) > 1 else ""

    def _compute_custom_features(self, geometry: Geometry, owner: str) -> Features:
        return {
            name: values
            for column in self.config.custom_features
            if column.owner == owner
            for name, values in compute_custom_features(column, geometry.columns[column.key]).items()
        }

    def _compute_track_features(self, geometry: Geometry) -> Features:
        is_rich = self.config.features == "rich"
        shared = (features.compute_rich_track_features if is_rich else features.compute_paper_track_features)(geometry)
        unusable_quantities = set() if "phi" in self.config.schema.jet_quantities else {"phi"}
        per_track: Features = {}
        for collection in self.config.collections.values():
            quantities = set(collection.quantities) - unusable_quantities
            selected = {name: shared[name] for name in shared if features.TRACK_FEATURE_QUANTITIES[name] <= quantities}
            selected |= self._compute_custom_features(geometry, collection.name)
            # A collection without features still has its bias channel and its item count.
            selected = selected or {"constant": torch.ones_like(geometry.pt)}
            per_track |= {self._get_prefix(collection) + name: values for name, values in selected.items()}
        return per_track

    def _compute_jet_features(self, geometry: Geometry) -> Features:
        is_rich = self.config.features == "rich"
        per_jet = (features.compute_rich_jet_features if is_rich else features.compute_paper_jet_features)(geometry)
        for name, values in self._compute_vertex_features(geometry).items():
            per_jet[name] = soft_log(values) if is_rich else values
        for index, collection in list(self.config.collections.items())[1:]:
            collection_mask = get_collection_mask(geometry.columns, [index])[:, None]
            per_jet[f"{collection.name}/count"] = geometry.packing.jet_sum(collection_mask)[:, 0]
        return per_jet | self._compute_custom_features(geometry, "jets")

    def _compute_pair_features(self, geometry: Geometry) -> Features:
        """Return the pair features [P]. A feature is 0 if either item's collection lacks a required quantity."""
        per_pair, pair_masks = {}, {}
        for name, values in features.compute_crossing_features(geometry).items():
            indices = tuple(
                index
                for index, collection in self.config.collections.items()
                if features.PAIR_FEATURE_QUANTITIES[name] <= set(collection.quantities)
            )
            if len(indices) == len(self.config.collections):
                per_pair[name] = values
            elif indices:
                if indices not in pair_masks:
                    pair_masks[indices] = geometry.multiply_pairwise(get_collection_mask(geometry.columns, indices))
                per_pair[name] = values * pair_masks[indices]
        return per_pair

    def _compute_vertex_features(self, geometry: Geometry) -> Features:
        if self.config.vertices == "none":
            return {}
        if self.config.vertices == "finder":
            return dict(zip(schema.VERTEX_COLUMNS, self.vertex_finder(geometry).unbind(1), strict=True))
        prefix = "truth_" if self.config.uses_truth else ""
        return {name: geometry.columns[prefix + name].to(geometry.pt.dtype) for name in schema.VERTEX_COLUMNS}

    def fit(self, training_jets: Jets) -> None:
        """Fit the constant columns and the scalers to `training_jets`."""
        self.constant_columns.fit(training_jets)
        track_chunks, jet_chunks, index_chunks = [], [], []
        for jets in training_jets.iter_batches(FIT_BATCH_SIZE):
            geometry = self.build_geometry(HostBatch.from_jets(jets, self.config).to("cpu"))
            per_track, per_jet, _ = self.compute_features(geometry)
            track_chunks.append(stack_features(per_track))
            jet_chunks.append(stack_features(per_jet))
            index_chunks.append(geometry.columns.get(schema.COLLECTION_INDEX, torch.zeros_like(geometry.pt)))
        track_values, collection_indices = torch.cat(track_chunks), torch.cat(index_chunks)
        for index, channels in self.channels.items():
            self.track_scaler.fit(track_values[collection_indices == index], channels=channels)
        self.jet_scaler.fit(torch.cat(jet_chunks), min_max_names=schema.VERTEX_COLUMNS)

    def forward(self, batch: Batch) -> Inputs:
        """Return the normalised network inputs for `batch`."""
        geometry = self.build_geometry(batch)
        per_track, per_jet, per_pair = self.compute_features(geometry)
        tracks = self.track_scaler(stack_features(per_track))
        if len(self.channels) > 1:
            masks = self.channel_masks.index_select(0, geometry.columns[schema.COLLECTION_INDEX].long())
            tracks = torch.cat([tracks * masks[:, : len(per_track)], masks[:, len(per_track) :]], dim=1)
        return Inputs(
            tracks,
            self.jet_scaler(stack_features(per_jet)),
            stack_features(per_pair) if per_pair else None,
            geometry,
        )


def _build_dummy_batch(config: ModelConfig) -> Batch:
    """Return one jet with one track. Computing its features gives the feature names."""
    jet_columns = {name: np.ones(1, np.float32) for name in config.columns}
    track_columns = {name: jet_columns.pop(name) for name in config.columns if schema.is_track_column(name)}
    if schema.COLLECTION_INDEX in track_columns:
        track_columns[schema.COLLECTION_INDEX] = np.full(1, next(iter(config.collections)), np.int8)
    return HostBatch.from_jets(Jets(np.ones(1, np.int64), jet_columns, track_columns), config).to("cpu")
