"""Merge the cleaned collections of a chunk into one packed list of constituents per jet."""

from collections.abc import Mapping, Sequence

import numpy as np

from ectsearch.data.jets import Jets
from ectsearch.data.schema import COLLECTION_INDEX, FILL_VALUES, TRUTH_TRACK_VERTEX
from ectsearch.ingest.columns import get_group_starts

_INTEGER_DTYPES: dict[str, np.dtype] = {COLLECTION_INDEX: np.dtype(np.int8), TRUTH_TRACK_VERTEX: np.dtype(np.int16)}


def merge_collections(collections: Mapping[int, Jets], columns: Sequence[str]) -> Jets:
    """Concatenate the items of each jet, in the order of `collections`.

    Args:
        collections: By value of `COLLECTION_INDEX`, the same jets with the items and columns of one collection.
        columns: The track columns of the result. A collection that lacks one gets its fill value.
    """
    filled_collections = [_add_missing_columns(jets, index, columns) for index, jets in collections.items()]
    if len(filled_collections) == 1:
        return filled_collections[0]
    track_counts = np.sum([collection.track_counts for collection in filled_collections], axis=0)
    track = {name: np.empty(track_counts.sum(), values.dtype) for name, values in filled_collections[0].track.items()}
    starts = get_group_starts(track_counts)
    for collection in filled_collections:
        index_shifts = np.repeat(starts - collection.offsets[:-1], collection.track_counts)
        destinations = index_shifts + np.arange(collection.offsets[-1])
        for name, values in collection.track.items():
            track[name][destinations] = values
        starts = starts + collection.track_counts
    return Jets(track_counts, filled_collections[0].jet, track)


def _add_missing_columns(jets: Jets, collection_index: int, columns: Sequence[str]) -> Jets:
    track: dict[str, np.ndarray] = {}
    item_count = int(jets.track_counts.sum())
    for name in columns:
        fill_value = collection_index if name == COLLECTION_INDEX else FILL_VALUES.get(name, 0)
        if name in jets.track:
            track[name] = jets.track[name]
        elif isinstance(fill_value, str):
            track[name] = np.repeat(jets.jet[fill_value], jets.track_counts)
        else:
            track[name] = np.full(item_count, fill_value, _INTEGER_DTYPES.get(name, np.dtype(np.float32)))
    return Jets(jets.track_counts, jets.jet, track)
