"""Write jets with each experiment's column names, units and signs, without using the readers under test.

The path's suffix (.root, .h5, .parquet) selects the file format. `rntuple=True` writes an RNTuple instead of a TTree.
"""

from functools import partial

import awkward as ak
import h5py
import numpy as np
import pyarrow.parquet as pq
import uproot

from ectsearch.data.dataset import DataSet
from ectsearch.data.jets import get_indices_within_groups
from ectsearch.data.schema import ERROR_COLUMNS, LABEL, TRUTH_TRACK_VERTEX, VERTEX_COLUMNS

HADRON_CODES = np.array([5, 4, 0], np.int32)
PARTON_CODES = np.array([5, 4, 21], np.uint32)


def load_sample_jets(jet_count):
    """Return bundled jets that every layout can represent: Delphes requires all tracks within ΔR < 0.4 of the jet."""
    jets = DataSet.open().read_sample("train", jet_count + 200)
    delta_eta = jets.track["track_eta"] - np.repeat(jets.jet["jet_eta"], jets.track_counts)
    is_outside_cone = np.hypot(delta_eta, _compute_delta_phi(jets)) > 0.399
    excluded_indices = np.repeat(np.arange(len(jets)), jets.track_counts)[is_outside_cone]
    return jets.take(np.setdiff1d(np.arange(len(jets)), excluded_indices)[:jet_count])


def write_layout(directory, text, name="layout.yaml"):
    (directory / name).write_bytes(text.encode())
    return directory / name


def write_columns(path, columns, *, tree="tree", rntuple=False):
    if path.suffix == ".parquet":
        ak.to_parquet(ak.Array(columns), path)
    elif path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            for name, values in columns.items():
                file[name] = _convert_for_hdf5(ak.Array(values))
    else:
        with uproot.recreate(path) as file:
            (file.mkrntuple if rntuple else file.mktree)(tree, columns)
    return path


def build_zenodo_columns(jets, *, labels=True, truth=True):
    columns = {f"jet_{name}": jets.jet[f"jet_{name}"] for name in ("pt", "eta", "phi")}
    columns |= {"jet_M": jets.jet["jet_mass"], "n_trks": jets.track_counts.astype(np.int32)}
    tracks = {f"trk_{name}": jets.track[f"track_{name}"] for name in ("pt", "eta", "phi", "d0", "z0")}
    tracks["trk_charge"] = jets.track["track_charge"].astype(np.int32)
    tracks |= _get_error_columns(jets, "trk_d0err", "trk_z0err")
    if labels:
        columns["jet_flav"] = HADRON_CODES[jets.jet[LABEL]]
    if truth and TRUTH_TRACK_VERTEX in jets.track:
        tracks["trk_vtx_index"] = jets.track[TRUTH_TRACK_VERTEX].astype(np.int32)
        max_vertex_indices = ak.max(ak.unflatten(tracks["trk_vtx_index"], jets.track_counts), axis=1)
        vertex_counts = 1 + ak.to_numpy(ak.fill_none(max_vertex_indices, 0))
        is_secondary = get_indices_within_groups(vertex_counts) > 0
        flight_distances = np.repeat(jets.jet["truth_vertex_max_flight"], vertex_counts) * is_secondary
        columns["true_vtx_L3D"] = ak.unflatten(flight_distances, vertex_counts)
    return columns | _unflatten_columns(tracks, jets.track_counts)


def write_zenodo(path, jets, *, labels=True, truth=True, rntuple=False):
    return write_columns(path, build_zenodo_columns(jets, labels=labels, truth=truth), rntuple=rntuple)


def write_alice(path, jets, *, labels=True):
    """Write the ALICE layout, which has no track errors."""
    jets = jets.select_columns(set(jets.columns) - set(ERROR_COLUMNS))
    columns = build_zenodo_columns(jets, labels=labels, truth=False)
    columns["trk_d0"] = -columns["trk_d0"]
    return write_columns(path, {name: ak.values_astype(values, np.float32) for name, values in columns.items()})


