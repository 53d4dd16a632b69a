"""Jets at fixed addresses in device memory, from which a CUDA graph can gather its batch."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ectsearch.batching.indices import build_device_indices
from ectsearch.data.jets import Jets
from ectsearch.data.schema import COLLECTION_INDEX
from ectsearch.device.streams import upload_rows
from ectsearch.models.indices import BatchShape
from ectsearch.models.packed import build_packed_batch
from ectsearch.models.packing import Batch


class _ColumnTable:
    """Columns of equal length. Those with the same dtype are rows of one tensor, so that one kernel gathers them."""

    def __init__(self, example: dict[str, np.ndarray], capacity: int, device: torch.device) -> None:
        names_by_dtype = defaultdict(list)
        for name, values in example.items():
            names_by_dtype[torch.tensor(values[:0]).dtype].append(name)
        self.name_groups = list(names_by_dtype.values())
        # Padding reads index 0, which must give finite features even if nothing was written to it.
        self.blocks = [
            torch.ones(len(names), max(capacity, 1), dtype=dtype, device=device)
            for dtype, names in names_by_dtype.items()
        ]

    def write_columns(self, columns: dict[str, np.ndarray], start: int) -> None:
        for names, block in zip(self.name_groups, self.blocks, strict=True):
            values = upload_rows([columns[name] for name in names], block.device)
            block[:, start : start + values.shape[1]].copy_(values)

    def get_column(self, name: str) -> Tensor:
        groups = zip(self.name_groups, self.blocks, strict=True)
        return next(block[names.index(name)] for names, block in groups if name in names)

    def gather_columns(self, indices: Tensor) -> dict[str, Tensor]:
        return {
            name: values
            for names, block in zip(self.name_groups, self.blocks, strict=True)
            for name, values in zip(names, block.index_select(1, indices).unbind(), strict=True)
        }


class JetStore:
    """Preallocated storage for jets on a device.

    Args:
        example: Jets that define the column names and dtypes. They are not stored.
        jet_capacity: The maximum number of jets.
        track_capacity: The maximum number of tracks, summed over all jets.
        device: The device of the storage.

    Attributes:
        host_track_counts: The track count of each stored jet [jet_capacity], in host memory.
    """

    def __init__(self, example: Jets, jet_capacity: int, track_capacity: int, device: torch.device) -> None:
        self.device, self.jet_capacity, self.track_capacity = device, jet_capacity, track_capacity
        self.host_track_counts = np.zeros(jet_capacity, np.int32)
        self.jet_count = self.track_count = 0
        track_ranges = dict.fromkeys(("track_offset", "track_count"), np.zeros(0, np.int64))
        self.jet_table = _ColumnTable(example.jet | track_ranges, jet_capacity, device)
        self.track_table = _ColumnTable(example.track, track_capacity, device)

    @staticmethod
    def from_jets(jets: Jets, device: torch.device) -> "JetStore":
        """Return a store on `device` that contains exactly `jets`."""
        store = JetStore(jets, len(jets), int(jets.offsets[-1]), device)
        store.append(jets)
        return store

    def clear(self) -> None:
        """Remove all jets. Stream order makes later writes wait for the queued steps that read the removed jets."""
        self.jet_count = self.track_count = 0

    def append(self, jets: Jets) -> None:
        """Copy `jets` to the device, after the jets that are already stored."""
        track_ranges = {"track_offset": self.track_count + jets.offsets[:-1], "track_count": jets.track_counts}
        self.jet_table.write_columns(jets.jet | track_ranges, self.jet_count)
        self.track_table.write_columns(jets.track, self.track_count)
        self.host_track_counts[self.jet_count : self.jet_count + len(jets)] = jets.track_counts
        self.jet_count, self.track_count = self.jet_count + len(jets), self.track_count + int(jets.offsets[-1])

    def build_batch(self, jet_indices: Tensor, shape: BatchShape, max_track_count: int) -> Batch:
        """Gather `jet_indices` [batch_size], truncated to `max_track_count` tracks per jet and padded to `shape`."""
        columns = self.jet_table.gather_columns(functional.pad(jet_indices, (0, shape.jet_count - len(jet_indices))))
        track_counts = columns["track_count"][: len(jet_indices)].clamp(max=max_track_count)

        def get_node_mask(jet_of_track: Tensor, track_rank: Tensor) -> Tensor:
            # The index of a padding track may be one past the end.
            track_indices = (columns["track_offset"][jet_of_track] + track_rank).clamp(max=self.track_capacity - 1)
            return self.track_table.get_column(COLLECTION_INDEX)[track_indices].eq(shape.node_collection or 0)

        indices = build_device_indices(track_counts, shape, None if shape.node_collection is None else get_node_mask)
        track_indices = columns["track_offset"][indices["jet_of_track"]] + indices["track_rank"]
        track_indices = track_indices * (indices["real_tracks"][:, 0] > 0)
        return build_packed_batch(shape, columns | self.track_table.gather_columns(track_indices) | indices)
