"""Files with one entry per event, in which each jet lists the indices of its tracks."""

import awkward as ak
import numpy as np
import pytest

from ectsearch.errors import UserError
from ectsearch.ingest.decoding.association import resolve_index_lists
from tests.helpers import files
from tests.helpers.jets import read_all_jets

# Two events: the first has two jets and three tracks, and the second has one jet and two tracks.
LINK_LENGTHS = (np.array([2, 1]), np.array([2, 1, 2]))
TRACKS_PER_EVENT = np.array([3, 2])
TRACK_KEY = 490246363


def test_indices_are_relative_to_the_event_and_jets_may_share_a_track():
    jet_indices, track_indices = resolve_index_lists(np.uint32([2, 0, 2, 1, 0]), LINK_LENGTHS, TRACKS_PER_EVENT)
    assert jet_indices.tolist() == [0, 0, 1, 2, 2]
    assert track_indices.tolist() == [2, 0, 2, 4, 3]


def test_negative_and_nan_indices_select_no_track():
    _, track_indices = resolve_index_lists(np.array([0, np.nan, 1, -1, -2]), LINK_LENGTHS, TRACKS_PER_EVENT)
    assert track_indices.tolist() == [0, -1, 1, -1, -1]


@pytest.mark.parametrize("index", [np.int32(3), np.uint64(2**64 - 1), np.float32("inf")])
def test_index_beyond_the_event_is_rejected(index):
    with pytest.raises(UserError, match=r"track index \w+ is out of range for a list of length 3"):
        resolve_index_lists(np.array([index, 0, 0, 0, 0], index.dtype), LINK_LENGTHS, TRACKS_PER_EVENT)


def write_physlite(path):
    """Write two events with the column names, nesting and units of PHYSLITE. The key 0 marks a thinned track."""
    keys = ak.Array([[[TRACK_KEY, 0, TRACK_KEY], [0]], [[0, TRACK_KEY]]])
    indices = ak.Array([[[2, 0, 1], [0]], [[0, 1]]])
    theta = ak.Array([[1.5, np.pi / 2, np.pi / 6], [1.5, np.pi / 2]])
    containers = {
        "EventInfo": {"eventNumber": [11, 12], "beamPosX": [-0.5, -0.5], "beamPosY": [-0.25, -0.25]},
        "PrimaryVertices": {"x": [[-0.49, 1], [-0.5]], "y": [[-0.23, 1], [-0.25]], "z": [[-13.0, 22], [40.0]]},
        "AnalysisJets": {
            "pt": [[60e3, 30e3], [45e3]],
            "eta": [[0.5, -1.0], [0.1]],
            "phi": [[0.7, 3.0], [0.1]],
            "m": [[9e3, 5e3], [7e3]],
            "GhostTrack": ak.values_astype(ak.zip({"m_persKey": keys, "m_persIndex": indices}), np.uint32),
        },
        "InDetTrackParticles": {
            "theta": theta,
            "qOverP": np.sin(theta) / ak.Array([[9e3, -4e3, 2e3], [9e3, 5e3]]),
            "phi": [[0.3, 0.0, np.pi / 2], [0.3, 0.2]],
            "d0": [[0.5, 0.05, 0.03], [0.5, -0.02]],
            "z0": [[30.0, -14.1, -13.8], [0.0, 42.05]],
            "vz": [[1.0, 1.0, 1.0], [-2.0, -2.0]],
            "definingParametersCovMatrixDiag": [
                [[error**2, 4 * error**2, 1e-6, 1e-6, 1e-11] for error in errors]
                for errors in ([0.01, 0.02, 0.03], [0.04, 0.05])
            ],
        },
    }
    columns = {
        f"{container}AuxDyn.{name}": ak.Array(values)
        for container, variables in containers.items()
        for name, values in variables.items()
    }
    return files.write_columns(path, columns)


def test_physlite_has_its_ghost_tracks_errors_and_primary_vertex(tmp_path):
    jets = read_all_jets(write_physlite(tmp_path / "physlite.parquet"))
    assert jets.track_counts.tolist() == [2, 0, 1]
    expected = {
        "jet_pt": [60, 30, 45],
        "track_pt": [4, 2, 5],
        "track_eta": [0, np.log(2 + np.sqrt(3)), 0],
        "track_charge": [-1, 1, 1],
        "track_d0": [-0.03, -0.04, 0.02],
        "track_z0": [-0.1, 0.2, 0.05],
        "track_d0_error": [0.02, 0.03, 0.05],
        "track_z0_error": [0.04, 0.06, 0.1],
    }
    for name, values in expected.items():
        np.testing.assert_allclose((jets.jet | jets.track)[name], values, rtol=1e-5, atol=1e-5, err_msg=name)
