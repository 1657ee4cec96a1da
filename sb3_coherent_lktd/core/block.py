"""The likelihood of blocks of steps, with its gradient in closed form. Each block's forward message is held constant.

Autograd gives the same gradient through :func:`.filter.filter_sequences`, with several times as many operations. With the
Cholesky factor L of the covariance K and the innovations z = L⁻¹r, let Φ be the lower triangle of L⁻¹ dK L⁻ᵀ with its diagonal
halved. Then dz = L⁻¹dr - Φz and d log L[t,t] = Φ[t,t], and the rest is the chain rule. In this module, ``of_x`` names the
gradient with respect to x.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch as th
from torch import Tensor
from torch.autograd.function import once_differentiable

from sb3_coherent_lktd.core.filter import (
    CHUNK_LENGTH,
    Marginal,
    Message,
    chain_terms,
    cholesky,
    factorize,
    filter_sequences,
    scaled_inputs,
    working_dtype,
)

#: :class:`_Pairs` is faster than ``factorize`` when the last layer has at least this many weights.
MANY_WEIGHTS = 2500


def block_likelihood(
    features: Tensor,
    residuals: Tensor,
    restarts: Tensor,
    weight_log_std: Tensor,
    action_log_std: Tensor,
    beta: float | Tensor,
    mean: Tensor,
    excess: Tensor | Sequence[Tensor],
    *,
    scale: Tensor | None = None,
    by_action: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return each step's log-probability and entropy, (blocks, steps). The arguments' shapes are as in ``filter_sequences``.

    :param mean: The mean of each block's forward message.
    :param excess: The excess covariance of each block's message. Passing a list avoids the copy that stacking them takes.
    :param by_action: Whether to return one value for each action dimension, (blocks, steps, actions), instead of their sum.
    """
    if restarts.shape[1] <= CHUNK_LENGTH:
        constants = restarts, beta, scale, mean, excess
        log_prob, entropy = _Likelihood.apply(features, residuals, weight_log_std, action_log_std, constants)
    else:
        message = Message(mean.clone(), th.stack([*excess]))  # Copy, since autograd cannot save inference tensors.
        stds = weight_log_std.exp(), action_log_std.exp()
        marginal, _ = filter_sequences(features, residuals, restarts, *stds, beta, message, scale=scale, next_message=False)
        log_prob, entropy = (x.to(residuals.dtype) for x in marginal.by_action())
    return (log_prob, entropy) if by_action else (log_prob.sum(-1), entropy.sum(-1))


class _Pairs(NamedTuple):
    """The same joint Gaussian as ``factorize`` gives, for a message whose excess covariance is a low-rank factor G.

    The product of the inputs of each pair of steps is computed once and shared by the action dimensions. That avoids any
    tensor with all three of the axes actions, steps and size.
    """

    pairs: Tensor  # (blocks * steps * steps, size)
    inherited: Tensor  # (blocks, steps, size), the inputs times ``Factors.left``
    rows: Tensor  # (blocks, actions, rows + 1, size): G and then the mean, times the weights' standard deviation
    effects: Tensor  # (blocks, actions, rows, steps), the effect of each row of G on the actions
    correlation: Tensor
    factor: Tensor
    innovation: Tensor

    @classmethod
    def factorize(
        cls,
        inputs: Tensor,
        residuals: Tensor,
        restarts: Tensor,
        weight_std: Tensor,
        action_std: Tensor,
        beta: float | Tensor,
        mean: Tensor,
        excess: Tensor,
    ) -> "_Pairs":
        (blocks, steps), (correlation, left) = restarts.shape, chain_terms(restarts, beta, inputs.dtype)
        pairs, correlation = (inputs.unsqueeze(2) * inputs.unsqueeze(1)).flatten(0, 2), correlation[..., :-1, :-1]
        products = (weight_std.square() @ pairs.T).view(-1, blocks, steps, steps).transpose(0, 1)
        inherited, rows = inputs * left[:, 0, :-1], th.cat([excess, mean.unsqueeze(2)], dim=2).mul_(weight_std.unsqueeze(1))
        effects, offset = (rows.flatten(1, 2) @ inherited.mT).view(*rows.shape[:3], steps).split([excess.shape[2], 1], dim=2)
        factor = cholesky((effects.mT @ effects).neg_().addcmul_(correlation, products), action_std)
        innovation = th.linalg.solve_triangular(factor, residuals.mT.unsqueeze(-1) - offset.mT, upper=False)
        return cls(pairs, inherited, rows, effects, correlation, factor, innovation)

    def marginal(self) -> Marginal:
        return Marginal(self.innovation.squeeze(-1).mT, self.factor.diagonal(dim1=-2, dim2=-1).mT)

    def gradient(self, of_covariance: Tensor, of_residuals: Tensor, weight_std: Tensor) -> Tensor:
        """Return the gradient with respect to ``weight_log_std``, given twice the gradient with respect to the covariance."""
        of_variance = (of_covariance * self.correlation).transpose(0, 1).flatten(1) @ self.pairs
        of_rows = th.cat([self.effects @ of_covariance, of_residuals.mT], dim=2).flatten(1, 2) @ self.inherited
        return of_variance.mul_(weight_std.square()).sub_(of_rows.view_as(self.rows).mul_(self.rows).sum((0, 2)))


