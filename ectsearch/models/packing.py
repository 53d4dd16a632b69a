"""The interface through which layers access the structure of a batch.

It has one implementation for packed batches and one for the single jet of an ONNX graph, so each layer is written once.

Shape symbols, used throughout `ectsearch.models`:

    B: jets
    T: tracks
    P: unordered pairs of tracks within a jet, including each track paired with itself
    E: directed edges of the k-nearest-neighbour graph
    R, L: rows, and slots per row. A row contains several complete jets, so that an operation on all track pairs of
        each jet is one dense batched operation with few empty slots.
    C: channels
    D: channels per attention head
    N: any of B, T, P and E

A batch may end in padding jets, tracks, pairs and edges, so that its shape repeats. Padding interacts only with other
padding and has weight 0 in the loss. Only statistics over the whole batch must exclude it, as `BatchNorm` does.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

# Selects the entries of a tensor [N, C] that are not padding: None for all entries, an int for that many leading
# entries, or a mask [N, 1] that is 1 for real entries and 0 for padding.
Real = int | Tensor | None


class Edges(ABC):
    """Directed edges to each track (the target) from its k nearest other tracks (the sources).

    In a jet with at most k other tracks, all of them are sources.

    Attributes:
        real: The edges that are not padding.
    """

    real: Real = None

    @abstractmethod
    def join(self, halves: Tensor) -> Tensor:
        """Return [E, C]: `halves[target, :C] + halves[source, C:]` for each edge, from `halves` [T, 2 * C]."""

    @abstractmethod
    def of_pairs(self, per_pair: Tensor) -> Tensor:
        """Return [E, C]: the entry of `per_pair` [P, C] for the two tracks of each edge."""

    @abstractmethod
    def mean(self, per_edge: Tensor) -> Tensor:
        """Return [T, C]: the mean of `per_edge` [E, C] over each target's edges, or 0 if it has none."""


class Packing(ABC):
    """Conversions between per-jet, per-track, per-pair and row layouts of a batch.

    Attributes:
        counts: [B] tracks per jet, as floats.
        real_jets: The jets that are not padding.
        real_tracks: The tracks that are not padding.
        real_pairs: The pairs that are not padding.
    """

    counts: Tensor
    real_jets: Real = None
    real_tracks: Real = None
    real_pairs: Real = None

    @abstractmethod
    def to_tracks(self, per_jet: Tensor) -> Tensor:
        """Broadcast `per_jet` [B, ...] to each jet's tracks, [T, ...]."""

    @abstractmethod
    def jet_sum(self, per_track: Tensor) -> Tensor:
        """Return [B, C]: the sum of `per_track` [T, C] over each jet's tracks."""

    @abstractmethod
    def jet_max(self, per_track: Tensor, floor: Tensor) -> Tensor:
        """Return [B, C]: the maximum of `floor` [B, C] and of `per_track` [T, C] in each jet, without a gradient."""

    def jet_mean(self, per_track: Tensor) -> Tensor:
        """Return [B, C]: the mean of `per_track` [T, C] over each jet's tracks, or 0 if it has none."""
        return self.jet_sum(per_track) / self.counts.clamp(min=1)[:, None]

    @abstractmethod
    def pair_ends(self, per_track: Tensor) -> tuple[Tensor, Tensor]:
        """Return the entries of `per_track` [T, ...] for the two tracks of each pair, [P, ...] each.

        The order of the two tracks is unspecified, so a pair feature must be symmetric in them.
        """

    @abstractmethod
    def to_rows(self, per_track: Tensor) -> Tensor:
        """Convert `per_track` [T, C] to the row layout [R, L, C]."""

    @abstractmethod
    def from_rows(self, rows: Tensor) -> Tensor:
        """Convert `rows` [R, L, C] to the per-track layout [T, C]."""

    def to_heads(self, per_track: Tensor, parts: int, heads: int) -> Tensor:
        """Convert `per_track` [T, parts * heads * D] to the multi-head row layout [parts, R, heads, L, D].

        Args:
            per_track: Concatenated projections of each track.
            parts: The number of projections, such as 3 for queries, keys and values.
            heads: The number of attention heads.
        """
        return self.to_rows(per_track).unflatten(2, (parts, heads, -1)).permute(2, 0, 3, 1, 4)

    def from_heads(self, rows: Tensor) -> Tensor:
        """Convert `rows` [R, heads, L, D] to the per-track layout [T, heads * D]."""
        return self.from_rows(rows.transpose(1, 2).flatten(2))

    @abstractmethod
    def square(self, per_pair: Tensor) -> Tensor:
        """Scatter `per_pair` [P, C] into symmetric matrices [R, C, L, L] that are 0 between different jets."""

    @abstractmethod
    def attention_mask(self, bias: Tensor | None) -> Tensor | None:
        """Return the additive mask that restricts attention to the tracks of the same jet.

        Args:
            bias: [P, heads] added to the attention logits within each jet.

        Returns:
            [R, heads, L, L], or [R, 1, L, L] without `bias`. None for a single jet without `bias`.
        """

    @abstractmethod
    def edges(self, distances: Callable[[], Tensor]) -> Edges:
        """Build the k-nearest-neighbour graph of each jet.

        Args:
            distances: Returns [R, L, L] distances from each target (dimension 1) to each candidate source. It need
                not be called if no jet has more than k + 1 tracks.
        """


@dataclass(frozen=True)
class Batch:
    """The raw input of a model.

    Attributes:
        columns: Columns of `ectsearch.data.schema` by name, [B] or [T] each, in GeV, mm and radians.
        packing: The structure of the batch.
    """

    columns: dict[str, Tensor]
    packing: Packing
