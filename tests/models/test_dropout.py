"""Dropout from a cached buffer has the statistics of standard dropout."""

import pytest
import torch

from ectsearch.models.layers.dropout import Dropout


def test_dropout_has_expected_rate_and_mean_and_depends_on_seed():
    def sample_mask(seed):
        torch.manual_seed(seed)
        return Dropout(0.1)(torch.ones(999, 333))

    assert (sample_mask(0) == 0).float().mean() == pytest.approx(0.1, abs=0.002)
    assert sample_mask(0).mean() == pytest.approx(1, abs=0.003)
    assert torch.equal(sample_mask(0), sample_mask(0))
    assert not torch.equal(sample_mask(0), sample_mask(1))


def test_dropout_is_uniform_and_uncorrelated_across_elements():
    torch.manual_seed(0)
    is_dropped = torch.stack([Dropout(0.25)(torch.ones(40)) == 0 for _ in range(4000)]).float()
    assert (is_dropped.mean(0) - 0.25).abs().max() < 0.03
    assert (is_dropped.T.corrcoef() - torch.eye(40)).abs().max() < 0.07
