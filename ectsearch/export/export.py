"""Export of a run's model as a validated ONNX file, with reference values and working points."""

import json
import logging
import math
import re
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ectsearch import __version__
from ectsearch.device.hardware import get_default_device
from ectsearch.errors import UserError
from ectsearch.evaluation.metrics import Scores, format_discriminant
from ectsearch.evaluation.scoring import Scorer
from ectsearch.export.check import TOLERANCE, GraphComparison, check_graph
from ectsearch.export.conventions import ConventionName, get_convention
from ectsearch.export.conventions.base import Arrays
from ectsearch.export.graph import build_onnx_graph
from ectsearch.export.groups import list_auxiliary_outputs
from ectsearch.export.working_points import WorkingPoint, compute_working_points
from ectsearch.ingest.layout.spec import LayoutRecord
from ectsearch.ingest.track_selection import get_track_selection
from ectsearch.runs.evaluate import compute_fp32_scores
from ectsearch.runs.other_data import adapt_dataset
from ectsearch.runs.overlap import get_removed_counts, remove_used_jets
from ectsearch.runs.run import Run
from ectsearch.storage.atomic import write_atomically

CHECKED_SAMPLE_JET_COUNT = 256
REFERENCE_JET_COUNT = 32

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportResult:
    """The files and validation results of an export.

    Attributes:
        model: The ONNX file.
        reference: The JSON file of reference inputs and outputs.
        cuts: The JSON file of working points, or None for a regression.
        config_files: Additional files that describe the graph's interface.
        trial: The name of the exported trial.
        opset: The ONNX opset version.
        checked_jet_count: The number of jets on which ONNX Runtime and PyTorch were compared.
        max_difference: The maximum absolute difference between their probabilities, or relative one for a regression.
        discriminant: The formula that the cuts apply to, or None for a regression.
        working_points: The cuts and their efficiencies.
    """

    model: Path
    reference: Path
    cuts: Path | None
    config_files: list[Path]
    trial: str
    opset: int
    checked_jet_count: int
    max_difference: float
    discriminant: str | None
    working_points: list[WorkingPoint]


def export_run(
    run: Run,
    out: Path,
    *,
    convention: ConventionName = "atlas",
    data: Path | None = None,
    trial: int | None = None,
    overwrite: bool = False,
    preselected_tracks: bool = False,
    allow_mismatch: bool = False,
    auxiliary: bool = False,
) -> ExportResult:
    """Export a model of `run` to ONNX. Files are written only if the graph agrees with PyTorch.

    Args:
        run: The run that contains the model.
        out: The path of the ONNX file. The other files are written to the same directory.
        convention: The variable names, units and tensor layout of the graph.
        data: The data set whose validation split is used for the cuts and the comparison. Default: the run's.
        trial: The id of the trial to export. Default: the winner.
        overwrite: Whether to replace existing files.
        preselected_tracks: Whether the caller applies the track cuts that the graph cannot express.
        allow_mismatch: Whether to accept `data` whose distributions differ strongly from the training data.
        auxiliary: Whether to add the outputs of the model's auxiliary heads.

    Raises:
        UserError: If the model cannot be exported, or an output file exists or cannot be written.
    """
    convention_class = get_convention(convention)
    if out.suffix != ".onnx":
        raise UserError(f"--out {out} does not end in .onnx. Use a file name such as tagger.onnx.")
    exported_trial = run.get_trial(trial)
    checkpoint = run.load_checkpoint(exported_trial, get_default_device())
    model, task = checkpoint.model, checkpoint.task
    if model.config.uses_truth:
        raise UserError(
            f"{run.path} was trained on truth vertices, which detector data does not contain, so it cannot be "
            "exported. Train without --truth-vertices."
        )
    auxiliary_outputs = list_auxiliary_outputs(model) if auxiliary else []
    if auxiliary and not auxiliary_outputs:
        raise UserError(
            f"--auxiliary is set, but {exported_trial.name} of {run.path} has no auxiliary head. Remove --auxiliary, "
            "or train with a positive NAME_loss for a target NAME."
        )
    collections = [collection.name for collection in model.config.collections.values()]
    selection = get_track_selection(checkpoint.inputs, model.config.columns, (), model.config.schema, collections)
    if selection.unresolved_conditions and not preselected_tracks:
        raise UserError(
            f"The training tracks passed {' and '.join(selection.unresolved_conditions)}, which the graph's inputs "
            "cannot express. Apply that selection before calling the graph, and confirm it with --preselected-tracks."
        )
    # Salt does not allow separators in a model name either.
    model_name = re.sub("[^A-Za-z0-9]", "", out.stem) or "tagger"
    interface = convention_class(model.config, task.classes, model_name, selection, auxiliary_outputs)
    layout_records = checkpoint.inputs.layouts if checkpoint.inputs else []
    interface.check_feature_names([LayoutRecord.model_validate(record).layout for record in layout_records])
    reference_path = out.with_suffix(".reference.json")
    cuts_path = None if task.regression_target else out.with_suffix(".working_points.json")
    config_files = {
        out.with_name(name): _encode_json(content) for name, content in interface.build_config_files(out.stem).items()
    }
    _check_output_paths(dict.fromkeys(filter(None, [out, reference_path, cuts_path])) | config_files, overwrite)

    dataset = remove_used_jets(run.open_dataset(data), [run], ["valid"])
    if removed_count := get_removed_counts(dataset, "valid")["train"]:
        logger.warning("Excluding %d validation jets of %s that were used in training.", removed_count, dataset.path)
    dataset = adapt_dataset(run, checkpoint, dataset, allow_mismatch)
    files, working_points, discriminant = dict(config_files), [], None
    if cuts_path:
        scores = compute_fp32_scores(checkpoint, dataset, "valid")
        working_points, discriminant = compute_working_points(scores), format_discriminant(task.classes)
        files[cuts_path] = _encode_json(_describe_cuts(scores, working_points, dataset.fingerprint))
    graph = build_onnx_graph(model, interface)
    provenance = {
        "version": __version__,
        "run": run.id,
        "trial": exported_trial.name,
        "task": task.name,
        "classes": task.classes,
        "config": asdict(model.config),
        "layouts": [record["layout"] for record in layout_records],
        "preselection": selection.unresolved_conditions,
    }
    graph.metadata_props.add(key="ectsearch", value=json.dumps(provenance))
    onnx.checker.check_model(graph)
    serialized_graph = graph.SerializeToString()
    sample = dataset.read_sample("valid", CHECKED_SAMPLE_JET_COUNT, model.config.columns)
    comparison = check_graph(serialized_graph, interface, Scorer(model.cpu(), "fp32"), sample)

    _write_files({out: serialized_graph, reference_path: _encode_json(_build_reference_values(comparison)), **files})
    return ExportResult(
        model=out,
        reference=reference_path,
        cuts=cuts_path,
        config_files=list(config_files),
        trial=exported_trial.name,
        opset=interface.opset,
        checked_jet_count=len(comparison.inputs),
        max_difference=comparison.max_difference,
        discriminant=discriminant,
        working_points=working_points,
    )


