"""Model scores, the discriminant, and the metrics computed from them without errors."""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score

from ectsearch.data.schema import JET_WEIGHT, LABEL
from ectsearch.data.tasks import Task
from ectsearch.evaluation.regression import RegressionSample
from ectsearch.evaluation.uncertainty import select_weights

# The background fractions of a b-tagging discriminant. Light jets have the remainder.
CHARM_FRACTION = 0.2
MINOR_BACKGROUND_FRACTION = 0.01
MIN_PROBABILITY = 1e-30


def get_background_fractions(classes: Sequence[str]) -> dict[str, float]:
    """Return the fractions f_i in ln[p_signal / Σ f_i p_i] by class name. The first of `classes` is the signal."""
    signal, *backgrounds = classes
    fractions = {name: CHARM_FRACTION if name == "c" else MINOR_BACKGROUND_FRACTION for name in backgrounds}
    light_fraction = 1 - sum(fraction for name, fraction in fractions.items() if name != "light")
    if signal == "b" and "light" in backgrounds and light_fraction > 0:
        return fractions | {"light": float(light_fraction)}
    return dict.fromkeys(backgrounds, 1 / len(backgrounds))


def format_discriminant(classes: Sequence[str]) -> str:
    """Return the formula of the discriminant for a model with these `classes`."""
    if len(classes) == 2:
        return f"ln(p_{classes[0]} / p_{classes[1]})"
    terms = [f"{fraction:g} p_{name}" for name, fraction in get_background_fractions(classes).items()]
    return f"ln(p_{classes[0]} / ({' + '.join(terms)}))"


def list_scoring_columns(task: Task, stored_columns: Container[str]) -> list[str]:
    """Return the per-jet columns that `Scores.from_columns` reads for `task`, on a data set with `stored_columns`."""
    weight_columns = [JET_WEIGHT] if JET_WEIGHT in stored_columns else []
    return [LABEL, *weight_columns, *([task.regression_target.key] if task.regression_target else [])]


@dataclass(frozen=True)
class Scores:
    """A model's outputs with the true labels.

    Attributes:
        task: Task that defines the classes.
        probabilities: `[jet_count, class_count]`. Class 0 is the signal. For a regression, the one column is the
            prediction, in the target's unit.
        flavours: `[jet_count]` indices into `task.flavour_names`.
        weights: Positive jet weights, `[jet_count]`, or None.
        regression_targets: A regression's raw targets, `[jet_count]`, or None.
    """

    task: Task
    probabilities: np.ndarray
    flavours: np.ndarray
    weights: np.ndarray | None = None
    regression_targets: np.ndarray | None = None

    @staticmethod
    def from_columns(task: Task, probabilities: np.ndarray, columns: Mapping[str, np.ndarray]) -> "Scores":
        """Combine `probabilities` with the `columns` of `list_scoring_columns` for `task`. Omit jets of weight 0."""
        weights = columns[JET_WEIGHT].astype(np.float64) if JET_WEIGHT in columns else None
        targets = columns[task.regression_target.key] if task.regression_target else None
        scores = Scores(task, probabilities, columns[LABEL], weights, targets)
        return scores if weights is None or weights.all() else scores.select_jets(weights != 0)

    def select_jets(self, is_selected: np.ndarray) -> "Scores":
        """Return the scores of the jets for which `is_selected` `[jet_count]` is true."""
        weights = select_weights(self.weights, is_selected)
        targets = None if self.regression_targets is None else self.regression_targets[is_selected]
        return Scores(self.task, self.probabilities[is_selected], self.flavours[is_selected], weights, targets)

    @property
    def is_measurable(self) -> bool:
        """Whether `compute_basic_metrics` is defined: there are signal and background jets, or two targets."""
        if self.task.regression_target:
            return len(self.get_regression_sample().targets) > 1
        return bool(self.is_signal.any() and not self.is_signal.all())

    def get_regression_sample(self) -> RegressionSample:
        """Return a regression's predictions for the jets that have a target."""
        column, targets = self.task.regression_target, self.regression_targets
        if column is None or targets is None:
            raise ValueError(f"The scores of the task {self.task.name} have no regression_targets.")
        return RegressionSample.from_arrays(column, self.probabilities[:, 0], targets, self.weights)

    @property
    def targets(self) -> np.ndarray:
        """True class indices, `[jet_count]`."""
        return self.task.get_targets(self.flavours)

    @property
    def is_signal(self) -> np.ndarray:
        """Whether each jet's true class is the signal, `[jet_count]`."""
        return self.targets == 0

    @property
    def log_probabilities(self) -> np.ndarray:
        """Natural logarithms of the probabilities, clipped to `MIN_PROBABILITY`, `[jet_count, class_count]`."""
        return np.log(self.probabilities.astype(np.float64).clip(min=MIN_PROBABILITY))

    @property
    def losses(self) -> np.ndarray:
        """Cross-entropy per jet, `[jet_count]`."""
        return -self.log_probabilities[np.arange(len(self.flavours)), self.targets]

    def compute_log_odds(self, background_weights: list[float]) -> np.ndarray:
        """Return ln(p_signal / p_background), `[jet_count]`, weighting the other classes by `background_weights`.

        Unlike p_signal, the log odds do not saturate in float32.
        """
        background_probabilities = self.probabilities[:, 1:].astype(np.float64) @ background_weights
        return self.log_probabilities[:, 0] - np.log(background_probabilities.clip(min=MIN_PROBABILITY))

    @property
    def signal_log_odds(self) -> np.ndarray:
        """Log odds of the signal versus all other classes, `[jet_count]`."""
        return self.compute_log_odds([1.0] * (len(self.task.classes) - 1))

    @property
    def discriminant(self) -> np.ndarray:
        """ln[p_signal / Σ f_i p_i] with the fractions of `get_background_fractions`, `[jet_count]`."""
        return self.compute_log_odds(list(get_background_fractions(self.task.classes).values()))

    def get_flavour_mask(self, flavour: str) -> np.ndarray:
        """Return whether each jet's true flavour is `flavour`, `[jet_count]`."""
        return self.flavours == self.task.flavour_names.index(flavour)

    def get_flavour_discriminant(self, flavour: str) -> np.ndarray:
        """Return the discriminant values of the jets whose true flavour is `flavour`."""
        return self.discriminant[self.get_flavour_mask(flavour)]

    def list_flavours(self) -> list[str]:
        """Return the names of the flavours that have jets, in the order of the schema."""
        return [self.task.flavour_names[code] for code in np.flatnonzero(np.bincount(self.flavours))]


def compute_basic_metrics(scores: Scores) -> dict[str, float]:
    """Return `loss`, `accuracy`, `auc` and `f1` of `scores`, or a regression's `loss`, `r2`, `bias` and `resolution`.

    `auc` and `f1` are signal versus rest.
    """
    if scores.task.regression_target:
        return {name: estimate.value for name, estimate in scores.get_regression_sample().measure_metrics().items()}
    targets, predictions, weights = scores.targets, scores.probabilities.argmax(1), scores.weights
    return {
        "loss": float(np.average(scores.losses, weights=weights)),
        "accuracy": float(accuracy_score(targets, predictions, sample_weight=weights)),
        "auc": float(roc_auc_score(targets == 0, scores.signal_log_odds, sample_weight=weights)),
        "f1": float(f1_score(targets == 0, predictions == 0, sample_weight=weights, zero_division=0)),
    }
