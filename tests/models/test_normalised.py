"""The normalisation layers match torch's in fp64, on the half-precision and narrow inputs that they optimise."""

import pytest
import torch
from torch import nn

from ectsearch.models.layers.linear import apply_activation
from ectsearch.models.normalised import BatchNorm, LayerNorm


def compute_relative_error(actual, expected):
    return float((actual.detach().double() - expected.detach()).norm() / expected.detach().norm())


def initialise_layers(layer, reference):
    """Give both layers the same random parameters, and return them with `reference` in fp64."""
    torch.manual_seed(0)
    nn.init.normal_(layer.weight)
    nn.init.normal_(layer.bias)
    reference.load_state_dict(layer.state_dict())
    return layer, reference.double()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.01), (torch.float32, 1e-5)], ids=str)
@pytest.mark.parametrize("activation", ["none", "relu", "gelu"])
@pytest.mark.parametrize(
    ("row_count", "real_count", "channel_count"), [(512, 489, 12), (500, 499, 256), (37, 20, 3), (64, 64, 24)]
)
def test_batch_norm_with_padding_matches_torch_on_unpadded_input(
    row_count, real_count, channel_count, activation, dtype, tolerance
):
    layer, reference = initialise_layers(BatchNorm(channel_count), nn.BatchNorm1d(channel_count))
    values = (3 * torch.randn(row_count, channel_count) + 2).to(dtype)
    values[real_count:] = 1e4
    # A non-zero mean and a correlation with `values` make every term of the input gradient significant.
    gradient = (torch.randn(row_count, channel_count) + 1 + 0.2 * values).to(dtype)
    real_values = values[:real_count].double().requires_grad_()
    actual = layer(values.requires_grad_(), real_count, activation)
    expected = apply_activation(reference(real_values), activation)
    actual.backward(gradient)
    expected.backward(gradient[:real_count].double())
    assert (values[real_count:] > 9e3).all()
    assert not actual[real_count:].any()
    assert not values.grad[real_count:].any()
    assert compute_relative_error(actual[:real_count], expected) < tolerance
    assert compute_relative_error(values.grad[:real_count], real_values.grad) < tolerance
    for name in ("weight", "bias"):
        assert compute_relative_error(getattr(layer, name).grad, getattr(reference, name).grad) < tolerance
    for name in ("running_mean", "running_var"):
        assert compute_relative_error(getattr(layer, name), getattr(reference, name)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("outlier", [0, 300])
@pytest.mark.parametrize("offset", [0, 3.4, 1000])
def test_batch_norm_in_fp32_is_accurate_with_large_mean_and_outlier(offset, outlier):
    layer, reference = initialise_layers(BatchNorm(24, momentum=1.0), nn.BatchNorm1d(24, momentum=1.0))
    values, gradient = torch.randn(2**16, 24) + offset, torch.randn(2**16, 24)
    values[0] += outlier
    values[:, 0] = offset + 0.3
    real_values = values[:-5].double().requires_grad_()
    actual, expected = layer(values.requires_grad_(), len(real_values)), reference(real_values)
    actual.backward(gradient)
    expected.backward(gradient[:-5].double())
    torch.testing.assert_close(layer.running_var.double(), reference.running_var, rtol=1e-3, atol=1e-7)
    torch.testing.assert_close(layer.running_mean.double(), reference.running_mean, rtol=1e-6, atol=1e-5)
    assert compute_relative_error(actual[:-5], expected) < 1e-3
    assert compute_relative_error(values.grad[:-5], real_values.grad) < 1e-3


@pytest.mark.parametrize("offset", [0, 10, 50])
def test_batch_norm_in_bf16_has_accurate_variance_with_large_mean(offset):
    layer, reference = initialise_layers(BatchNorm(24, momentum=1.0), nn.BatchNorm1d(24, momentum=1.0))
    values = (torch.randn(2**17, 24) + offset).bfloat16()
    values[:, 0] = offset + 0.3
    actual, expected = layer(values, len(values) - 5), reference(values[:-5].double())
    assert compute_relative_error(layer.running_var, reference.running_var) < 0.01
    assert compute_relative_error(actual[:-5], expected) < 0.01


@pytest.mark.parametrize("width", [24, 32])
def test_layer_norm_returns_bf16_with_either_kernel(width):
    layer, reference = initialise_layers(LayerNorm(width), nn.LayerNorm(width))
    values = torch.randn(50, width).bfloat16()
    assert layer(values).dtype == torch.bfloat16
    assert compute_relative_error(layer(values), reference(values.double())) < 0.01
