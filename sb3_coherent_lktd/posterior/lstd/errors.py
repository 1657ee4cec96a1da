"""How wrong a solution may be.

The noise of the rows gives P (Σ e² φφᵀ) Pᵀ, with e their TD errors. The prior's part is what the same solve would get wrong
of a function f from the prior, given its exact rewards f − d f′: that holds the ridge's bias and the basis's. A step that
leaves the data may lead to any return, and Q* has the bias of a maximum.
"""

import torch as th
from torch import Tensor

from sb3_coherent_lktd.posterior.lstd.basis import PROBES, Basis
from sb3_coherent_lktd.posterior.lstd.solver import Solution, next_options
from sb3_coherent_lktd.posterior.lstd.steps import Steps

#: The rows of typical surprise that count as seen wherever a weight is free. A few rows may all have missed a rare outcome.
PSEUDO_ROWS = 0.5
#: The prior's errors are this many times what its fit says, as real values have edges and trends that it does not expect.
PRIOR_MARGIN = 1.5
#: The bias of a maximum is reckoned from values that have it already, whose gaps are too wide. So it counts this many times.
MAXIMUM_MARGIN = 2.0
#: The share of the jackknife's correction that counts as its own standard deviation, since it is only of first order
CORRECTION_DOUBT = 0.5
#: The same for the gap between policies that policy iteration could not choose among, so that an interval holds them all
UNSETTLED_DOUBT = 0.5
_BIAS_DRAWS, _BIAS_STEPS = 8, 2000


def row_leverages(solution: Solution) -> Tensor:
    """Return φᵀWφ for each row: how much it decides its own fitted value."""
    steps = solution.steps
    parts = (solution.features[span] for span in steps.spans())
    by_step = th.cat([(features @ solution.inverse_gram).mul_(features).sum(1) for features in parts])
    return (by_step[steps.step_of] * steps.weights).clamp(0, 1)


def hidden_variances(errors: Tensor, leverages: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    """Return the variance that each row's squared TD error does not show, as the fit has followed the row."""
    squares = errors.square()
    # The size of the errors that make up most of their variance: thrice that if they are normal, and far more if rare
    surprise = (weights * squares.square()).sum() / (weights * squares).sum().clamp(min=1e-300)
    return PSEUDO_ROWS * leverages * surprise / (1 - leverages.mean()).clamp(min=0.05) ** 2


def jackknife_correction(solution: Solution, leverages: Tensor) -> Tensor:
    """Return what the weights lack because each row helps to predict its own next state.

    That flattens the values, the more so the more features there are for each row, as two-stage least squares is biased.
    """
    basis, steps, moments = solution.basis, solution.steps, th.zeros_like(solution.weights)
    totals = steps.total(solution.errors() * leverages)
    for span in steps.spans():
        moments.addmv_(basis.features(steps.next(span)).T, (totals * steps.discounts)[span])
    return solution.covariance @ (moments - solution.features.T @ totals)


def bellman_probes(basis: Basis, steps: Steps, span: slice) -> Tensor:
    """Return the rewards f − d f′ that would make each probe the true Q, (steps, probes)."""
    here, following = basis.probes(steps.here(span)), basis.probes(steps.next(span))
    return here.addcmul_(following, steps.discounts[span, None].float(), value=-1)


def draw_errors(solution: Solution, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the corrected weights, and (functions, count) draws of their error: for the features, and for the probes."""
    leverages = row_leverages(solution)
    basis, steps, generator, errors = solution.basis, solution.steps, th.Generator().manual_seed(0), solution.errors()
    variances = errors.square() + hidden_variances(errors, leverages, steps.weights)
    stds, counts = steps.total(variances * steps.weights).sqrt(), steps.counts()
    prior = PRIOR_MARGIN * solution.prior_std * th.randn(PROBES, count, generator=generator)
    unseen = solution.features.T @ (solution.unseen * steps.discounts * counts * steps.return_size())
    moments = unseen.outer(th.randn(count, generator=generator).double())
    for span in steps.spans():
        rewards = (bellman_probes(basis, steps, span) @ prior) * counts[span, None]
        rewards.addcmul_(th.randn(rewards.shape, generator=generator), stds[span, None])
        moments.addmm_(solution.features[span].T, rewards)
    correction = jackknife_correction(solution, leverages)
    draws = (solution.gain @ moments).addr_(correction, CORRECTION_DOUBT * th.randn(count, generator=generator).double())
    if steps.allowed is not None:
        draws.addr_(solution.unsettled, UNSETTLED_DOUBT * th.randn(count, generator=generator).double())
        draws.addr_(_maximum_bias(solution, draws, -prior), MAXIMUM_MARGIN * th.randn(count, generator=generator).double())
    return solution.weights + correction, draws - draws.mean(1, keepdim=True), prior.mean(1, keepdim=True) - prior


def _maximum_bias(solution: Solution, feature_errors: Tensor, probe_errors: Tensor) -> Tensor:
    """Return the weights of what errors of this size add to Q*, through the maximum at each later step.

    Its sign is unknown: the noise has raised the maximum, and a doubtful action may be better than it looks.
    """
    basis, steps, moments = solution.basis, solution.steps.sample(_BIAS_STEPS), th.zeros_like(solution.weights)
    assert steps.allowed is not None
    options = th.eye(steps.allowed.shape[1])[:, None]
    kernel_tables = basis.action_kernels(options)[..., None] * feature_errors[: len(basis), :_BIAS_DRAWS]
    probe_tables = basis.action_probes(options)[..., None] * probe_errors[:, :_BIAS_DRAWS]
    counts = steps.counts() * (len(solution.steps.rewards) / len(steps.rewards)) * steps.discounts
    for span in steps.spans():
        states = steps.states[steps.successors[span]]
        kernels = basis.state_kernels(states)
        values = next_options(basis, solution.weights, steps.allowed[span], [kernels]).T[..., None]
        pairs = zip(kernel_tables, probe_tables, [basis.state_probes(states)] * len(options), strict=True)
        errors = th.stack([kernels @ for_kernels + probes @ for_probes for for_kernels, for_probes, probes in pairs])
        bonus = ((values + errors).amax(0) + (values - errors).amax(0)).mean(1) / 2 - values.amax(0)[:, 0]
        moments.addmv_(basis.features(steps.here(span)).T, bonus * counts[span])
    return solution.gain @ moments
