"""The comparison of an exported graph with its PyTorch model."""

import pytest
import torch

from ectsearch.data.schema import FLAVOURS
from ectsearch.errors import UserError
from ectsearch.evaluation.scoring import Scorer
from ectsearch.export.check import check_graph
from ectsearch.export.conventions.cms import Cms
from ectsearch.export.graph import build_onnx_graph
from tests.helpers.models import build_small_tagger, make_random_jets

pytestmark = pytest.mark.slow


def export_model(model):
    convention = Cms(model.config, FLAVOURS, "test")
    return build_onnx_graph(model, convention).SerializeToString(), convention


def test_difference_slightly_above_tolerance_fails():
    model = build_small_tagger(model="particlenet", depth=1)
    graph = export_model(model)
    assert check_graph(*graph, Scorer(model, "fp32"), make_random_jets([4, 9])).max_difference < 1e-6
    with torch.no_grad():
        model.classifier.bias[0] += 1e-3
    with pytest.raises(UserError, match=r"differs from PyTorch by 0\.000[12]"):
        check_graph(*graph, Scorer(model, "fp32"), make_random_jets([4, 9]))


def test_single_mismatched_jet_fails():
    model = build_small_tagger(model="particlenet", depth=1, max_tracks=41)
    graph = export_model(build_small_tagger(model="particlenet", depth=1, max_tracks=40))
    with pytest.raises(UserError, match=r"on a jet of 60 tracks.* 1 of 205 jets"):
        check_graph(*graph, Scorer(model, "fp32"), make_random_jets([4] * 200))


def test_nan_output_fails():
    model = build_small_tagger(model="particlenet", depth=1)
    with torch.no_grad():
        model.classifier.bias[0] = torch.nan
    with pytest.raises(UserError, match="outputs NaN"):
        check_graph(*export_model(model), Scorer(model, "fp32"), make_random_jets([4]))
