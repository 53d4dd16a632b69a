"""Convert a prepared data set into the HDF5 files, normalisation and class weights that Salt trains on."""

import h5py
import numpy as np
from ruamel.yaml import YAML

from ectsearch.data.jets import get_group_indices, get_indices_within_groups
from ectsearch.data.schema import LABEL, SPLITS, TRUTH_TRACK_VERTEX

# Salt's vertexing loss derives the first name from the second, and weights pairs by ATLAS's origin codes.
ORIGIN_LABEL, VERTEX_LABEL = "ftagTruthOriginLabel", "ftagTruthVertexIndex"
ORIGIN_COUNT = 8
JET_LABEL = "flavour_label"
IMPACT_SCALE_MM = 0.05
NON_INPUT_FIELDS = (JET_LABEL, ORIGIN_LABEL, VERTEX_LABEL, "valid")


def compute_custom_inputs(schema, owner, columns):
    """Return the custom features of `owner` among `columns`. Categories are one-hot encoded."""
    inputs = {}
    for column in schema.get_columns("feature", owner):
        values = columns[column.key]
        encoded = {f"{column.name}_{index}": values == category for index, category in enumerate(column.categories)}
        inputs |= encoded or {column.name: np.nan_to_num(values, posinf=0, neginf=0)}
    return inputs


def compute_standard_inputs(jets, quantities):
    """Return the variables that GN2 and Salt's tutorial derive from `quantities`, `[track_count]` each."""
    jet_pt, jet_eta, jet_phi = (np.repeat(jets.jet[f"jet_{name}"], jets.track_counts) for name in ("pt", "eta", "phi"))
    track = {name.removeprefix("track_"): values for name, values in jets.track.items()}
    deta, dphi = track["eta"] - jet_eta, (track["phi"] - jet_phi + np.pi) % (2 * np.pi) - np.pi
    sin_theta = 1 / np.cosh(track["eta"])
    inputs = {"deta": deta, "dphi": dphi, "dr": np.hypot(deta, dphi), "log_pt": np.log(track["pt"])}
    inputs["pt_frac"] = track["pt"] / jet_pt
    if "charge" in quantities:
        inputs["qOverP"] = track["charge"] * sin_theta / track["pt"]
    if "d0" in quantities and "z0" in quantities:
        # A lifetime sign is positive if the track crosses the jet axis in front of the primary vertex.
        signed_d0, signed_z0 = track["d0"] * np.sign(dphi), track["z0"] * np.sign(-deta)
        inputs |= {"d0": -track["d0"], "z0SinTheta": track["z0"] * sin_theta}
        inputs |= {"lifetimeSignedD0": signed_d0, "lifetimeSignedZ0SinTheta": signed_z0 * sin_theta}
        if "d0_error" in track:
            inputs["d0Uncertainty"], inputs["z0SinThetaUncertainty"] = track["d0_error"], track["z0_error"] * sin_theta
            inputs["lifetimeSignedD0Significance"] = signed_d0 / track["d0_error"]
            inputs["lifetimeSignedZ0SinThetaSignificance"] = signed_z0 / track["z0_error"]
    return inputs


def compress_tails(inputs):
    """Return the arcsinh of the impact parameters among `inputs`, whose tails dominate Salt's standardisation."""
    return {
        f"{name}_arcsinh": np.arcsinh(values / (1 if name.endswith("Significance") else IMPACT_SCALE_MM))
        for name, values in inputs.items()
        if name.startswith("lifetimeSigned") or name in ("d0", "z0SinTheta")
    }


def build_records(fields):
    """Return the arrays `fields` as one structured array. Inputs become float32."""
    dtype = [(name, values.dtype if name in NON_INPUT_FIELDS else np.float32) for name, values in fields.items()]
    return np.rec.fromarrays(list(fields.values()), dtype=dtype).view(np.ndarray)


def pad_records(records, counts, length):
    """Return the packed `records` of jets with `counts` items as `[jet_count, length]`, truncated or padded."""
    padded = np.zeros((len(counts), length), records.dtype)
    for name in {ORIGIN_LABEL, VERTEX_LABEL}.intersection(records.dtype.names):
        padded[name] = -1
    item_indices = get_indices_within_groups(counts)
    is_kept = item_indices < length
    padded[get_group_indices(counts)[is_kept], item_indices[is_kept]] = records[is_kept]
    return padded


