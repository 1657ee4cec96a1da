"""The probability that one of several independent Gaussians is the largest.

Given that entry i lies z of its standard deviations above its mean, the others are below it independently:
P(i) = ∫ φ(z) Π_{j≠i} Φ((μ_i + σ_i z - μ_j) / σ_j) dz.
"""

import math

import torch as th
from torch import Tensor

#: The integral uses ``NODES`` evenly spaced values of z within ±``REACH``. The product is monotonic in z, so the error is
#: below 0.01 for any standard deviations.
NODES, REACH = 257, 6.0


def log_cdf(x: Tensor) -> Tensor:
    """Return log Φ(x), clamped below at -69. It avoids ``log_ndtr``, which ONNX lacks."""
    return (0.5 * th.erfc(-x / math.sqrt(2))).clamp(min=1e-30).log()


def log_chance(mean: Tensor, std: Tensor, chosen: Tensor) -> Tensor:
    """Return log P(chosen), (batch,).

    :param mean: (batch, options), as is ``std``.
    :param chosen: (batch,). Either this or ``mean`` may have a batch of one row, which is broadcast.
    """
    z = th.linspace(-REACH, REACH, NODES, dtype=mean.dtype, device=mean.device)
    is_chosen = (chosen[:, None] == th.arange(mean.shape[1], device=mean.device)).unsqueeze(2)
    mean, std = mean.unsqueeze(2), std.unsqueeze(2)
    level = (mean * is_chosen).sum(1, keepdim=True) + (std * is_chosen).sum(1, keepdim=True) * z
    below = th.where(is_chosen, 0, log_cdf((level - mean) / std)).sum(1)
    return th.logsumexp(below + th.log_softmax(-z.square() / 2, dim=0), dim=1)


def chances(mean: Tensor, std: Tensor) -> Tensor:
    """Return every P(i), (batch, options)."""
    each = [log_chance(mean, std, chosen) for chosen in th.arange(mean.shape[1], device=mean.device).unsqueeze(1)]
    return th.stack(each, dim=1).softmax(1)
