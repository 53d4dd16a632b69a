"""A model applies its training layout and track selection to new files, and rejects incompatible ones."""

import json
import logging
import shutil
from pathlib import Path

import awkward as ak
import numpy as np
import onnxruntime
import pandas as pd
import pytest

from ectsearch import api
from ectsearch.data.distributions import LENGTH_COLUMNS
from ectsearch.data.jets import Jets, get_group_indices
from ectsearch.data.schema import LABEL
from ectsearch.errors import UserError
from ectsearch.evaluation.scoring import Scorer
from ectsearch.export.conventions import CONVENTIONS
from ectsearch.export.runtime import predict_probabilities
from ectsearch.runs.evaluate import compute_fp32_scores
from tests.helpers import files
from tests.helpers.jets import read_split, replace_columns
from tests.helpers.runs import create_small_run

TRAINING_JETS = files.load_sample_jets(3000)
JETS = files.load_sample_jets(3400).slice(3000, 3400)
LAYOUT = """\
extends: zenodo
units: {momentum: MeV}
jets: {pt: jet_pt * 1000, mass: jet_M * 1000}
tracks:
  pt: 1000 * trk_pt
  keep: [trk_pt > 2, "abs(trk_d0) < 1 or hypot(trk_z0, trk_eta - jet_eta) < 0.5"]
"""


def select_tracks(jets):
    track, jet_indices = jets.track, get_group_indices(jets.track_counts)
    is_near = np.hypot(track["track_z0"], track["track_eta"] - jets.jet["jet_eta"][jet_indices]) < 0.5
    is_kept = (track["track_pt"] > 2) & ((np.abs(track["track_d0"]) < 1) | is_near)
    counts = np.bincount(jet_indices[is_kept], minlength=len(jets))
    return Jets(counts, jets.jet, {name: values[is_kept] for name, values in track.items()})


def train_with_layout(directory, text, columns):
    layout = files.write_layout(directory, text)
    dataset = api.prepare(files.write_columns(directory / "train.root", columns), directory / "data", layout=layout)
    layout.unlink()
    return create_small_run(directory / "run", data=dataset.path)


def predict_scores(run, path, **options):
    api.predict(run, path, path.with_name("scores.parquet"), overwrite=True, **options)
    return pd.read_parquet(path.with_name("scores.parquet"))


