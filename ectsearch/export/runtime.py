"""Inference with ONNX Runtime as in ATLAS and CMS: on one CPU thread, with batch size 1."""

from collections.abc import Iterable

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from ectsearch.export.conventions.base import Arrays

FATAL_LOG_LEVEL = 4  # errors are also raised, so logging them would duplicate them
# Their only common base class is Exception.
RUNTIME_ERRORS = (
    errors.Fail,
    errors.InvalidArgument,
    errors.InvalidGraph,
    errors.NotImplemented,
    errors.RuntimeException,
)


def open_session(graph: bytes) -> onnxruntime.InferenceSession:
    """Load the serialized ONNX model `graph` into a single-threaded CPU session."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = FATAL_LOG_LEVEL
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def predict_probabilities(session: onnxruntime.InferenceSession, inputs: Iterable[Arrays]) -> np.ndarray:
    """Run `session`, which has no auxiliary outputs, on `inputs`. Return `[jet_count, class_count]`, signal first."""
    return np.stack([np.ravel(session.run(None, jet)) for jet in inputs])
