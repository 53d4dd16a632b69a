"""Models on a schema with several collections, custom features and task heads."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ectsearch.data.jets import get_group_indices
from ectsearch.data.schema import COLLECTION_INDEX, TRACK_QUANTITIES, Collection, Column, Schema
from ectsearch.errors import UserError
from ectsearch.models.config import ModelConfig
from ectsearch.models.custom_features import apply_transform, compute_custom_features, invert_transform
from ectsearch.models.geometry import Geometry
from ectsearch.models.heads import VertexHead
from ectsearch.models.inputs import InputFeatures
from ectsearch.models.network import Encoding
from ectsearch.models.packed import HostBatch, select_constituents
from tests.helpers.rich import RICH_SCHEMA, build_rich_model, load_rich_jets


@pytest.fixture(scope="module")
def jets():
    return load_rich_jets().slice(0, 40)


def build_batch(model, jets):
    return HostBatch.from_jets(jets, model.config).to("cpu")


@torch.no_grad()
def compute_logits(model, jets):
    return model(build_batch(model, jets))[: len(jets)]


def map_column(jets, name, function):
    group = "jet" if name in jets.jet else "track"
    return replace(jets, **{group: getattr(jets, group) | {name: function(getattr(jets, group)[name])}})


@pytest.mark.parametrize("name", ["ect", "part", "particlenet"])
@pytest.mark.slow
def test_scores_do_not_depend_on_other_jets_or_on_non_input_columns(name, jets):
    model = build_rich_model(name)
    expected = compute_logits(model, jets)
    assert expected.shape == (40, 4)
    inputs = jets.select_columns(model.config.columns)
    assert set(jets.columns) - set(inputs.columns) >= {"flavour", "tracks__origin", "spectators__sample"}
    torch.testing.assert_close(compute_logits(model, inputs.slice(7, 9)), expected[7:9], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["track_d0", "track_z0", "track_charge", "track_d0_error", "tracks__pixel_hits"])
def test_fill_values_of_neutrals_do_not_affect_scores(name, jets):
    model, is_neutral = build_rich_model(), jets.track[COLLECTION_INDEX] == 1
    expected = compute_logits(model, jets)
    assert torch.equal(compute_logits(model, map_column(jets, name, lambda values: values + is_neutral)), expected)
    assert not torch.equal(compute_logits(model, map_column(jets, name, lambda values: values + 1)), expected)


def test_each_collection_has_separate_channels(jets):
    model, is_neutral = build_rich_model(), torch.tensor(jets.track[COLLECTION_INDEX] == 1)
    tracks, channels = model.features(build_batch(model, jets)).tracks, model.features.channels
    assert not tracks[is_neutral][:, channels[0]].any()
    assert not tracks[~is_neutral][:, channels[1]].any()
    assert torch.equal(tracks[:, -1], is_neutral.float())
    assert "neutrals/d0" not in model.features.track_scaler.names


@pytest.mark.parametrize(
    ("exclude_inputs", "name"),
    [("lepton", "tracks__lepton"), ("tracks.pixel_hits", "tracks__pixel_hits"), ("neutrals", "neutrals__is_photon")],
)
def test_excluded_inputs_are_not_read(exclude_inputs, name):
    assert name in ModelConfig(schema=RICH_SCHEMA).columns
    assert name not in ModelConfig(schema=RICH_SCHEMA, exclude_inputs=exclude_inputs).columns


@pytest.mark.parametrize(("exclude_inputs", "kept_index"), [("neutrals", 0), ("tracks", 1)])
def test_excluded_collection_is_removed_from_jets(exclude_inputs, kept_index, jets):
    model = build_rich_model(exclude_inputs=exclude_inputs)
    remaining_jets = jets.filter_tracks(jets.track[COLLECTION_INDEX] == kept_index)
    assert torch.equal(compute_logits(model, jets), compute_logits(model, remaining_jets))


@pytest.mark.parametrize(
    ("exclude_inputs", "message"), [("lepto", "unknown names lepto"), ("tracks,neutrals", "every")]
)
def test_invalid_exclusion_is_rejected(exclude_inputs, message):
    with pytest.raises(UserError, match=message):
        ModelConfig(schema=RICH_SCHEMA, exclude_inputs=exclude_inputs)


def test_max_tracks_limits_each_collection(jets):
    def count_items(jets):
        keys = 2 * get_group_indices(jets.track_counts) + jets.track[COLLECTION_INDEX]
        return np.bincount(keys, minlength=2 * len(jets))

    selected_jets = select_constituents(jets, ModelConfig(schema=RICH_SCHEMA, max_tracks=3))
    np.testing.assert_array_equal(count_items(selected_jets), np.minimum(count_items(jets), 3))


def test_collection_without_angles_has_only_custom_features():
    schema = Schema(collections=(Collection("hits", ()),), columns=(Column("hits", "layer", categories=(0, 1)),))
    features = InputFeatures(ModelConfig(schema=schema, features="rich", crossings=True, vertices="none"))
    assert (features.track_scaler.names, features.sizes.pairs) == (["hits__layer=0", "hits__layer=1"], 0)


def test_missing_values_become_the_median_and_a_flag():
    column = Column("tracks", "x", sentinel=-999.0, has_missing=True, median=2.0)
    values, flags = compute_custom_features(column, torch.tensor([1.0, -999.0, torch.nan, torch.inf])).values()
    assert (values.tolist(), flags.tolist()) == ([1, 2, 2, 2], [1, 0, 0, 0])


@pytest.mark.parametrize("transform", ["none", "log", "soft_log"])
def test_transform_is_invertible(transform):
    column, values = Column("jets", "x", transform=transform, scale=3.0), torch.tensor([0.5, 4.0, 900.0])
    torch.testing.assert_close(invert_transform(column, apply_transform(column, values)), values)


def test_heads_predict_per_jet_and_per_track(jets):
    model = build_rich_model(regression_target="true_pt")
    scores, predictions = model.predict_all(build_batch(model, jets))
    track_count = jets.offsets[-1]
    shapes = {name: tuple(values.shape) for name, values in predictions.items()}
    assert shapes == {"vertex": (track_count, 2), "origin": (track_count, 6), "b_hadron_count": (40, 3)}
    assert 0.2 < scores.median() / np.median(jets.jet["jets__true_pt"]) < 5


def test_track_loss_ignores_other_collections_and_unknown_categories(jets):
    model = build_rich_model()

    def compute_loss(jets):
        batch = build_batch(model, jets)
        return model.get_heads()["origin"].compute_loss(model.encode(batch)[1], batch, torch.ones(len(jets)))

    is_neutral = jets.track[COLLECTION_INDEX] == 1
    assert compute_loss(map_column(jets, "tracks__origin", lambda values: values + is_neutral)) == compute_loss(jets)
    assert compute_loss(map_column(jets, "tracks__origin", lambda values: values + 10)) == 0


def test_vertex_index_groups_displaced_tracks_within_each_jet(jets):
    two_jets = jets.take(np.flatnonzero(jets.track_counts >= 4)[:2], max_tracks=4)
    head = VertexHead(RICH_SCHEMA, 17)
    head.head = torch.nn.Identity()
    # Channel 0 is the displacement logit, and the others are the position of the track's vertex.
    tracks = torch.tensor([0, 5, 9, 5, 9, 9, 0, 0.0])[:, None].repeat(1, 17) - 1
    packing = HostBatch.from_jets(two_jets, ModelConfig(schema=RICH_SCHEMA)).to("cpu").packing
    assert head.predict(Encoding(None, tracks), packing)[:, 1].tolist() == [0, 2, 3, 2, 1, 1, 0, 0]


@pytest.mark.parametrize("k", [3, 40])
def test_edges_of_first_collection_equal_those_without_the_other_collections(k, jets):
    def compute_neighbour_means(jets, config):
        batch = HostBatch.from_jets(jets, config).to("cpu")
        edges = batch.packing.edges(Geometry(batch, track_errors=True).angular_distances)
        pt = batch.columns["track_pt"][:, None]
        return edges.mean(edges.join(torch.cat([0 * pt, pt], dim=1)))[:, 0]

    config, is_track = ModelConfig(k=k, schema=RICH_SCHEMA), jets.track[COLLECTION_INDEX] == 0
    means = compute_neighbour_means(jets, replace(config, edge_collections="first"))
    assert torch.equal(means[is_track], compute_neighbour_means(jets.filter_tracks(is_track), config))
    assert not means[~is_track].any()


def build_schema(track_quantities, neutral_quantities):
    collections = Collection("tracks", track_quantities), Collection("neutrals", neutral_quantities)
    return replace(RICH_SCHEMA, collections=collections, jet_quantities=("pt", "eta", "phi"))


@pytest.mark.parametrize("name", ["ect", "particlenet"])
def test_neighbours_of_items_without_angles_do_not_depend_on_the_batch(name, jets):
    model = build_rich_model(name, build_schema(("pt",), ("pt",)), k=2)
    separate_logits = torch.cat([compute_logits(model, jet) for jet in jets.slice(0, 12).iter_batches(1)])
    torch.testing.assert_close(separate_logits, compute_logits(model, jets)[:12], atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["track_eta", "track_d0_error", "jet_mass"])
def test_quantity_that_training_data_lacked_does_not_affect_scores(name, jets):
    model = build_rich_model("part", build_schema(TRACK_QUANTITIES, ("pt", "d0", "z0")))
    shift = 1 if name == "jet_mass" else jets.track[COLLECTION_INDEX] == 1
    changed_jets = map_column(jets, name, lambda values: values + shift)
    assert torch.equal(compute_logits(model, changed_jets), compute_logits(model, jets))


def test_custom_feature_in_a_tiny_unit_is_normalised(jets):
    model = build_rich_model()
    tiny_jets = map_column(jets, "tracks__pixel_hits", lambda values: values * np.float32(1e-9))
    model.features.fit(jets)
    expected = compute_logits(model, jets)
    model.features.fit(tiny_jets)
    torch.testing.assert_close(compute_logits(model, tiny_jets), expected, atol=1e-4, rtol=0)


def test_collection_without_features_is_still_an_input(jets):
    model = build_rich_model(
        schema=build_schema(TRACK_QUANTITIES, ("eta",)), features="paper", exclude_inputs="is_photon"
    )
    tracks_only = jets.filter_tracks(jets.track[COLLECTION_INDEX] == 0)
    assert not torch.equal(compute_logits(model, tracks_only), compute_logits(model, jets))