class _Likelihood(th.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, residuals: Tensor, weight_log_std: Tensor, action_log_std: Tensor, constants: tuple
    ) -> tuple[Tensor, Tensor]:
        restarts, beta, scale, mean, excess = constants
        weight_std, action_std, given = weight_log_std.exp(), action_log_std.exp(), residuals.dtype
        dtype = th.promote_types(working_dtype(features, weight_std, action_std, beta, scale), mean.dtype)
        if not dtype == given == mean.dtype:
            tensors = features, residuals, weight_std, action_std, mean
            features, residuals, weight_std, action_std, mean = (x.to(dtype) for x in tensors)
            excess = excess.to(dtype) if isinstance(excess, Tensor) else [part.to(dtype) for part in excess]
        with th.inference_mode():
            inputs = scaled_inputs(features, scale)
            is_short = isinstance(excess, Tensor) and excess.shape[2] < excess.shape[3]
            by_pairs = is_short and weight_std.numel() >= MANY_WEIGHTS and not ctx.needs_input_grad[0]
            form = _Pairs.factorize if by_pairs else factorize
            ctx.factors = form(inputs, residuals, restarts, weight_std, action_std, beta, mean, excess)
            results = ctx.factors.marginal().by_action()
        ctx.constants = weight_std, action_std, scale, mean
        return results[0].to(given, copy=True), results[1].to(given, copy=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_log_prob: Tensor, of_entropy: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _Likelihood._gradients(ctx, of_log_prob, of_entropy)
        return *(None if gradient is None else gradient.clone() for gradient in gradients), None

    @staticmethod
    @th.inference_mode()
    def _gradients(ctx: Any, of_log_prob: Tensor, of_entropy: Tensor) -> tuple[Tensor | None, ...]:
        factor, innovation = ctx.factors.factor, ctx.factors.innovation
        weight_std, action_std, scale, mean = ctx.constants
        # Solving from the right and multiplying by row vectors take half the time of the transposed forms on AMD processors.
        identity = th.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
        inverse = th.linalg.solve_triangular(factor, identity, upper=False, left=False)
        weighted = of_log_prob.mT.unsqueeze(-1) * innovation
        of_residuals = (weighted.mT @ inverse).neg_().mT

        # This computes twice the gradient with respect to the covariance, made symmetric.
        lower = (weighted * innovation.mT).tril_()
        inner = lower + lower.tril(-1).mT
        inner.diagonal(dim1=-2, dim2=-1).add_((of_entropy - of_log_prob).mT)
        of_covariance = inverse.mT @ inner @ inverse
        of_action_log_std = of_covariance.diagonal(dim1=-2, dim2=-1).mT.sum_to_size(action_std.shape) * action_std.square()
        if isinstance(ctx.factors, _Pairs):
            of_weight_log_std = ctx.factors.gradient(of_covariance, of_residuals, weight_std)
            return None, of_residuals.squeeze(-1).mT, of_weight_log_std, of_action_log_std

        loadings, excess, correlation, left, *_ = ctx.factors
        left = left[:, :, :-1]
        of_loadings = (of_covariance * correlation[..., :-1, :-1]) @ loadings
        of_loadings.flatten(0, 1).baddbmm_((of_covariance * left).flatten(0, 1), excess.flatten(0, 1))
        of_loadings.addcmul_(of_residuals * left, mean.unsqueeze(2), value=-1)
        of_features = None
        if ctx.needs_input_grad[0]:
            of_features = (of_loadings * weight_std.unsqueeze(1)).sum(1)[..., :-1] * (1 if scale is None else scale[..., None])
        of_weight_log_std = of_loadings.mul_(loadings).sum(2).sum(0)
        return of_features, of_residuals.squeeze(-1).mT, of_weight_log_std, of_action_log_std
