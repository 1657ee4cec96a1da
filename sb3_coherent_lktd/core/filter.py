"""The marginal probability of each action given the episode so far (eq. 5-19 of the coherent paper).

With diagonal precisions, the paper's Kalman filter splits into one filter for each action dimension.
This module filters many steps at once. The steps' actions are jointly Gaussian, and row t of their covariance's Cholesky
factor is eq. 19 at step t. The coordinates are the whitened ones of :mod:`.chain`.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch as th
from torch import Tensor

from sb3_coherent_lktd.core.chain import coherent_variance, with_bias

#: The maximum number of steps in one Cholesky factorisation. Longer sequences are split, so time is linear in their length.
CHUNK_LENGTH = 64

#: The :func:`conditioning` above which the filter works in float64. ``benchmarks/precision.py`` measures it.
#: With a beta of 0.01 or more the conditioning stays below 51, whatever the noise.
FLOAT32_CONDITIONING = 60.0

_LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_ENTROPY = 0.5 + _LOG_SQRT_2PI  # of a standard normal


class Message(NamedTuple):
    """The forward message (eq. 15), which is the filter's belief about a step's weight noise before it sees the action.

    That belief is N(mean, I + excess), so ``excess`` is the covariance minus the prior's.
    """

    mean: Tensor  # (sequences, actions, size)
    #: (sequences, actions, size, size). If it has fewer rows than columns, it is a low-rank factor G, and the excess
    #: covariance is -GᵀG. See :func:`memory`.
    excess: Tensor

    def dense(self) -> "Message":
        is_dense = self.excess.shape[-2] == self.excess.shape[-1]
        return self if is_dense else Message(self.mean, -self.excess.mT @ self.excess)


class Marginal(NamedTuple):
    """Eq. 19 at every step, evaluated at the action that was taken."""

    innovation: Tensor  # (sequences, steps, actions): the action minus its predicted mean, divided by ``std``
    std: Tensor  # (sequences, steps, actions)

    def log_prob(self) -> Tensor:
        """(sequences, steps)"""
        return self.by_action()[0].sum(-1)

    def entropy(self) -> Tensor:
        """(sequences, steps)"""
        return self.by_action()[1].sum(-1)

    def by_action(self) -> tuple[Tensor, Tensor]:
        """Return the log-probability and the entropy of each dimension, (sequences, steps, actions)."""
        log_std = self.std.log()
        return th.addcmul(-_LOG_SQRT_2PI - log_std, self.innovation, self.innovation, value=-0.5), log_std + _ENTROPY


class Factors(NamedTuple):
    """The joint Gaussian of the actions of a few consecutive steps.

    Every shape starts with (sequences, actions), except that ``correlation`` and ``left`` start with (sequences, 1).
    """

    loadings: Tensor  # (steps, size), the effect of the weight noise on each action
    excess: Tensor  # (steps, size): ``left * loadings`` times the message's excess
    # These two describe the noise process. They include one extra step, which is the one that the next message describes.
    correlation: Tensor  # (steps + 1, steps + 1)
    left: Tensor  # (steps + 1, 1), the fraction of the first step's noise that remains at each step
    factor: Tensor  # (steps, steps), the Cholesky factor of the actions' covariance
    innovation: Tensor  # (steps, 1)

    def marginal(self) -> Marginal:
        return Marginal(self.innovation.squeeze(-1).mT, self.factor.diagonal(dim1=-2, dim2=-1).mT)

    def next_message(self, message: Message, out: Tensor | None = None, rows: int | None = None) -> Message:
        """Return the message for the step after the last, by conditioning that step's weight noise on the actions.

        :param out: A tensor to write the new excess covariance into, if no gradient is needed.
        :param rows: The :func:`memory` of the noise process, to get a low-rank factor G. ``None`` gives the full matrix.
        """
        kept = self.left[:, :, -1:]
        cross = th.addcmul(self.correlation[..., :-1, -1:] * self.loadings, kept, self.excess)
        gain = th.linalg.solve_triangular(self.factor, cross, upper=False)
        if rows is not None:
            excess = gain[:, :, -rows:] if out is None else out.copy_(gain[:, :, -rows:])
        else:
            excess = th.mul(message.dense().excess, kept.square(), out=out)
            excess.flatten(0, 1).baddbmm_(gain.flatten(0, 1).mT, gain.flatten(0, 1), alpha=-1)
        return Message(th.addcmul((self.innovation.mT @ gain).squeeze(2), kept.squeeze(2), message.mean), excess)


def memory(beta: float, dtype: th.dtype) -> float:
    """Return the number of steps after which an action's effect on the excess, (1 - β)^(2 steps), is below rounding error.

    Each step subtracts one outer product from the excess covariance. With a large β only the last few matter, so their vectors
    can be stored as the rows of a low-rank factor G.
    """
    return math.inf if 1 - beta == 1 else math.ceil(math.log(th.finfo(dtype).eps) / math.log(max((1 - beta) ** 2, 1e-300)))


@th.no_grad()
def conditioning(features: Tensor, weight_std: Tensor, action_std: Tensor, beta: float) -> float:
    """Return an upper bound on the factor by which conditioning on the history can shrink an action's variance.

    The filter gets the conditional variance by subtracting from the marginal one, so rounding error grows with this factor.
    """
    coherent, independent = coherent_variance(features, weight_std), action_std.square()
    return float(((independent + coherent) / (independent + beta * (2 - beta) * coherent)).max())


def working_dtype(
    features: Tensor, weight_std: Tensor, action_std: Tensor, beta: float | Tensor, scale: Tensor | None = None
) -> th.dtype:
    """Return the features' dtype if that is accurate enough to filter them, and float64 otherwise."""
    beta = float(beta.min()) if isinstance(beta, Tensor) else beta
    weight_std = weight_std if scale is None else weight_std * scale.max()
    accurate = beta * (2 - beta) * FLOAT32_CONDITIONING >= 1  # The conditioning is at most 1 / (2β - β²).
    accurate = accurate or conditioning(features, weight_std, action_std, beta) <= FLOAT32_CONDITIONING
    if not accurate and features.device.type == "mps":
        raise ValueError("This noise needs float64, which Apple's MPS lacks. Use `device`='cpu', or a `beta` of 0.01 or more.")
    return features.dtype if accurate else th.float64


