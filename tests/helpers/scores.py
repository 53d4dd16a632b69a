"""Scores with known rejections."""

import numpy as np

from ectsearch.data.tasks import TASKS
from ectsearch.evaluation.metrics import Scores

LIGHT_REJECTION = "light_rejection_85"


def build_scores(mistagged_count):
    """Return 1,000 jets per flavour, of which `mistagged_count` light jets and 100 c jets score above every b jet."""
    p_b = np.concatenate([np.linspace(0.6, 0.9, 1000), np.full(2000, 0.1)])
    p_b[1000:1100] = p_b[2000 : 2000 + mistagged_count] = 0.95
    return Scores(TASKS["flavour"], np.stack([p_b, (1 - p_b) / 2, (1 - p_b) / 2], 1), np.repeat(np.arange(3), 1000))
