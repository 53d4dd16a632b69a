"""Training and scoring with several collections, custom columns, jet weights and regressions."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ectsearch.cluster.forecast import _measure_cost
from ectsearch.data.jets import Jets, get_group_indices, get_indices_within_groups
from ectsearch.data.loader import JetLoader
from ectsearch.data.schema import COLLECTION_INDEX, JET_WEIGHT, LABEL, SPLITS, Column
from ectsearch.data.tasks import get_task
from ectsearch.evaluation import scoring
from ectsearch.evaluation.scoring import Scorer
from ectsearch.models.packed import HostBatch
from ectsearch.options import TuneOptions
from ectsearch.search.config import build_search_config
from ectsearch.search.settings import build_trial_config
from ectsearch.training import bench
from ectsearch.training.augment import mirror_columns
from ectsearch.training.step import Stepper
from ectsearch.training.trainer import Trainer
from tests.helpers.rich import RICH_SCHEMA, build_rich_model, load_rich_jets, write_dataset

CPU = torch.device("cpu")
TINY_SETTINGS = {"k": 4, "width": 8, "heads": 2, "depth": 1, "precision": "fp32", "batch_size": 64}


def write_small_dataset(directory, weights=None):
    """Write 256 jets, with `weights` if given, as each of the splits."""
    jets = load_rich_jets().slice(0, 256)
    jets = jets if weights is None else replace(jets, jet=jets.jet | {JET_WEIGHT: weights})
    return write_dataset(directory, dict.fromkeys(SPLITS, jets))


def build_trainer(dataset, task="flavour", **settings):
    options = TuneOptions("ect", task=task, settings=TINY_SETTINGS | settings, max_epochs=3)
    trial_config = build_trial_config(build_search_config("train", options, dataset), {}, 0)
    return Trainer(trial_config, JetLoader.from_disk(dataset, get_task(task, dataset.schema)), CPU)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_small_dataset(tmp_path_factory.mktemp("rich") / "data")


@pytest.mark.slow
def test_regression_and_auxiliary_tasks_converge(dataset):
    trainer = build_trainer(dataset, "true_pt", lr=0.03, batch_size=16, width=16)
    first_metrics, _, last_metrics = (trainer.run_epoch() for _ in range(3))
    assert last_metrics["r2"] > max(0.5, first_metrics["r2"])
    assert last_metrics["train_r2"] > 0.5
    assert last_metrics["origin_accuracy"] > 0.5
    assert {"vertex_f1", "b_hadron_count_accuracy"} <= last_metrics.keys()


@pytest.mark.slow
def test_cached_normalization_depends_on_inputs_and_targets(dataset):
    log_targets = np.log(dataset.read_sample("train", 256).jet["jets__true_pt"])
    build_trainer(dataset, true_pt_loss=0)
    for exclude_inputs in ("is_photon", "neutrals", "none", "none"):
        scaler = build_trainer(dataset, exclude_inputs=exclude_inputs).model.get_heads()["true_pt"].target_scaler
        assert float(scaler.mean) == pytest.approx(log_targets.mean(), rel=1e-5)
        assert float(scaler.standard_deviation) == pytest.approx(log_targets.std(), rel=1e-5)


@pytest.mark.parametrize("scale", [1e-60, 1e60])
def test_jet_weights_multiply_the_training_weights_at_any_scale(tmp_path, scale):
    labels = load_rich_jets().jet[LABEL][:256]
    weights = np.array([4.0, 3, 1, 0])[labels]
    trainer = build_trainer(write_small_dataset(tmp_path / "data", scale * weights), reweight=False, charm_weight=0.5)
    batches = []
    trainer.epoch_runner.stepper.loss.register_forward_pre_hook(lambda _, inputs: batches.append(inputs[0].columns))
    next(trainer.epoch_runner.train_epoch(0, np.random.default_rng(0)))
    expected = np.array([4, 1.5, 1, 0])[batches[0][LABEL].numpy()] / weights.mean()
    np.testing.assert_allclose(batches[0]["weight"], expected, rtol=1e-6)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_mirror_applies_parities_and_keeps_sentinels(convert):
    custom_columns = [
        Column("jets", "even"),
        Column("jets", "z_odd", "target", parity=(-1, 1)),
        Column("tracks", "phi_odd", sentinel=-999, parity=(1, -1)),
        Column("tracks", "both_odd", parity=(-1, -1)),
    ]
    columns = {column.key: convert(np.array([1, 2, 3, -999], np.float32)) for column in custom_columns}
    signs = convert(np.array([[1, -1, -1, 1], [-1, 1, -1, -1]], np.int8))
    mirrored_columns = mirror_columns(columns, signs, lambda per_jet: per_jet, custom_columns)
    assert {name: values.tolist() for name, values in mirrored_columns.items()} == {
        "jets__z_odd": [1, -2, -3, -999],
        "tracks__phi_odd": [-1, 2, -3, -999],
        "tracks__both_odd": [-1, -2, 3, 999],
    }
    assert all(values.dtype == columns["jets__even"].dtype for values in mirrored_columns.values())


def test_predict_all_has_a_row_for_every_item(monkeypatch):
    monkeypatch.setattr(scoring, "CPU_BATCH_ACTIVATION_COUNT", 5000)
    model, jets = build_rich_model(max_tracks=4), load_rich_jets().slice(0, 40)
    scores, predictions = Scorer(model, "fp32").predict_all(jets)
    batch = HostBatch.from_jets(jets, model.config).to("cpu")
    with torch.no_grad():
        expected_scores, expected = model.predict_all(batch)
    np.testing.assert_allclose(scores, expected_scores, atol=1e-5)
    np.testing.assert_allclose(predictions["b_hadron_count"], expected["b_hadron_count"], atol=1e-5)
    is_read = get_indices_within_groups(jets.filter_tracks(jets.track[COLLECTION_INDEX] == 0).track_counts) < 4
    for name in ("origin", "vertex"):
        assert np.array_equal(np.isnan(predictions[name]).all(1), ~is_read)
        expected_rows = expected[name][batch.columns[COLLECTION_INDEX] == 0]
        np.testing.assert_allclose(predictions[name][is_read], expected_rows, atol=1e-5)


@pytest.mark.parametrize("jet_count", [0, 5])
def test_predict_all_gives_nan_for_an_excluded_collection(jet_count):
    jets = load_rich_jets().slice(0, jet_count)
    scores, predictions = Scorer(build_rich_model(exclude_inputs="tracks"), "fp32").predict_all(jets)
    assert scores.shape == (jet_count, 4)
    assert predictions["origin"].shape == ((jets.track[COLLECTION_INDEX] == 0).sum(), 6)
    assert np.isnan(predictions["origin"]).all()


class TensorSizeRecorder(TorchDispatchMode):
    """Records the element count of every tensor that an operator returns."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.sizes += [tensor.numel() for tensor in tree_leaves(result) if isinstance(tensor, torch.Tensor)]
        return result


