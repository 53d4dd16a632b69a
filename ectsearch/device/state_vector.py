"""Snapshots of many tensors, restored and compared with few kernel launches."""

import torch
from torch import Tensor

from ectsearch.device import compat

# Atomic additions in a custom layer round differently in each run, and an optimizer amplifies the difference for the
# few parameters whose gradient consists only of rounding error.
CHANGE_TOLERANCE = 0.1  # relative to the norm of a tensor's change
VALUE_TOLERANCE = 1e-4  # relative to the norm of a tensor
MAX_DIFFERING_FRACTION = 0.1  # of the tensors that changed

Snapshot = list[Tensor]


class StateVector:
    """A fixed list of `tensors` whose values are saved, restored and compared together."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = [tensor.detach() for tensor in tensors]

    def take_snapshot(self) -> Snapshot:
        """Return a copy of the current values."""
        return [tensor.clone() for tensor in self.tensors]

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        """Copy the values of `snapshot` into the tensors, in place."""
        compat.foreach_copy_(self.tensors, snapshot)

    def is_close(self, actual: Snapshot, expected: Snapshot, initial: Snapshot) -> bool:
        """Return whether the update from `initial` to `actual` matches that to `expected`, within the tolerances."""
        sizes = [tensor.numel() for tensor in self.tensors]
        flat_actual, flat_expected, flat_initial = (
            torch.cat([tensor.flatten().float() for tensor in snapshot]).nan_to_num(0, 0, 0)
            for snapshot in (actual, expected, initial)
        )
        error_norms, change_norms, value_norms = (
            torch.stack(compat.foreach_norm(vector.split(sizes)))
            for vector in (flat_actual - flat_expected, flat_expected - flat_initial, flat_expected)
        )
        differing_count = (error_norms > CHANGE_TOLERANCE * change_norms + VALUE_TOLERANCE * value_norms).sum()
        return bool(differing_count <= MAX_DIFFERING_FRACTION * (change_norms > 0).sum())
