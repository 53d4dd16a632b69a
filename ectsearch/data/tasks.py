"""The main tasks that a tagger can be trained for: classifications of a schema's classes, and regressions."""

from dataclasses import dataclass
from itertools import permutations

import numpy as np

from ectsearch.data.dataset import DataSet, Shard
from ectsearch.data.jets import Jets
from ectsearch.data.schema import FLAVOURS, LABEL, PAPER_SCHEMA, SPLITS, Column, Schema
from ectsearch.errors import UserError

DEFAULT_TASK = "flavour"


@dataclass(frozen=True)
class Task:
    """A mapping from a data set's labels, called flavours, to a model's outputs.

    Attributes:
        name: The value of `--task`.
        classes: The names of the outputs. The first is the signal. A regression has one, named after its target.
        class_of_flavour: The class index of each of `flavour_names`, or None for a flavour that is excluded.
        flavour_names: The classes of the data set's schema.
        regression_target: The per-jet column that a regression predicts, or None for a classification.
    """

    name: str
    classes: tuple[str, ...]
    class_of_flavour: tuple[int | None, ...]
    flavour_names: tuple[str, ...] = FLAVOURS
    regression_target: Column | None = None

    @property
    def flavours(self) -> list[int]:
        """The indices in `flavour_names` of the flavours that the task includes."""
        return [code for code, target in enumerate(self.class_of_flavour) if target is not None]

    @property
    def output_names(self) -> list[str]:
        """The names of the scores: `p_CLASS`, or the name of a regression's target."""
        return list(self.classes) if self.regression_target else [f"p_{name}" for name in self.classes]

    def get_targets(self, flavours: np.ndarray) -> np.ndarray:
        """Return the class index of each label in `flavours`, `[jet_count]`. An excluded flavour maps to 0."""
        return np.array([target or 0 for target in self.class_of_flavour], np.int64)[flavours]

    def select_jets(self, jets: Jets) -> Jets:
        """Return those of `jets` whose flavour the task includes."""
        if len(self.flavours) == len(self.flavour_names):
            return jets
        return jets.take(np.flatnonzero(np.isin(jets.jet[LABEL], self.flavours)))

    def count_jets(self, shard: Shard) -> int:
        """Return the number of jets in `shard` whose flavour the task includes."""
        return sum(shard.flavour_counts[code] for code in self.flavours)

    def check_dataset(self, dataset: DataSet, splits: tuple[str, ...] = SPLITS) -> None:
        """Raise `UserError` unless `dataset` has the task's flavours, with jets of every class in each of `splits`."""
        if dataset.schema.classes != self.flavour_names:
            raise UserError(
                f"The task {self.name} is defined on the classes {', '.join(self.flavour_names)}, and {dataset.path} "
                f"has {', '.join(dataset.schema.classes)}. Prepare it with the same label.classes."
            )
        for split in splits:
            flavour_counts = dataset.get_flavour_counts(split)
            for target in range(len(self.classes)):
                flavours = [self.flavour_names[code] for code in self.flavours if self.class_of_flavour[code] == target]
                if not any(flavour_counts[name] for name in flavours):
                    raise UserError(
                        f"The task {self.name} needs {' or '.join(flavours)} jets, and the {split} split of "
                        f"{dataset.path} has none. Choose another --task, or prepare data that has them."
                    )


def list_tasks(schema: Schema) -> dict[str, Task]:
    """Return the tasks of `schema` by name: all classes, `A-vs-B`, `A-vs-all`, and each per-jet regression target."""
    names = schema.classes
    tasks = [Task(DEFAULT_TASK, names, tuple(range(len(names))), names)] if len(names) > 1 else []
    for signal, background in permutations(names, 2):
        class_indices = tuple({signal: 0, background: 1}.get(name) for name in names)
        tasks.append(Task(f"{signal}-vs-{background}", (signal, background), class_indices, names))
    for signal in names if len(names) > 1 else ():
        classes = signal, "rest" if signal == "other" else "other"
        tasks.append(Task(f"{signal}-vs-all", classes, tuple(int(name != signal) for name in names), names))
    for column in schema.get_columns("target", "jets"):
        if not column.categories:
            tasks.append(Task(column.name, (column.name,), (0,) * len(names), names, column))
    return {task.name: task for task in tasks}


TASKS = list_tasks(PAPER_SCHEMA)


def get_task(name: str, schema: Schema = PAPER_SCHEMA) -> Task:
    """Return the task of `schema` called `name`, or raise `UserError`."""
    if name in (tasks := list_tasks(schema)):
        return tasks[name]
    choices = [task.name for task in tasks.values() if task.regression_target]
    if len(schema.classes) > 1:
        choices = [DEFAULT_TASK, f"A-vs-B or A-vs-all with classes among {', '.join(schema.classes)}", *choices]
    raise UserError(f"Unknown task {name!r} for this data set. Use --task with: {'; '.join(choices)}.")
