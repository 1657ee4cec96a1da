"""The noise process: a Markov chain on the last layer's weights (*Deep Coherent Exploration for Continuous Control*).

Identifiers call the noise process a ``chain``. Everything is in whitened coordinates: the weights are ``mean + weight_std *
noise``, where ``noise`` is marginally standard normal. ``noise`` stays valid when training changes the mean or the standard
deviation, so the process can continue across an update.

The bias counts as the last weight, whose feature is always 1, so ``size`` is the number of features plus one.
"""

import math

import torch as th
from torch import Tensor


def with_bias(features: Tensor) -> Tensor:
    """Append the bias's constant feature: (..., features) to (..., size)."""
    return th.constant_pad_nd(features, (0, 1), 1.0)


def advance(noise: Tensor, beta: float, restart: Tensor | None, generator: th.Generator | None = None) -> Tensor:
    """Advance the whitened weight noise by one step of the noise process (eq. 14).

    :param noise: (envs, actions, size), marginally standard normal.
    :param beta: 0 keeps the noise fixed, and 1 resamples it independently.
    :param restart: (envs,), true where the noise process restarts (eq. 5). ``None`` if it restarts nowhere.
    """
    fresh = th.randn(noise.shape, generator=generator, dtype=noise.dtype, device=noise.device)
    moved = noise.mul(1 - beta).add_(fresh, alpha=math.sqrt(beta * (2 - beta)))
    return moved if restart is None else th.where(restart[:, None, None], fresh, moved)


def action_noise(
    features: Tensor, noise: Tensor, weight_std: Tensor, action_std: Tensor, generator: th.Generator | None = None
) -> Tensor:
    """Sample an action's offset from its mean, given the weight noise (eq. 4).

    :param features: (envs, features)
    :param noise: (envs, actions, size), the state of the noise process.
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
