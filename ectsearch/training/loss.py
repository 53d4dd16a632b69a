"""The training loss. It uses generator truth only as a target."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from ectsearch.data.jets import Jets
from ectsearch.data.loader import JetLoader
from ectsearch.data.schema import JET_WEIGHT, LABEL
from ectsearch.data.weights import compute_spectrum_weights, get_mean_jet_weight
from ectsearch.models.heads import compute_weighted_mean
from ectsearch.models.packing import Batch
from ectsearch.models.tagger import Tagger
from ectsearch.training.config import CHARM_CLASS

# Names of per-jet columns.
TARGET = "target"  # the class index
WEIGHT = "weight"  # the weight in the loss
SPECTRUM_WEIGHT = "spectrum_weight"  # the factor of `WEIGHT` that equalizes the flavours' kinematic spectra
RELATIVE_WEIGHT = "relative_weight"  # the factor of `WEIGHT` that is `JET_WEIGHT` divided by its training mean


def get_flavour_weights(flavour_names: Sequence[str], charm_weight: float) -> np.ndarray:
    """Return the training weight of each of `flavour_names`: `charm_weight` for c, and 1 for the others."""
    return np.array([charm_weight if name == CHARM_CLASS else 1 for name in flavour_names], np.float32)


def add_loss_columns(jets: Jets, loader: JetLoader, is_reweighted: bool) -> Jets:
    """Return labelled `jets` of `loader` with `TARGET`, and with the factors of `WEIGHT` that are set per jet.

    Those are `SPECTRUM_WEIGHT` if `is_reweighted`, and `RELATIVE_WEIGHT` if `jets` have `JET_WEIGHT`.
    """
    task, spectra = loader.task, loader.dataset.spectra
    columns = {TARGET: task.get_targets(jets.jet[LABEL])}
    if is_reweighted:
        columns[SPECTRUM_WEIGHT] = compute_spectrum_weights(spectra, jets, task.flavours)
    if JET_WEIGHT in jets.jet:
        # The quotient is at most the jet count, whereas the raw weights can be outside the range of float32.
        relative_weights = jets.jet[JET_WEIGHT].astype(np.float64) / get_mean_jet_weight(spectra, task.flavours)
        columns[RELATIVE_WEIGHT] = relative_weights.astype(np.float32)
    return replace(jets, jet=jets.jet | columns)


def multiply_weights[Array: (np.ndarray, Tensor)](
    weights: Array, columns: Mapping[str, Array], is_reweighted: bool
) -> Array:
    """Return `weights` [jet_count] times the factors in `columns`. `SPECTRUM_WEIGHT` applies if `is_reweighted`."""
    if is_reweighted:
        weights = weights * columns[SPECTRUM_WEIGHT]
    return weights * columns[RELATIVE_WEIGHT] if RELATIVE_WEIGHT in columns else weights


class Loss(nn.Module):
    """The weighted loss of the main task of `model`, plus each auxiliary loss times its entry in `task_weights`."""

    def __init__(self, model: Tagger, task_weights: Mapping[str, float]) -> None:
        super().__init__()
        self.model, self.task_weights = model, task_weights

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the scalar loss of `batch`, and its logits [jet_count, class_count]."""
        logits, encoding = self.model.encode(batch)
        jet_weights = batch.columns[WEIGHT]
        if (scaler := self.model.target_scaler) is not None:
            loss = scaler.compute_loss(logits[:, 0], batch.columns[scaler.column.key], jet_weights)
        else:
            losses = functional.cross_entropy(logits, batch.columns[TARGET], reduction="none")
            loss = compute_weighted_mean(losses, jet_weights)
        for name, head in self.model.get_heads().items():
            loss = loss + self.task_weights[name] * head.compute_loss(encoding, batch, jet_weights)
        return loss, logits
