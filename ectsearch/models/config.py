"""The settings that define a model: its network, its size and its inputs."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from ectsearch.data import schema as standard
from ectsearch.data.schema import PAPER_SCHEMA, Collection, Column, Schema
from ectsearch.errors import UserError


@dataclass(frozen=True)
class ModelConfig:
    """The settings that all model families share. The defaults are the paper's ECT.

    Every field with `help` metadata is a setting. A custom model adds settings in a subclass; see
    `ectsearch.models.registry.ModelSpec`.

    Attributes:
        model: The name of a built-in family, or the import path `module:Class` of a custom network.
        classes: The number of outputs, which the task determines.
        schema: The schema of the training data.
        regression_target: The per-jet target that the model predicts instead of classes, or "".
        auxiliary_tasks: The tasks that have a head: target names, and `vertex`.
    """

    model: str = "ect"
    classes: int = 3
    k: int = field(default=16, metadata={"help": "EdgeConv neighbours per track, excluding the track itself."})
    depth: int = field(default=4, metadata={"help": "Self-attention blocks; EdgeConv blocks in ParticleNet."})
    heads: int = field(default=8, metadata={"help": "Attention heads. Must divide `width`."})
    width: int = field(
        default=128, metadata={"help": "The embedding dimension. EdgeConv has 0.5, 1 and 2 times as many channels."}
    )
    class_depth: int = field(default=2, metadata={"help": "Class-attention blocks."})
    dropout: float = field(
        default=0.0, metadata={"help": "Dropout probability in the attention blocks, or in ParticleNet's head."}
    )
    jet_dropout: float = field(default=0.15, metadata={"help": "Dropout probability in the jet-level branch."})
    attention_bias: Literal["none", "distance"] = field(
        default="none", metadata={"help": "`distance` subtracts a learned multiple of ΔR from each head's logits."}
    )
    max_tracks: int = field(
        default=40,
        metadata={
            "help": "Maximum items per jet and collection. Training, `predict` and ONNX keep those of highest pT."
        },
    )
    features: Literal["paper", "rich"] = field(default="paper", metadata={"help": "The set of input features."})
    crossings: bool = field(
        default=False, metadata={"help": "Add track-pair features to each edge, or to ParT's attention bias."}
    )
    jet_inputs: bool = field(
        default=True,
        metadata={"help": "Use jet-level inputs. If false, the model reads only tracks, like the paper's ParticleNet."},
    )
    vertices: Literal["finder", "file", "truth", "none"] = field(
        default="finder",
        metadata={
            "help": "The source of the three vertex inputs. `file` uses the data set's reconstructed vertices, and is "
            "the default if it has them. `truth` is set only by `--truth-vertices`."
        },
    )
    track_errors: bool = field(
        default=True, metadata={"help": "Use the errors of d0 and z0. Defaults to false if the data set has none."}
    )
    exclude_inputs: str = field(
        default="",
        metadata={"help": "Comma-separated custom features (`NAME` or `COLLECTION.NAME`) and collections to ignore."},
    )
    edge_collections: Literal["all", "first"] = field(
        default="all",
        metadata={"help": "The collections whose items have EdgeConv neighbours. All items take part in attention."},
    )
    schema: Schema = field(default=PAPER_SCHEMA, kw_only=True, repr=False)
    regression_target: str = field(default="", kw_only=True)
    auxiliary_tasks: tuple[str, ...] = field(default=(), kw_only=True)

    def __post_init__(self) -> None:
        """Check the range of each setting. `ModelSpec.validate` checks combinations of settings."""
        for name in ("k", "depth", "heads", "class_depth", "max_tracks"):
            if getattr(self, name) < 1:
                raise UserError(f"{name} must be at least 1, not {getattr(self, name)}.")
        if self.width < 2:
            raise UserError(f"width must be at least 2, not {self.width}.")
        for name in ("dropout", "jet_dropout"):
            if not 0 <= getattr(self, name) < 1:
                raise UserError(f"{name} must be at least 0 and below 1, not {getattr(self, name)}.")
        if self.exclude_inputs:
            self._check_excluded_names()

    def _check_excluded_names(self) -> None:
        valid_names = [collection.name for collection in self.schema.collections]
        valid_names += [name for column in self.schema.get_columns("feature") for name in _get_aliases(column)]
        if unknown_names := sorted(self._excluded_names - set(valid_names)):
            raise UserError(
                f"exclude_inputs has the unknown names {', '.join(unknown_names)}. "
                f"Use any of {', '.join(dict.fromkeys(valid_names))}."
            )
        if not self.collections:
            raise UserError(f"exclude_inputs={self.exclude_inputs} removes every collection. Keep at least one.")

    @cached_property
    def _excluded_names(self) -> set[str]:
        return {name.strip() for name in self.exclude_inputs.split(",")} - {""}

    @cached_property
    def collections(self) -> dict[int, Collection]:
        """The input collections by their index in `schema`, without error quantities unless `track_errors`."""
        return {
            index: replace(
                collection,
                quantities=tuple(name for name in collection.quantities if self.track_errors or "error" not in name),
            )
            for index, collection in enumerate(self.schema.collections)
            if collection.name not in self._excluded_names
        }

    @cached_property
    def custom_features(self) -> tuple[Column, ...]:
        """The layout's features that are inputs."""
        return tuple(
            column
            for column in self.schema.get_columns("feature")
            if self._excluded_names.isdisjoint([column.owner, *_get_aliases(column)])
            and (self.jet_inputs or not column.is_per_jet)
        )

    @property
    def node_collection(self) -> int | None:
        """The index of the only collection whose items are nodes of the EdgeConv graph, or None if all items are."""
        return min(self.collections) if self.edge_collections == "first" and len(self.collections) > 1 else None

    @property
    def max_constituent_count(self) -> int:
        """The maximum number of items per jet, over all input collections."""
        return self.max_tracks * len(self.collections)

    @property
    def uses_truth(self) -> bool:
        """Whether generator-level vertices are an input."""
        return self.vertices == "truth"

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The data set columns that the model receives. It has no access to any other."""
        vertices = {"file": standard.VERTEX_COLUMNS, "truth": standard.TRUTH_VERTEX_COLUMNS}.get(self.vertices, ())
        return (
            *standard.JET_COLUMNS,
            *standard.TRACK_COLUMNS,
            *(standard.ERROR_COLUMNS if self.track_errors else ()),
            *vertices,
            *([standard.COLLECTION_INDEX] if len(self.schema.collections) > 1 else []),
            *(column.key for column in self.custom_features),
        )

    @property
    def target_columns(self) -> tuple[str, ...]:
        """The data set columns, other than the label, that the model's losses read."""
        return tuple(
            standard.TRUTH_TRACK_VERTEX if name == standard.VERTEX_TASK else self.schema.get_target(name).key
            for name in (self.regression_target, *self.auxiliary_tasks)
            if name
        )


def _get_aliases(column: Column) -> tuple[str, str]:
    return column.name, column.qualified_name