def _encode_json(content: Any) -> bytes:
    return json.dumps(content, indent=1, allow_nan=False).encode() + b"\n"


def _describe_cuts(scores: Scores, working_points: list[WorkingPoint], data_fingerprint: str) -> dict[str, Any]:
    return {
        "discriminant": format_discriminant(scores.task.classes),
        "data": data_fingerprint,
        "split": "valid",
        "jets": len(scores.flavours),
        "working_points": [asdict(point) for point in working_points],
    }


def _serialize_tensors(tensors: Arrays) -> dict[str, Any]:
    """Return the shape and the values of each of `tensors`. JSON has no NaN or infinity, so they become null."""
    return {
        name: {
            "shape": values.shape,
            "values": [value if math.isfinite(value) else None for value in values.ravel().tolist()],
        }
        for name, values in tensors.items()
    }


def _build_reference_values(comparison: GraphComparison) -> dict[str, Any]:
    jets = []
    for index, inputs in enumerate(comparison.inputs[:REFERENCE_JET_COUNT]):
        outputs = _serialize_tensors(comparison.expected_outputs[index])
        for name, scales in comparison.regression_scales[index].items():
            outputs[name]["tolerance"] = TOLERANCE * float(np.nanmax(scales, initial=0))
        jets.append({"inputs": _serialize_tensors(inputs), "outputs": outputs})
    return {"tolerance": TOLERANCE, "jets": jets}


def _check_output_paths(files: dict[Path, bytes | None], overwrite: bool) -> None:
    """Reject existing paths. `files` maps each path to its content, or to None if that is not yet known.

    An existing file with identical content is accepted, so that models in one directory can share a config file.
    """
    for path, content in files.items():
        if path.is_dir():
            raise UserError(f"{path} is a directory. Set --out to a file path.")
        if path.exists() and not overwrite and (content is None or path.read_bytes() != content):
            raise UserError(f"{path} exists. Set --out to another path, or add --overwrite.")


def _write_files(files: dict[Path, bytes]) -> None:
    """Write all `files` to temporary paths, then rename them in reverse order, so that the first appears last."""
    try:
        with ExitStack() as stack:
            for path, content in files.items():
                stack.enter_context(write_atomically(path)).write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write {next(iter(files))}: {error.strerror}. Set --out to another path.") from error
