"""The likelihood of blocks whose messages are constants, with its gradient in closed form.

Autograd gives the same through :func:`.filter.filter_sequences`, with several times as many operations. With the
Cholesky factor L of the covariance K and the innovations z = L⁻¹r, let Φ be the lower triangle of L⁻¹ dK L⁻ᵀ with its
diagonal halved. Then dz = L⁻¹dr - Φz and d log L[t,t] = Φ[t,t], and the rest is the chain rule.
"""

from collections.abc import Sequence
from typing import Any

import torch as th
from torch import Tensor
from torch.autograd.function import once_differentiable

from sb3_coherent_lktd.core.filter import CHUNK_LENGTH, Message, factorize, filter_sequences, scaled_inputs, working_dtype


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
    """Return each step's log-probability and entropy, (blocks, steps), with the shapes of ``filter_sequences``.

    :param mean: With ``excess``, each block's message.
    :param excess: It may be a list, which spares the copy that would put large ones side by side.
    :param by_action: Whether to return (blocks, steps, actions), and not its sum.
    """
    if restarts.shape[1] <= CHUNK_LENGTH:
        constants = restarts, beta, scale, mean, excess
        log_prob, entropy = _Likelihood.apply(features, residuals, weight_log_std, action_log_std, constants)
    else:
        message = Message(mean.clone(), th.stack([*excess]))  # Copies, since autograd cannot keep inference tensors
        stds = weight_log_std.exp(), action_log_std.exp()
        marginal, _ = filter_sequences(features, residuals, restarts, *stds, beta, message, scale=scale, next_message=False)
        log_prob, entropy = (x.to(residuals.dtype) for x in marginal.by_action())
    return (log_prob, entropy) if by_action else (log_prob.sum(-1), entropy.sum(-1))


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
            ctx.factors = factorize(inputs, residuals, restarts, weight_std, action_std, beta, mean, excess)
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
        loadings, excess, correlation, left, factor, innovation = ctx.factors
        weight_std, action_std, scale, mean = ctx.constants
        steps = factor.shape[-1]
        inverse = th.linalg.solve_triangular(factor, th.eye(steps, dtype=factor.dtype, device=factor.device), upper=False)
        weighted = of_log_prob.mT.unsqueeze(-1) * innovation
        of_residuals = (inverse.mT @ weighted).neg_()

        # Twice the gradient of the covariance, made symmetric
        lower = (weighted * innovation.mT).tril_()
        inner = lower + lower.tril(-1).mT
        inner.diagonal(dim1=-2, dim2=-1).add_((of_entropy - of_log_prob).mT)
        of_covariance = inverse.mT @ inner @ inverse

        left = left[:, :, :-1]
        of_loadings = (of_covariance * correlation[..., :-1, :-1]) @ loadings
        of_loadings.flatten(0, 1).baddbmm_((of_covariance * left).flatten(0, 1), excess.flatten(0, 1))
        of_loadings.addcmul_(of_residuals * left, mean.unsqueeze(2), value=-1)
        of_features = None
        if ctx.needs_input_grad[0]:
            of_features = (of_loadings * weight_std.unsqueeze(1)).sum(1)[..., :-1] * (1 if scale is None else scale[..., None])
        of_weight_log_std = of_loadings.mul_(loadings).sum((0, 2))
        of_action_log_std = of_covariance.diagonal(dim1=-2, dim2=-1).mT.sum_to_size(action_std.shape) * action_std.square()
        return of_features, of_residuals.squeeze(-1).mT, of_weight_log_std, of_action_log_std
