"""Scores every jet in a user's input files."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ectsearch.data.distributions import select_collection
from ectsearch.data.jets import Jets
from ectsearch.data.schema import FLAVOURS
from ectsearch.device.hardware import Precision
from ectsearch.errors import UserError
from ectsearch.evaluation.scoring import Scorer
from ectsearch.ingest.input_files import Paths, find_files
from ectsearch.ingest.model_input import ModelInputReader
from ectsearch.runs.run import TRUTH_WARNING
from ectsearch.storage.atomic import write_atomically
from ectsearch.training.checkpoint import Checkpoint

OTHER_FORMAT_SUFFIXES = (".root", ".h5", ".hdf5", ".hdf", ".csv", ".tsv", ".txt", ".json", ".npy", ".npz", ".feather")

logger = logging.getLogger(__name__)


def build_score_schema(checkpoint: Checkpoint, auxiliary: bool = False) -> pa.Schema:
    """Return the schema of the scores of `checkpoint`, and with `auxiliary`, of its heads' outputs.

    Raises:
        UserError: `auxiliary` is set, but the model has no head, or two outputs have the same name.
    """
    metadata = {"task": checkpoint.task.name}
    if checkpoint.model.config.uses_truth:
        metadata["warning"] = TRUTH_WARNING
    fields = [(name, pa.float32()) for name in _get_score_names(checkpoint)]
    if auxiliary and not checkpoint.model.get_heads():
        raise UserError(
            "--auxiliary is set, but the model has no auxiliary task. Omit it, or train with a positive NAME_loss on "
            "data that has the target NAME."
        )
    for task_name, head in checkpoint.model.get_heads().items() if auxiliary else ():
        if duplicate_names := [name for name, _ in fields if name in head.output_names]:
            raise UserError(
                f"--auxiliary: the output {duplicate_names[0]} of the task {task_name} has the name of another output. "
                "Rename the target in the layout and train again, or omit --auxiliary."
            )
        fields += [(name, pa.list_(pa.float32()) if head.collection else pa.float32()) for name in head.output_names]
    return pa.schema(fields, metadata)


def _get_score_names(checkpoint: Checkpoint) -> list[str]:
    names = checkpoint.task.output_names
    # The documented output of the paper's binary tasks, and so of stored MLflow models, is one column.
    return names[:1] if checkpoint.task.flavour_names == FLAVOURS and len(names) == 2 and names[0] == "p_b" else names


def score_files(
    checkpoint: Checkpoint,
    files: Paths,
    layout: str | Path | None = None,
    precision: Precision = "fp32",
    cuda_graphs: bool = False,
    allow_mismatch: bool = False,
    auxiliary: bool = False,
) -> Iterator[pa.Table]:
    """Yield tables with one row of scores per input jet, in order. A jet with invalid kinematics has null scores.

    Args:
        checkpoint: The trained model.
        files: Input files, directories or glob patterns.
        layout: A layout's name or file, which replaces the model's layout but not its track selection.
        precision: The precision of the network.
        cuda_graphs: Whether to replay batches as CUDA graphs on a GPU.
        allow_mismatch: Warn, instead of raising `UserError`, if a file is incompatible with the training inputs.
        auxiliary: Whether to add the outputs of the auxiliary heads. A per-item output is a list per jet, in order of
            descending pT, which is NaN for the items beyond `max_tracks`.
    """
    config, schema = checkpoint.model.config, build_score_schema(checkpoint, auxiliary)
    scorer = Scorer(checkpoint.model, precision, cuda_graphs)
    reader = ModelInputReader(
        checkpoint.inputs,
        config.columns,
        layout,
        schema=config.schema,
        collections=[collection.name for collection in config.collections.values()],
        truth=config.uses_truth,
        allow_mismatch=allow_mismatch,
    )
    if config.uses_truth:
        logger.warning(TRUTH_WARNING)
    score_count = len(_get_score_names(checkpoint))
    for jets in reader.read_files(files):
        is_valid = ~np.isnan(jets.jet["jet_pt"])
        valid_jets = jets if is_valid.all() else jets.take(np.flatnonzero(is_valid))
        scores, outputs = scorer.predict_all(valid_jets) if auxiliary else (scorer(valid_jets), {})
        arrays = _build_jet_arrays(scores[:, :score_count], is_valid)
        for task_name, values in outputs.items():
            if collection := checkpoint.model.get_heads()[task_name].collection:
                arrays += _build_item_arrays(values, select_collection(jets, config.schema, collection), is_valid)
            else:
                arrays += _build_jet_arrays(values, is_valid)
        yield pa.table(arrays, schema=schema)


def _build_jet_arrays(values: np.ndarray, is_valid: np.ndarray) -> list[pa.Array]:
    """Return each channel of `values` `[valid_jet_count, channel_count]`, with nulls for the invalid jets."""
    all_values = np.zeros((len(is_valid), values.shape[1]), np.float32)
    all_values[is_valid] = values
    return [pa.array(channel, mask=~is_valid) for channel in all_values.T]


def _build_item_arrays(values: np.ndarray, jets: Jets, is_valid: np.ndarray) -> list[pa.Array]:
    """Return each channel of `values` `[item_count, channel_count]` as lists, with nulls for the invalid `jets`."""
    offsets, is_null = pa.array(jets.offsets, pa.int32()), pa.array(~is_valid)
    return [pa.ListArray.from_arrays(offsets, pa.array(channel), mask=is_null) for channel in values.T]


def write_scores(
    checkpoint: Checkpoint,
    files: Paths,
    out: Path,
    layout: str | Path | None,
    precision: Precision,
    cuda_graphs: bool,
    overwrite: bool,
    allow_mismatch: bool,
    auxiliary: bool = False,
) -> int:
    """Write the tables of `score_files`, which documents the other parameters, to the Parquet file `out` atomically.

    Returns:
        The number of rows written.

    Raises:
        UserError: `out` is a directory or an input, has another format's suffix, or exists without `overwrite`.
    """
    if out.is_dir():
        raise UserError(f"--out {out} is a directory. Give a file name, such as {out / 'scores.parquet'}.")
    files = find_files(files)
    if out.exists() and any(map(out.samefile, files)):
        raise UserError(f"--out {out} is one of the inputs. Choose another path.")
    if out.suffix.lower() in OTHER_FORMAT_SUFFIXES:
        raise UserError(f"--out {out} ends in {out.suffix}, but scores are Parquet. Use {out.with_suffix('.parquet')}.")
    if out.exists() and not overwrite:
        raise UserError(f"{out} exists. Choose another --out, or add --overwrite.")
    row_count = 0
    with (
        write_atomically(out) as temporary_path,
        pq.ParquetWriter(temporary_path, build_score_schema(checkpoint, auxiliary), use_dictionary=False) as writer,
    ):
        for table in score_files(checkpoint, files, layout, precision, cuda_graphs, allow_mismatch, auxiliary):
            writer.write_table(table)
            row_count += len(table)
    return row_count
