"""The Markov chain on the last layer's weights (*Deep Coherent Exploration for Continuous Control*).

Everything is in whitened coordinates. The weights are ``mean + weight_std * noise``, where ``noise`` is a
chain that is marginally standard normal. It keeps its meaning when training changes the mean or the
standard deviation, so a chain can be carried through an update.

The bias counts as the last weight, whose feature is always 1, so ``size`` is the number of features plus one.
"""

import math

import torch as th
from torch import Tensor


def with_bias(features: Tensor) -> Tensor:
    """Append the bias's constant feature: (..., features) to (..., size)."""
    return th.constant_pad_nd(features, (0, 1), 1.0)


def advance(noise: Tensor, beta: float, restart: Tensor | None, generator: th.Generator | None = None) -> Tensor:
    """Move whitened weight noise one step along its chain (eq. 14).

    :param noise: (envs, actions, size), marginally standard normal.
    :param beta: 0 holds the noise, 1 draws it afresh.
    :param restart: (envs,), true where a new chain starts (eq. 5). ``None`` if none does.
    """
    fresh = th.randn(noise.shape, generator=generator, dtype=noise.dtype, device=noise.device)
    moved = noise.mul(1 - beta).add_(fresh, alpha=math.sqrt(beta * (2 - beta)))
    return moved if restart is None else th.where(restart[:, None, None], fresh, moved)


def action_noise(
    features: Tensor, noise: Tensor, weight_std: Tensor, action_std: Tensor, generator: th.Generator | None = None
) -> Tensor:
    """Draw an action's distance from its mean, given the weights (eq. 4).

    :param features: (envs, features)
    :param noise: (envs, actions, size), the state of the chain.
    :param weight_std: (actions, size) or (envs, actions, size), the paper's Λ^-1/2.
    :param action_std: (actions,) or (envs, actions), the paper's Λa^-1/2.
    :return: (envs, actions)
    """
    coherent = (weight_std * noise).mul_(with_bias(features).unsqueeze(1)).sum(2)
    independent = th.randn(coherent.shape, generator=generator, dtype=coherent.dtype, device=coherent.device)
    return coherent.addcmul_(action_std, independent)


def coherent_variance(features: Tensor, weight_std: Tensor) -> Tensor:
    """Return the part of an action's stationary variance that comes from the weights (eq. 8).

    :param features: (..., features)
    :param weight_std: (actions, size)
    :return: (..., actions)
    """
    variance = weight_std.square()
    return th.nn.functional.linear(features.square(), variance[:, :-1], variance[:, -1])