def write_jetset(path, jets, *, labels=True, truth=True, jets_per_event=3, jet_fields=None, track_fields=None):
    """Write the JetSet layout as HDF5 for any suffix of `path`, with the further `jet_fields` and `track_fields`."""
    jet = {"pt": 1000 * jets.jet["jet_pt"], "eta": jets.jet["jet_eta"], "phi": jets.jet["jet_phi"]}
    jet |= {"mass": 1000 * jets.jet["jet_mass"], "eventNumber": np.arange(len(jets)) // jets_per_event}
    if labels:
        jet["HadronConeExclTruthLabelID"] = HADRON_CODES[jets.jet[LABEL]]
    theta = 2 * np.arctan(np.exp(-jets.track["track_eta"].astype(np.float64)))
    track = {
        "pt": 1000 * jets.track["track_pt"],
        "deta": jets.track["track_eta"] - np.repeat(jets.jet["jet_eta"], jets.track_counts),
        "dphi": _compute_delta_phi(jets),
        "theta": theta,
        "qOverP": jets.track["track_charge"] * np.sin(theta) / (1000 * jets.track["track_pt"]),
        "d0": -jets.track["track_d0"],
        "z0SinTheta": jets.track["track_z0"] * np.sin(theta),
        **_get_error_columns(jets, "d0Uncertainty", "z0SinThetaUncertainty", z0_factor=np.sin(theta)),
    }
    if truth and TRUTH_TRACK_VERTEX in jets.track:
        track["ftagTruthVertexIndex"] = jets.track[TRUTH_TRACK_VERTEX]
    jet, track = jet | (jet_fields or {}), track | (track_fields or {})
    is_valid = np.arange(jets.track_counts.max(initial=40)) < jets.track_counts[:, None]
    padded_tracks = np.zeros(is_valid.shape, [("valid", bool), *((name, np.float32) for name in track)])
    padded_tracks["valid"] = is_valid
    for name, values in track.items():
        padded_tracks[name] = np.nan
        padded_tracks[name][is_valid] = values
    with h5py.File(path, "w") as file:
        file["jets"] = np.rec.fromarrays(list(jet.values()), names=list(jet))
        file["tracks"] = padded_tracks
    return path


def write_virtual(path, sources):
    """Write an HDF5 file whose virtual datasets concatenate `sources`, which are paths relative to its directory."""
    with h5py.File(path, "w") as file:
        for name in ("jets", "tracks"):
            arrays = []
            for source in sources:
                with h5py.File(path.parent / source) as source_file:
                    arrays.append(source_file[name][:])
            layout, start = h5py.VirtualLayout(np.concatenate(arrays).shape, arrays[0].dtype), 0
            for source, array in zip(sources, arrays, strict=True):
                layout[start : start + len(array)] = h5py.VirtualSource(source, name, array.shape)
                start += len(array)
            file.create_virtual_dataset(name, layout)
    return path


def write_delphes(path, jets, *, labels=True, vertex_z=0.0, rntuple=False):
    """Write one jet per event, so that no track is nearer to another jet. `vertex_z` is the vertex position in mm."""
    jet = {f"Jet.{name}": jets.jet[f"jet_{name.lower()}"] for name in ("PT", "Eta", "Phi", "Mass")}
    if labels:
        jet["Jet.Flavor"] = PARTON_CODES[jets.jet[LABEL]]
    track = {f"Track.{name}": jets.track[f"track_{name.lower()}"] for name in ("PT", "Eta", "Phi", "D0")}
    track["Track.Charge"] = jets.track["track_charge"].astype(np.int32)
    track["Track.DZ"] = jets.track["track_z0"] + np.repeat(np.full(len(jets), vertex_z, np.float32), jets.track_counts)
    zeros = np.zeros_like(track["Track.D0"])
    track |= {"Track.ErrorD0": zeros, "Track.ErrorDZ": zeros}
    track |= _get_error_columns(jets, "Track.ErrorD0", "Track.ErrorDZ")
    columns = _unflatten_columns(jet, np.ones(len(jets), int)) | _unflatten_columns(track, jets.track_counts)
    return write_columns(path, columns, tree="Delphes", rntuple=rntuple)


def build_pfnano_columns(jets, *, labels=True, jets_per_event=3):
    """Return PFNano columns with each event's candidates in the reverse order of their links. `jets` needs errors."""
    event_indices = np.arange(len(jets)) // jets_per_event
    jet_indices = (np.arange(len(jets)) % jets_per_event).astype(np.int32)
    jet = {f"Jet_{name}": jets.jet[f"jet_{name}"] for name in ("pt", "eta", "phi", "mass")}
    if labels:
        jet["Jet_hadronFlavour"] = HADRON_CODES[jets.jet[LABEL]]
    track = {f"PFCands_{name}": jets.track[f"track_{name}"] for name in ("pt", "eta", "phi", "charge")}
    track |= {"PFCands_d0": -jets.track["track_d0"] / 10, "PFCands_dz": jets.track["track_z0"] / 10}
    track |= {name: values / 10 for name, values in _get_error_columns(jets, "PFCands_d0Err", "PFCands_dzErr").items()}
    tracks_per_event = np.bincount(event_indices, jets.track_counts).astype(int)
    reversed_indices = np.repeat(tracks_per_event, tracks_per_event) - 1 - get_indices_within_groups(tracks_per_event)
    links = {
        "JetPFCands_jetIdx": np.repeat(jet_indices, jets.track_counts),
        "JetPFCands_pFCandsIdx": reversed_indices.astype(np.int32),
    }
    columns = _unflatten_columns(jet, np.bincount(event_indices)) | _unflatten_columns(links, tracks_per_event)
    for name, values in _unflatten_columns(track, tracks_per_event).items():
        columns[name] = ak.to_packed(values[:, ::-1])
    if VERTEX_COLUMNS[0] in jets.jet:
        vertex_counts, flight_distances, track_counts = (jets.jet[name] for name in VERTEX_COLUMNS)
        vertex = {"JetSVs_d3d": flight_distances / 10, "JetSVs_ntracks": track_counts, "JetSVs_jetIdx": jet_indices}
        vertex = {name: np.repeat(values, vertex_counts.astype(int)) for name, values in vertex.items()}
        columns |= _unflatten_columns(vertex, np.bincount(event_indices, vertex_counts).astype(int))
    return columns


def write_pfnano(path, jets, *, labels=True, jets_per_event=3, rntuple=False):
    columns = build_pfnano_columns(jets, labels=labels, jets_per_event=jets_per_event)
    return write_columns(path, columns, tree="Events", rntuple=rntuple)


def write_jetclass(path, jets, label_names):
    """Write the JetClass layout, with the class `label_names[jet_index]` and one 2 GeV photon on each jet's axis."""
    jet = {name: jets.jet[name] for name in ("jet_pt", "jet_eta", "jet_phi")}
    jet["jet_energy"] = np.hypot(jet["jet_pt"] * np.cosh(jet["jet_eta"]), jets.jet["jet_mass"])
    classes = ("QCD", "Hbb", "Hcc", "Hgg", "H4q", "Hqql", "Zqq", "Wqq", "Tbqq", "Tbl")
    jet |= {f"label_{name}": np.asarray(label_names) == name for name in classes}
    particles = _build_particles(jets)
    file_names = {"px": "px", "py": "py", "pz": "pz", "charge": "charge", "d0val": "d0", "dzval": "z0"}
    file_names |= {"d0err": "d0_error", "dzerr": "z0_error"}
    columns = {f"part_{file_name}": particles[name] for file_name, name in file_names.items()}
    return write_columns(path, jet | columns | {"part_isPhoton": ak.values_astype(particles["charge"] == 0, np.int32)})


def write_edm4hep(path, jets, *, vertex_z=0.0, legacy_names=False):
    """Write one jet per event, with a 2 GeV photon on its axis. The jet lists its particles in reverse order."""
    particles = _build_particles(jets)
    track_counts = jets.track_counts.astype(np.int32)
    momenta = _compute_momenta(*(jets.jet[f"jet_{name}"] for name in ("pt", "eta", "phi")))
    jet = {f"Jet.momentum.{axis}": momenta[f"p{axis}"] for axis in "xyz"} | {"Jet.mass": jets.jet["jet_mass"]}
    jet |= {"Jet.particles_begin": 0 * track_counts, "Jet.particles_end": track_counts + 1}
    columns = _unflatten_columns(jet, np.ones(len(jets), int))
    columns |= {f"ReconstructedParticles.momentum.{axis}": particles[f"p{axis}"] for axis in "xyz"}
    particle_indices = ak.local_index(particles["charge"])
    columns |= {
        "ReconstructedParticles.charge": particles["charge"],
        "ReconstructedParticles.tracks_begin": particle_indices,
        f"ReconstructedParticles.{'type' if legacy_names else 'PDG'}": 22 * (particles["charge"] == 0),
        "Jet#2.index" if legacy_names else "_Jet_particles.index": ak.to_packed(particle_indices[:, ::-1]),
    }
    covariance = np.zeros((track_counts.sum(), 21), np.float32)
    covariance[:, 0], covariance[:, 9] = (jets.track[name] ** 2 for name in ERROR_COLUMNS)
    states = {"D0": -jets.track["track_d0"], "Z0": jets.track["track_z0"] + np.float32(vertex_z)}
    states["covMatrix[21]" if legacy_names else "covMatrix.values[21]"] = covariance
    prefix = "EFlowTrack_1" if legacy_names else "_EFlowTrack_trackStates"
    columns |= _unflatten_columns({f"{prefix}.{name}": values for name, values in states.items()}, track_counts)
    return write_columns(path, columns, tree="events")


def write_ectsearch(path, jets, *, labels=True):
    """Write the schema's columns as Parquet, regardless of the suffix of `path`."""
    pq.write_table(jets.select_columns(set(jets.columns) - (set() if labels else {LABEL})).to_arrow(), path)
    return path


# File name -> writer, for every layout with track errors in each of its file formats.
WRITERS = {
    "zenodo.root": write_zenodo,
    "zenodo_rntuple.root": partial(write_zenodo, rntuple=True),
    "zenodo.h5": write_zenodo,
    "zenodo.parquet": write_zenodo,
    "jetset.h5": write_jetset,
    "delphes.root": write_delphes,
    "delphes.parquet": write_delphes,
    "pfnano.root": write_pfnano,
    "pfnano_rntuple.root": partial(write_pfnano, rntuple=True),
    "ectsearch.parquet": write_ectsearch,
}


def _unflatten_columns(columns, counts):
    return {name: ak.unflatten(values, counts) for name, values in columns.items()}


def _compute_momenta(pt, eta, phi):
    return {"px": pt * np.cos(phi), "py": pt * np.sin(phi), "pz": pt * np.sinh(eta)}


def _build_particles(jets):
    """Return one list per jet of its tracks and a 2 GeV photon on its axis, by quantity."""
    tracks = {name.removeprefix("track_"): values for name, values in jets.track.items() if name.startswith("track_")}
    tracks |= _compute_momenta(tracks["pt"], tracks["eta"], tracks["phi"])
    photons = _compute_momenta(np.float32(2), jets.jet["jet_eta"], jets.jet["jet_phi"])
    end_indices = np.cumsum(jets.track_counts)
    particles = {name: np.insert(values, end_indices, photons.get(name, 0)) for name, values in tracks.items()}
    return _unflatten_columns(particles, jets.track_counts + 1)


def _get_error_columns(jets, d0_name, z0_name, z0_factor=1):
    if ERROR_COLUMNS[0] not in jets.track:
        return {}
    return {d0_name: jets.track["track_d0_error"], z0_name: jets.track["track_z0_error"] * z0_factor}


def _compute_delta_phi(jets):
    difference = jets.track["track_phi"].astype(np.float64) - np.repeat(jets.jet["jet_phi"], jets.track_counts)
    return (difference + np.pi) % (2 * np.pi) - np.pi


def _convert_for_hdf5(values):
    if values.ndim == 1:
        return ak.to_numpy(values)
    flat_values = ak.to_numpy(ak.flatten(values))
    rows = np.empty(len(values), h5py.vlen_dtype(flat_values.dtype))
    for index, row in enumerate(np.split(flat_values, np.cumsum(ak.to_numpy(ak.num(values)))[:-1])):
        rows[index] = row
    return rows
