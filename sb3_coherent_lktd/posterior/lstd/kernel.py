"""The prior covariance of Q: a Matérn kernel on the states, times one on the actions."""

import math
from typing import NamedTuple

import numpy as np
import torch as th
from torch import Tensor

#: The default inverse length scales of the state and action coordinates. State and action vectors both have a norm near 1.
_STATE_SCALE, _ACTION_SCALE = 0.7, 0.4
#: The prior standard deviations of the log scales: of the term that all state (or all action) coordinates share, and of each
#: coordinate's own term
_SHARED_STD, _OWN_STD = 1.0, 1.0
#: The maximum number of loss evaluations by L-BFGS when the scales are fitted
_EVALUATIONS = 20
#: The range of the mixing variable in :func:`fourier_features`. At most 1e-3 of the kernel's variance lies outside it.
_MIXTURE = 1e-5, 6.0


def matern(first: Tensor, second: Tensor) -> Tensor:
    """Return the (n, m) Matérn kernel matrix, with smoothness 3/2, between (n, dimensions) and (m, dimensions) points."""
    squares = th.addmm(second.square().sum(1), first, second.T, alpha=-2).add_(first.square().sum(1, keepdim=True))
    if squares.requires_grad:
        distances = squares.clamp(min=1e-12).mul(3).sqrt()
        return (1 + distances) * (-distances).exp()
    distances = squares.clamp_(min=0).mul_(3).sqrt_()
    decay = distances.neg().exp_()
    return decay.addcmul_(decay, distances)


class Scales(NamedTuple):
    """The inverse length scale of each coordinate."""

    states: Tensor
    actions: Tensor

    @classmethod
    def default(cls, states: int, actions: int) -> "Scales":
        return cls(th.full((states,), _STATE_SCALE, dtype=th.float64), th.full((actions,), _ACTION_SCALE, dtype=th.float64))


@th.enable_grad()
def fit_scales(states: Tensor, actions: Tensor, targets: Tensor, counts: Tensor) -> Scales:
    """Return the maximum a posteriori scales, given (n,) targets that are each the mean of ``counts`` noisy values.

    A coordinate that does not affect the targets gets a small scale (automatic relevance determination).
    """
    default = Scales.default(states.shape[1], actions.shape[1])
    if len(targets) < 3 or not targets.std() > 0:
        return default
    targets, shares = (targets - targets.mean()) / targets.std(), counts.min() / counts
    # The first two tensors hold the log scales of the states and of the actions, each with its shared term first. The third
    # sets the logarithm of the ratio of noise variance to signal variance.
    logs = [th.zeros(size, dtype=th.float64, requires_grad=True) for size in (len(default[0]) + 1, len(default[1]) + 1, 1)]

    def scales() -> Scales:
        parts = zip(default, logs, strict=False)
        return Scales(*(start * (_SHARED_STD * log[0] + _OWN_STD * log[1:]).clamp(-4, 3).exp() for start, log in parts))

    def loss() -> Tensor:
        optimizer.zero_grad()
        scaled = [points * scale for points, scale in zip((states, actions), scales(), strict=True)]
        noise = (4 * logs[2] - 3).clamp(-14, 8).exp() * shares
        covariance = matern(scaled[0], scaled[0]) * matern(scaled[1], scaled[1]) + 1 + noise.diag()
        with th.no_grad():  # The marginal likelihood and its gradient, with the signal variance profiled out
            factor = th.linalg.cholesky(covariance)
            precision = th.cholesky_inverse(factor)
            weights = precision @ targets
            misfit = len(targets) / 2 * (targets @ weights).log() + factor.diagonal().log().sum()
            slope = precision.addr_(weights, weights, alpha=-len(targets) / (targets @ weights).item()) / 2
        penalty = th.cat(logs).square().sum() / 2
        ((covariance * slope).sum() + penalty).backward()
        return misfit + penalty.detach()

    optimizer = th.optim.LBFGS(logs, max_eval=_EVALUATIONS, tolerance_change=1e-2, line_search_fn="strong_wolfe")
    optimizer.step(loss)
    return Scales(*(scale.detach() for scale in scales()))


def fourier_features(dimensions: int, count: int, generator: th.Generator) -> tuple[Tensor, Tensor, Tensor]:
    """Return frequencies ω, phases b and amplitudes a, such that Σ a² cos(xω + b) cos(yω + b) estimates the kernel.

    A Matérn kernel is a mixture of Gaussian kernels. Their widths are put on a logarithmic grid and weighted, not sampled. A
    sample would hold almost none of the narrow kernels, and those are the part that a basis fails to represent.
    """
    mixing = th.linspace(math.log(_MIXTURE[0]), math.log(_MIXTURE[1]), count).exp()
    weights = mixing**1.5 * (-1.5 * mixing).exp()
    frequencies = th.randn(dimensions, count, generator=generator) / mixing.sqrt()
    return frequencies, 2 * math.pi * th.rand(count, generator=generator), (2 * weights / weights.sum()).sqrt()


def spread_out(points: Tensor, counts: Tensor, size: int) -> Tensor:
    """Return the indices of up to ``size`` points that cover the data, chosen as k-means++ chooses its initial centres.

    Distances are capped, like the kernel's range, so that outliers do not take all the centres.
    """
    if len(points) <= size:
        return th.arange(len(points))
    rows, rng = points.numpy().astype(np.float32), np.random.default_rng(0)
    lengths, squares, chosen = np.square(rows).sum(1), np.ones(len(rows)), []
    for uniform in rng.random(size):
        totals = (squares * counts.numpy()).cumsum()
        if not totals[-1] > 0:
            break
        chosen.append(index := int(totals.searchsorted(uniform * totals[-1])))
        np.minimum(squares, (lengths + lengths[index] - 2 * (rows @ rows[index])).clip(0), out=squares)
        squares[index] = 0
    return th.tensor(chosen)
