"""Count the items, weights and unknown categories of every jet that is written to a data set."""

from collections import Counter
from typing import Any

import numpy as np

from ectsearch.data.distributions import get_column_values, is_present
from ectsearch.data.jets import Jets
from ectsearch.data.schema import COLLECTION_INDEX, JET_WEIGHT, Schema


class ContentCounter:
    """Accumulates the counts that `inspect` reports for a data set with `schema`."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._item_counts: dict[str, Counter[str]] = {}
        self._weights: dict[str, dict[str, float]] = {}
        self._unknown_category_counts: Counter[str] = Counter()

    def add_jets(self, split: str, jets: Jets) -> None:
        """Count `jets`, which belong to `split`."""
        if COLLECTION_INDEX in jets.track:
            names = [collection.name for collection in self._schema.collections]
            item_counts = np.bincount(jets.track[COLLECTION_INDEX], minlength=len(names)).tolist()
            self._item_counts.setdefault(split, Counter()).update(dict(zip(names, item_counts, strict=True)))
        if (weights := jets.jet.get(JET_WEIGHT)) is not None:
            totals = self._weights.setdefault(split, {"sum": 0.0, "sum_of_squares": 0.0})
            totals["sum"] += float(weights.sum())
            totals["sum_of_squares"] += float(np.square(weights).sum())
        for column in self._schema.columns:
            if column.categories:
                is_category = is_present(column, get_column_values(jets, self._schema, column))
                self._unknown_category_counts[column.key] += int(np.count_nonzero(~is_category))

    def to_manifest(self) -> dict[str, Any]:
        """Return the non-empty counts as entries of `DataSet.origin`."""
        entries = {
            "item_counts": {split: dict(counts) for split, counts in self._item_counts.items()},
            "weights": self._weights,
            "unknown_category_counts": dict(+self._unknown_category_counts),
        }
        return {key: counts for key, counts in entries.items() if counts}
