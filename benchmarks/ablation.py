"""Change one setting of a recipe at a time and print validation metrics: `python -m benchmarks.ablation DATA`."""

import argparse
import math
from pathlib import Path

from ectsearch.data.dataset import DataSet
from ectsearch.data.loader import JetLoader
from ectsearch.data.tasks import TASKS
from ectsearch.device.hardware import get_default_device
from ectsearch.device.process import retain_freed_memory
from ectsearch.options import TuneOptions
from ectsearch.search.config import build_search_config
from ectsearch.search.settings import build_trial_config
from ectsearch.training.trainer import Trainer

DEFAULT_ABLATIONS = [
    "",
    "features=paper",
    "crossings=false",
    "optimizer=adam",
    "vertex_loss=0",
    "mirror=false",
    "charm_weight=1",
]
METRIC_NAMES = ("loss", "auc", "c_rejection_70", "light_rejection_85")


def train_model(dataset, overrides, max_epochs, recipe="best", seed=0):
    """Train ECT on `dataset` with the settings of `recipe` and `overrides`, without Ray, and return the `Trainer`."""
    options = TuneOptions(
        "ect",
        settings={name: value for name, value in overrides.items() if value != "truth"},
        task="flavour",
        recipe=recipe,
        max_epochs=max_epochs,
        seed=seed,
        truth_vertices=overrides.get("vertices") == "truth",
    )
    trial_config = build_trial_config(build_search_config("train", options, dataset), {}, seed)
    trainer = Trainer(trial_config, JetLoader.from_disk(dataset, TASKS["flavour"]), get_default_device())
    while not trainer.is_finished:
        trainer.run_epoch()
    return trainer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("ablations", nargs="*", default=DEFAULT_ABLATIONS, metavar="KEY=VALUE")
    parser.add_argument("--max-epochs", type=int, default=2)
    parser.add_argument("--recipe", default="best")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE", help="settings applied to every ablation")
    options = parser.parse_args()
    retain_freed_memory()
    for ablation in options.ablations:
        overrides = dict(assignment.split("=") for assignment in [*options.set, ablation] if assignment)
        trainer = train_model(DataSet.open(options.data), overrides, options.max_epochs, options.recipe)
        metrics = trainer.history[trainer.best_epoch - 1]
        columns = (f"{name} {metrics.get(name, math.nan):.4g}" for name in METRIC_NAMES)
        print(f"{ablation or 'none':24}", *columns, sep="  ", flush=True)


if __name__ == "__main__":
    main()
