"""Compare the throughput of the packed models with padded baselines: `python -m benchmarks.models --help`.

Each baseline is optimised: precomputed features, batches cropped to their longest jet, a fused optimizer, and the same
precision and allocator settings as the packed model. The packed model's time includes features and vertex finding.
"""

import argparse
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from ectsearch.data.dataset import DataSet
from ectsearch.data.jets import Jets
from ectsearch.data.schema import LABEL
from ectsearch.device import hardware
from ectsearch.device.process import retain_freed_memory
from ectsearch.device.streams import upload_rows
from ectsearch.training.bench import POOL_JET_COUNT, build_from_recipe, build_workloads, measure_throughputs
from support.dense import DenseECT, build_dense_inputs
from support.peers import SaltTransformer, WeaverParT, WeaverParticleNet

MAX_TRACK_COUNT = 40
MICROBATCH_SIZE = 64


class Baseline(NamedTuple):
    packed_model: str  # the model that it is compared with
    build_model: Callable
    min_length: int  # the minimum padded length that it accepts, in tracks


BASELINES = {
    "dense": Baseline("ect", partial(DenseECT, exclude_padding=False), 2),
    "particlenet": Baseline("particlenet", WeaverParticleNet, 17),
    "part": Baseline("part", WeaverParT, 2),
    "salt": Baseline("ect", SaltTransformer, 2),
}


def build_padded_workloads(model, tagger, jets, min_length, precision):
    """Return a training and an inference function for the padded `model`. Each takes indices into `jets`."""
    device, track_counts = tagger.device, np.minimum(jets.track_counts, MAX_TRACK_COUNT)
    with torch.no_grad():
        dense_inputs = build_dense_inputs(tagger.cpu(), jets, MAX_TRACK_COUNT)
        *track_inputs, jet_inputs = (values.to(device) for values in dense_inputs)
    tagger.to(device)
    labels = torch.from_numpy(jets.jet[LABEL].astype(np.int64)).to(device)
    optimizer = torch.optim.Adam(model.to(device).parameters(), 5e-4, fused=True)

    def compute_logits_and_labels(indices):
        (device_indices,) = upload_rows([indices], device)
        length = max(min_length, track_counts[indices].max())
        batch = [values[:, :length][device_indices] for values in track_inputs] + [jet_inputs[device_indices]]
        with hardware.autocast(precision, device):
            return model(*batch).float(), labels[device_indices]

    def run_training_step(indices):
        model.train()
        optimizer.zero_grad()
        functional.cross_entropy(*compute_logits_and_labels(indices)).backward()
        optimizer.step()

    @torch.no_grad()
    def run_inference(indices):
        model.eval()
        compute_logits_and_labels(indices)[0].softmax(1)

    return run_training_step, run_inference


def run_in_microbatches(workload, indices):
    for microbatch in np.array_split(indices, max(1, len(indices) // MICROBATCH_SIZE)):
        workload(microbatch)


def regroup_into_long_jets(jets):
    """Return the tracks of `jets`, regrouped into jets of 30 to 40 tracks."""
    track_counts = np.random.default_rng(0).integers(30, 41, jets.track_counts.sum() // 40)
    jet_columns = {name: values[: len(track_counts)] for name, values in jets.jet.items()}
    track_columns = {name: values[: track_counts.sum()] for name, values in jets.track.items()}
    return Jets(track_counts, jet_columns, track_columns)


def compare_with_baseline(baseline_name, jets, options):
    """Print the training and inference throughput on `jets` of the baseline `baseline_name` and its packed model."""
    device = hardware.get_default_device()
    model_name, build_model, min_length = BASELINES[baseline_name]
    tagger, config = build_from_recipe(model_name, "paper", jets, device, precision=options.precision)
    models = {"eager": build_model(tagger)}
    if options.compiled:
        models["compiled"] = torch.compile(build_model(tagger))
    # Nearly every batch contains a jet of the maximum length, and a compiled model is fastest with a single shape.
    min_lengths = {"eager": min_length, "compiled": max(min_length, min(MAX_TRACK_COUNT, jets.track_counts.max()))}
    workload_pairs = {"packed": build_workloads(tagger, config, jets)} | {
        mode: build_padded_workloads(model, tagger, jets, min_lengths[mode], options.precision)
        for mode, model in models.items()
    }
    baseline_parameter_count = sum(parameter.numel() for parameter in models["eager"].parameters())
    print(
        f"{model_name} ({tagger.parameter_count:,} parameters) "
        f"against {baseline_name} ({baseline_parameter_count:,}), in jets/s"
    )
    for phase_index, phase in enumerate(("training", "inference")):
        workloads = {name: pair[phase_index] for name, pair in workload_pairs.items()}
        if phase == "inference" and device.type == "cpu":
            # The packed model scores in microbatches that fit in the CPU cache, so the baselines use them too.
            workloads |= {f"{mode} microbatched": partial(run_in_microbatches, workloads[mode]) for mode in models}
        if options.compiled:
            measure_throughputs(workloads, len(jets), options.batch_size, 0, device)  # Warm-up, to finish compiling.
        throughputs = measure_throughputs(workloads, len(jets), options.batch_size, options.seconds, device)
        packed_throughput = throughputs.pop("packed")
        comparisons = "".join(
            f"  {name} {throughput:,.0f} ({packed_throughput / throughput:.2f}x)"
            for name, throughput in throughputs.items()
        )
        print(f"  {phase:9} packed {packed_throughput:,.0f}{comparisons}", flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baselines", nargs="*", default=list(BASELINES), help=", ".join(BASELINES))
    parser.add_argument("--data", type=Path, help="a prepared data set; the bundled sample by default")
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "bf16"])
    parser.add_argument("--batch-size", type=int, default=512)
    parser.add_argument("--seconds", type=float, default=5, help="duration of each measurement")
    parser.add_argument("--compiled", action="store_true", help="also time the baseline under torch.compile")
    parser.add_argument("--long-jets", action="store_true", help="use 30 to 40 tracks per jet")
    return parser.parse_args()


def main():
    options = parse_arguments()
    retain_freed_memory()
    jets, device = DataSet.open(options.data).read_sample("train", POOL_JET_COUNT), hardware.get_default_device()
    precision = hardware.choose_precision(options.precision, device)
    print(f"{hardware.describe_device(device)}, {precision}, batch {options.batch_size}, load {os.getloadavg()[0]:.1f}")
    for baseline_name in options.baselines:
        compare_with_baseline(baseline_name, regroup_into_long_jets(jets) if options.long_jets else jets, options)


if __name__ == "__main__":
    main()
