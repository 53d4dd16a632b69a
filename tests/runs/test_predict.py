"""Scoring input files with `predict`."""

import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from ectsearch import api
from ectsearch.data.jets import Jets
from ectsearch.data.schema import ERROR_COLUMNS
from ectsearch.errors import UserError
from ectsearch.evaluation.scoring import Scorer
from ectsearch.training.recipes import get_recipe
from support.commands import run_ectsearch
from tests.helpers import files
from tests.helpers.models import make_random_jets
from tests.helpers.runs import create_small_run

JETS = files.load_sample_jets(200)


@pytest.fixture(scope="module", params=["best", "paper"])
def run(request, tmp_path_factory, small_dataset):
    settings = {"features": "paper", "vertices": "finder"} | get_recipe(request.param, "ect", "flavour").settings
    return create_small_run(tmp_path_factory.mktemp("run"), data=small_dataset.path, **settings)


def predict_scores(run, file):
    output_path = file.with_name(f"{file.name}.scores.parquet")
    api.predict(run, file, output_path)
    return pd.read_parquet(output_path)


@pytest.mark.slow
def test_scores_do_not_depend_on_truth_or_labels(run, tmp_path):
    labelled_scores = predict_scores(run, files.write_zenodo(tmp_path / "labelled.root", JETS))
    unlabelled_scores = predict_scores(
        run, files.write_zenodo(tmp_path / "unlabelled.root", JETS, labels=False, truth=False)
    )
    assert list(labelled_scores) == ["p_b", "p_c", "p_light"]
    assert labelled_scores["p_b"].std() > 0.01
    pd.testing.assert_frame_equal(unlabelled_scores, labelled_scores, check_exact=True)


@pytest.mark.parametrize("name", files.WRITERS)
@pytest.mark.slow
def test_all_layouts_give_same_scores_in_input_order(run, tmp_path, name):
    actual = predict_scores(run, files.WRITERS[name](tmp_path / name, JETS, labels=False))
    np.testing.assert_allclose(actual, Scorer(run.load_checkpoint().model, "fp32")(JETS), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_each_jet_gets_row_regardless_of_track_count_and_order(run, tmp_path):
    jets = make_random_jets([0, 1, 60, 5, 41])
    jets.jet["jet_pt"][3] = np.nan
    reversed_indices = np.concatenate(
        [np.arange(start, stop)[::-1] for start, stop in zip(jets.offsets, jets.offsets[1:], strict=False)]
    )
    reversed_jets = Jets(
        jets.track_counts,
        jets.jet,
        {name: values[reversed_indices].astype(np.float64) for name, values in jets.track.items()},
    )
    reversed_jets.track["track_phi"] %= 2 * np.pi
    expected, actual = (
        predict_scores(run, files.write_zenodo(tmp_path / f"{index}.root", variant, labels=False, truth=False))
        for index, variant in enumerate((jets, reversed_jets))
    )
    assert expected["p_b"].isna().tolist() == [False, False, False, True, False]
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_truth_model_requires_truth_columns_and_warns(tmp_path, small_dataset):
    run = create_small_run(tmp_path / "run", data=small_dataset.path, task="b-vs-c", vertices="truth")
    result = run_ectsearch(
        "predict", run.path, files.write_zenodo(tmp_path / "a.root", JETS), "--out", tmp_path / "a.parquet"
    )
    assert "TRUTH VERTICES" in result.stderr
    assert list(pd.read_parquet(tmp_path / "a.parquet")) == ["p_b"]
    with pytest.raises(UserError, match="needs truth vertices"):
        predict_scores(run, files.write_zenodo(tmp_path / "no_truth.root", JETS, truth=False))


def test_error_leaves_no_output_and_overwrites_no_file(run, tmp_path):
    jets_without_errors = replace(
        JETS, track={name: values for name, values in JETS.track.items() if name not in ERROR_COLUMNS}
    )
    valid_path, invalid_path = (
        files.write_zenodo(tmp_path / "valid.root", JETS),
        files.write_zenodo(tmp_path / "no_errors.root", jets_without_errors),
    )
    with pytest.raises(UserError, match=r"no_errors\.root: the model needs track errors"):
        api.predict(run, [valid_path, invalid_path], tmp_path / "scores.parquet")
    assert set(tmp_path.iterdir()) == {valid_path, invalid_path}
    (tmp_path / "existing.parquet").touch()
    with pytest.raises(UserError, match="--overwrite"):
        api.predict(run, valid_path, tmp_path / "existing.parquet")
    with pytest.raises(UserError, match="one of the inputs"):
        api.predict(run, valid_path, valid_path, overwrite=True)


def test_output_must_be_parquet_and_not_an_input(run, tmp_path):
    content = files.write_zenodo(tmp_path / "jets.parquet", JETS).read_bytes()
    for inputs in (tmp_path, f"{tmp_path}/*.parquet"):
        with pytest.raises(UserError, match="one of the inputs"):
            api.predict(run, inputs, tmp_path / "jets.parquet", overwrite=True)
    with pytest.raises(UserError, match=r"ends in \.root, but scores are Parquet"):
        api.predict(run, tmp_path, tmp_path / "scores.root")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]


@pytest.mark.slow
def test_deleting_other_trial_does_not_change_winner(tmp_path, small_dataset):
    run = create_small_run(tmp_path, data=small_dataset.path, trial_count=3, step_count=0)
    run.selection_path.write_text('{"table": "trials", "id": 1}')
    shutil.rmtree(tmp_path / "trials" / "0000")
    assert run.winner().id == 1
