"""Compare the latency of ectsearch's and weaver's ONNX exports at the published sizes, on one thread at batch size 1.

    python -m benchmarks.onnx_latency [--data DATA] [--rounds N]

The conditions favour weaver. Its graph takes precomputed features, whereas ectsearch's takes raw tracks and also finds
vertices. Its jets have minimal padding, its batch size is fixed at 1, and the baseline is the faster of its exports at
the two experiments' opsets.
"""

import argparse
import io
import statistics
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import torch
from onnxruntime.tools.onnx_model_utils import make_dim_param_fixed
from weaver.nn.model.ParticleNet import ParticleNet
from weaver.nn.model.ParticleTransformer import ParticleTransformer

from ectsearch.data.dataset import DataSet
from ectsearch.data.schema import FLAVOURS
from ectsearch.device.hardware import describe_device
from ectsearch.export.conventions import CONVENTIONS
from ectsearch.export.graph import build_onnx_graph
from ectsearch.export.runtime import open_session
from ectsearch.models.config import ModelConfig
from ectsearch.models.tagger import Tagger
from support.dense import build_dense_inputs

CONFIGS = (ModelConfig("particlenet", depth=3), ModelConfig("part", depth=8))
TIMED_JET_COUNT = 64


def build_weaver_model(tagger):
    """Build weaver's equivalent of `tagger`. Its defaults are the published sizes, except for ParticleNet's blocks."""
    input_size, class_count = tagger.features.sizes.tracks, tagger.config.classes
    if tagger.config.model == "part":
        return ParticleTransformer(input_size, class_count, for_inference=True)
    blocks = [(tagger.config.k, (channels,) * 3) for channels in (64, 128, 256)]
    return ParticleNet(input_size, class_count, blocks, [(256, 0.1)], use_fusion=False, for_inference=True)


def build_weaver_inputs(tagger, jet):
    """Return weaver's input tensors for `jet`. Its ParticleNet always takes k neighbours, so it needs k + 1 slots."""
    is_part = tagger.config.model == "part"
    slot_count = max(jet.track_counts[0], 1 if is_part else tagger.config.k + 1)
    tracks, points, mask, _ = build_dense_inputs(tagger, jet, slot_count)
    eta, phi, pt = points.unbind(2)
    if is_part:
        momenta = pt[:, None] * torch.stack([phi.cos(), phi.sin(), eta.sinh(), eta.cosh()], dim=1)
        inputs = {"features": tracks.mT, "vectors": momenta}
    else:
        inputs = {"points": torch.stack([eta, phi], dim=1), "features": tracks.mT}
    return {name: values.float().contiguous().numpy() for name, values in (inputs | {"mask": mask[:, None]}).items()}


def export_weaver_model(model, example, opset):
    """Export `model` as `weaver --export-onnx` does, by tracing two jets, then fix the batch size at 1."""
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.eval(),
            tuple(torch.from_numpy(values).repeat(2, 1, 1) for values in example.values()),
            buffer,
            input_names=list(example),
            output_names=["softmax"],
            dynamic_axes={name: {0: "N", 2: "n"} for name in example} | {"softmax": {0: "N"}},
            opset_version=opset,
            dynamo=False,
        )
    graph = onnx.load_from_string(buffer.getvalue())
    make_dim_param_fixed(graph.graph, "N", 1)
    return graph.SerializeToString()


def build_sessions(tagger, samples):
    """Return a mapping from the name of each export to its session and its inputs for each of `samples`."""
    sessions = {}
    weaver_inputs_by_sample = {
        name: [build_weaver_inputs(tagger, jet) for jet in jets.iter_batches(1)] for name, jets in samples.items()
    }
    for name, convention_class in CONVENTIONS.items():
        convention = convention_class(tagger.config, FLAVOURS, "timed")
        inputs_by_sample = {sample: convention.build_inputs(jets) for sample, jets in samples.items()}
        sessions[name] = open_session(build_onnx_graph(tagger, convention).SerializeToString()), inputs_by_sample
        graph = export_weaver_model(
            build_weaver_model(tagger), weaver_inputs_by_sample["7 tracks"][0], convention_class.opset
        )
        sessions[f"weaver {convention_class.opset}"] = open_session(graph), weaver_inputs_by_sample
    return sessions


def measure_latencies(sessions, sample, round_count):
    """Return the median over rounds of the mean µs per jet, with the exports interleaved, after one warm-up round."""
    times = {name: [] for name in sessions}
    for _ in range(round_count + 1):
        for name, (session, inputs) in sessions.items():
            start_time = time.perf_counter()
            for jet in inputs[sample]:
                session.run(None, jet)
            times[name].append(1e6 * (time.perf_counter() - start_time) / len(inputs[sample]))
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a prepared data set; by default the bundled sample")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    jets = DataSet.open(arguments.data).read_sample("valid", 2000)
    mixed_jets = jets.slice(0, TIMED_JET_COUNT)
    samples = {
        "7 tracks": jets.take(np.flatnonzero(jets.track_counts == 7)[:TIMED_JET_COUNT]),
        f"validation jets, mean {mixed_jets.track_counts.mean():.1f} tracks": mixed_jets,
    }
    print(f"ONNX Runtime {onnxruntime.__version__}, {describe_device(torch.device('cpu'))}; µs per jet\n")
    for config in CONFIGS:
        torch.manual_seed(0)
        tagger = Tagger(config).eval()
        tagger.features.fit(jets)
        sessions = build_sessions(tagger, samples)
        for sample in samples:
            times = measure_latencies(sessions, sample, arguments.rounds)
            weaver_times = {name: value for name, value in times.items() if name not in CONVENTIONS}
            results = (
                f"{name} {times[name]:.0f} ({min(weaver_times.values()) / times[name]:.2f}x)" for name in CONVENTIONS
            )
            baselines = (f"{name.replace(' ', ' at opset ')}: {value:.0f}" for name, value in weaver_times.items())
            print(f"{config.model}, {sample}: {', '.join(results)}; {', '.join(baselines)}")


if __name__ == "__main__":
    main()
