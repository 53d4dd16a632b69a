"""The rejections of Salt's GN2, trained by `salt fit` for a given CPU time, beside those of ectsearch runs.

    python -m benchmarks.salt_gn2 DATA DIRECTORY --salt ENVIRONMENT/bin/salt --seconds 240 --runs RUN...

DATA is a prepared data set with the classes b, c and light, the per-track target `origin` and truth vertices.
ENVIRONMENT has `salt-ml` with its own dependencies, and `jsonargparse<4.47`: its
Lightning fails with version 5. Salt gets the same splits and measured inputs, GN2's derived
variables, its origin and vertexing tasks, its class weights and its one-cycle schedule, on one thread. In its
favour, it also gets the arcsinh of each impact parameter, and pads only to the 99th percentile of the item counts.

Only Salt's training steps count towards --seconds: its start-up and validation do not. The size and the learning rate
are selected by the charm rejection on the validation split. Finished trainings in DIRECTORY are reused. The step
counts come from a short timing, so keep the machine's load constant, and check the printed CPU times.
"""

import argparse
import hashlib
import json
import math
import os
import re
import shutil
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

import h5py
import hdf5plugin  # noqa: F401  # Salt writes its scores with the LZ4 filter
import numpy as np

from benchmarks.salt_inputs import JET_LABEL, ORIGIN_COUNT, ORIGIN_LABEL, VERTEX_LABEL, write_salt_inputs
from ectsearch.data.dataset import DataSet
from ectsearch.data.schema import JET_WEIGHT, LABEL, VERTEX_TASK
from ectsearch.data.tasks import get_task
from ectsearch.evaluation.metrics import Scores
from ectsearch.evaluation.roc import RocCurve

# The embedding width, layer count and head count. `gn2` has the published dimensions.
SIZES = {"gn2": (256, 4, 8), "medium": (64, 3, 4), "small": (32, 2, 2)}
WORKING_POINTS = {"c": 0.70, "light": 0.77}
WARM_UP_STEP_COUNT = 3
MODEL_NAME = "GN2"
SALT_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "PYTHONPATH": str(Path(__file__).parents[1]),  # for `benchmarks.salt_timer`
    # Salt imports Comet even without a logger.
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "COMET_ERROR_TRACKING_ENABLE": "false",
}


@dataclass(frozen=True)
class Candidate:
    """One training: a key of `SIZES`, the peak `learning_rate`, the `seed` and the schedule's `step_count`."""

    size: str
    learning_rate: float
    seed: int
    step_count: int

    @property
    def name(self):
        return f"{self.size}-lr{self.learning_rate:g}-seed{self.seed}-steps{self.step_count}"


def build_object(class_path, **arguments):
    return {"class_path": class_path, "init_args": arguments}