def assert_scores(actual, run, jets):
    np.testing.assert_allclose(actual, Scorer(run.load_checkpoint().model, "fp32")(jets), atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train_with_layout(tmp_path_factory.mktemp("selected"), LAYOUT, files.build_zenodo_columns(TRAINING_JETS))


@pytest.fixture
def captured_log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ectsearch"), "propagate", True)
    return caplog


@pytest.mark.parametrize(
    ("name", "layout"),
    [("zenodo.root", None), ("zenodo.root", "zenodo"), ("jetset.h5", None), ("pfnano.root", None)],
)
@pytest.mark.slow
def test_predict_applies_track_selection_to_any_format(run, tmp_path, captured_log, name, layout):
    selected = select_tracks(JETS)
    assert_scores(predict_scores(run, files.WRITERS[name](tmp_path / name, JETS), layout=layout), run, selected)
    assert (
        f"{JETS.track_counts.sum() - selected.track_counts.sum():,} fails the layout's selection" in captured_log.text
    )


def test_evaluate_applies_track_selection_to_other_dataset(run, tmp_path):
    dataset = api.prepare(files.write_zenodo(tmp_path / "jets.root", JETS), tmp_path / "data")
    actual = compute_fp32_scores(run.load_checkpoint(), dataset, "test").probabilities
    assert_scores(actual, run, select_tracks(read_split(dataset, "test")))


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.slow
def test_onnx_graph_applies_track_selection(run, tmp_path, convention):
    session = onnxruntime.InferenceSession(api.export(run, tmp_path / "b.onnx", convention=convention).model)
    inputs = CONVENTIONS[convention](run.load_checkpoint().model.config, ("b", "c", "light"), "b").build_inputs(JETS)
    assert_scores(predict_probabilities(session, inputs), run, select_tracks(JETS))


@pytest.mark.slow
def test_mlflow_model_applies_layout_and_mismatch_checks(run, tmp_path):
    import mlflow.pyfunc

    from ectsearch.tracking.best_trial import save_mlflow_model

    def to_dataframe(jets):
        return pd.read_parquet(files.write_ectsearch(tmp_path / "jets.parquet", jets))

    save_mlflow_model(run.get_model_path(run.winner()), tmp_path / "model")
    model = mlflow.pyfunc.load_model(tmp_path / "model")
    jets_in_cm = replace_columns(JETS, track_z0=JETS.track["track_z0"] / 10)
    assert_scores(model.predict(to_dataframe(JETS)), run, select_tracks(JETS))
    with pytest.raises(UserError, match="track_z0"):
        model.predict(to_dataframe(jets_in_cm))
    model = mlflow.pyfunc.load_model(tmp_path / "model", model_config={"allow_mismatch": True})
    assert_scores(model.predict(to_dataframe(jets_in_cm)), run, select_tracks(jets_in_cm))


@pytest.mark.slow
def test_selection_on_column_outside_schema_is_never_skipped(tmp_path):
    def get_columns(jets):
        return files.build_zenodo_columns(jets) | {
            "trk_hits": ak.unflatten(jets.track["track_pt"] * 2, jets.track_counts)
        }

    text = LAYOUT.replace("trk_pt > 2", "trk_hits > 4")
    run = train_with_layout(tmp_path, text, get_columns(TRAINING_JETS))
    assert_scores(
        predict_scores(run, files.write_columns(tmp_path / "with_hits.root", get_columns(JETS))),
        run,
        select_tracks(JETS),
    )
    shard_path = run.open_dataset().path / "test-00000.parquet"
    assert api.predict(run, shard_path, tmp_path / "shard.parquet") == len(read_split(run.open_dataset(), "test"))
    with pytest.raises(UserError, match="lacks trk_hits"):
        predict_scores(run, files.write_zenodo(tmp_path / "without_hits.root", JETS))
    with pytest.raises(UserError, match="jetset cannot apply the cut on trk_hits"):
        predict_scores(run, files.write_jetset(tmp_path / "jets.h5", JETS))
    unselected_dataset = api.prepare(tmp_path / "with_hits.root", tmp_path / "unselected")
    with pytest.raises(UserError, match="does not apply the cut on trk_hits"):
        api.evaluate(run, unselected_dataset.path)
    with pytest.raises(UserError, match=r"cut on trk_hits.*--preselected-tracks"):
        api.export(run, tmp_path / "b.onnx")
    session = onnxruntime.InferenceSession(api.export(run, tmp_path / "b.onnx", preselected_tracks=True).model)
    assert "trk_hits" in json.loads(session.get_modelmeta().custom_metadata_map["ectsearch"])["preselection"][0]


@pytest.mark.slow
def test_layout_variant_keeps_its_sign_convention(tmp_path):
    jets_without_errors = replace_columns(TRAINING_JETS, track_d0_error=None, track_z0_error=None)
    run = train_with_layout(tmp_path, LAYOUT, files.build_zenodo_columns(jets_without_errors))
    assert_scores(predict_scores(run, files.write_alice(tmp_path / "alice.root", JETS)), run, select_tracks(JETS))


@pytest.mark.slow
def test_layout_missing_from_data_format_1_must_be_given(tmp_path):
    directory = shutil.copytree(Path(__file__).parents[1] / "stored" / "1" / "data", tmp_path / "data")
    dataset = api.DataSet.open(directory)
    dataset.origin["files"][0] |= {"layout": "cut.yaml", "left_out": {"tracks": {"fails the layout's selection": 9}}}
    dataset.write_manifest()
    run = create_small_run(tmp_path / "run", data=directory, step_count=0)
    path = files.write_zenodo(tmp_path / "jets.root", JETS)
    with pytest.raises(UserError, match=r"Add --layout cut\.yaml"):
        predict_scores(run, path)
    assert_scores(predict_scores(run, path, layout="zenodo"), run, JETS)
    assert_scores(predict_scores(run, path, allow_mismatch=True), run, JETS)
    with pytest.raises(UserError, match=r"tracks\.keep of cut\.yaml"):
        api.export(run, tmp_path / "b.onnx")


@pytest.mark.parametrize(
    ("column", "factor", "message"),
    [
        ("track_z0_error", np.nan, "track_z0_error is NaN, infinite or out of range in"),
        ("track_d0_error", -1, "track_d0_error is NaN, infinite or out of range in"),
        ("track_z0", 0, r"\|track_z0\|.*other units"),
        ("track_d0", -1, "opposite sign of track_d0"),
        *((column, factor, rf"\|{column}\|.*other units") for column in LENGTH_COLUMNS for factor in (0.1, 10)),
    ],
)
@pytest.mark.slow
def test_mismatch_is_rejected_unless_allowed(run, tmp_path, captured_log, column, factor, message):
    path = files.write_zenodo(tmp_path / "jets.root", replace_columns(JETS, **{column: factor * JETS.track[column]}))
    with pytest.raises(UserError, match=f"jets.root: .*{message}.*--allow-mismatch"):
        predict_scores(run, path)
    assert list(tmp_path.iterdir()) == [path]
    assert len(predict_scores(run, path, allow_mismatch=True)) == len(JETS)
    assert column in captured_log.text


def test_only_jet_phi_may_be_replaced_by_constant(run, tmp_path):
    path = files.write_zenodo(tmp_path / "jets.root", JETS)
    with pytest.raises(UserError, match="sets jet_mass to 0, but the model was trained on measured values"):
        predict_scores(run, path, layout=files.write_layout(tmp_path, "extends: zenodo\njets: {mass: 0}"))
    layout = files.write_layout(tmp_path, "extends: zenodo\njets: {phi: 0}\ntracks: {phi: trk_phi - jet_phi}")
    assert_scores(predict_scores(run, path, layout=layout), run, select_tracks(JETS))


@pytest.mark.slow
def test_other_physics_processes_and_single_jets_are_not_mismatches(run, tmp_path):
    samples = [JETS.take(np.flatnonzero(JETS.jet[LABEL] == code)) for code in range(3)]
    samples.append(replace_columns(JETS, jet_pt=20 * JETS.jet["jet_pt"], track_pt=5 * JETS.track["track_pt"]))
    samples += JETS.slice(0, 30).iter_batches(1)
    for index, jets in enumerate(samples):
        files.write_ectsearch(tmp_path / f"jets{index}.parquet", jets)
    assert api.predict(run, tmp_path, tmp_path / "scores.parquet") == sum(map(len, samples))


@pytest.mark.slow
def test_dataset_in_other_units_is_rejected_by_every_command(run, tmp_path, captured_log):
    jets = replace_columns(JETS, **{name: 0.1 * JETS.track[name] for name in LENGTH_COLUMNS})
    data = api.prepare(files.write_zenodo(tmp_path / "cm.root", jets), tmp_path / "data").path
    for command in (
        lambda: api.evaluate(run, data),
        lambda: api.report(run, tmp_path / "report.html", data=data),
        lambda: api.export(run, tmp_path / "b.onnx", data=data),
    ):
        with pytest.raises(UserError, match=r"--data .*other units.*--allow-mismatch"):
            command()
    assert api.evaluate(run, data, latency=False, allow_mismatch=True).jet_counts["b"]
    assert "other units" in captured_log.text


def test_small_sample_with_z_offset_is_not_mismatch(run, tmp_path):
    jets = JETS.take(np.argsort(-JETS.track_counts)[:5])
    jets = replace_columns(jets, track_z0=jets.track["track_z0"] + np.float32(6))
    assert len(predict_scores(run, files.write_zenodo(tmp_path / "jets.root", jets))) == 5
