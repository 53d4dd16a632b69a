"""The discriminant cuts that are exported with a model."""

from dataclasses import dataclass

from ectsearch.evaluation.metrics import Scores
from ectsearch.evaluation.working_points import compute_cuts, compute_pass_rates


@dataclass(frozen=True)
class WorkingPoint:
    """A named cut on the discriminant. The field names are the keys of the exported JSON file.

    Attributes:
        name: For example `b77` or `medium`.
        cut: A jet is tagged if its discriminant is at least this value.
        efficiencies: The weighted fraction of tagged jets, by flavour.
    """

    name: str
    cut: float
    efficiencies: dict[str, float]


def compute_working_points(scores: Scores) -> list[WorkingPoint]:
    """Compute the report's cuts from `scores`, omitting mistag rates with too few background jets to measure."""
    cuts, task = compute_cuts(scores), scores.task
    cuts_by_name = {f"{task.classes[0]}{percent}": cut for percent, cut in cuts.at_efficiency.items()}
    # In a data set with light jets, the names of the mistag rates always refer to them.
    if cuts.background == "light" or "light" not in task.flavour_names:
        cuts_by_name |= {name: cut for name, cut in cuts.at_mistag_rate.items() if isinstance(cut, float)}
    return [WorkingPoint(name, float(cut), compute_pass_rates(scores, cut)) for name, cut in cuts_by_name.items()]
