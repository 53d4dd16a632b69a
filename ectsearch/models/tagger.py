"""A complete model, from raw jet and track columns to class logits."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn

from ectsearch.data.jets import Jets
from ectsearch.models.config import ModelConfig
from ectsearch.models.heads import TargetScaler, TaskHead, build_head
from ectsearch.models.inputs import InputFeatures
from ectsearch.models.layers.precision import disable_autocast
from ectsearch.models.network import Encoding
from ectsearch.models.packing import Batch
from ectsearch.models.registry import get_model_spec


class Tagger(nn.Module):
    """The input features, network, jet-level branch, classifier and auxiliary heads that `config` defines."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        spec = get_model_spec(config.model)
        spec.check_config(config)
        self.config = config
        self.features = InputFeatures(config)
        self.network = spec.get_network_class()(config, self.features.sizes)
        self.jet_embed = None
        if config.jet_inputs:
            self.jet_embed = nn.Sequential(
                nn.Linear(self.features.sizes.jets, config.width),
                nn.ReLU(),
                nn.Dropout(config.jet_dropout),
                nn.Linear(config.width, self.network.jet_width),
            )
        self.classifier = nn.Linear(self.network.jet_width, config.classes)
        self.target_scaler = None
        if config.regression_target:
            self.target_scaler = TargetScaler(config.schema.get_target(config.regression_target))
        widths = self.network.jet_width, self.network.track_width
        self.heads = nn.ModuleList(build_head(name, config.schema, *widths) for name in config.auxiliary_tasks)

    @property
    def parameter_count(self) -> int:
        """The number of scalar parameters, without the auxiliary heads, which the main outputs do not use."""
        return sum(parameter.numel() for name, parameter in self.named_parameters() if not name.startswith("heads."))

    @property
    def device(self) -> torch.device:
        """The device of the parameters."""
        return self.classifier.weight.device

    def get_heads(self) -> dict[str, TaskHead]:
        """Return the auxiliary heads by task name."""
        return dict(zip(self.config.auxiliary_tasks, cast(Iterable[TaskHead], self.heads), strict=True))

    def fit_targets(self, training_jets: Jets) -> None:
        """Fit the scale of every regression target to `training_jets`, which have `config.target_columns`."""
        if self.target_scaler is not None:
            self.target_scaler.fit(training_jets.jet[self.target_scaler.column.key])
        for head in self.get_heads().values():
            head.fit(training_jets)

    def encode(self, batch: Batch) -> tuple[Tensor, Encoding]:
        """Return the logits of `batch`, as `forward` does, and the embeddings that the heads read."""
        # The geometric features need full precision, even if the network uses mixed precision.
        with disable_autocast(self.classifier.weight):
            inputs = self.features(batch)
        encoding = self.network(inputs)
        jets = encoding.jets if self.jet_embed is None else encoding.jets + self.jet_embed(inputs.jets)
        with disable_autocast(jets):
            return self.classifier(jets.to(self.classifier.weight.dtype)), Encoding(jets, encoding.tracks)

    def forward(self, batch: Batch) -> Tensor:
        """Return the logits `[jet_count, class_count]` of `batch`, signal first. Rows of padding jets come last."""
        return self.encode(batch)[0]

    def convert_to_scores(self, logits: Tensor) -> Tensor:
        """Return `logits` `[jet_count, class_count]` as probabilities, or as a regression's values in their unit."""
        return logits.softmax(1) if self.target_scaler is None else self.target_scaler(logits)

    def predict_all(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the scores of `batch`, and each auxiliary head's `predict` by task name."""
        logits, encoding = self.encode(batch)
        predictions = {name: head.predict(encoding, batch.packing) for name, head in self.get_heads().items()}
        return self.convert_to_scores(logits), predictions
