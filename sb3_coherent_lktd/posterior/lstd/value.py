"""The LSTD estimate of a policy's value at given start states, with each row's contribution to its error.

The value is φ₀ᵀw. A row's weight in it is φᵀPᵀφ₀, which estimates the ratio of the policy's occupancy to the dataset's. So
this is the doubly robust estimator, and it needs no propensities.
"""

import math
from typing import NamedTuple

import torch as th
from torch import Tensor

from sb3_coherent_lktd.posterior.lstd import errors, solver
from sb3_coherent_lktd.posterior.lstd.basis import PROBES, Points
from sb3_coherent_lktd.posterior.lstd.steps import CHUNK, Steps, identify

#: LSTD is fitted on a sample of ``SOLVED_STEPS`` steps, or of ``SOLVED_PER_ROOT`` times the square root of their number if
#: that is more. The TD errors of all steps then correct the value.
SOLVED_STEPS, SOLVED_PER_ROOT = 20_000, 50
#: The maximum number of states for the tabular estimate
MAX_STATES = 3000


class Estimate(NamedTuple):
    """A policy's value and the parts of its error. Subtracting two policies' fields gives those of the gain, by linearity."""

    mean: Tensor
    #: (rows,): each row's weight times its TD error, and times the standard deviation that its TD error understates
    noise: Tensor
    hidden: Tensor
    #: (starts,): the value of each start state
    starts: Tensor
    #: (probes + 1,): the error due to each independent component of the prior, and then that of the jackknife correction
    prior: Tensor
    #: The standard deviation of the return that the policy earns out of distribution
    doubt: Tensor


class Reach(NamedTuple):
    """How long a policy runs, and how much of that is out of distribution."""

    #: The discounted number of its steps
    horizon: float
    #: The share of its return that comes from actions or states that are out of distribution
    unseen: float


def estimate(steps: Steps, starts: Points, is_finite: bool, rounds: int) -> tuple[Estimate, Reach]:
    """Estimate the value of the steps' policy at the starts, with a tabular model where that suits, or else with kernels.

    :param is_finite: Whether the states are only labels, so that a kernel could not tell which of them are similar.
    """
    if steps.is_tabular() and len(steps.states) <= MAX_STATES and (is_finite or len(steps.pairs()[1]) > solver.CENTRES):
        return _by_counting(steps, starts)
    return _by_kernel(steps, starts, rounds)


def _hidden(residuals: Tensor, leverages: Tensor) -> Tensor:
    """Return the standard deviation that each row's TD error understates.

    The variance is half of that for a single Q-value, because a policy's value averages many Q-values, and few of them will
    have missed a rare outcome.
    """
    return (errors.hidden_variances(residuals, leverages) / 2).sqrt()


def _by_kernel(steps: Steps, starts: Points, rounds: int) -> tuple[Estimate, Reach]:
    few = steps.sample(max(SOLVED_STEPS, round(SOLVED_PER_ROOT * math.sqrt(len(steps)))))
    solution = solver.solve(*solver.fit_basis(few), rounds)
    basis, counts = solution.basis, few.counts()
    parts = [Points(*part) for part in zip(*(column.split(CHUNK) for column in starts), strict=True)]
    first, first_probes = (
        th.stack([of(part).sum(0) for part in parts]).sum(0) / len(starts.states) for of in (basis.features, basis.probes)
    )
    ratio, weights = solution.gain.T @ first, solution.weights
    visits = solution.features @ ratio
    shares = [(visits * counts)[span].float() @ errors.bellman_probes(basis, few, span) for span in few.spans()]
    prior = th.stack(shares).sum(0) - first_probes
    horizon = max((visits @ counts).item(), 1.0)
    leaving = (visits * counts * few.discounts) @ solution.unseen.double()
    unseen = min(abs(leaving.item()) + solution.support.unseen(starts.states, starts.actions).mean().item(), 1.0)
    if few is steps:
        residuals, visits, leverages = solution.errors(), visits[steps.step_of], errors.row_leverages(solution)
        correction = first @ errors.jackknife_correction(solution, leverages)
        # The correction is the first term of a series. If it is far larger than the return, that series diverges, so its
        # standard deviation is raised.
        excess = correction.abs().item() / (horizon * steps.rewards.square().mean().sqrt().item() or 1.0)
        hidden, bias = _hidden(residuals, leverages), max(errors.CORRECTION_DOUBT, excess) * correction
    else:
        both = th.stack([weights, ratio * (len(few.rewards) / len(steps.rewards))], 1)
        values, visits = th.cat([basis.features(steps.here(span)) @ both for span in steps.spans()])[steps.step_of].T
        following = th.cat([basis.features(steps.next(span)) @ weights for span in steps.spans()]) * steps.discounts
        residuals = steps.rewards + following[steps.step_of] - values
        correction, hidden, bias = visits @ residuals, th.zeros_like(residuals), th.zeros(()).double()
    at_starts = th.cat([basis.features(part) @ weights for part in parts])
    prior = th.cat([prior.double() * errors.PRIOR_MARGIN * solution.prior_std, bias[None]])
    doubt = th.tensor(unseen * steps.return_size())
    found = Estimate(at_starts.mean() + correction, visits * residuals, visits * hidden, at_starts, prior, doubt)
    return found, Reach(horizon, unseen)


