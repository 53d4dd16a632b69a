"""Scoring in bf16 matches scoring in fp32."""

import numpy as np
import pytest
import torch

from ectsearch.data.dataset import DataSet
from ectsearch.evaluation.scoring import Scorer
from ectsearch.training.bench import build_from_recipe, build_workloads


@pytest.mark.slow
@pytest.mark.parametrize("model", ["ect", "particlenet"])
def test_bf16_scores_match_fp32_for_model_sensitive_to_small_impact_parameters(model):
    torch.manual_seed(0)
    jets = DataSet.open(None).read_sample("train", 4096)
    settings = {"width": 32, "heads": 2, "depth": 2, "class_depth": 1, "dropout": 0.0}
    tagger, config = build_from_recipe(model, "paper", jets, torch.device("cpu"), lr=3e-3, precision="fp32", **settings)
    run_training_step, _ = build_workloads(tagger, config, jets)
    for indices in np.random.default_rng(0).integers(len(jets), size=(200, 64)):
        run_training_step(indices)
    bf16_scores, fp32_scores = (Scorer(tagger, precision)(jets.slice(0, 1000)) for precision in ("bf16", "fp32"))
    assert 0 < np.quantile(np.abs(bf16_scores - fp32_scores).max(1), 0.995) < 0.02
