import pytest
import torch as th

from sb3_coherent_lktd.core.block import MANY_WEIGHTS, block_likelihood
from sb3_coherent_lktd.core.filter import Message, filter_sequences


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("restarts", [[], [(0, 0), (1, 3), (1, 5)]])
@pytest.mark.parametrize(("steps", "beta"), [(1, 0.3), (7, 0), (7, 0.1), (7, 1), (70, 0.1)])
def test_the_closed_form_gradient_is_autograds(steps, beta, restarts, as_list):
    shapes = (3, steps, 4), (3, steps, 2), (2, 5), (2,)
    inputs = features, residuals, weight_log_std, action_log_std = [
        th.randn(shape, dtype=th.float64).requires_grad_() for shape in shapes
    ]
    stds, starts = (weight_log_std.exp(), action_log_std.exp()), th.zeros(3, steps, dtype=th.bool)
    with th.no_grad():
        _, message = filter_sequences(features.flip(0), residuals, starts, *stds, beta)
    for block, step in restarts:
        starts[block, step % steps] = True

    marginal, _ = filter_sequences(features, residuals, starts, *stds, beta, message)
    expected = th.stack([marginal.log_prob(), marginal.entropy()])
    excess = [*message.excess] if as_list else message.excess
    found = th.stack(block_likelihood(features, residuals, starts, weight_log_std, action_log_std, beta, message.mean, excess))
    weights = th.randn_like(expected)
    th.testing.assert_close(found, expected)
    th.testing.assert_close(th.autograd.grad(found, inputs, weights), th.autograd.grad(expected, inputs, weights))


@pytest.mark.parametrize("by_step", [False, True])
def test_the_form_for_wide_layers_has_autograds_gradient_too(by_step):
    actions, size = 50, 51
    assert actions * size >= MANY_WEIGHTS
    shapes = (3, 9, actions), (actions, size), (3, 9, actions) if by_step else (actions,)
    inputs = residuals, *log_stds = [th.randn(shape, dtype=th.float64).requires_grad_() for shape in shapes]
    features, starts = th.randn(3, 9, size - 1).double(), th.rand(3, 9) < 0.15
    message = Message(th.randn(3, actions, size).double(), th.randn(3, actions, 4, size).double() / size)

    marginal, _ = filter_sequences(features, residuals, starts, *(each.exp() for each in log_stds), 0.4, message.dense())
    expected = th.stack([marginal.log_prob(), marginal.entropy()])
    found = th.stack(block_likelihood(features, residuals, starts, *log_stds, 0.4, *message))
    weights = th.randn_like(expected)
    th.testing.assert_close(found, expected)
    th.testing.assert_close(th.autograd.grad(found, inputs, weights), th.autograd.grad(expected, inputs, weights))
