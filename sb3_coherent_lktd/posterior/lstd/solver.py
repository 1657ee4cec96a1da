"""Solve the Bellman equation on a basis, for a given policy or for the best one."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import torch as th
from torch import Tensor

from sb3_coherent_lktd.posterior.lstd.basis import Basis
from sb3_coherent_lktd.posterior.lstd.kernel import Scales, fit_scales
from sb3_coherent_lktd.posterior.lstd.regression import RIDGES, Regression
from sb3_coherent_lktd.posterior.lstd.steps import Steps
from sb3_coherent_lktd.posterior.lstd.support import Support

#: The maximum number of centres in the basis, and of the state-action pairs that they are chosen from
CENTRES, CANDIDATES = 640, 5000
#: The centres and steps of a small pilot fit, and the number of state-action pairs at which it provides the targets for
#: fitting the kernel's scales. For a basis with fewer centres, all three shrink in proportion.
PILOT_CENTRES, PILOT_STEPS, PILOT_PAIRS = 192, 6000, 320
#: Each of at most ``ROUNDS`` rounds refits the prior and improves the policy. They stop once a round changes the values by
#: less than ``TOLERANCE`` times the standard deviation of the TD errors.
ROUNDS, TOLERANCE = 10, 0.03
#: With little data, policy iteration can cycle. The last policy's values are compared with those of this many earlier ones.
LONGEST_CYCLE = 3
#: The ridge is computed from this multiple of the estimated prior variance. The ridge's bias adds up over the horizon while
#: noise averages out, so the ridge that is best for a one-step regression is too strong.
UNDERSMOOTHING = 10.0
#: The number of Bellman backups, each a regression, before the policy is improved. The LSTD estimate alone hardly lowers the
#: value of an action that leads back to its own state, so policy iteration would keep that action.
BACKUPS = 30
#: Policy improvement is pessimistic: a next value is lowered by this multiple of the amount by which its standard deviation
#: exceeds the noise of a single row. Otherwise out-of-distribution values could grow without bound.
CAUTION = 2.0
#: The ridge of the first round, before the variances have been estimated
_FIRST_RIDGE = 0.01
#: The number of posterior draws from which the standard deviation of a next value is estimated
_DOUBT_DRAWS = 12


class Solution(NamedTuple):
    basis: Basis
    #: If the optimal policy was sought, their next actions are those of the policy that was found.
    steps: Steps
    #: w, P, W and (AᵀWA + λK)⁻¹, as :meth:`Regression.solve` returns them
    weights: Tensor
    gain: Tensor
    inverse_gram: Tensor
    covariance: Tensor
    #: The standard deviation of the prior
    prior_std: float
    #: Each step's features, (steps, features), and its discounted next value, (steps,)
    features: Tensor
    continuations: Tensor
    support: Support
    #: (steps,): the probability that the next state and action are out of distribution
    unseen: Tensor
    #: (features,): the largest difference between a recent round's weights and the final ones. 0 if policy iteration
    #: converged.
    unsettled: Tensor

    @property
    def values(self) -> Tensor:
        return self.features @ self.weights

    def errors(self) -> Tensor:
        """Return each row's TD error."""
        return self.steps.rewards + (self.continuations - self.values)[self.steps.step_of]


