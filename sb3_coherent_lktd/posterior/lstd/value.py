"""A policy's value at some starts, with each row's share in its error.

The value is φ₀ᵀw, and a row's weight is φᵀPᵀφ₀: the policy's visits over the log's. So this is the doubly robust estimator,
with no propensities.
"""

import math
from typing import NamedTuple

import torch as th
from torch import Tensor

from sb3_coherent_lktd.posterior.lstd import errors, solver
from sb3_coherent_lktd.posterior.lstd.basis import PROBES, Points
from sb3_coherent_lktd.posterior.lstd.steps import CHUNK, Steps, identify

#: The system is solved on so many steps, or on so many times the root of their number. All of them then correct its value.
SOLVED_STEPS, SOLVED_PER_ROOT = 20_000, 50
#: Most states that are counted one by one
MAX_STATES = 3000


class Estimate(NamedTuple):
    """All fields are linear in the policy's values, so that two policies' subtract to those of the gain."""

    mean: Tensor
    #: (rows,): each one's TD error times its weight, and the same for the standard deviation that this does not show
    noise: Tensor
    hidden: Tensor
    #: (starts,): the values
    starts: Tensor
    #: (probes + 1,): the error that each of the prior's independent parts would cause, and that of the jackknife
    prior: Tensor
    #: The standard deviation of what the policy earns outside the data
    doubt: Tensor


class Reach(NamedTuple):
    """Where a policy goes."""

    #: The discounted number of its steps
    horizon: float
    #: The share of its return that comes of actions or states that the log has not seen
    unseen: float


def estimate(steps: Steps, starts: Points, is_finite: bool, rounds: int) -> tuple[Estimate, Reach]:
    """:param is_finite: Whether the states are mere names, so that a kernel could not tell which are alike."""
    if steps.is_tabular() and len(steps.states) <= MAX_STATES and (is_finite or len(steps.pairs()[1]) > solver.CENTRES):
        return _by_counting(steps, starts)
    return _by_kernel(steps, starts, rounds)


def _hidden(residuals: Tensor, leverages: Tensor) -> Tensor:
    """Half of what one Q-value gets, since a policy's value pools many, of which few will have missed a rare outcome."""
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
        # A correction that dwarfs the return is the first term of a series that does not converge.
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
    """Return the LU factors of the Bellman equation. The table may hold a loop that never ends."""
    return th.linalg.lu_factor(th.eye(len(moves), dtype=moves.dtype) - moves * (1 - 1e-9))


def _is_chance_loop(moves: Tensor, rows: Tensor, end_share: float) -> Tensor:
    """Return the states from which the table never ends, on so few rows that they may all have missed an end."""
    ends = th.linalg.lu_solve(*_factorized(moves), 1 - moves.sum(1, keepdim=True))[:, 0]
    return (ends < 1e-3) & (rows * end_share < 3)


def _by_counting(steps: Steps, starts: Points) -> tuple[Estimate, Reach]:
    """Solve the log's own table of transitions. An action that a state lacks counts as the log's mix of actions there."""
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
    moves[is_new] = shares(tried.sum(1))  # It counts as a typical one.
    factors = _factorized(moves)
    values = th.linalg.lu_solve(*factors, (th.bincount(origins, per_row * rewards, states) * ~is_new)[:, None])[:, 0]
    occupancy = th.linalg.lu_solve(*factors, shares(th.bincount(first, None, states).double())[:, None], adjoint=True)[:, 0]

    q = (table(rewards + counts * steps.discounts * values[successors]) / tried).nan_to_num()
    usual = th.where(is_new, values, (q * behaviour).sum(1))[:, None]
    q = th.where(tried > 0, q, usual)
    following = steps.discounts * (q[successors] * next_chances).sum(1) - q[origins, taken]
    residuals, visits = steps.rewards + following[steps.step_of], ((occupancy * ~is_new)[origins] * per_row)[steps.step_of]
    hidden = _hidden(residuals, 1 / tried[origins, taken][steps.step_of])
    # Errors of actions that the policy only seldom draws average out. One that it insists on may be known to be better.
    insisting, horizon = occupancy @ missing.square(), max(occupancy[~is_new].sum().item(), 1.0)
    lead = (shares(tried.flatten()) @ (q - usual).flatten().square()).sqrt()
    never = min(insisting[tried.sum(0) == 0].sum().item(), 1.0)
    doubt = lead * insisting.sum() + never * steps.return_size() + occupancy[is_new].sum() * values.std(correction=0)
    at_starts = (q[first] * first_chances).sum(1)
    found = Estimate(at_starts.mean(), visits * residuals, visits * hidden, at_starts, th.zeros(PROBES + 1).double(), doubt)
    return found, Reach(horizon, max(min(insisting.sum().item() / horizon, 1.0), never))