def convert_jets(jets, schema, task, lengths, options):
    """Return Salt's HDF5 datasets by name.

    Args:
        jets: The jets of one split.
        schema: Their schema. Its first collection has the target `origin`.
        task: The main task.
        lengths: The padded length of each collection.
        options: The benchmark's `origin_codes` and `plain_inputs`.
    """
    fields = {name: jets.jet[f"jet_{name}"] for name in schema.jet_quantities if name != "phi"}
    fields |= compute_custom_inputs(schema, "jets", jets.jet)
    datasets = {"jets": build_records(fields | {JET_LABEL: task.get_targets(jets.jet[LABEL])})}
    for index, (collection, length) in enumerate(zip(schema.collections, lengths, strict=True)):
        items = jets.select_collection(index)
        fields = compute_standard_inputs(items, collection.quantities)
        fields |= {} if options.plain_inputs else compress_tails(fields)
        fields |= compute_custom_inputs(schema, collection.name, items.track)
        fields["valid"] = np.ones(items.offsets[-1], bool)
        if index == 0:
            origin = schema.get_target("origin")
            masks = [items.track[origin.key] == category for category in origin.categories]
            fields[ORIGIN_LABEL] = np.select(masks, options.origin_codes, -1).astype(np.int32)
            fields[VERTEX_LABEL] = items.track[TRUTH_TRACK_VERTEX].astype(np.int32)
        datasets[collection.name] = pad_records(build_records(fields), items.track_counts, length)
    return datasets


def compute_normalisation(records):
    """Return the mean and standard deviation of each non-constant input of `records`, without padding."""
    records = records[records["valid"]] if "valid" in records.dtype.names else records
    inputs = {name: records[name].astype(np.float64) for name in records.dtype.names if name not in NON_INPUT_FIELDS}
    return {
        name: {"mean": float(values.mean()), "std": float(values.std())}
        for name, values in inputs.items()
        if np.ptp(values) > 0
    }


def compute_class_weights(labels, class_count):
    """Return inverse class frequencies whose minimum is 1. A class that does not occur gets 1."""
    counts = np.bincount(labels[labels >= 0], minlength=class_count)
    return np.where(counts > 0, counts.max() / counts.clip(min=1), 1.0).tolist()


def write_salt_inputs(dataset, task, directory, options):
    """Write `SPLIT.h5`, `norm_dict.yaml` and `class_dict.yaml` into `directory`.

    Each collection is padded to the `options.length_quantile` of its item counts in the training split.

    Returns:
        The input variables by HDF5 dataset, and the padded lengths.
    """
    schema = dataset.schema
    jets_by_split = {split: task.select_jets(dataset.read_sample(split, 10**9)) for split in SPLITS}
    counts = [jets_by_split["train"].select_collection(index).track_counts for index in range(len(schema.collections))]
    lengths = [max(2, int(np.quantile(values, options.length_quantile, method="higher"))) for values in counts]
    directory.mkdir(parents=True, exist_ok=True)
    converted = {split: convert_jets(jets, schema, task, lengths, options) for split, jets in jets_by_split.items()}
    for split, datasets in converted.items():
        with h5py.File(directory / f"{split}.h5", "w", libver="latest") as file:
            file.update(datasets)
    training_data, first_name = converted["train"], schema.collections[0].name
    normalisation = {name: compute_normalisation(records) for name, records in training_data.items()}
    class_weights = {
        "jets": {JET_LABEL: compute_class_weights(training_data["jets"][JET_LABEL], len(task.classes))},
        first_name: {ORIGIN_LABEL: compute_class_weights(training_data[first_name][ORIGIN_LABEL], ORIGIN_COUNT)},
    }
    YAML().dump(normalisation, directory / "norm_dict.yaml")
    YAML().dump(class_weights, directory / "class_dict.yaml")
    return {name: list(entries) for name, entries in normalisation.items()}, lengths
