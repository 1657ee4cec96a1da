from itertools import pairwise

import pytest
import torch as th
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal

from sb3_coherent_lktd.core import chain
from sb3_coherent_lktd.core.filter import CHUNK_LENGTH, filter_sequences
from tests import oracle


def problem(steps, beta, starts=(), dtype=th.float64, weight_std=0.4, action_std=0.3, scale=1.0, width=4):
    """Two action dimensions, acted out by eq. 1 and 14. The order is that of the oracle's arguments."""
    rng = th.Generator().manual_seed(1)
    features, weights = scale * th.randn(steps, width, generator=rng).tanh(), 0.1 * th.randn(2, width + 1, generator=rng)
    weight_std = weight_std * (0.5 + th.rand(2, width + 1, generator=rng))
    action_std = action_std * th.tensor([1.0, 1.5])
    restarts = th.tensor([t == 0 or t in starts for t in range(steps)])
    actions, w = [], weights
    for x, restart in zip(features, restarts, strict=True):
        draw = weight_std * th.randn(2, width + 1, generator=rng)
        w = weights + draw if restart else (1 - beta) * w + beta * weights + (2 * beta - beta**2) ** 0.5 * draw
        actions.append(w[:, :-1] @ x + w[:, -1] + action_std * th.randn(2, generator=rng))
    return features.to(dtype), th.stack(actions).to(dtype), restarts, *(x.to(dtype) for x in (weights, weight_std, action_std))


def in_blocks(features, actions, restarts, weights, weight_std, action_std, beta, cuts=()):
    """Return the log-probabilities and entropies, passing messages from block to block."""
    residuals = actions - chain.with_bias(features) @ weights.T
    parts, message = [], None
    for start, stop in pairwise([0, *sorted(cuts), len(features)]):
        block = (x[None, start:stop] for x in (features, residuals, restarts))
        marginal, message = filter_sequences(*block, weight_std, action_std, beta, message)
        parts.append(marginal)
    return th.cat([part.log_prob()[0] for part in parts]), th.cat([part.entropy()[0] for part in parts])


@pytest.mark.parametrize("beta", [0.0, 0.01, 0.3, 1.0])
@pytest.mark.parametrize(("dtype", "tolerance"), [(th.float64, 1e-8), (th.float32, 1e-3)])
def test_values_and_gradients_are_the_papers(beta, dtype, tolerance):
    # Episodes start inside a block, on a block's first and last steps, and twice in a row. The last block is cut in two.
    arguments = problem(40 + CHUNK_LENGTH + 9, beta, starts=(7, 16, 31, 50, 51), dtype=dtype)
    inputs = [arguments[i].requires_grad_() for i in (0, 3, 4, 5)]
    log_probs, entropies = in_blocks(*arguments, beta, cuts=(16, 32, 39, 40))
    expected = oracle.log_probs(*arguments, beta)
    th.testing.assert_close(log_probs.double(), expected, atol=tolerance, rtol=0)
    th.testing.assert_close(entropies.double(), oracle.entropies(*arguments, beta), atol=tolerance, rtol=0)

    advantages = th.randn(len(expected), dtype=dtype)
    ours, theirs = (th.autograd.grad((advantages * x).sum(), inputs) for x in (log_probs, expected))
    assert all(gradient.abs().max() > 0.1 for gradient in theirs)
    th.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


@given(st.sets(st.integers(1, 29)), st.sets(st.integers(1, 29), max_size=6), st.floats(0, 1))
def test_any_split_into_blocks_gives_the_same_log_probs(cuts, starts, beta):
    arguments = problem(30, beta, starts)
    th.testing.assert_close(in_blocks(*arguments, beta, cuts), in_blocks(*arguments, beta), atol=1e-9, rtol=0)


@pytest.mark.parametrize("beta", [0.0, 1e-4, 0.01])
@pytest.mark.parametrize(("weight_std", "action_std"), [(0.1, 0.1), (0.1, 0.03), (0.1, 0.01), (1.0, 0.001)])
def test_float32_stays_accurate_when_the_action_noise_is_small(beta, weight_std, action_std):
    arguments = problem(96, beta, dtype=th.float32, weight_std=weight_std, action_std=action_std, width=16)
    log_probs, _ = in_blocks(*arguments, beta, cuts=(32, 64))
    th.testing.assert_close(log_probs.double(), oracle.log_probs(*arguments, beta), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("action_std", "dtype"), [(0.5, th.float32), (0.001, th.float64)])
def test_float64_is_used_only_when_needed(action_std, dtype):
    assert in_blocks(*problem(8, 0.0, dtype=th.float32, action_std=action_std), 0.0)[0].dtype == dtype


def test_beta_one_gives_the_stationary_marginal():
    features, actions, _, weights, weight_std, action_std = arguments = problem(20, 1.0)
    variance = action_std**2 + features**2 @ weight_std[:, :-1].T ** 2 + weight_std[:, -1] ** 2
    expected = Normal(features @ weights[:, :-1].T + weights[:, -1], variance.sqrt()).log_prob(actions).sum(1)
    th.testing.assert_close(in_blocks(*arguments, 1.0, cuts=(9,))[0], expected)


def test_a_covariance_that_overflows_is_a_value_error():
    with pytest.raises(ValueError, match="log-probability is not finite"):
        in_blocks(*problem(8, 0.01, dtype=th.float32, scale=float("inf")), 0.01)
