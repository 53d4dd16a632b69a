"""A track column that was constant in training is fixed at that value."""

import numpy as np
import pytest
import torch

from ectsearch.models.tagger import Tagger
from tests.helpers.jets import replace_columns
from tests.helpers.models import RICH_SETTINGS, build_small_tagger, compute_logits, make_random_jets

JETS = make_random_jets(np.arange(40) % 9)


def fit_with_constant_column(column, value, **settings):
    """Return a tagger that is fitted to `JETS` with `column` set to `value`, and those jets."""
    tagger = build_small_tagger(**settings)
    training_jets = replace_columns(JETS, **{column: np.full_like(JETS.track[column], value)})
    tagger.features.fit(training_jets)
    return tagger, training_jets


def load_tagger(config, state):
    tagger = Tagger(config).eval()
    tagger.load_state_dict(state)
    return tagger


@pytest.mark.parametrize("settings", [RICH_SETTINGS, {"crossings": True}, {"model": "part", **RICH_SETTINGS}])
@pytest.mark.parametrize(("column", "value"), [("track_charge", 1), ("track_z0", 0), ("track_d0_error", 0.05)])
def test_column_that_was_constant_in_training_does_not_affect_logits(column, value, settings):
    tagger, training_jets = fit_with_constant_column(column, value, **settings)
    loaded_tagger = load_tagger(tagger.config, tagger.state_dict())
    assert torch.equal(compute_logits(loaded_tagger, JETS), compute_logits(tagger, training_jets))
    negated_d0_jets = replace_columns(JETS, track_d0=-JETS.track["track_d0"])
    assert not torch.equal(compute_logits(tagger, JETS), compute_logits(tagger, negated_d0_jets))


def test_version_1_state_ignores_charge_that_was_constant_in_training():
    tagger, training_jets = fit_with_constant_column("track_charge", 1, **RICH_SETTINGS)
    state = {name: values for name, values in tagger.state_dict().items() if "constant_columns" not in name}
    assert torch.equal(compute_logits(load_tagger(tagger.config, state), JETS), compute_logits(tagger, training_jets))
