"""Layouts with their own classes, collections, features, targets, weights, spectators and references."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import awkward as ak
import numpy as np
import pytest

from ectsearch.data.jets import Jets, get_group_indices
from ectsearch.data.schema import COLLECTION_INDEX, JET_WEIGHT, LABEL, PAPER_SCHEMA, Collection, Schema
from ectsearch.errors import UserError
from ectsearch.ingest.layout.resolution import resolve_layout
from ectsearch.ingest.layout.spec import LayoutRecord, load_built_in_layout, load_layout
from ectsearch.ingest.prepare import prepare
from ectsearch.ingest.reading import check_required_columns, open_jet_file
from ectsearch.ingest.track_selection import get_track_selection
from tests.helpers.files import write_layout
from tests.helpers.jets import replace_columns
from tests.helpers.rich import RICH_LAYOUT_PATH, RICH_PATH, RICH_SCHEMA, load_rich_jets, write_dataset

NAN = float("nan")
# Three jets, one per entry. The last has no candidates, and the second no hits.
COLUMNS = {
    "pt": [50.0, 60.0, 70.0],
    "eta": [0.5, 1.0, 1.5],
    "code": [21, 1, 2],
    "is_gluon": [1, 0, 1],
    "is_up": [0, 1, 0],
    "is_down": [0, 0, 1],
    "true_pt": [55.0, NAN, 77.0],
    "weight": [0.1, 2.0, -1.0],
    "number": [2**53 + 1, 5, 6],
    "pf_pt": [[2.0, 8.0, 4.0], [3.0, 5.0], []],
    "pf_charge": [[1, 0, -1], [0, 1], []],
    "pf_d0": [[0.25, NAN, 0.5], [-1.0, -1.0], []],
    "pf_error": [[0.125, NAN, 0.125], [-1.0, -1.0], []],
    "pf_id": [[211, 22, 13], [130, 211], []],
    "hit_time": [[3.0, NAN, 1.0], [], [2.0]],
}
JETS = "units: {momentum: GeV, length: mm}\njets: {pt: pt, eta: eta}\n"
LABEL_SECTION = "label: {column: code, classes: {quark: [1, 2], gluon: 21}}\n"
TRACKS = "tracks: {pt: pf_pt}\n"
MEASURED_TRACKS = "pt: pf_pt, charge: pf_charge, d0: pf_d0, z0: pf_d0, d0_error: pf_error, z0_error: pf_error"
HITS = "collections: {hits: {features: {time: hit_time}}}\n"


def read_file(path, layout, *, labels=True, schema=None):
    with open_jet_file(path, layout and load_layout(layout), labels=labels, truth=labels, schema=schema) as file:
        jets = Jets.concatenate([chunk.jets for chunk in file.iter_chunks()])
        assert set(jets.columns) == set(file.resolved_layout.schema_columns)
        return jets, file


@pytest.fixture
def read_layout(tmp_path):
    def read_with_layout(text, columns=COLUMNS, **options):
        ak.to_parquet(ak.Array(columns), tmp_path / "jets.parquet", extensionarray=False)
        return read_file(tmp_path / "jets.parquet", write_layout(tmp_path, text), **options)

    return read_with_layout


def get_lists(jets, column):
    return ak.unflatten(jets.track[column], jets.track_counts).tolist()


def add_to_jets(keys):
    return JETS.replace("eta: eta", f"eta: eta, {keys}")


def assert_equal_columns(actual, expected, columns):
    # Unlike the independent conversion, decoding clips the mass at 0 and breaks pT ties by η.
    track, jet_indices = expected.track, get_group_indices(expected.track_counts)
    order = np.lexsort((track["track_eta"], -track["track_pt"], track[COLLECTION_INDEX], jet_indices))
    sorted_columns = {name: values[order] for name, values in track.items()}
    expected = replace_columns(expected, jet_mass=np.maximum(expected.jet["jet_mass"], 0), **sorted_columns)
    np.testing.assert_array_equal(actual.track_counts, expected.track_counts)
    for name in columns:
        np.testing.assert_array_equal((actual.jet | actual.track)[name], (expected.jet | expected.track)[name], name)


@pytest.mark.slow
def test_rich_file_matches_the_independent_conversion():
    actual, file = read_file(RICH_PATH, RICH_LAYOUT_PATH)
    expected = load_rich_jets()
    assert set(actual.columns) == set(expected.columns) - {"jets__true_pt"}
    assert_equal_columns(actual, expected, actual.columns)
    assert {name: values.dtype for name, values in actual.track.items()} == {
        name: values.dtype for name, values in expected.track.items()
    }
    columns = [replace(column, parity=None) if column.role == "feature" else column for column in RICH_SCHEMA.columns]
    assert file.resolved_layout.schema == replace(RICH_SCHEMA, columns=(columns[0], *columns[2:]))


def test_scoring_requires_only_the_inputs():
    layout = load_layout(RICH_LAYOUT_PATH)
    with open_jet_file(RICH_PATH, layout, labels=True, truth=True) as file:
        names = [name for name in file.table.columns if name.startswith(("trk_", "neu_")) and "truth" not in name]
    names += ["jet_pt", "jet_eta", "jet_phi", "jet_mass"]
    resolved_layout = resolve_layout(layout, names)
    assert resolved_layout.missing_columns == []
    assert {column.role for column in resolved_layout.schema.columns} == {"feature"}
    assert "spectators__sample" in resolve_layout(layout, [*names, "sample"]).schema_columns


def test_paper_layout_without_errors_has_the_paper_schema():
    columns = "jet_pt jet_eta jet_phi jet_M jet_flav trk_pt trk_eta trk_phi trk_charge trk_d0 trk_z0"
    assert resolve_layout(load_built_in_layout("zenodo"), columns.split(), labels=True).schema == PAPER_SCHEMA


def test_collections_are_sorted_truncated_and_filled_separately(read_layout):
    jets, file = read_layout(JETS + LABEL_SECTION + "tracks: {pt: pf_pt, max_count: 2}\n" + HITS)
    assert get_lists(jets, COLLECTION_INDEX) == [[0, 0, 1, 1, 1], [0, 0], [1]]
    assert get_lists(jets, "track_pt") == [[8, 4, 1, 1, 1], [5, 3], [1]]
    assert get_lists(jets, "track_eta") == [[0.5] * 5, [1, 1], [1.5]]
    np.testing.assert_array_equal(jets.track["hits__time"], [0, 0, 3, NAN, 1, 0, 0, 2])
    assert file.drop_counts.tracks == {"beyond max_count": 1}
    assert file.resolved_layout.schema.collections == (Collection("tracks", ("pt",), 2), Collection("hits", ()))
    assert file.resolved_layout.schema.jet_quantities == ("pt", "eta")


def test_zero_charge_drops_only_tracks(read_layout):
    neutrals = "collections: {neutrals: {pt: pf_pt, charge: pf_charge, valid: pf_charge == 0, keep: pf_pt > 4}}"
    jets, file = read_layout(JETS + LABEL_SECTION + f"tracks: {{{MEASURED_TRACKS}}}\n" + neutrals)
    assert get_lists(jets, "track_pt") == [[4, 2, 8], [], []]
    assert file.drop_counts.tracks == {
        "neutral": 2,
        "zero or negative error": 1,
        "neutrals: fails the layout's selection": 1,
    }


@pytest.mark.parametrize(("measured", "expected_second_jet_d0"), [("null", [0]), ("pf_error > 0", [0, 0])])
def test_keep_neutral_fills_missing_impact_parameters(read_layout, measured, expected_second_jet_d0):
    tracks = f"tracks: {{{MEASURED_TRACKS}, keep_neutral: true, measured: {measured}}}"
    jets, _ = read_layout(JETS + LABEL_SECTION + tracks)
    assert get_lists(jets, "track_d0") == [[0, 0.5, 0.25], expected_second_jet_d0, []]
    assert get_lists(jets, "track_z0_error")[0] == [1, 0.125, 0.125]


def test_neutrals_do_not_bias_the_primary_vertex(read_layout):
    columns = {"pt": [50.0], "eta": [0.0], "pf_pt": [[9.0, 8, 1]], "pf_charge": [[0, 0, 1]], "pf_z": [[0.0, 0, 30]]}
    tracks = "tracks: {pt: pf_pt, charge: pf_charge, z0: pf_z, z0_origin: detector, keep_neutral: true}"
    jets, file = read_layout(JETS + tracks, columns, labels=False)
    assert file.has_beam_spot
    assert get_lists(jets, "track_z0") == [[0, 0, 0]]


def test_each_collection_has_its_own_association(read_layout):
    columns = {
        "pt": [[50.0, 60.0], [70.0]],
        "eta": [[0.0, 2.0], [1.0]],
        "links": [[[2, 0], []], [[0, -1]]],
        "trk_pt": [[1.0, 2.0, 3.0], [4.0]],
        "mu_pt": [[5.0, 6.0], []],
        "mu_eta": [[2.1, -3.0], []],
    }
    text = "tracks: {pt: trk_pt}\nassociation: {track_indices: links}\n"
    text += "collections: {muons: {pt: mu_pt, eta: mu_eta, phi: 0, association: {delta_r: 0.4}}}"
    jets, file = read_layout(add_to_jets("phi: 0") + text, columns, labels=False)
    assert get_lists(jets, "track_pt") == [[3, 1], [5], [4]]
    assert file.drop_counts.tracks == {"in no jet": 1, "muons: in no jet": 1}


def test_signal_is_the_first_class(read_layout):
    jets, file = read_layout(JETS + TRACKS + LABEL_SECTION.replace("classes", "signal: gluon, classes"))
    assert file.resolved_layout.schema.classes == ("gluon", "quark")
    assert jets.jet[LABEL].tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("classes", "labels", "drop_counts"),
    [
        ("{quark: [is_up, is_down], gluon: code == 21}", [1, 0, 0], {}),
        ("{quark: [is_up, is_down], gluon: is_gluon}", [1, 0], {"in several classes": 1}),
        ("{quark: is_up, gluon: true_pt * (code == 21)}", [1, 0], {"in no class": 1}),
    ],
)
def test_classes_without_a_column_are_formulas(read_layout, classes, labels, drop_counts):
    jets, file = read_layout(JETS + TRACKS + f"label: {{classes: {classes}}}")
    assert jets.jet[LABEL][np.isfinite(jets.jet["jet_pt"])].tolist() == labels
    assert file.drop_counts.jets == drop_counts


def test_regression_target_needs_no_label(read_layout):
    jets, file = read_layout(add_to_jets("targets: {response: true_pt}") + TRACKS)
    assert file.resolved_layout.schema.classes == ("all",)
    assert jets.jet[LABEL].tolist() == [0, 0, 0]
    np.testing.assert_array_equal(jets.jet["jets__response"], [55, NAN, 77])


def test_weights_and_spectators_keep_their_precision(read_layout):
    text = add_to_jets("weight: weight, keep: weight > 0") + "spectators: {number: number, weight: weight}\n"
    jets, _ = read_layout(text + LABEL_SECTION + TRACKS)
    assert jets.jet[JET_WEIGHT].tolist() == [0.1, 2.0, 0.0]
    assert jets.jet["spectators__number"].tolist() == COLUMNS["number"]
    assert jets.jet["spectators__weight"].tolist() == COLUMNS["weight"]


def test_features_are_raw_and_record_their_explicit_settings(read_layout):
    features = "{raw_d0: pf_pt, signed: {value: pf_d0, transform: soft_log, parity: odd-phi}}"
    text = JETS.replace("mm", "cm") + f"tracks: {{pt: pf_pt, features: {features}}}"
    jets, file = read_layout(text, labels=False)
    assert get_lists(jets, "tracks__raw_d0") == get_lists(jets, "track_pt")
    settings = [(column.transform, column.parity) for column in file.resolved_layout.schema.columns]
    assert settings == [("none", None), ("soft_log", (1, -1))]
    assert file.resolved_layout.unspecified_transforms == {"tracks__raw_d0"}


def test_optional_entries_are_omitted_without_their_columns(read_layout):
    text = """\