def filter_sequences(
    features: Tensor,
    residuals: Tensor,
    restarts: Tensor,
    weight_std: Tensor,
    action_std: Tensor,
    beta: float | Tensor,
    message: Message | None = None,
    *,
    scale: Tensor | None = None,
    next_message: bool = True,
) -> tuple[Marginal, Message | None]:
    """Filter sequences of consecutive steps. Differentiable in every floating-point tensor.

    The results are float64 if :func:`working_dtype` asks for it, or if the message is float64.

    :param features: (sequences, steps, features)
    :param residuals: (sequences, steps, actions), each action minus the output of the mean weights.
    :param restarts: (sequences, steps), true where the noise process restarts.
    :param weight_std: (actions, size)
    :param action_std: (actions,) or (sequences, steps, actions)
    :param beta: One number, or (sequences, steps). It may change only where the noise process restarts.
    :param message: The message at each sequence's first step. ``None`` is the prior.
    :param scale: (sequences, steps), a factor on ``weight_std``.
    :param next_message: Whether to compute the message at the step after the last.
    :return: The marginals, and that message if it was asked for.
    """
    dtype = working_dtype(features, weight_std, action_std, beta, scale)
    if message is None:
        shape = (len(features), *weight_std.shape)
        message = Message(features.new_zeros(shape), features.new_zeros(*shape, shape[-1]))
    dtype = th.promote_types(dtype, message.mean.dtype)
    message = Message(message.mean.to(dtype), message.excess.to(dtype))
    features, residuals, weight_std, action_std = (x.to(dtype) for x in (features, residuals, weight_std, action_std))

    # Split once instead of slicing each chunk, because the gradient of each slice would be as large as the whole sequence.
    by_step = scaled_inputs(features, scale), residuals, restarts, action_std.expand_as(residuals)
    chunks = list(zip(*(x.split(CHUNK_LENGTH, dim=1) for x in by_step), strict=True))
    betas = beta.split(CHUNK_LENGTH, dim=1) if isinstance(beta, Tensor) else [beta] * len(chunks)
    marginals = []
    for number, (inputs, residual, restart, std) in enumerate(chunks, start=1):
        factors = factorize(inputs, residual, restart, weight_std, std, betas[number - 1], *message)
        marginals.append(factors.marginal())
        if next_message or number < len(chunks):
            message = factors.next_message(message)
    return Marginal(*(th.cat(parts, dim=1) for parts in zip(*marginals, strict=True))), message if next_message else None


