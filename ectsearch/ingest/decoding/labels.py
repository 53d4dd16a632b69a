"""Convert a file's label codes or class conditions to indices into the schema's classes."""

from collections.abc import Mapping

import numpy as np

from ectsearch.data.schema import LABEL
from ectsearch.ingest.layout.resolution import get_class_key
from ectsearch.ingest.layout.spec import Label

MAX_LISTED_LABEL_CODES = 10


def get_class_indices(jet: Mapping[str, np.ndarray], label: Label | None) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Assign each jet to a class.

    Args:
        jet: The decoded jet quantities, each `[jet_count]`.
        label: The layout's label, or None if all jets have one class.

    Returns:
        The class indices, `[jet_count]` int8, and by drop reason, the masks of the jets that have no single class.
    """
    if label is None:
        return np.zeros(len(jet[LABEL]), np.int8), {}
    if label.column:
        return _map_label_codes(jet[LABEL], label)
    is_member = np.stack([jet[get_class_key(name)] for name in label.members_by_class])
    class_counts = np.count_nonzero(is_member, axis=0)
    failures = {"in no class": class_counts == 0, "in several classes": class_counts > 1}
    return is_member.argmax(axis=0).astype(np.int8), failures


def _map_label_codes(codes: np.ndarray, label: Label) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    class_indices = np.full(len(codes), -1, np.int8)
    for index, class_codes in enumerate(label.members_by_class.values()):
        class_indices[np.isin(codes, np.array(class_codes))] = index
    is_tau = np.isin(codes, label.tau)
    unknown_codes = np.unique(codes[(class_indices < 0) & ~is_tau])
    return class_indices, {
        "tau label": is_tau,
        **{f"label {code:g}": codes == code for code in unknown_codes[:MAX_LISTED_LABEL_CODES]},
        "another label": class_indices < 0,
    }
