"""Convert jets from the collections of one schema to those of another."""

from collections.abc import Sequence

import numpy as np

from ectsearch.data.jets import Jets, get_group_indices
from ectsearch.data.schema import COLLECTION_INDEX, Collection


def reindex_collections(jets: Jets, source: Sequence[Collection], target: Sequence[Collection]) -> Jets:
    """Return `jets`, which have the collections `source`, with the indices and order of `target`.

    Collections are matched by name. One that only `source` has is removed, and one that only `target` has is empty.
    """
    source_names, target_names = ([collection.name for collection in group] for group in (source, target))
    if source_names == target_names:
        return jets
    new_indices = np.array([target_names.index(name) if name in target_names else -1 for name in source_names], np.int8)
    indices = new_indices[jets.track.get(COLLECTION_INDEX, np.zeros(jets.offsets[-1], np.int8))]
    jets = Jets(jets.track_counts, jets.jet, jets.track | {COLLECTION_INDEX: indices}).filter_tracks(indices >= 0)
    order = np.lexsort([jets.track[COLLECTION_INDEX], get_group_indices(jets.track_counts)])
    names = [name for name in jets.track if name != COLLECTION_INDEX or len(target) > 1]
    return Jets(jets.track_counts, jets.jet, {name: jets.track[name][order] for name in names})
