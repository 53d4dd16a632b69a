"""Third-party models from PyPI, sized like a packed `tagger`, with the `forward` signature of `dense.DenseECT`."""

import importlib
import sys
import types
from pathlib import Path

import torch
from torch import nn


class WeaverParticleNet(nn.Module):
    """weaver-core's ParticleNet with the dimensions of `tagger`."""

    def __init__(self, tagger):
        from weaver.nn.model.ParticleNet import ParticleNet

        super().__init__()
        config = tagger.config
        blocks = [(config.k, (config.width * 2**index // 2,) * 3) for index in range(config.depth)]
        head = [(2 * config.width, config.dropout)]
        self.model = ParticleNet(
            tagger.features.sizes.tracks, config.classes, blocks, head, use_fusion=False, trim=False
        )

    def forward(self, tracks, points, mask, jets):
        return self.model(points[..., :2].transpose(1, 2), tracks.transpose(1, 2).contiguous(), mask[:, None])


class WeaverParT(nn.Module):
    """weaver-core's Particle Transformer with the dimensions of `tagger`."""

    def __init__(self, tagger):
        from weaver.nn.model.ParticleTransformer import ParticleTransformer

        super().__init__()
        config, width = tagger.config, tagger.config.width
        self.model = ParticleTransformer(
            tagger.features.sizes.tracks,
            config.classes,
            embed_dims=(width, 4 * width, width),
            pair_embed_dims=(width // 2,) * 3,
            num_heads=config.heads,
            num_layers=config.depth,
            block_params=dict.fromkeys(["dropout", "attn_dropout", "activation_dropout"], config.dropout),
            trim=False,
        )

    def forward(self, tracks, points, mask, jets):
        eta, phi, pt = points.unbind(2)
        momenta = pt[:, None] * torch.stack([phi.cos(), phi.sin(), eta.sinh(), eta.cosh()], dim=1)
        return self.model(tracks.transpose(1, 2).contiguous(), momenta, mask[:, None])


def _import_salt_layers():
    """Import Salt's layer modules without running `salt.models.__init__`, which needs Salt's dependencies.

    Salt pins a different torch version, so it is installed without its dependencies.
    """
    import salt

    package = sys.modules.setdefault("salt.models", types.ModuleType("salt.models"))
    package.__path__ = [str(Path(salt.__file__).parent / "models")]
    return (importlib.import_module(f"salt.models.{name}") for name in ("dense", "transformer", "pooling"))


class SaltTransformer(nn.Module):
    """Salt's GN2 architecture: four layers, gated feed-forward networks and attention pooling.

    The default `width` gives about the parameter count of the paper's ECT.
    """

    def __init__(self, tagger, width=200):
        super().__init__()
        dense, transformer, pooling = _import_salt_layers()
        sizes = tagger.features.sizes
        self.embed = dense.Dense(sizes.tracks + sizes.jets, width, [width])
        self.encoder = transformer.Transformer(
            4, width, 128, attn_type="torch-math", attn_kwargs={"num_heads": 8}, dense_kwargs={"gated": True}
        )
        self.pool = pooling.GlobalAttentionPooling(128)
        self.classifier = dense.Dense(128, tagger.config.classes, [128, 64, 32])

    def forward(self, tracks, points, mask, jets):
        tracks = self.embed(torch.cat([tracks, jets[:, None].expand(-1, tracks.shape[1], -1)], dim=2))
        encoded, padding_mask = self.encoder({"tracks": tracks}, {"tracks": ~mask})
        return self.classifier(self.pool({"embed_xs": encoded}, padding_mask))
