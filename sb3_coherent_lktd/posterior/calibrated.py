"""Calibrate the networks' Q-values on the returns of the latest episodes, which also set the width of the intervals.

The episodes were played with exploration, so each state has two estimates of the policy's return. The first is the observed
return, which is too low by the true cost of exploring. The second adds back what the networks think each later exploratory
action has cost, which is Q(λ) with λ = 1. It is too high, because a policy takes exactly the actions that its networks
overestimate. The true value is assumed to lie between the two.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch as th
from scipy import special
from torch import Tensor

from sb3_coherent_lktd.common import replay, returns
from sb3_coherent_lktd.common.normalization import Normalizer
from sb3_coherent_lktd.posterior.critics import Critic, Query
from sb3_coherent_lktd.posterior.lstd import encoding, kernel, support
from sb3_coherent_lktd.posterior.lstd.encoding import Rows
from sb3_coherent_lktd.posterior.summary import DRAWS, Draws

#: The errors are summarized at ``LEVELS`` quantiles of the networks' value, each with a Gaussian window whose standard
#: deviation is a share ``BANDWIDTH`` of the rows.
LEVELS, BANDWIDTH = 16, 0.05
#: A value is corrected only until this share of the returns lies on each side of it, since the networks are often right.
AGREEMENT = 0.35
#: The ratio of the standard deviation to the median absolute error in a normal distribution. Medians are used because
#: exploration causes rare, large losses that the policy itself would not have.
STD_PER_MEDIAN = 1.48
#: The standard deviation of an action's advantage, as a share of the advantage that the networks predict
ADVANTAGE_ERROR = 0.5
#: The standard deviation of a policy's gain over episodes that never followed it, as a share of the typical size of a return.
#: Untrained networks predict no such gain. It is scaled by the squared share of logged actions that were not the policy's.
OFF_POLICY_ERROR = 0.5
#: An action is out of distribution if it is this many times as far from the policy's action as any logged action was.
FAR_ACTION = 1.5
#: The number of states that are kept to represent the data in the out-of-distribution test
LANDMARKS = 256
#: The half-width of a 95% normal interval, in standard deviations
_Z95 = 1.96


class Errors(NamedTuple):
    """How far the two estimates of each row's return lie above the networks' value."""

    low: np.ndarray
    high: np.ndarray
    #: The discounted share of the return that was observed, and not cut off by a time limit or by the end of the data
    observed: np.ndarray


@dataclass
class CalibratedValues:
    #: (levels,), the networks' values in rising order
    levels: Tensor
    #: (4, levels): the correction at each level, the standard deviations below and above, and that of a TD error
    table: Tensor
    #: (coordinates,), the largest distance between a logged action and the policy's action, both embedded
    deviations: Tensor
    #: Normalized states that represent the data, and the shift and factor that normalize a state
    landmarks: Tensor
    shift: Tensor
    factor: Tensor
    #: The typical size of a return, and the least and the greatest one that the rewards can add up to
    size: float
    bounds: tuple[float, float]

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "CalibratedValues":
        return cls(**state)

    def depends_on_networks(self, critic: Critic) -> bool:
        return True

    def supports(self, critic: Critic, observations: Any) -> np.ndarray:
        """Return whether each observation is near the data."""
        return support.is_near((critic.features(observations) - self.shift) * self.factor, self.landmarks).numpy()

    def draw(self, critic: Critic, query: Query) -> Draws:
        state_values = query.policy_values.double().numpy()
        correction, below, above, td_error = (np.interp(state_values, self.levels, row) for row in self.table.numpy())
        means = (state_values.clip(*self.bounds) + correction).clip(*self.bounds)
        is_far = ~self.supports(critic, query.observations)
        # The draws are the same in every call. Each has one error for the state's value, one for the size of all advantages,
        # and a random slope in action space, so that an action near the policy's has nearly the same value.
        rng, quantiles = np.random.default_rng(0), special.ndtri((np.arange(DRAWS) + 0.5) / DRAWS)
        common, *others = rng.permuted(np.tile(quantiles, (3 + len(self.deviations), 1)), axis=1)[..., None]
        slopes = np.concatenate(others[2:], 1)
        samples = np.empty((DRAWS, len(means), len(query.actions)), np.float32)
        sides = np.empty((3, *samples.shape[1:]))
        for index, (actions, values) in enumerate(zip(query.actions, query.values, strict=True)):
            offsets = (critic.embedded(actions) - query.policy_actions)[:, 0].numpy()
            advantages = values.double().numpy() - state_values
            mean = (means + advantages).clip(*self.bounds)
            is_untried = (np.abs(offsets) > FAR_ACTION * self.deviations.numpy() + 1e-3).any(1)
            own = np.hypot(ADVANTAGE_ERROR * advantages, self.size * is_untried)
            stds = np.hypot([below, above], self.size * is_far)
            # Limit the standard deviations, so that a 95% interval ends at the bounds on the return.
            room = np.array([mean - self.bounds[0], self.bounds[1] - mean]) * (1 + 1e-3) / _Z95
            lower, upper = np.minimum(stds, room)
            samples[..., index] = mean + common * np.where(common < 0, lower, upper) + others[0] * own
            samples[..., index] += slopes @ offsets.T * td_error
            extra = np.hypot(own, td_error * np.linalg.norm(offsets, axis=1))
            sides[..., index] = mean, np.hypot(lower, extra), np.hypot(upper, extra)
        return Draws(samples, self.bounds, sides=sides)


def return_errors(
    rewards: np.ndarray,
    discounts: np.ndarray,
    continues: np.ndarray,
    values: np.ndarray,
    taken: np.ndarray,
    following: np.ndarray,
) -> Errors:
    """Return the errors of the networks' values against the two estimates of the return, for rows that are in time order.

    A truncated return is bootstrapped with the networks' value. That value is assumed to have the same error as the row's own,
    so the difference shows only the observed share of the error, and is divided by that share.

    :param values: The networks' value of each row's state. ``taken`` has their value of its action, and ``following`` that of
        its next state.
    """
    targets = rewards + discounts * following
    terms = np.array([targets - values, targets - taken, np.maximum(1 - discounts, 1 / returns.MAX_HORIZON)])
    *sums, observed = returns.discounted_sums(terms, discounts * continues)
    return Errors(np.minimum(*sums) / observed, np.maximum(*sums) / observed, observed)


def calibrate(
    critic: Critic,
    rows: Rows,
    continues: np.ndarray,
    weights: np.ndarray,
    sample: Rows,
    rewards: np.ndarray,
    discounts: np.ndarray,
) -> CalibratedValues:
    """Compare the networks' values with the latest returns, and return the calibrated estimate.

    :param rows: The latest transitions. ``continues`` says whether each leads to the next row, and ``weights`` favour the
        newest.
    :param sample: A sample of the whole buffer. ``rewards`` and ``discounts`` are those of all transitions in the buffer.
    """
    bounds, size = returns.possible_returns(rewards, discounts), returns.return_size(rewards, discounts) or 1.0
    own, values, taken, following = _networks_values(critic, rows, continues)
    row_discounts = critic.model.gamma * ~rows.terminations
    inside = [part.clip(*bounds) for part in (values, taken, following)]
    errors = return_errors(rows.rewards, row_discounts, continues, *inside)
    td_errors = np.abs(rows.rewards + row_discounts * inside[2] - inside[1])

    order, centres = values.argsort(), (np.arange(LEVELS) + 0.5) / LEVELS
    ranks = np.empty(len(values))
    ranks[order] = (weights[order].cumsum() - weights[order] / 2) / weights.sum()
    table = []
    for centre in centres:
        local = weights * errors.observed * (np.exp(-0.5 * ((ranks - centre) / BANDWIDTH) ** 2) + 1e-9)
        table.append(_summary(errors, td_errors, local))
    stats = np.array(table).T
    # With few episodes the standard deviations are themselves uncertain, and every episode may have missed an outcome as large
    # as a whole return.
    recent = _independent_returns(row_discounts) * weights.sum() ** 2 / (weights @ weights) / len(weights)
    unseen = size / (_Z95 * _independent_returns(discounts))
    stats[1:3] = np.hypot(stats[1:3] * special.stdtrit(max(recent, 1.0), 0.975) / _Z95, unseen)
    offsets = (critic.embedded(rows.actions) - own)[:, 0]
    off_policy = min(float(np.average(offsets.square().sum(1) / 2, weights=weights)), 1.0)
    sides = slice(2 if critic.is_optimal else 1, 3)  # Q* is never below the value of the behaviour policy.
    stats[sides] = np.hypot(stats[sides], OFF_POLICY_ERROR * off_policy**2 * size)

    states = critic.features(sample.observations)
    normalizer = Normalizer(states.shape[1])
    normalizer.follow(states, 1, pooled=encoding.has_images(critic.model.observation_space))
    states = normalizer(states).unique(dim=0)
    landmarks = states[kernel.spread_out(states, th.ones(len(states)), LANDMARKS)]
    tried = critic.embedded(sample.actions) - critic.policy(sample.observations)[0]
    deviations = th.cat([offsets, tried[:, 0]]).abs().amax(0)
    levels = th.tensor(np.interp(centres, ranks[order], values[order]))
    return CalibratedValues(levels, th.tensor(stats), deviations, landmarks, normalizer.shift, normalizer.factor, size, bounds)


def _summary(errors: Errors, td_errors: np.ndarray, weights: np.ndarray) -> list[float]:
    """Return one column of ``CalibratedValues.table``. It uses means as well as quantiles, which would miss a rare reward."""
    low, high = (float(np.average(part, weights=weights)) for part in errors[:2])
    least, most = (
        min(_quantile(errors.low, weights, AGREEMENT), low),
        max(_quantile(errors.high, weights, 1 - AGREEMENT), high),
    )
    correction = min(max(least, 0.0), most)
    sizes = np.abs(errors.low - correction), np.abs(errors.high - correction), td_errors
    below, above, td_error = (STD_PER_MEDIAN * _quantile(part, weights, 0.5) for part in sizes)
    return [correction, max(below, correction - high), max(above, low - correction), td_error]


def _networks_values(critic: Critic, rows: Rows, continues: np.ndarray) -> tuple[Tensor, np.ndarray, np.ndarray, np.ndarray]:
    """Return the policy's actions at the rows' states, and the values of the states, the actions taken and the next states."""
    next_actions, following = critic.policy(rows.next_observations, rows.next_masks)
    actions, values, starts = next_actions.roll(1, 0), following.roll(1), np.flatnonzero(~np.roll(continues, 1))
    actions[starts], values[starts] = critic.policy(replay.rows(rows.observations, starts))
    taken = critic.for_all(critic.values, rows.observations, rows.actions)
    if (
        rows.next_masks is not None
    ):  # The buffer has no masks for the first states of episodes, so only the action taken is known to be allowed.
        values[starts] = taken[starts]
    return actions, values.double().numpy(), taken.double().numpy(), following.double().numpy()


def _independent_returns(discounts: np.ndarray) -> float:
    return len(discounts) / returns.horizon(float(discounts.mean()))


def _quantile(values: np.ndarray, weights: np.ndarray, share: float) -> float:
    order = values.argsort()
    totals = weights[order].cumsum()
    return float(values[order[totals.searchsorted(share * totals[-1])]])
