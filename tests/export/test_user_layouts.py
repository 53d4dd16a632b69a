"""Export of runs that were trained on a user's layout, compared with `predict` on the same file."""

import json

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
import typer
import uproot
import yaml
from typer.testing import CliRunner

from ectsearch import api
from ectsearch.cli.export import export
from tests.helpers.rich import RICH_PATH
from tests.helpers.runs import create_small_run

pytestmark = pytest.mark.slow

NEUTRALS = {"pt": "neu_pt", "eta": "neu_eta", "phi": "neu_phi"}
LAYOUT = {
    "tree": "jets",
    "units": {"momentum": "GeV", "length": "mm"},
    "jets": {"pt": "jet_pt", "eta": "jet_eta", "phi": "jet_phi", "targets": {"mass": "jet_mass"}},
    "label": {"column": "jet_flavour", "classes": {"quark": 0, "gluon": 21}},
    "collections": {
        "neutrals": NEUTRALS
        | {"keep": "neu_pt > 1.5", "max_count": 3, "targets": {"photon": {"value": "neu_photon", "categories": [0, 1]}}}
    },
}
JET_COUNT = 100


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("neutrals")
    (directory / "layout.yaml").write_text(yaml.safe_dump(LAYOUT, sort_keys=False))
    return api.prepare(RICH_PATH, directory / "data", layout=directory / "layout.yaml").path


def run_graph_on_file(path):
    """Return the outputs of the generic graph at `path` for the first `JET_COUNT` jets of the input file."""
    session = onnxruntime.InferenceSession(path)
    interface = json.loads(path.with_suffix(".interface.json").read_bytes())
    jet_names, neutral_names = (tensor["variables"] for tensor in interface["inputs"])
    columns = uproot.open(RICH_PATH)["jets"].arrays(entry_stop=JET_COUNT)
    return [
        session.run(
            None,
            {
                "jet_features": np.float32([[jet[f"jet_{name}"] for name in jet_names]]),
                "neutrals": np.float32([jet[f"neu_{name}"] for name in neutral_names]).T,
            },
        )
        for jet in columns.to_list()
    ]


def predict_file(run, path):
    api.predict(run, RICH_PATH, path, precision="fp32")
    return pq.read_table(path).slice(0, JET_COUNT)


def test_quark_gluon_tagger_on_neutrals_matches_predict(data_directory, tmp_path):
    run = create_small_run(
        tmp_path / "run", model="particlenet", data=data_directory, step_count=2, vertices="none", photon_loss=1.0
    )

    result = api.export(run, tmp_path / "qg.onnx", convention="generic", auxiliary=True)

    scores = [outputs[0][0, 0] for outputs in run_graph_on_file(result.model)]
    np.testing.assert_allclose(scores, predict_file(run, tmp_path / "scores.parquet")["p_quark"], atol=1e-5)
    assert result.discriminant == "ln(p_quark / p_gluon)"
    # The fourth synthetic jet has 40 neutrals, of which `max_count` are kept.
    photon_probabilities = json.loads(result.reference.read_bytes())["jets"][3]["outputs"]["photon"]
    assert (photon_probabilities["shape"], photon_probabilities["values"].count(None)) == ([40, 2], 2 * 37)


def test_regression_matches_predict_and_has_no_working_points(data_directory, tmp_path):
    run = create_small_run(
        tmp_path / "run", model="particlenet", task="mass", data=data_directory, step_count=2, vertices="none"
    )
    app, path = typer.Typer(), tmp_path / "out" / "mass.onnx"
    app.command()(export)

    invocation = CliRunner().invoke(app, [str(run.path), "--out", str(path), "--for", "generic"])

    assert invocation.exit_code == 0
    assert "Cuts" not in invocation.stdout
    assert {file.name for file in path.parent.iterdir()} == {"mass.onnx", "mass.interface.json", "mass.reference.json"}
    masses = np.ravel(run_graph_on_file(path))
    np.testing.assert_allclose(masses, predict_file(run, tmp_path / "scores.parquet")["mass"], rtol=1e-4)
    reference = json.loads(path.with_suffix(".reference.json").read_bytes())["jets"][0]["outputs"]["scores"]
    assert 1 < reference["tolerance"] / (1e-4 * reference["values"][0]) < 10
