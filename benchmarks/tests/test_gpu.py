"""The job runner and the dependencies of `benchmarks.gpu`, tested on a CPU."""

import subprocess
import sys
from functools import partial

import pytest
import torch

from benchmarks import gpu, gpu_throughput
from support.commands import create_small_dataset, get_environment

pytestmark = pytest.mark.slow

MINIMAL_DEPENDENCIES_SCRIPT = """
import sys
for name in "ray optuna mlflow uproot awkward h5py pydantic ruamel typer pandas".split():
    sys.modules[name] = None
import benchmarks.gpu
from ectsearch.data.dataset import DataSet
from ectsearch.training.bench import benchmark_models
_, throughputs = benchmark_models(DataSet.open(), batch_size=8, seconds=0)
print(sum(throughput.training > 0 and throughput.inference > 0 for throughput in throughputs))
"""


def test_benchmarks_require_only_torch_numpy_pyarrow_and_scikit_learn():
    command = [sys.executable, "-c", MINIMAL_DEPENDENCIES_SCRIPT]
    result = subprocess.run(command, capture_output=True, text=True, env=get_environment())
    assert result.stdout.strip() == "6", result.stderr


def test_failed_job_does_not_stop_other_jobs(tmp_path, capsys):
    jobs = {
        "missing arguments": gpu_throughput.prepare_training,
        "valid": partial(gpu_throughput.prepare_scoring, model="ect", recipe="best"),
    }
    assert not gpu.run_jobs(jobs, create_small_dataset(tmp_path).path)
    output = capsys.readouterr().out
    assert "missing arguments: FAILED" in output
    assert "valid: measured scoring" in output


@pytest.mark.parametrize("name", ["ect streamed", "dense ect uncompiled"])
def test_timed_job_warms_up(name, tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_throughput, "BASELINE_TRAINING_BATCH_SIZE", 4)
    monkeypatch.setattr(gpu_throughput, "BASELINE_SCORING_BATCH_SIZE", 4)
    dataset = create_small_dataset(tmp_path, jet_counts=(30, 30, 30))
    assert callable(gpu.get_jobs()[name](dataset, torch.device("cpu")))
