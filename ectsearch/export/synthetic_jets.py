"""Jets with the extreme item counts that a sample of a data set may lack."""

import numpy as np

from ectsearch.data.jets import Jets, get_group_indices
from ectsearch.data.schema import COLLECTION_INDEX, FILL_VALUES
from ectsearch.export.conventions.base import get_collection_mask
from ectsearch.export.graph import build_example_jet
from ectsearch.models.config import ModelConfig

SYNTHETIC_ITEM_COUNTS = (0, 1, 17, 40, 60)
# The item count of the other collections in a jet in which one collection is empty.
OTHER_ITEM_COUNT = 3


def synthesize_jets(config: ModelConfig, sample: Jets, rng: np.random.Generator) -> Jets:
    """Return jets of `sample` whose items are drawn from all of `sample` and moved close to the jet axis.

    The first jets have `SYNTHETIC_ITEM_COUNTS` items in every input collection of `config`. One jet exceeds
    `max_tracks`, and each of several collections is empty in one further jet.
    """
    item_counts = list(SYNTHETIC_ITEM_COUNTS)
    if config.max_tracks >= max(item_counts):
        item_counts.append(config.max_tracks + 1)
    collection_count = len(config.collections)
    counts = np.tile(item_counts, (collection_count, 1))
    if collection_count > 1:
        counts = np.hstack([counts, OTHER_ITEM_COUNT * (1 - np.eye(collection_count, dtype=int))])
    jet_columns = sample.take(np.arange(counts.shape[1]) % len(sample)).jet
    chunks = [
        _draw_items(config, index, sample, collection_counts, jet_columns, rng)
        for index, collection_counts in zip(config.collections, counts, strict=True)
    ]
    columns = {name: np.concatenate([chunk[name] for chunk in chunks]) for name in sample.track}
    jet_indices = np.concatenate([get_group_indices(collection_counts) for collection_counts in counts])
    order = np.lexsort((-columns["track_pt"], columns.get(COLLECTION_INDEX, jet_indices), jet_indices))
    return Jets(counts.sum(0), jet_columns, {name: values[order] for name, values in columns.items()})


def _draw_items(
    config: ModelConfig,
    collection_index: int,
    sample: Jets,
    item_counts: np.ndarray,
    jet_columns: dict[str, np.ndarray],
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Return the columns of `item_counts` items of one collection for each jet of `jet_columns`."""
    source = sample if get_collection_mask(sample, collection_index).any() else build_example_jet(config)
    indices = rng.choice(np.flatnonzero(get_collection_mask(source, collection_index)), item_counts.sum())
    columns = {name: values[indices] for name, values in source.track.items()}
    # Avoid pT ties between two draws of the same item.
    columns["track_pt"] *= rng.uniform(1, 1.1, len(indices))
    for angle in ("eta", "phi"):
        jet_axis = np.repeat(jet_columns[f"jet_{angle}"], item_counts)
        columns[f"track_{angle}"][:] = jet_axis + rng.normal(0, 0.1, len(indices))
    quantities = config.collections[collection_index].quantities
    for name, values in columns.items():
        if name in FILL_VALUES and name.removeprefix("track_") not in quantities:
            fill_value = FILL_VALUES[name]
            values[:] = np.repeat(jet_columns[fill_value], item_counts) if isinstance(fill_value, str) else fill_value
    return columns