def fit_basis(steps: Steps, centres: int = CENTRES) -> tuple[Basis, Steps]:
    """Return a basis whose length scales are fitted to the values of a pilot fit, and the steps.

    If the optimal policy is sought, the next actions of the returned steps are greedy in the pilot's values.
    """
    sizes = PILOT_CENTRES, PILOT_STEPS, PILOT_PAIRS
    pilot_centres, pilot_steps, pilot_pairs = (size * centres // CENTRES for size in sizes)
    few = steps.sample(pilot_steps)
    pilot = solve(_basis(few, Scales.default(steps.states.shape[1], steps.actions.shape[2]), pilot_centres), few)
    pairs, first, rows = few.pairs()
    means = th.bincount(pairs, few.total(few.rewards) + few.counts() * pilot.continuations) / th.bincount(pairs, few.counts())
    shuffled = th.randperm(len(first), generator=th.Generator().manual_seed(0))
    chosen = shuffled[rows[shuffled].argsort(descending=True, stable=True)[:pilot_pairs]]
    points = few.here(first[chosen])
    scales = fit_scales(points.states.double(), points.actions[:, 0].double(), means[chosen], rows[chosen])
    if steps.allowed is not None:
        kernels = (pilot.basis.state_kernels(steps.states[steps.successors[span]]) for span in steps.spans())
        steps = steps.choosing(next_options(pilot.basis, pilot.weights, steps.allowed, kernels).argmax(1))
    return _basis(steps, scales, centres), steps


def _basis(steps: Steps, scales: Scales, size: int) -> Basis:
    few = steps.sample(4 * CANDIDATES)
    _, first, rows = few.pairs()
    chosen = th.randperm(len(first), generator=th.Generator().manual_seed(0))[: CANDIDATES * size // CENTRES]
    points = few.here(first[chosen])
    return Basis.around(points.states, points.actions[:, 0], rows[chosen], scales, size, steps.discrete)


def solve(basis: Basis, steps: Steps, rounds: int = ROUNDS) -> Solution:
    """Return the LSTD estimate for the steps' policy, or of Q* by policy iteration from it if ``steps.allowed`` is set."""
    regression, floor, support = Regression(basis, steps), _least_prior_std(steps) ** 2, Support(steps, basis.state_scales)
    ridge, before, penalties, successors = _FIRST_RIDGE, None, None, steps.states[steps.successors]
    following = regression.next_states
    if steps.allowed is None:  # The policy is fixed, so the state factors can be overwritten with the full kernels.
        for span in steps.spans():
            following[span] *= basis.action_kernels(steps.next_actions[span])
    unseen = support.unseen(successors, steps.next_actions) if steps.allowed is None else support.unseen_options(successors)
    earlier: deque[Tensor] = deque(maxlen=LONGEST_CYCLE)
    for remaining in reversed(range(rounds)):
        weights, gain, inverse_gram, covariance = regression.solve(ridge)
        if steps.allowed is None:
            continuations = following @ weights[:-1] + weights[-1]
        else:
            continuations = _chosen(steps, next_options(basis, weights, steps.allowed, [following]))
        continuations *= steps.discounts
        moments = regression.moments + regression.cross @ weights
        noise, prior = regression.variances(moments, steps.rewards + continuations[steps.step_of])
        if before is not None and (continuations - before).square().mean() <= TOLERANCE**2 * noise:
            earlier.clear()
            break
        if not remaining:
            break
        ridge, before = max(noise / (UNDERSMOOTHING * max(prior, floor)), RIDGES[0].item()), continuations
        if steps.allowed is not None:
            if penalties is None:
                penalties = _excess_doubt(regression, ridge, following) * CAUTION * noise**0.5 + unseen * steps.return_size()
            lost = regression.features.T @ (_chosen(steps, penalties) * steps.discounts * regression.counts)
            cautious = weights - gain @ lost
            for _ in range(BACKUPS):
                cautious = regression.fit(regression.moments - lost + regression.cross @ cautious, ridge)
            steps = steps.choosing((next_options(basis, cautious, steps.allowed, [following]) - penalties).argmax(1))
            regression.follow(steps)
            earlier.append(weights)
    unseen = unseen if steps.allowed is None else _chosen(steps, unseen)
    changes = [other - weights for other in (weights, *earlier)]
    unsettled = max(changes, key=lambda change: (change @ regression.gram @ change).item())
    prior_std, features = max(prior, floor) ** 0.5, regression.features
    return Solution(
        basis, steps, weights, gain, inverse_gram, covariance, prior_std, features, continuations, support, unseen, unsettled
    )


def _least_prior_std(steps: Steps) -> float:
    """Return a lower limit on the prior's standard deviation. Values that are equal in the data may differ outside it."""
    mean, std = steps.rewards.mean().abs().item(), steps.rewards.std(correction=0).item()
    return min(mean, std) or mean or std or 1.0


def next_options(basis: Basis, weights: Tensor, allowed: Tensor, kernels: Iterable[Tensor]) -> Tensor:
    """Return the (steps, options) values of the discrete actions at the next states, with minus infinity if forbidden.

    :param allowed: As in :class:`Steps`.
    :param kernels: The state factors of the kernels at those states, in chunks.
    """
    table = (basis.action_kernels(th.eye(allowed.shape[1])[:, None]) * weights[:-1]).T
    return th.cat([part @ table for part in kernels]).add_(weights[-1]).masked_fill_(~allowed, -th.inf)


def _chosen(steps: Steps, scores: Tensor) -> Tensor:
    return scores.nan_to_num(neginf=0).mul_(steps.next_actions[:, 0]).sum(1)


def _excess_doubt(regression: Regression, ridge: float, kernels: Tensor) -> Tensor:
    """Return (steps, options): how far each next value's standard deviation exceeds the noise's, in units of the latter."""
    draws = regression.draws(ridge, _DOUBT_DRAWS)
    options = regression.basis.action_kernels(th.eye(regression.steps.next_actions.shape[2])[:, None])
    stds = [th.addmm(draws[-1], kernels, option[:, None] * draws[: len(option)]).square().mean(1).sqrt() for option in options]
    return (th.stack(stds, 1) - 1).clamp(min=0)
