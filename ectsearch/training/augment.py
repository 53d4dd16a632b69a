"""Data augmentation with the detector's reflection symmetries."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from ectsearch.data.jets import Jets
from ectsearch.data.schema import Column, is_track_column
from ectsearch.models.config import ModelConfig

# The standard columns that change sign under the reflections in z and φ. Reflecting φ reverses a track's
# curvature in the solenoid and thus its charge, so a quark jet becomes an antiquark jet.
MIRROR_COLUMN_GROUPS = (("jet_eta", "track_eta", "track_z0"), ("jet_phi", "track_phi", "track_d0", "track_charge"))


def draw_mirror_signs(rng: np.random.Generator, jet_count: int) -> np.ndarray:
    """Draw signs [2, jet_count] from `rng` for the reflections in z and φ. Each is -1 with probability 0.5."""
    return np.stack([rng.choice(np.array([-1, 1], np.int8), jet_count) for _ in MIRROR_COLUMN_GROUPS])


def get_transformable_columns(config: ModelConfig) -> list[Column]:
    """Return the custom columns that a reflection may change: the input features and the targets of `config`."""
    targets = [column for column in config.schema.get_columns("target") if column.key in config.target_columns]
    return [*config.custom_features, *targets]


def mirror_columns[Array: (np.ndarray, Tensor)](
    columns: dict[str, Array], signs: Array, to_tracks: Callable[[Array], Array], custom_columns: Sequence[Column] = ()
) -> dict[str, Array]:
    """Apply reflections to jet and track columns.

    Args:
        columns: Jet columns [jet_count] and track columns [track_count] by name.
        signs: The result of `draw_mirror_signs`, [2, jet_count].
        to_tracks: Broadcasts values [jet_count] to the jets' tracks, [track_count].
        custom_columns: The result of `get_transformable_columns`. A sentinel value keeps its sign.

    Returns:
        Only those of `columns` that are odd under a reflection, multiplied by their signs.
    """
    mirrored_columns: dict[str, Array] = {}
    for row, standard_names in enumerate(MIRROR_COLUMN_GROUPS):
        sentinels: dict[str, float | None] = dict.fromkeys(standard_names)
        sentinels |= {
            column.key: column.sentinel for column in custom_columns if column.parity and column.parity[row] < 0
        }
        jet_signs, track_signs = signs[row], to_tracks(signs[row])
        for name, sentinel in sentinels.items():
            if name in columns:
                factors = track_signs if is_track_column(name) else jet_signs
                if sentinel is not None:
                    factors = factors + (1 - factors) * (columns[name] == sentinel)
                mirrored_columns[name] = mirrored_columns.get(name, columns[name]) * factors
    return mirrored_columns


def mirror_jets(jets: Jets, rng: np.random.Generator, custom_columns: Sequence[Column] = ()) -> Jets:
    """Return `jets` with random reflections drawn from `rng`. `mirror_columns` describes `custom_columns`."""
    columns, signs = jets.jet | jets.track, draw_mirror_signs(rng, len(jets))
    columns |= mirror_columns(columns, signs, lambda per_jet: np.repeat(per_jet, jets.track_counts), custom_columns)
    return Jets(jets.track_counts, *({name: columns[name] for name in group} for group in (jets.jet, jets.track)))
