"""The division of jets among workers and batches on the host."""

from dataclasses import replace

import numpy as np
import pytest

from ectsearch.data.jets import Jets
from ectsearch.data.loader import JetLoader
from ectsearch.data.schema import LABEL
from ectsearch.data.tasks import TASKS
from ectsearch.evaluation.scoring import Scorer
from tests.helpers.models import build_small_tagger, make_random_jets


def get_jet_keys(chunks):
    jets = Jets.concatenate(list(chunks))
    return list(zip(jets.jet["jet_pt"], jets.jet["jet_eta"], strict=True))


@pytest.mark.parametrize("task", ["flavour", "b-vs-c"])
@pytest.mark.parametrize("worker_count", [1, 2, 7])
def test_workers_partition_the_jets(small_dataset, task, worker_count):
    shards = small_dataset.splits["train"] + small_dataset.splits["valid"] + small_dataset.splits["test"]
    full_loader = JetLoader.from_disk(replace(small_dataset, splits={"train": shards, "valid": shards}), TASKS[task])
    columns = ["jet_pt", "jet_eta", "track_pt", LABEL]
    loaders = [replace(full_loader, rank=rank, worker_count=worker_count) for rank in range(worker_count)]

    all_keys = get_jet_keys(full_loader.iter_in_order("valid", columns))
    assert len(all_keys) == full_loader.count_jets("valid")
    assert [key for loader in loaders for key in get_jet_keys(loader.iter_in_order("valid", columns))] == all_keys

    keys_by_rank = [get_jet_keys(loader.iter_shuffled(0, 1, columns)) for loader in loaders]
    assert {len(keys) for keys in keys_by_rank} == {len(all_keys) // worker_count}
    assert len(set().union(*keys_by_rank)) == worker_count * len(keys_by_rank[0])
    assert keys_by_rank[0] != get_jet_keys(loaders[0].iter_shuffled(0, 2, columns))


def test_batched_scoring_preserves_jet_order(monkeypatch):
    scorer, jets = Scorer(build_small_tagger(), "fp32"), make_random_jets(np.arange(50) % 7)
    expected = scorer(jets)
    monkeypatch.setattr("ectsearch.evaluation.scoring.CPU_BATCH_ACTIVATION_COUNT", 500)
    np.testing.assert_allclose(scorer(jets), expected, atol=1e-5)