def scaled_inputs(features: Tensor, scale: Tensor | None) -> Tensor:
    """Append the bias's constant feature and multiply by ``scale``, which is equivalent to scaling the weight noise."""
    return with_bias(features) if scale is None else with_bias(features) * scale.unsqueeze(-1)


def factorize(
    inputs: Tensor,
    residuals: Tensor,
    restarts: Tensor,
    weight_std: Tensor,
    action_std: Tensor,
    beta: float | Tensor,
    mean: Tensor,
    excess: Tensor | Sequence[Tensor],
) -> Factors:
    """Filter a few steps at once. The arguments are those of :func:`filter_sequences`, all in the working dtype.

    :param inputs: (sequences, steps, size), from :func:`scaled_inputs`.
    :param mean: The mean of the forward message.
    :param excess: The message's excess covariance. If no gradient is needed, it may be a list with one for each sequence.
    """
    correlation, left = chain_terms(restarts, beta, inputs.dtype)
    loadings, inherited = inputs.unsqueeze(1) * weight_std.unsqueeze(1), left[:, :, :-1]
    if isinstance(excess, Tensor):
        excess = inherited * _times_excess(loadings, excess)
    else:
        # This product is the expensive part, at size² operations a step. It is 0 from a restart on, so skip those steps.
        parts, excess = excess, th.zeros_like(loadings)
        for index, steps in enumerate((restarts.cumsum(1) == 0).sum(1).tolist()):
            if steps:
                excess[index, :, :steps] = _times_excess(loadings[index, :, :steps], parts[index])
        excess.mul_(inherited)

    covariance = th.addcmul(correlation[..., :-1, :-1] * (loadings @ loadings.mT), excess @ loadings.mT, inherited.mT)
    factor = cholesky(covariance, action_std)
    residuals = th.addcmul(residuals.mT.unsqueeze(-1), inherited, (mean.unsqueeze(-2) @ loadings.mT).mT, value=-1)
    return Factors(loadings, excess, correlation, left, factor, th.linalg.solve_triangular(factor, residuals, upper=False))


def chain_terms(restarts: Tensor, beta: float | Tensor, dtype: th.dtype) -> tuple[Tensor, Tensor]:
    """Return the ``correlation`` and the ``left`` of :class:`Factors`."""
    if isinstance(beta, Tensor):  # The extra step has the same beta as the last step.
        beta = th.cat([beta, beta[:, -1:]], dim=1)[:, None, :, None]
    powers = _powers if isinstance(beta, Tensor) else _cached_powers
    correlation, left = powers(restarts.shape[1], beta, dtype, restarts.device)
    if restarts.any():
        # The next chunk handles a restart at the extra step.
        chain = th.nn.functional.pad(restarts, (0, 1)).cumsum(1)[:, None, :, None]
        correlation, left = (chain == chain.mT) * correlation, (chain == 0) * left
    return correlation, left


def cholesky(covariance: Tensor, action_std: Tensor) -> Tensor:
    """Add the independent noise to the covariance that the weights cause, in place, and factorise it."""
    variance = action_std.square().mT if action_std.dim() > 1 else action_std.square().unsqueeze(1)
    covariance.diagonal(dim1=-2, dim2=-1).add_(variance)
    factor, failed = th.linalg.cholesky_ex(covariance)
    if failed.any():
        raise ValueError(
            "The actions' log-probability is not finite: their covariance is singular or has overflowed. "
            "Normalize the observations, lower the learning rate, or raise `action_std_init` or `beta`."
        )
    return factor


def _times_excess(loadings: Tensor, excess: Tensor) -> Tensor:
    return loadings @ excess if excess.shape[-2] == excess.shape[-1] else (excess @ loadings.mT).neg_().mT @ excess


def _powers(steps: int, beta: float | Tensor, dtype: th.dtype, device: th.device) -> tuple[Tensor, Tensor]:
    """Return ``correlation`` and ``left`` for a noise process that does not restart."""
    with th.inference_mode(False):
        time = th.arange(steps + 1, dtype=dtype, device=device).view(1, 1, -1, 1)
        return (1 - beta) ** (time - time.mT).abs(), (1 - beta) ** time


_cached_powers = functools.lru_cache(maxsize=16)(_powers)