def measure_step_sizes(model, constituent_count):
    """Return the largest and the summed tensor sizes of a step on 4 jets with `constituent_count` items each."""
    source, track_counts = load_rich_jets(), np.full(4, constituent_count)
    collection_indices = get_group_indices(np.full(8, constituent_count // 2)) % 2
    rows = [np.flatnonzero(source.track[COLLECTION_INDEX] == index)[: track_counts.sum()] for index in range(2)]
    track_columns = {name: values[np.choose(collection_indices, rows)] for name, values in source.track.items()}
    jets = Jets(track_counts, source.slice(0, 4).jet, track_columns)
    settings = TINY_SETTINGS | {"max_tracks": 64, "vertices": "finder", "optimizer": "adam"}
    tagger, config = bench.build_from_recipe(model, "best", jets, CPU, schema=RICH_SCHEMA, **settings)
    stepper, jets = Stepper(tagger, config), bench.build_training_pool(jets, tagger.config)
    assert jets.track_counts.tolist() == track_counts.tolist()
    with TensorSizeRecorder() as recorder:
        stepper(jets, config.lr)
    return np.array([max(recorder.sizes), sum(recorder.sizes)])


@pytest.mark.slow
@pytest.mark.parametrize("model", ["ect", "particlenet", "part"])
def test_memory_grows_no_faster_than_the_pair_count(model):
    assert (measure_step_sizes(model, 128) <= 4 * measure_step_sizes(model, 64)).all()


@pytest.mark.slow
def test_bench_runs_on_unlabelled_data(tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "MIN_ROUND_COUNT", 1)
    monkeypatch.setattr(bench, "BUILTIN_MODELS", ["particlenet"])
    jets = load_rich_jets().slice(0, 32)
    jets = replace(jets, jet=jets.jet | {LABEL: np.zeros(32, np.int8)})
    dataset = write_dataset(tmp_path / "data", dict.fromkeys(SPLITS, jets), replace(RICH_SCHEMA, classes=("all",)))
    _, results = bench.benchmark_models(dataset, 4, 0)
    assert [(result.recipe, result.training > 0) for result in results] == [("paper", True), ("best", True)]


@pytest.mark.slow
@pytest.mark.parametrize("task", ["tau-vs-light", "true_pt"])
def test_dry_run_measures_the_model_of_the_task(dataset, task, monkeypatch):
    monkeypatch.setattr("ectsearch.cluster.forecast.TIMING_SECONDS", 0)
    monkeypatch.setattr(bench, "MIN_ROUND_COUNT", 1)
    config = build_search_config("train", TuneOptions("ect", task=task, settings=TINY_SETTINGS), dataset)
    trainer = build_trainer(dataset, task)
    assert _measure_cost(config, {}, trainer.loader, 1, CPU)[1] == 4 * trainer.model.parameter_count