tracks: {pt: pf_pt, features: {kind: {value: pf_id, optional: true}, hits: {value: absent, optional: true}}}
collections: {muons: {pt: absent, eta: pf_pt, optional: true}}
spectators: {run: {value: absent, optional: true}}
references: {old: {quark: absent, gluon: pt, optional: true}, new: {discriminant: eta}}
"""
    jets, file = read_layout(JETS + LABEL_SECTION + text)
    keys = [column.key for column in file.resolved_layout.schema.columns]
    assert keys == ["tracks__kind", "references__new__discriminant"]
    assert COLLECTION_INDEX not in jets.track


def test_model_schema_selects_and_orders_the_collections(read_layout):
    text = JETS + "collections: {a: {pt: pf_pt, features: {kind: pf_id}}, b: {pt: pf_pt}, c: {pt: 2 * pf_pt}}"
    schema = Schema(jet_quantities=("pt", "eta"), collections=(Collection("c", ("pt",)), Collection("a", ("pt",))))
    jets, _ = read_layout(text, labels=False, schema=schema)
    assert get_lists(jets, "track_pt")[1] == [10, 6, 5, 3]
    assert get_lists(jets, COLLECTION_INDEX)[1] == [0, 0, 1, 1]
    assert "a__kind" not in jets.track


@pytest.mark.parametrize(
    ("columns", "collections", "message"),
    [
        ([], ["tracks", "neutrals"], "needs the collection neutrals, but the file has no absent"),
        (["tracks__lepton"], ["tracks"], r"needs custom features \(tracks.lepton\), but the layout"),
        (["track_pt", "track_d0"], ["tracks"], "needs track_d0 for tracks, but the layout"),
        (["jet_mass"], ["tracks"], "needs jet_mass for jets"),
    ],
)
def test_missing_model_input_is_an_error(read_layout, columns, collections, message):
    text = JETS + TRACKS + "collections: {neutrals: {pt: absent, optional: true}}"
    _, file = read_layout(text, labels=False, schema=RICH_SCHEMA)
    with pytest.raises(UserError, match=message):
        check_required_columns(file, RICH_PATH, columns, collections)


def test_shard_is_read_with_its_schema(tmp_path):
    expected = load_rich_jets().slice(0, 200)
    write_dataset(tmp_path / "data", {"train": expected})
    actual, file = read_file(tmp_path / "data/train.parquet", None)
    assert_equal_columns(actual, expected, expected.columns)
    assert file.resolved_layout.schema == RICH_SCHEMA
    moved_path = shutil.copy(tmp_path / "data/train.parquet", tmp_path / "moved.parquet")
    actual, _ = read_file(moved_path, None, labels=False, schema=RICH_SCHEMA)
    assert_equal_columns(actual, expected, ["track_pt", COLLECTION_INDEX, "neutrals__is_photon"])
    with pytest.raises(UserError, match="manifest is not in the same directory"):
        read_file(moved_path, None)


def test_model_selection_applies_per_collection(read_layout, tmp_path):
    text = JETS + "tracks: {pt: pf_pt, features: {kind: pf_id}%s}\ncollections: {other: {pt: pf_pt%s}}"
    expected, file = read_layout(text % (", keep: pf_id > 20", ", keep: pf_pt < 6, max_count: 1"), labels=False)
    record = LayoutRecord(layout=file.layout, columns=file.resolved_layout.file_columns, built_in=None)
    inputs = SimpleNamespace(layouts=[record.model_dump(mode="json", exclude_defaults=True)], unstored_layouts={})
    selection = get_track_selection(inputs, expected.columns, schema=file.resolved_layout.schema)
    actual = selection.filter_tracks(read_layout(text % ("", ""), labels=False)[0])
    assert get_lists(actual, "track_pt") == get_lists(expected, "track_pt") == [[8, 2, 4], [5, 3, 5], []]
    assert len(get_track_selection(inputs, ["track_pt"]).unresolved_conditions) == 1
    assert get_track_selection(inputs, ["track_pt"], collections=["other"]).unresolved_conditions == ()


def test_extending_layout_replaces_the_classes(tmp_path):
    label = load_layout(write_layout(tmp_path, "extends: zenodo\nlabel: {classes: {heavy: [4, 5], light: 0}}")).label
    assert (label.column, label.members_by_class, label.tau) == (["jet_flav"], {"heavy": [4, 5], "light": [0]}, [])
    assert (
        load_layout(write_layout(tmp_path, "extends: zenodo\nlabel: {classes: {x: is_x, y: is_y}}")).label.column
        is None
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (JETS + LABEL_SECTION, "has no collection"),
        (JETS + "tracks: {pt: pf_pt, features: {x: {value: pf_d0, parity: odd}}}", "'odd' is not a parity.*odd-phi"),
        (JETS + "tracks: {pt: pf_pt, features: {a__b: pf_d0}}", "'a__b' is not a valid name"),
        (JETS + "tracks: {pt: pf_pt, features: {x: {value: pf_id, categories: [1, 1]}}}", "each once"),
        (JETS + "tracks: {pt: pf_pt, features: {x: {formula: pf_id}}}", "unknown key.*value, optional"),
        (JETS + "tracks: {pt: pf_pt, features: {x: pf_d0}, targets: {x: pf_id}}", "both a feature and a target"),
        (JETS + "tracks: {pt: pf_pt, targets: {vertex: pf_id}}", "name of a built-in task"),
        (add_to_jets("targets: {x: true_pt}") + "tracks: {pt: pf_pt, targets: {x: pf_id}}", "two sections"),
        (JETS + "tracks: {pt: pf_pt, max_count: 0}", "tracks.max_count"),
        (JETS + "tracks: {pt: pf_pt, association: {delta_r: 0.4}}", "delta_r requires jets.phi"),
        (JETS + "collections: {jets: {pt: pf_pt}}", "collections.jets: .*Rename"),
        (JETS + TRACKS + "label: {column: code, classes: {a: 1}}", "two or more classes"),
        (JETS + TRACKS + "label: {column: code, classes: {a: 1, b: is_up}}", "'is_up' is not an integer code"),
        (JETS + TRACKS + "label: {classes: {a: 1, b: 2}}", "code 1 requires column"),
        (JETS + TRACKS + "label: {column: code, b: 5, classes: {x: 1, y: 2}}", "both classes and b"),
        (JETS + TRACKS + "label: {column: code, signal: z, classes: {x: 1, y: 2}}", "one of x, y"),
        (JETS + TRACKS + LABEL_SECTION + "references: {old: {quark: pt, b: eta}}", "references.old.b: .*no such"),
        (JETS + TRACKS + LABEL_SECTION + "spectators: {run: absent}", "lacks absent"),
        (add_to_jets("features: {x: pf_pt}") + TRACKS + LABEL_SECTION, "jets.x must have one value per jet"),
        (add_to_jets("weight: weight") + TRACKS + LABEL_SECTION, "jets.weight is -1 .*jets.keep"),
        (add_to_jets("weight: true_pt") + TRACKS + LABEL_SECTION, "jets.weight is nan"),
        (add_to_jets("features: {x: code == 21}") + TRACKS + LABEL_SECTION, "jets.x and label.column are the same"),
        (add_to_jets("features: {x: true_pt/pt}, targets: {y: true_pt / pt}") + TRACKS, "the target y are the same"),
    ],
    ids=lambda value: "" if "units" in value else value,
)
def test_invalid_entry_error_names_the_cause(read_layout, text, message):
    with pytest.raises(UserError, match=message):
        read_layout(text)


@pytest.mark.parametrize(
    ("heading", "classes", "column"),
    [
        ("Extra inputs", ("b", "c", "light", "tau"), "tracks__origin"),
        ("A quark/gluon tagger on neutrals", ("quark", "gluon"), "neutrals__is_photon"),
        ("A pT regression", ("all",), "jets__neutral_pt"),
    ],
)
def test_documented_example_reads_the_rich_file(tmp_path, heading, classes, column):
    page = (Path(__file__).parents[2] / "docs/layouts.md").read_text()
    text = page.split(f"### {heading}\n")[1].split("```yaml")[1].split("```")[0]
    jets, file = read_file(RICH_PATH, write_layout(tmp_path, text))
    assert file.resolved_layout.schema.classes == classes
    assert set(jets.jet[LABEL]) == set(range(len(classes)))
    assert (jets.jet | jets.track)[column].max() > 0


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        (
            "  targets:\n    b_hadron",
            "  features: {x: jet_b_hadrons}\n  targets:\n    b_hadron",
            "are the same quantity",
        ),
        ("track_vertex: trk_truth_vertex", "track_vertex: trk_truth_vertex * 100000.0", "the limit is 32767"),
    ],
)
def test_invalid_use_of_truth_is_rejected(tmp_path, old_text, new_text, message):
    (tmp_path / "layout.yaml").write_text(RICH_LAYOUT_PATH.read_text().replace(old_text, new_text))
    with pytest.raises(UserError, match=message):
        prepare([RICH_PATH], tmp_path / "data", layout=tmp_path / "layout.yaml")
