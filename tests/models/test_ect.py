"""ECT matches the paper's size and the dense reference implementation."""

import numpy as np
import pytest
import torch

from ectsearch.errors import UserError
from ectsearch.models.config import ModelConfig
from ectsearch.models.tagger import Tagger
from support.dense import DenseECT, build_dense_inputs, get_packed_name
from tests.helpers.models import build_small_tagger, compute_logits, make_random_jets


def test_parameter_count_matches_paper():
    parameter_count = Tagger(ModelConfig(classes=2)).parameter_count
    assert parameter_count == 1_696_642
    assert parameter_count == pytest.approx(1_699_330, rel=0.005)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "track_counts", [[0, 1, 2, 5, 4, 3], [7, 0, 60, 1, 4, 5, 17]], ids=["fully-connected", "k-nearest"]
)
def test_outputs_gradients_and_statistics_match_dense_reference(track_counts, training):
    tagger = build_small_tagger().double().train(training)
    reference = DenseECT(tagger, exclude_padding=True).train(training)
    jets = make_random_jets(track_counts, dtype=np.float64)
    actual, expected = compute_logits(tagger, jets), reference(*build_dense_inputs(tagger, jets, 40, torch.float64))
    torch.testing.assert_close(actual, expected)

    output_gradient = torch.randn_like(actual)
    actual.backward(output_gradient)
    expected.backward(output_gradient)
    for name, parameter in reference.named_parameters():
        torch.testing.assert_close(
            tagger.get_parameter(get_packed_name(name)).grad, parameter.grad, atol=1e-5, rtol=1e-5
        )
    for name, buffer in reference.named_buffers():
        if buffer.is_floating_point():
            torch.testing.assert_close(tagger.get_buffer(get_packed_name(name)), buffer)


def test_heads_must_divide_width():
    with pytest.raises(UserError, match=r"heads \(3\) must divide width \(128\)"):
        Tagger(ModelConfig(heads=3))
