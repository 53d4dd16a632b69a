"""`predict`, the MLflow model and `--data` for models with custom classes, collections and columns."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import uproot

from ectsearch import api
from ectsearch.data.loader import JetLoader
from ectsearch.data.schema import COLLECTION_INDEX, PAPER_SCHEMA
from ectsearch.data.tasks import get_task
from ectsearch.data.training_inputs import describe_inputs
from ectsearch.errors import UserError
from ectsearch.evaluation.scoring import Scorer
from ectsearch.ingest.prepare import prepare
from ectsearch.runs.other_data import adapt_dataset
from ectsearch.runs.overlap import get_removed_counts, record_used_jets, remove_used_jets
from ectsearch.runs.predict import build_score_schema, score_files
from ectsearch.search.pyfunc import _load_pyfunc
from ectsearch.training.checkpoint import Checkpoint
from tests.helpers import files
from tests.helpers.jets import read_split
from tests.helpers.rich import build_rich_model, load_rich_jets
from tests.helpers.rich_files import write_rich_file, write_rich_layout
from tests.helpers.runs import create_small_run

pytestmark = pytest.mark.slow

JET_COUNT = 100
LAYOUT_CHANGES = {"jets.targets.true_pt": "truth_pt", "jets.weight": "weight"}
NON_INPUT_BRANCHES = ("jet_flavour", "jet_b_hadrons", "event", "sample", "trk_truth_origin", "trk_truth_vertex")
NON_INPUT_BRANCHES += ("ip_pb", "ip_pc", "ip_pu", "truth_pt", "weight")
NEUTRAL_BRANCHES = ("neu_pt", "neu_eta", "neu_phi", "neu_photon")


def write_file(path, stop=JET_COUNT, **options):
    new_branches = {"truth_pt": lambda branches: branches["jet_pt"] * 1.1, "weight": lambda _: np.full(stop, 0.5)}
    return write_rich_file(path, 0, stop, **new_branches | options)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_file(tmp_path_factory.mktemp("source") / "jets.parquet", 600)


def prepare_source(source, directory, changes, seed=0):
    return prepare(source, directory / "data", layout=write_rich_layout(directory, LAYOUT_CHANGES | changes), seed=seed)


@pytest.fixture(scope="module")
def dataset(source):
    return prepare_source(source, source.parent, {})


def build_checkpoint(dataset, task_name="flavour", **changes):
    task = get_task(task_name, dataset.schema)
    model = build_rich_model(schema=dataset.schema, **changes)
    return Checkpoint(model, task, describe_inputs(JetLoader.from_disk(dataset, task)))


@pytest.fixture(scope="module")
def checkpoint(dataset):
    return build_checkpoint(dataset, max_tracks=6)


def predict_table(checkpoint, paths, **options):
    return pa.concat_tables(score_files(checkpoint, paths, **options))


def build_run(dataset, directory):
    config = SimpleNamespace(data_fingerprint=dataset.fingerprint)
    return SimpleNamespace(config=config, path=directory, used_jets_path=directory / "used.parquet")


def test_scores_need_no_truth_target_label_weight_spectator_or_reference(checkpoint, tmp_path):
    complete = predict_table(checkpoint, write_file(tmp_path / "complete.parquet"))
    assert complete.column_names == ["p_b", "p_c", "p_light", "p_tau"]
    expected = Scorer(checkpoint.model, "fp32")(load_rich_jets().slice(0, JET_COUNT))
    np.testing.assert_allclose(complete.to_pandas(), expected, atol=1e-5)
    path = write_file(tmp_path / "inputs.parquet", removed=NON_INPUT_BRANCHES)
    assert predict_table(checkpoint, path).equals(complete)

    (tmp_path / "model.pt").write_bytes(checkpoint.to_bytes())
    mlflow_scores = _load_pyfunc(str(tmp_path / "model.pt")).predict(pd.read_parquet(path))
    pd.testing.assert_frame_equal(mlflow_scores, complete.to_pandas(), check_exact=True)


def test_auxiliary_outputs_follow_the_stored_order_and_are_null_for_an_invalid_jet(checkpoint, tmp_path):
    is_invalid = np.arange(JET_COUNT) == 3
    path = write_file(tmp_path / "jets.parquet", jet_pt=lambda branches: np.where(is_invalid, -1, branches["jet_pt"]))
    table = predict_table(checkpoint, path, auxiliary=True)
    assert {column.null_count for column in table.columns} == {1}
    assert set(table.to_pylist()[3].values()) == {None}
    table, jets = table.drop_null(), load_rich_jets().take(np.flatnonzero(~is_invalid))
    _, outputs = Scorer(checkpoint.model, "fp32").predict_all(jets)
    np.testing.assert_allclose(table["p_b_hadron_count_2"], outputs["b_hadron_count"][:, 2], atol=1e-5)
    origin_lists = table["p_origin_1"].combine_chunks()
    track_counts = jets.filter_tracks(jets.track[COLLECTION_INDEX] == 0).track_counts
    assert origin_lists.value_lengths().to_pylist() == track_counts.tolist()
    np.testing.assert_allclose(origin_lists.flatten(), outputs["origin"][:, 1], atol=1e-5)
    assert np.isnan(origin_lists.flatten().to_numpy()).sum() == np.maximum(track_counts - 6, 0).sum() > 0
    assert table.schema.field("vertex_index").type == pa.list_(pa.float32())


def test_a_regression_is_written_under_its_targets_name(dataset, tmp_path):
    checkpoint = build_checkpoint(dataset, "true_pt", regression_target="true_pt", auxiliary_tasks=())
    path = write_file(tmp_path / "jets.parquet", removed=NON_INPUT_BRANCHES)
    table = predict_table(checkpoint, path)
    expected = Scorer(checkpoint.model, "fp32")(load_rich_jets().slice(0, JET_COUNT))
    assert table.column_names == ["true_pt"]
    np.testing.assert_allclose(table.to_pandas(), expected, rtol=1e-4)
    with pytest.raises(UserError, match="--auxiliary is set, but the model has no auxiliary task"):
        predict_table(checkpoint, path, auxiliary=True)


def test_only_the_papers_binary_tasks_have_a_single_score(checkpoint, dataset):
    for schema, expected in ((dataset.schema, ["p_b", "p_c"]), (PAPER_SCHEMA, ["p_b"])):
        assert build_score_schema(replace(checkpoint, task=get_task("b-vs-c", schema))).names == expected


def test_a_file_may_lack_only_the_excluded_inputs(checkpoint, dataset, tmp_path):
    path = write_file(tmp_path / "jets.parquet", removed=(*NEUTRAL_BRANCHES, "trk_pixel_hits"))
    with pytest.raises(UserError, match="neu_pt"):
        predict_table(checkpoint, path)
    checkpoint = build_checkpoint(dataset, exclude_inputs="neutrals,pixel_hits")
    expected = Scorer(checkpoint.model, "fp32")(load_rich_jets().slice(0, JET_COUNT))
    np.testing.assert_allclose(predict_table(checkpoint, path).to_pandas(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("branch", "factor", "message"),
    [
        ("trk_pixel_hits", 1000.0, "tracks.pixel_hits are outside the expected magnitudes"),
        ("trk_pixel_hits", 0.0, "100% of the values of the feature tracks.pixel_hits are 0"),
        ("neu_photon", np.nan, "100% of the values of the feature neutrals.is_photon are missing"),
        ("trk_lepton", np.nan, "tracks.lepton are outside its categories"),
        ("neu_pt", 0.001, r"lower quartile of \|neutrals.pt\||median magnitude"),
        ("trk_d0", 10.0, r"lower quartile of \|track_d0\|"),
    ],
)
def test_a_changed_unit_or_encoding_is_refused(checkpoint, tmp_path, branch, factor, message):
    path = write_file(tmp_path / "jets.parquet", **{branch: lambda branches: branches[branch] * factor})
    with pytest.raises(UserError, match=message):
        predict_table(checkpoint, path)


def test_fill_values_are_not_in_the_training_statistics(checkpoint):
    quartiles = checkpoint.inputs.quartiles
    assert [name for name in quartiles if name.startswith("neutrals")] == ["neutrals.pt"]
    assert quartiles["neutrals.pt"] > 1.5 and quartiles["track_d0"] > 0.005


def test_predict_skips_an_empty_file_unless_it_is_the_only_one(checkpoint, tmp_path):
    uproot.recreate(empty_path := tmp_path / "empty.root").close()
    assert len(predict_table(checkpoint, [empty_path, write_file(tmp_path / "jets.parquet")])) == JET_COUNT
    with pytest.raises(UserError, match=r"empty\.root: the file"):
        predict_table(checkpoint, empty_path)


def test_used_jets_are_removed_from_data_with_more_collections_and_quantities(source, dataset, tmp_path):
    changes = {"tracks": None, "truth": None, "jets.phi": None, "jets.mass": None}
    training_dataset = prepare_source(source, tmp_path, changes, seed=1)
    record_used_jets(run := build_run(training_dataset, tmp_path), training_dataset)
    reduced = remove_used_jets(dataset, [run])
    candidates, unused = (set(read_split(data, "test").jet["jet_pt"]) for data in (dataset, training_dataset))
    assert set(read_split(reduced, "test").jet["jet_pt"]) == candidates & unused
    assert sum(get_removed_counts(reduced, "test").values()) == len(candidates - unused) > 0
    assert sum(reduced.get_flavour_counts("test").values()) == len(candidates & unused)


def test_other_data_is_read_with_the_models_collections(source, dataset, checkpoint, tmp_path):
    neutrals = {"pt": "neu_pt", "eta": "neu_eta", "phi": "neu_phi", "features": {"is_photon": "neu_photon"}}
    collections = {"leptons": {"pt": "trk_pt", "valid": "trk_lepton > 0"}, "neutrals": neutrals}
    other_dataset = prepare_source(source, tmp_path, {"collections": collections})
    actual = read_split(adapt_dataset(build_run(dataset, tmp_path), checkpoint, other_dataset, False), "test")
    expected = read_split(dataset, "test")
    np.testing.assert_array_equal(actual.track_counts, expected.track_counts)
    np.testing.assert_equal(actual.track, expected.track)


def test_dataset_must_have_all_model_inputs_and_may_have_more(source, dataset, checkpoint, tmp_path):
    tracks_dataset = prepare_source(source, tmp_path, {"collections": None, "tracks.features.lepton": None})
    with pytest.raises(UserError, match=r"lacks inputs of the model: neutrals, tracks\.features\.lepton\."):
        adapt_dataset(build_run(dataset, tmp_path), checkpoint, tracks_dataset, True)
    run = build_run(tracks_dataset, tmp_path)
    actual = read_split(adapt_dataset(run, build_checkpoint(tracks_dataset), dataset, False), "test")
    expected = read_split(tracks_dataset, "test")
    assert actual.track.keys() - expected.track.keys() == {"tracks__lepton"}
    np.testing.assert_equal({name: actual.track[name] for name in expected.track}, expected.track)


def test_evaluate_gives_the_same_metrics_with_a_further_collection(tmp_path):
    path = files.write_zenodo(tmp_path / "jets.parquet", files.load_sample_jets(1000))
    run = create_small_run(tmp_path / "run", data=prepare(path, tmp_path / "data").path, step_count=0)
    layout = files.write_layout(tmp_path, "extends: zenodo\ncollections: {copies: {pt: trk_pt}}")
    other_dataset = prepare(path, tmp_path / "other", layout=layout)
    assert len(other_dataset.schema.collections) == 2
    actual, expected = (api.evaluate(run, data, latency=False).quality for data in (other_dataset.path, None))
    assert actual.auc == expected.auc
