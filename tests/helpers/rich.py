"""Jets with four classes, two collections, custom features and targets, converted without `ectsearch.ingest`."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import awkward as ak
import numpy as np
import pyarrow.parquet as pq
import torch
import uproot

from ectsearch.data.dataset import DataSet, Shard
from ectsearch.data.jets import Jets
from ectsearch.data.schema import COLLECTION_INDEX, FILL_VALUES, LABEL, SPLITS, Collection, Column, Schema
from ectsearch.data.weights import Spectra
from ectsearch.models.config import ModelConfig
from ectsearch.models.tagger import Tagger

RICH_PATH = Path(__file__).parents[1] / "ingest/files/rich.root"
RICH_LAYOUT_PATH = RICH_PATH.with_suffix(".yaml")
# The layout's schema, with a regression target added.
RICH_SCHEMA = Schema(
    classes=("b", "c", "light", "tau"),
    collections=(Collection("tracks"), Collection("neutrals", ("pt", "eta", "phi"))),
    columns=(
        Column("jets", "b_hadron_count", "target", (0, 1, 2)),
        Column("jets", "true_pt", "target", transform="log"),
        Column("tracks", "pixel_hits"),
        Column("tracks", "innermost_hit"),
        Column("tracks", "lepton", categories=(0, 11, 13)),
        Column("tracks", "origin", "target", (0, 1, 2, 3, 4, 5)),
        Column("neutrals", "is_photon"),
        Column("spectators", "sample", "spectator"),
        *(Column("references", f"ip__{name}", "reference") for name in ("b", "c", "light")),
    ),
)
_TRACK_BRANCHES = {
    **{f"track_{name}": f"trk_{name}" for name in ("pt", "eta", "phi", "charge", "d0", "z0")},
    **{f"track_{name}_error": f"trk_{name}_err" for name in ("d0", "z0")},
    **{f"tracks__{name}": f"trk_{name}" for name in ("pixel_hits", "innermost_hit", "lepton")},
    "tracks__origin": "trk_truth_origin",
    "truth_track_vertex": "trk_truth_vertex",
}
_NEUTRAL_BRANCHES = {"track_pt": "neu_pt", "track_eta": "neu_eta", "track_phi": "neu_phi"}
_NEUTRAL_BRANCHES["neutrals__is_photon"] = "neu_photon"


@cache
def load_rich_jets(path=RICH_PATH):
    """Return the jets of `path`, in file order, with the columns of RICH_SCHEMA."""
    arrays = uproot.open(path)["jets"].arrays()
    jet_columns = {f"jet_{name}": arrays[f"jet_{name}"] for name in ("pt", "eta", "phi", "mass")} | {
        "jets__b_hadron_count": np.minimum(arrays.jet_b_hadrons, 2),
        "jets__true_pt": ak.sum(arrays.trk_pt, axis=1) + ak.sum(arrays.neu_pt, axis=1) + 1,
        "spectators__sample": arrays["sample"],
        **{f"references__ip__{name}": arrays[f"ip_p{code}"] for name, code in (("b", "b"), ("c", "c"), ("light", "u"))},
    }
    jet_columns = {name: ak.to_numpy(values).astype(np.float32) for name, values in jet_columns.items()}
    codes = ak.to_numpy(arrays.jet_flavour)
    jet_columns[LABEL] = np.select([codes == 5, codes == 4, codes == 15], [0, 1, 3], 2).astype(np.int8)
    track_columns = {}
    for name in {**_TRACK_BRANCHES, **_NEUTRAL_BRANCHES, COLLECTION_INDEX: None}:
        lists = []
        for index, branches in enumerate([_TRACK_BRANCHES, _NEUTRAL_BRANCHES]):
            pt = arrays[branches["track_pt"]]
            fill_value = index if name == COLLECTION_INDEX else FILL_VALUES.get(name, 0)
            values = arrays[branches[name]] if name in branches else ak.full_like(pt, fill_value)
            lists.append(values[ak.argsort(pt, ascending=False, stable=True)])
        dtype = {COLLECTION_INDEX: np.int8, "truth_track_vertex": np.int16}.get(name, np.float32)
        track_columns[name] = ak.to_numpy(ak.flatten(ak.concatenate(lists, axis=1))).astype(dtype)
    return Jets(ak.to_numpy(ak.num(arrays.trk_pt) + ak.num(arrays.neu_pt)), jet_columns, track_columns)


def write_dataset(directory, jets_by_split=None, schema=RICH_SCHEMA):
    """Write one shard per split into `directory`, by default from 1,600, 700 and 700 jets, and open the data set."""
    if jets_by_split is None:
        bounds = [(0, 1600), (1600, 2300), (2300, 3000)]
        jets_by_split = {split: load_rich_jets().slice(*bound) for split, bound in zip(SPLITS, bounds, strict=True)}
    directory.mkdir(parents=True)
    splits, spectra, training_jets = {}, Spectra(len(schema.classes)), jets_by_split["train"]
    for split, jets in jets_by_split.items():
        pq.write_table(jets.to_arrow(), directory / f"{split}.parquet")
        flavour_counts = np.bincount(jets.jet[LABEL], minlength=len(schema.classes)).tolist()
        splits[split] = [Shard(f"{split}.parquet", int(jets.offsets[-1]), flavour_counts)]
    spectra.add_jets(training_jets)
    fingerprint = f"{hash((str(directory), len(training_jets))) % 2**64:016x}"
    max_track_count = int(training_jets.track_counts.max())
    dataset = DataSet(directory, fingerprint, list(training_jets.columns), splits, max_track_count, {}, {})
    replace(dataset, spectra=spectra.to_manifest(), schema=schema).write_manifest()
    return DataSet.open(directory)


def build_rich_model(model="ect", schema=RICH_SCHEMA, **changes):
    """Return a small untrained model in evaluation mode, fitted to the rich jets, with the config fields `changes`."""
    fields = {"width": 8, "heads": 2, "depth": 1, "class_depth": 1, "features": "rich", "crossings": True}
    fields |= {"edge_collections": "first" if model == "ect" else "all"}
    fields |= {"vertices": "none", "auxiliary_tasks": ("vertex", "origin", "b_hadron_count")} | changes
    class_count = 1 if changes.get("regression_target") else len(schema.classes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        tagger = Tagger(ModelConfig(model, class_count, schema=schema, **fields))
    tagger.features.fit(load_rich_jets().slice(0, 500))
    tagger.fit_targets(load_rich_jets().slice(0, 500))
    return tagger.eval()
