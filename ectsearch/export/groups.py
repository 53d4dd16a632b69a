"""The inputs and outputs of a graph, independent of how a convention arranges them in tensors."""

from dataclasses import dataclass

from ectsearch.data.schema import VERTEX_TASK, Column
from ectsearch.ingest.layout.formulas import Formula
from ectsearch.models.tagger import Tagger

# The task name of a model's main outputs. No target can have this name.
MAIN_TASK = ""


@dataclass(frozen=True)
class InputGroup:
    """The input variables of the jet, or of the items of one collection.

    Attributes:
        collection: The collection's name, or None for the jet.
        formulas: The formula of each standard column, on the standard variables of this group and of the jet.
        standard_variables: The names that `formulas` use for this group's variables, in tensor order.
        features: The custom features, which follow the standard variables in the tensor.
    """

    collection: str | None
    formulas: dict[str, Formula]
    standard_variables: list[str]
    features: list[Column]

    @property
    def keys(self) -> list[str]:
        """The standard variables and the column keys of the features, in tensor order."""
        return [*self.standard_variables, *(feature.key for feature in self.features)]


@dataclass(frozen=True)
class OutputGroup:
    """The outputs of one task.

    Attributes:
        task: The name of an auxiliary task, or `MAIN_TASK`.
        channels: The name of each output, as in the files that `predict` writes.
        collection: The collection that has one row per item, or None for one row per jet.
        is_regression: Whether the outputs are in a target's unit.
    """

    task: str
    channels: list[str]
    collection: str | None = None
    is_regression: bool = False


def list_auxiliary_outputs(model: Tagger) -> list[OutputGroup]:
    """Return the outputs of the heads of `model`, except those for a collection that is not an input."""
    schema = model.config.schema
    input_collections = [collection.name for collection in model.config.collections.values()]
    return [
        OutputGroup(
            task, head.output_names, head.collection, task != VERTEX_TASK and not schema.get_target(task).categories
        )
        for task, head in model.get_heads().items()
        if head.collection is None or head.collection in input_collections
    ]
