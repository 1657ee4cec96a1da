"""The uncertainty of an LSTD estimate, in the notation of ``regression.py``.

The noise in the rows gives the sandwich covariance P (Σ e² φφᵀ) Pᵀ, where e are their TD errors. The prior contributes the
error that LSTD would make on a function f drawn from the prior, given the noise-free rewards f − d f′. That covers both the
bias of the ridge and the approximation error of the basis. In addition, a step to an out-of-distribution state or action may
lead to any return, and an estimate of Q* has maximization bias.
"""

import torch as th
from torch import Tensor

from sb3_coherent_lktd.posterior.lstd.basis import PROBES, Basis
from sb3_coherent_lktd.posterior.lstd.solver import Solution, next_options
from sb3_coherent_lktd.posterior.lstd.steps import Steps

#: Each weight that the data determines gets this many pseudo-observations with a TD error of typical size, because a few rows
#: may all have missed a rare outcome.
PSEUDO_ROWS = 0.5
#: The errors due to the prior are inflated by this factor, because real Q-functions have jumps and trends that the fitted
#: prior does not expect.
PRIOR_MARGIN = 1.5
#: The maximization bias is inflated by this factor. It is estimated from values that are already biased, and so have gaps
#: between actions that are too wide.
MAXIMUM_MARGIN = 2.0
#: The standard deviation of the jackknife correction, as a share of the correction, which is only a first-order one
CORRECTION_DOUBT = 0.5
#: If policy iteration did not converge, this share of the gap between its last policies' values counts as a standard
#: deviation, so that an interval covers them all.
UNSETTLED_DOUBT = 0.5
#: The number of error draws, and of sampled steps, from which the maximization bias is estimated
_BIAS_DRAWS, _BIAS_STEPS = 8, 2000


def row_leverages(solution: Solution) -> Tensor:
    """Return each row's leverage φᵀWφ, which is the weight of its own target in its fitted value."""
    steps = solution.steps
    parts = (solution.features[span] for span in steps.spans())
    by_step = th.cat([(features @ solution.inverse_gram).mul_(features).sum(1) for features in parts])
    return (by_step[steps.step_of] * steps.weights).clamp(0, 1)


def hidden_variances(errors: Tensor, leverages: Tensor, weights: Tensor | float = 1.0) -> Tensor:
    """Return the variance that each row's squared TD error understates, because the fit has adapted to that row."""
    squares = errors.square()
    # This is the squared size of the errors that make up most of the variance. It is three times the variance if the errors
    # are normal, and far more if large errors are rare.
    surprise = (weights * squares.square()).sum() / (weights * squares).sum().clamp(min=1e-300)
    return PSEUDO_ROWS * leverages * surprise / (1 - leverages.mean()).clamp(min=0.05) ** 2


def jackknife_correction(solution: Solution, leverages: Tensor) -> Tensor:
    """Return the correction to the weights for the bias that arises because each row helps to predict its own next state.

    This is the many-instruments bias of two-stage least squares. It flattens the values, and grows with the number of features
    per row.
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
    """Return the bias-corrected weights, and draws of the estimate's error.

    The draws are two (functions, count) arrays of weights: one for the features, and one for the probes.
    """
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
    """Return the weights of the bias that errors of this size add to Q*, through the maximum over actions at later steps.

    The sign of the bias is unknown: noise has raised the maximum, but an uncertain action may also be better than it looks.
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
