"""The optimizers and their gradient flattening."""

import torch

from ectsearch.training.flatten import flatten_gradients, unflatten_like
from ectsearch.training.optimizers.ranger import Ranger


def test_flattened_gradients_are_zero_where_missing_and_unflatten_to_views():
    parameters = [torch.ones(2, 2, requires_grad=True), torch.ones(1, requires_grad=True)]
    parameters[0].grad = torch.arange(4.0).view(2, 2)
    vector = flatten_gradients(parameters)
    assert vector.tolist() == [0, 1, 2, 3, 0]
    views = unflatten_like(vector, parameters)
    vector += 1
    assert [view.tolist() for view in views] == [[[1, 2], [3, 4]], [1]]


def test_ranger_matches_torch_radam_with_lookahead():
    torch.manual_seed(0)
    weights = torch.randn(50, dtype=torch.float64, requires_grad=True)
    expected_weights, slow_weights = weights.detach().clone().requires_grad_(), weights.detach().clone()
    radam = torch.optim.RAdam([expected_weights], 0.05, (0.95, 0.999), 1e-5, 0.1, decoupled_weight_decay=True)
    ranger = Ranger([weights], 0.05, 0.1)
    for step in range(1, 40):
        # Some gradients are small enough for epsilon to matter.
        weights.grad = expected_weights.grad = torch.randn(50, dtype=torch.float64) * torch.logspace(-7, 1, 50)
        ranger.step()
        radam.step()
        if step % 6 == 0:
            expected_weights.data.copy_(slow_weights.lerp_(expected_weights.data, 0.5))
        torch.testing.assert_close(weights, expected_weights, atol=1e-9, rtol=0)


def test_ranger_does_not_count_steps_skipped_by_grad_scaler():
    def run_steps(slopes):
        weight, scaler = torch.zeros(3, requires_grad=True), torch.amp.GradScaler("cpu")
        ranger = Ranger([weight], 0.01, 0.0)
        for slope in slopes:
            ranger.zero_grad()
            scaler.scale(slope * weight.sum()).backward()
            scaler.step(ranger)
            scaler.update()
        return weight.detach()

    torch.testing.assert_close(run_steps([float("inf")] * 6 + [1.0] * 3), run_steps([1.0] * 3))
