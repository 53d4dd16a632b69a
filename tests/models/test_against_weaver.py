"""ParticleNet and ParT match weaver-core's implementations when they have the same weights."""

import numpy as np
import pytest
import torch

from ectsearch.models.config import ModelConfig
from ectsearch.models.tagger import Tagger
from support.dense import build_dense_inputs
from support.peers import WeaverParT, WeaverParticleNet
from tests.helpers.models import build_small_tagger, compute_logits, make_random_jets, perturb_parameters

# Substrings of the `state_dict` keys of a transformer block: weaver's, and the packed model's.
BLOCK_KEY_NAMES = {
    "pre_attn_norm": "attention_norm",
    "attn.in_proj": "qkv",
    "attn.out_proj": "output_projection",
    "c_attn": "head_scale",
    "post_attn_norm": "post_attention_norm",
    "pre_fc_norm": "feed_forward_norm",
    "fc1": "up_projection",
    "post_fc_norm": "hidden_norm",
    "fc2": "down_projection",
    "w_resid": "residual_scale",
}


def copy_normed_linear_weights(layer, convolution, norm):
    layer.linear.weight.data = convolution.weight.data.flatten(1).clone()
    layer.norm.load_state_dict(norm.state_dict())
    if convolution.bias is not None:
        layer.norm.running_mean -= convolution.bias.data


def copy_particlenet_weights(tagger, reference):
    network = tagger.network
    network.norm.load_state_dict(reference.bn_fts.state_dict())
    for block, source in zip(network.edge_convs, reference.edge_convs, strict=True):
        for layers in zip([block.input_layer, *block.hidden_layers], source.convs, source.bns, strict=True):
            copy_normed_linear_weights(*layers)
        copy_normed_linear_weights(block.shortcut, source.sc, source.sc_bn)
    network.jet_head[0].load_state_dict(reference.fc[0][0].state_dict())
    tagger.classifier.load_state_dict(reference.fc[1].state_dict())


def copy_part_weights(tagger, reference):
    network, transformer = tagger.network, tagger.network.transformer
    network.norm.load_state_dict(reference.embed.input_bn.state_dict())
    network.embed.load_state_dict(reference.embed.embed.state_dict())
    pair_layers = reference.pair_embed.embed
    network.pair_bias.norm.load_state_dict(pair_layers[0].state_dict())
    for layers in zip(network.pair_bias.layers, pair_layers[1::3], pair_layers[2::3], strict=True):
        copy_normed_linear_weights(*layers)
    blocks = [*transformer.blocks, *transformer.class_blocks]
    for block, source in zip(blocks, [*reference.blocks, *reference.cls_blocks], strict=True):
        weights = source.state_dict()
        for weaver_name, packed_name in BLOCK_KEY_NAMES.items():
            weights = {key.replace(weaver_name, packed_name): values for key, values in weights.items()}
        block.load_state_dict(weights)
    transformer.class_token.data = reference.cls_token.data.flatten().clone()
    transformer.norm.load_state_dict(reference.norm.state_dict())
    tagger.classifier.load_state_dict(reference.fc[0].state_dict())


def assert_same_logits(tagger, reference, jets):
    expected = reference(*build_dense_inputs(tagger, jets, jets.track_counts.max(), torch.float64))
    torch.testing.assert_close(compute_logits(tagger, jets), expected, atol=1e-6, rtol=0)
    assert expected.std(0).min() > 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(("track_counts", "training"), [([5, 9, 20, 6], False), ([9, 9, 9], True)])
def test_particlenet_matches_weaver_when_no_neighbour_is_padding(track_counts, training):
    tagger = build_small_tagger(model="particlenet", depth=3, jet_inputs=False).double().train(training)
    reference = perturb_parameters(WeaverParticleNet(tagger)).double().train(training)
    copy_particlenet_weights(tagger, reference.model)
    jets = make_random_jets(track_counts, dtype=np.float64)
    # weaver does not wrap differences in φ.
    jets.track["track_phi"] = np.random.default_rng(0).normal(0, 0.1, sum(track_counts))
    assert_same_logits(tagger, reference, jets)


@pytest.mark.slow
@pytest.mark.parametrize(("track_counts", "training"), [([1, 2, 9, 20, 6], False), ([9, 9, 9], True)])
def test_part_matches_weaver(track_counts, training):
    tagger = build_small_tagger(model="part", jet_inputs=False).double().train(training)
    reference = perturb_parameters(WeaverParT(tagger)).double().train(training)
    copy_part_weights(tagger, reference.model)
    assert_same_logits(tagger, reference, make_random_jets(track_counts, dtype=np.float64))


@pytest.mark.parametrize(("model", "depth", "expected_millions"), [("particlenet", 3, 0.36), ("part", 8, 2.14)])
def test_parameter_count_matches_published_value(model, depth, expected_millions):
    tagger = Tagger(ModelConfig(model, depth=depth, jet_inputs=False))
    assert tagger.parameter_count / 1e6 == pytest.approx(expected_millions, abs=0.01)
