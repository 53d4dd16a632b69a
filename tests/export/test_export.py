"""Export of a run: the written files, the command and its errors."""

import json

import numpy as np
import onnxruntime
import pytest
import typer
from typer.testing import CliRunner

from ectsearch.cli.export import export
from ectsearch.data.dataset import DataSet
from ectsearch.errors import UserError
from ectsearch.export.conventions.atlas import Atlas
from ectsearch.export.export import export_run
from ectsearch.export.runtime import predict_probabilities
from tests.helpers.runs import create_small_run

pytestmark = pytest.mark.slow

NETWORKS_MODULE = "tests.export.custom_networks"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return create_small_run(tmp_path_factory.mktemp("run"), model="particlenet", trial_count=2)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize(
    ("convention", "config_files", "track_axis"), [("atlas", [], 0), ("cms", ["preprocess.json"], 2)]
)
def test_graph_reproduces_reference_values(run, tmp_path, convention, config_files, track_axis):
    result = export_run(run, tmp_path / "b.onnx", convention=convention)
    session = onnxruntime.InferenceSession(result.model)
    jets = json.loads(result.reference.read_bytes())["jets"]

    assert sorted(read_files(tmp_path)) == ["b.onnx", "b.reference.json", "b.working_points.json", *config_files]
    assert [list(jet["inputs"].values())[1]["shape"][track_axis] for jet in jets[:5]] == [0, 1, 17, 40, 60]
    assert len(jets) == 32
    for jet in jets:
        inputs, outputs = (
            {name: np.float32(tensor["values"]).reshape(tensor["shape"]) for name, tensor in jet[key].items()}
            for key in ("inputs", "outputs")
        )
        np.testing.assert_allclose(session.run(list(outputs), inputs), list(outputs.values()), atol=1e-4, strict=True)


def test_exported_cut_has_nominal_efficiency_on_graph_outputs(run, tmp_path):
    result = export_run(run, tmp_path / "b.onnx")
    cuts = {point["name"]: point["cut"] for point in json.loads(result.cuts.read_bytes())["working_points"]}
    jets = DataSet.open().read_sample("valid", 10**6)
    convention = Atlas(run.load_checkpoint().model.config, ("b", "c", "light"), "b")
    inputs = convention.build_inputs(jets.take(np.flatnonzero(jets.jet["flavour"] == 0)))
    b, c, light = predict_probabilities(onnxruntime.InferenceSession(result.model), inputs).T
    assert np.mean(np.log(b / (0.2 * c + 0.8 * light)) >= cuts["b77"]) == pytest.approx(0.77, abs=2 / len(b))


def test_command_exports_requested_trial_and_prints_only_results(run, tmp_path):
    app, trial_id = typer.Typer(), 1 - run.winner().id
    app.command()(export)
    invocation = CliRunner().invoke(
        app, [str(run.path), "--out", str(tmp_path / "new" / "b.onnx"), "--trial", str(trial_id)]
    )
    metadata = onnxruntime.InferenceSession(tmp_path / "new" / "b.onnx").get_modelmeta().custom_metadata_map

    assert (invocation.exit_code, invocation.stderr) == (0, "")
    assert invocation.stdout.startswith(f"Exported trial {trial_id} for ATLAS at opset 20")
    assert json.loads(metadata["ectsearch"])["trial"] == f"trial {trial_id}"


def test_custom_network_exports_for_binary_task(tmp_path):
    run = create_small_run(tmp_path / "run", model=f"{NETWORKS_MODULE}:DeepSet", task="b-vs-light", step_count=2)
    result = export_run(run, tmp_path / "deep-set_2.onnx")
    outputs = onnxruntime.InferenceSession(result.model).get_outputs()
    assert [output.name for output in outputs] == ["deepset2_pb", "deepset2_pu"]
    assert result.discriminant == "ln(p_b / p_light)"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": f"{NETWORKS_MODULE}:PythonBranchNetwork"}, "differs from PyTorch"),
        ({"model": f"{NETWORKS_MODULE}:ConstantTrackCountNetwork"}, "ONNX Runtime cannot run"),
        ({"model": f"{NETWORKS_MODULE}:UnsupportedOperatorNetwork"}, "cannot be written as ONNX.*digamma"),
        ({"model": "particlenet", "vertices": "truth"}, "trained on truth vertices"),
    ],
)
def test_failed_export_writes_no_file(tmp_path, capfd, settings, message):
    run = create_small_run(tmp_path / "run", step_count=0, **settings)
    with pytest.raises(UserError, match=message):
        export_run(run, tmp_path / "out" / "b.onnx")
    assert not (tmp_path / "out").exists()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("name", ["b.onnx", "b.reference.json", "b.working_points.json", "preprocess.json"])
def test_existing_file_is_not_overwritten_by_default(run, tmp_path, name):
    (tmp_path / name).write_bytes(b"existing")
    with pytest.raises(UserError, match=f"{name} exists"):
        export_run(run, tmp_path / "b.onnx", convention="cms")
    assert read_files(tmp_path) == {name: b"existing"}


def test_overwrite_replaces_files_and_identical_config_file_is_shared(run, tmp_path):
    (tmp_path / "a.onnx").write_bytes(b"old")
    for name, overwrite in [("a.onnx", True), ("b.onnx", False)]:
        result = export_run(run, tmp_path / name, convention="cms", overwrite=overwrite)
        assert onnxruntime.InferenceSession(result.model).get_outputs()[0].name == "softmax"


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("model.pt", {}, r"does not end in \.onnx"),
        ("directory.onnx", {"overwrite": True}, "is a directory"),
        ("file/b.onnx", {}, "Cannot write"),
        ("b.onnx", {"convention": "lhcb"}, "Use one of atlas, cms, generic"),
        ("b.onnx", {"auxiliary": True}, "has no auxiliary head"),
        ("b.onnx", {"trial": 7}, "no model of trial 7"),
    ],
)
def test_invalid_option_raises_and_writes_no_file(run, tmp_path, out, options, message):
    (tmp_path / "directory.onnx").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=message):
        export_run(run, tmp_path / out, **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["directory.onnx", "file"]