def _factorized(moves: Tensor) -> tuple[Tensor, Tensor]:
    """Return the LU factors of the Bellman equation. A tiny discount keeps it solvable if the model has an endless loop."""
    return th.linalg.lu_factor(th.eye(len(moves), dtype=moves.dtype) - moves * (1 - 1e-9))


def _is_chance_loop(moves: Tensor, rows: Tensor, end_share: float) -> Tensor:
    """Flag the states from which the tabular model never terminates, but whose few rows may have missed an end by chance."""
    ends = th.linalg.lu_solve(*_factorized(moves), 1 - moves.sum(1, keepdim=True))[:, 0]
    return (ends < 1e-3) & (rows * end_share < 3)


def _by_counting(steps: Steps, starts: Points) -> tuple[Estimate, Reach]:
    """Estimate the value in the empirical tabular model of the dataset.

    An action that was never taken in a state is replaced by the mix of actions that the dataset has there.
    """
    numbers = th.as_tensor(identify(th.cat([steps.states, starts.states]))[0])
    states, options = int(numbers.max()) + 1, steps.actions.shape[2]
    origins, successors, first = numbers[steps.origins], numbers[steps.successors], numbers[len(steps.states) :]
    taken, counts, rewards = steps.actions[:, 0].argmax(1), steps.counts(), steps.total(steps.rewards)
    next_chances, first_chances = steps.next_actions[:, 0].double(), starts.actions[:, 0].double()

    def table(values: Tensor) -> Tensor:
        return th.bincount(origins * options + taken, values, states * options).view(states, options)

    def shares(values: Tensor) -> Tensor:
        return (values / values.sum(-1, keepdim=True)).nan_to_num()

    tried = table(counts)
    policy = th.zeros_like(tried).index_add_(0, successors, next_chances * (counts * steps.discounts)[:, None])
    policy, behaviour = shares(policy.index_add_(0, first, first_chances)), shares(tried)
    missing = policy * (tried == 0)
    per_row = ((policy - missing + missing.sum(1, keepdim=True) * behaviour) / tried)[origins, taken]
    moves = th.bincount(origins * states + successors, per_row * counts * steps.discounts, states**2).view(states, states)
    end_share = 1 - (counts @ steps.discounts / counts.sum()).item()
    is_new = (tried.sum(1) == 0) | _is_chance_loop(moves, (tried * (policy > 0)).sum(1), end_share)
    moves[is_new] = shares(tried.sum(1))  # A state that the data says nothing about is treated as an average state.
    factors = _factorized(moves)
    values = th.linalg.lu_solve(*factors, (th.bincount(origins, per_row * rewards, states) * ~is_new)[:, None])[:, 0]
    occupancy = th.linalg.lu_solve(*factors, shares(th.bincount(first, None, states).double())[:, None], adjoint=True)[:, 0]

    q = (table(rewards + counts * steps.discounts * values[successors]) / tried).nan_to_num()
    usual = th.where(is_new, values, (q * behaviour).sum(1))[:, None]
    q = th.where(tried > 0, q, usual)
    following = steps.discounts * (q[successors] * next_chances).sum(1) - q[origins, taken]
    residuals, visits = steps.rewards + following[steps.step_of], ((occupancy * ~is_new)[origins] * per_row)[steps.step_of]
    hidden = _hidden(residuals, 1 / tried[origins, taken][steps.step_of])
    # The errors of untried actions average out if the policy seldom draws them. An untried action that it takes with high
    # probability may be one that it knows to be better, so the probabilities are squared.
    insisting, horizon = occupancy @ missing.square(), max(occupancy[~is_new].sum().item(), 1.0)
    lead = (shares(tried.flatten()) @ (q - usual).flatten().square()).sqrt()
    never = min(insisting[tried.sum(0) == 0].sum().item(), 1.0)
    doubt = lead * insisting.sum() + never * steps.return_size() + occupancy[is_new].sum() * values.std(correction=0)
    at_starts = (q[first] * first_chances).sum(1)
    found = Estimate(at_starts.mean(), visits * residuals, visits * hidden, at_starts, th.zeros(PROBES + 1).double(), doubt)
    return found, Reach(horizon, max(min(insisting.sum().item() / horizon, 1.0), never))