def build_model_config(size, collections, class_names):
    """Return Salt's `SaltModel` config for `size`, with the three tasks of GN2. The first collection is the tracks."""
    width, layer_count, head_count = SIZES[size]
    output_width = max(width // 2, 32)
    head = {"hidden_layers": [output_width, output_width // 2, output_width // 4], "activation": "SiLU"}
    track_head = head | {"context_size": output_width}
    classification = {"use_class_dict": True, "loss": {"class_path": "torch.nn.CrossEntropyLoss"}}
    tasks = [
        build_object(
            "salt.models.ClassificationTask",
            name="jets_classification",
            input_name="jets",
            label=JET_LABEL,
            class_names=class_names,
            dense_config=head | {"input_size": output_width, "output_size": len(class_names)},
            **classification,
        ),
        build_object(
            "salt.models.ClassificationTask",
            name="track_origin",
            input_name=collections[0],
            label=ORIGIN_LABEL,
            weight=0.5,
            dense_config=track_head | {"input_size": output_width, "output_size": ORIGIN_COUNT},
            **classification,
        ),
        build_object(
            "salt.models.VertexingTask",
            name="track_vertexing",
            input_name=collections[0],
            label=VERTEX_LABEL,
            weight=1.5,
            loss=build_object("torch.nn.BCEWithLogitsLoss", reduction="none"),
            dense_config=track_head | {"input_size": 2 * output_width, "output_size": 1},
        ),
    ]
    embedding = {"output_size": width, "hidden_layers": [width], "activation": "SiLU"}
    return build_object(
        "salt.models.SaltModel",
        init_nets=[{"input_name": name, "dense_config": embedding} for name in collections],
        encoder=build_object(
            "salt.models.Transformer",
            num_layers=layer_count,
            embed_dim=width,
            out_dim=output_width,
            attn_type="torch-math",
            attn_kwargs={"num_heads": head_count},
            dense_kwargs={"activation": "SiLU", "gated": True},
        ),
        pool_net=build_object("salt.models.GlobalAttentionPooling", input_size=output_width),
        tasks=build_object("torch.nn.ModuleList", modules=tasks),
    )


class SaltRunner:
    """Trains and scores candidates with Salt's command, on `dataset` as converted according to `options`."""

    def __init__(self, dataset, task, options):
        self._task, self._options = task, options
        settings = (dataset.fingerprint, task.name, options.length_quantile, options.origin_codes, options.batch_size)
        settings += () if options.plain_inputs else ("arcsinh",)
        self._directory = options.directory.resolve() / hashlib.sha256(repr(settings).encode()).hexdigest()[:8]
        self._variables, lengths = write_salt_inputs(dataset, task, self._directory, options)
        for (name, variables), length in zip(self._variables.items(), [1, *lengths], strict=True):
            print(f"{name} ({length} per jet): {' '.join(variables)}")
        self._class_names = [f"class{index}" for index in range(len(task.classes))]
        self._flavours = {
            split: task.select_jets(dataset.read_sample(split, 10**9, [LABEL, "track_pt"])).jet[LABEL]
            for split in ("valid", "test")
        }
        self.steps_per_epoch = sum(map(task.count_jets, dataset.splits["train"])) // options.batch_size

    def _run_command(self, directory, *arguments):
        log_path = directory / f"{arguments[0]}.log"
        with log_path.open("w") as log:
            command, environment = [self._options.salt.resolve(), *arguments], os.environ | SALT_ENVIRONMENT
            result = subprocess.run(command, cwd=directory, env=environment, stdout=log, stderr=log, check=False)
        if result.returncode:
            raise SystemExit(f"`salt {arguments[0]}` exited with status {result.returncode}. See {log_path}.")

    def _build_config(self, candidate, directory, trainer_overrides):
        # Salt draws batches in random order, so shortened epochs still cover the whole split.
        epoch_count = math.ceil(candidate.step_count / self.steps_per_epoch)
        rate, collections = candidate.learning_rate, list(self._variables)[1:]
        data = {
            "variables": self._variables,
            "train_file": str(self._directory / "train.h5"),
            "val_file": str(self._directory / "valid.h5"),
            "norm_dict": str(self._directory / "norm_dict.yaml"),
            "class_dict": str(self._directory / "class_dict.yaml"),
            "batch_size": self._options.batch_size,
            "num_workers": 0,
            "pin_memory": False,
        }
        trainer = {
            "max_epochs": epoch_count,
            "limit_train_batches": candidate.step_count // epoch_count,
            "accelerator": "cpu",
            "logger": False,
            "enable_progress_bar": False,
            "num_sanity_val_steps": 0,
            "default_root_dir": str(directory),
            "callbacks": [
                build_object("salt.callbacks.Checkpoint", monitor_loss="val/jets_classification_loss"),
                build_object("salt.callbacks.PredictionWriter"),
                build_object("benchmarks.salt_timer.StepTimer", path=str(directory / "durations.json")),
            ],
        }
        model = {
            "lrs_config": {"initial": rate / 5000, "max": rate, "end": rate / 50, "pct_start": 0.1},
            "model": build_model_config(candidate.size, collections, self._class_names),
        }
        model["lrs_config"]["weight_decay"] = 1e-5
        config = {"name": MODEL_NAME, "seed_everything": candidate.seed, "data": data, "model": model}
        return config | {"trainer": trainer | trainer_overrides}

    def fit_candidate(self, candidate, **trainer_overrides):
        """Train `candidate` unless that is done, and return the CPU seconds of each step."""
        directory = self._directory / candidate.name
        if not (directory / "durations.json").exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            (directory / "fit.yaml").write_text(json.dumps(self._build_config(candidate, directory, trainer_overrides)))
            self._run_command(directory, "fit", "--config", "fit.yaml", "--force", "--log_suffix", "run")
        return json.loads((directory / "durations.json").read_text())

    def compute_step_count(self, size):
        """Return the number of steps of `size` that fit the CPU time, from a short training."""
        candidate = Candidate(size, 1e-4, 0, WARM_UP_STEP_COUNT + self._options.timed_steps)
        durations = self.fit_candidate(candidate, limit_val_batches=2)
        return round(self._options.seconds / np.median(durations[WARM_UP_STEP_COUNT:]))

    def score_candidate(self, candidate, split):
        """Return the `Scores` of `split`, from the checkpoint with the lowest validation loss, as Salt selects it."""
        directory = self._directory / candidate.name
        run_path = directory / f"{MODEL_NAME}_run"
        checkpoint = min(run_path.glob("ckpts/*.ckpt"), key=lambda path: float(re.split("loss=", path.stem)[1]))
        path = checkpoint.with_name(f"{checkpoint.stem}__test_{split}.h5")
        marker_path = path.with_suffix(".done")
        if not marker_path.exists():
            arguments = ["--config", run_path / "config.yaml", "--ckpt_path", checkpoint]
            self._run_command(directory, "test", *arguments, "--data.test_file", self._directory / f"{split}.h5")
            marker_path.touch()
        with h5py.File(path) as file:
            jets = file["jets"][:]
        probabilities = np.stack([jets[f"{MODEL_NAME}_p{name}"] for name in self._class_names], axis=1)
        scores = Scores(self._task, probabilities, self._flavours[split])
        assert np.array_equal(jets[JET_LABEL], scores.targets), "Salt wrote the jets in another order"
        return scores


def print_rejections(title, scores):
    """Print the rejections of `scores` at `WORKING_POINTS` with their errors, and return their values."""
    rejections, cells = [], []
    for name, efficiency in WORKING_POINTS.items():
        curve = RocCurve.from_scores(scores, name)
        rejections.append(curve.compute_rejection(efficiency))
        cells.append(f"{name} at {efficiency:.0%}: {curve.measure_rejection(efficiency)}")
    print(f"{title}: {'; '.join(cells)}", flush=True)
    return rejections


def evaluate_candidate(runner, candidate, split):
    """Train `candidate`, then print and return its rejections on `split`."""
    durations = runner.fit_candidate(candidate)
    schedule = f"{len(durations) / runner.steps_per_epoch:.1f} epochs in {sum(durations):.0f} CPU s"
    return print_rejections(f"{split}, Salt {candidate.name}, {schedule}", runner.score_candidate(candidate, split))


def evaluate_ectsearch_run(path, dataset, task):
    """Print and return the test rejections of the best model of the run at `path`."""
    import torch

    from ectsearch.runs.evaluate import compute_fp32_scores
    from ectsearch.runs.run import Run

    run = Run.open(path)
    checkpoint = run.load_checkpoint(run.get_trial(None), torch.device("cpu"))
    if checkpoint.task != task:
        raise SystemExit(f"{path} has the task {checkpoint.task.name} on other classes than --task {task.name}.")
    return print_rejections(f"test, ectsearch {path}", compute_fp32_scores(checkpoint, dataset, "test"))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--salt", type=Path, required=True, help="the `salt` executable")
    parser.add_argument("--seconds", type=float, default=240, help="the CPU time of each training")
    parser.add_argument("--sizes", choices=SIZES, nargs="+", default=list(SIZES))
    parser.add_argument("--learning-rates", type=float, nargs="+", default=[1e-3, 3e-3, 1e-2])
    parser.add_argument("--seeds", type=int, default=3, help="the number of trainings of the selected candidate")
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--timed-steps", type=int, default=20, help="the steps that measure each size's speed")
    parser.add_argument("--length-quantile", type=float, default=0.99, help="of the item counts; Salt pads to it")
    parser.add_argument(
        "--origin-codes",
        type=int,
        nargs="+",
        default=[2, 3, 4, 5, 6, 7],
        help="ATLAS's code for each category of `origin`: 2 primary, 3 b, 4 b to c, 5 c, 6 τ, 7 other secondary",
    )
    parser.add_argument("--plain-inputs", action="store_true", help="omit the arcsinh of the impact parameters")
    parser.add_argument("--task", default="flavour")
    parser.add_argument("--runs", type=Path, nargs="*", default=[], help="ectsearch runs on DATA")
    return parser.parse_args()


def main():
    options = parse_options()
    dataset = DataSet.open(options.data)
    task = get_task(options.task, dataset.schema)
    auxiliary_tasks = dataset.schema.get_auxiliary_tasks(dataset.columns)
    if JET_WEIGHT in dataset.columns or not {VERTEX_TASK, "origin"}.issubset(auxiliary_tasks):
        raise SystemExit(f"{options.data} must have truth.track_vertex and the target origin, and no jets.weight.")
    runner = SaltRunner(dataset, task, options)
    step_counts = {size: runner.compute_step_count(size) for size in options.sizes}
    candidates = [
        Candidate(size, rate, 0, step_counts[size]) for size in step_counts for rate in options.learning_rates
    ]
    best = max(candidates, key=lambda candidate: evaluate_candidate(runner, candidate, "valid")[0])
    if best.learning_rate in (min(options.learning_rates), max(options.learning_rates)):
        print(f"The best learning rate, {best.learning_rate:g}, is at an end of --learning-rates. Extend the list.")
    repeats = [evaluate_candidate(runner, replace(best, seed=seed), "test") for seed in range(options.seeds)]
    salt_means = np.mean(repeats, axis=0)
    print(f"Mean of Salt's trainings: c {salt_means[0]:,.1f}; light {salt_means[1]:,.1f}")
    if options.runs:
        means = np.mean([evaluate_ectsearch_run(path, dataset, task) for path in options.runs], axis=0)
        for name, mean, ratio in zip(WORKING_POINTS, means, means / salt_means, strict=True):
            print(f"Mean {name} rejection of ectsearch: {mean:,.1f}, {ratio:.2f}x Salt's")


if __name__ == "__main__":
    main()
