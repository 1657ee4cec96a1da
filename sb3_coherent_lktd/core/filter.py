"""The marginal probability of each action given the episode so far (eq. 5-19 of the coherent paper).

With diagonal precisions, the paper's Kalman filter splits into one filter for each action dimension.
Here it takes many steps at a time. The steps' actions are jointly Gaussian, and row t of their
covariance's Cholesky factor is eq. 19 at step t. The coordinates are those of :mod:`.chain`.
"""

import math
from typing import NamedTuple

import torch as th
from torch import Tensor

from sb3_coherent_lktd.core.chain import coherent_variance, with_bias

#: Most steps in one Cholesky factorisation. Longer sequences are cut up, which keeps time linear in their length.
CHUNK_LENGTH = 64

#: The :func:`conditioning` above which the filter works in float64. ``scripts/measure_precision.py`` measures it.
#: At the default beta the conditioning stays below 51, whatever the noise.
FLOAT32_CONDITIONING = 60.0

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)


class Message(NamedTuple):
    """The forward message (eq. 15): before a step's action is seen, its weight noise is N(mean, I + excess)."""

    mean: Tensor  # (sequences, actions, size)
    excess: Tensor  # (sequences, actions, size, size)


class Marginal(NamedTuple):
    """Eq. 19 at every step, evaluated at the action that was taken."""

    innovation: Tensor  # (sequences, steps, actions): the action less its predicted mean, over ``std``
    std: Tensor  # (sequences, steps, actions)

    def log_prob(self) -> Tensor:
        """(sequences, steps)"""
        return -(0.5 * self.innovation.square() + self.std.log() + _LOG_SQRT_2PI).sum(-1)

    def entropy(self) -> Tensor:
        """(sequences, steps)"""
        return (self.std.log() + (0.5 + _LOG_SQRT_2PI)).sum(-1)


@th.no_grad()
def conditioning(features: Tensor, weight_std: Tensor, action_std: Tensor, beta: float) -> float:
    """Bound the factor by which the history can shrink an action's variance.

    The filter finds the smaller variance by subtracting from the larger, so its rounding error grows with this factor.
    """
    coherent, independent = coherent_variance(features, weight_std), action_std.square()
    return float(((independent + coherent) / (independent + beta * (2 - beta) * coherent)).max())


def working_dtype(features: Tensor, weight_std: Tensor, action_std: Tensor, beta: float) -> th.dtype:
    """Return the features' dtype if that is accurate enough to filter them, and float64 otherwise."""
    accurate = conditioning(features, weight_std, action_std, beta) <= FLOAT32_CONDITIONING
    return features.dtype if accurate else th.float64


def filter_sequences(
    features: Tensor,
    residuals: Tensor,
    restarts: Tensor,
    weight_std: Tensor,
    action_std: Tensor,
    beta: float,
    message: Message | None = None,
    *,
    next_message: bool = True,
) -> tuple[Marginal, Message | None]:
    """Filter sequences of consecutive steps. Differentiable in every floating-point tensor.

    The results are float64 if :func:`working_dtype` asks for it, or if the message is.

    :param features: (sequences, steps, features)
    :param residuals: (sequences, steps, actions), each action less the output of the mean weights.
    :param restarts: (sequences, steps), true where a new chain starts.
    :param weight_std: (actions, size)
    :param action_std: (actions,)
    :param message: The message at each sequence's first step. ``None`` is the prior.
    :param next_message: Whether to compute the message at the step after the last.
    :return: The marginals, and that message if it was asked for.
    """
    dtype = working_dtype(features, weight_std, action_std, beta)
    if message is not None:
        dtype = th.promote_types(dtype, message.mean.dtype)
        message = Message(message.mean.to(dtype), message.excess.to(dtype))
    features, residuals, weight_std, action_std = (x.to(dtype) for x in (features, residuals, weight_std, action_std))

    # One split, not a slice per chunk: the gradient of each slice would be as large as the whole sequence.
    chunks = list(zip(*(x.split(CHUNK_LENGTH, dim=1) for x in (with_bias(features), residuals, restarts)), strict=True))
    marginals = []
    for number, (inputs, residual, restart) in enumerate(chunks, start=1):
        loadings = inputs[:, None] * weight_std[:, None]
        needs_message = next_message or number < len(chunks)
        marginal, message = _filter_chunk(loadings, residual.mT, restart, action_std, 1 - beta, message, needs_message)
        marginals.append(marginal)
    if len(marginals) == 1:
        return marginals[0], message
    return Marginal(*(th.cat(parts, dim=1) for parts in zip(*marginals, strict=True))), message


def _filter_chunk(
    loadings: Tensor,
    residuals: Tensor,
    restarts: Tensor,
    action_std: Tensor,
    persistence: float,
    message: Message | None,
    next_message: bool,
) -> tuple[Marginal, Message | None]:
    """Filter a few steps at once.

    :param loadings: (sequences, actions, steps, size), the effect of the weight noise on each action.
    :param residuals: (sequences, actions, steps)
    :param persistence: 1 - β, the chain's lag-1 autocorrelation.
    """
    steps = restarts.shape[1]
    # The extra step is the one that the next message is for. Whether it restarts is the next chunk's business.
    chain = th.nn.functional.pad(restarts, (0, 1)).cumsum(1)
    time = th.arange(steps + 1, dtype=loadings.dtype, device=loadings.device)
    correlation = (chain[:, None, :, None] == chain[:, None, None, :]) * persistence ** (time[:, None] - time).abs()

    covariance = correlation[..., :-1, :-1] * (loadings @ loadings.mT)
    covariance = covariance + th.diag_embed(action_std.square()[:, None].expand(-1, steps))
    residuals = residuals.unsqueeze(-1)
    if message is not None:
        # How much of the noise that the message describes is left at each step.
        left = (chain[:, None, :, None] == 0) * persistence ** time[:, None]
        inherited = left[:, :, :-1] * loadings
        excess = inherited @ message.excess
        covariance = covariance + excess @ inherited.mT
        residuals = residuals - inherited @ message.mean.unsqueeze(-1)

    factor, failed = th.linalg.cholesky_ex(covariance)
    if failed.any():
        raise ValueError(
            "The actions' log-probability is not finite: their covariance is singular or has overflowed. "
            "Normalize the observations, lower the learning rate, or raise `action_std_init` or `beta`."
        )
    innovation = th.linalg.solve_triangular(factor, residuals, upper=False)
    marginal = Marginal(innovation.squeeze(-1).mT, factor.diagonal(dim1=-2, dim2=-1).mT)
    if not next_message:
        return marginal, None

    # The covariance of the actions with the next step's noise.
    cross = correlation[..., :-1, -1:] * loadings
    if message is not None:
        cross = cross + left[:, :, -1:] * excess
    gain = th.linalg.solve_triangular(factor, cross, upper=False).mT
    next_mean, next_excess = (gain @ innovation).squeeze(-1), -gain @ gain.mT
    if message is not None:
        next_mean = th.addcmul(next_mean, left[:, :, -1], message.mean)
        next_excess = th.addcmul(next_excess, left[:, :, -1:].square(), message.excess)
    return marginal, Message(next_mean, next_excess)
