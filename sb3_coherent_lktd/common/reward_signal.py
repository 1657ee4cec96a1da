"""Decide whether an episode's rewards give a policy anything to learn from, which is called a *signal*.

There is no signal if the rewards are just a constant, plus a cost of large or changing actions, plus noise. Each test is
statistical, so the answer does not change if the rewards are scaled or shifted, or if noise or such a cost is added to them.
"""

from collections import deque
from typing import NamedTuple

import numpy as np
from scipy import special

#: The false positive rate of each test: the probability that it mistakes Gaussian noise for a signal
FALSE_ALARMS = 1e-4
#: How many earlier episodes an episode is compared with. It bounds the time for which one event can matter.
MEMORY = 20
#: The fewest steps for each coefficient of a regression
_STEPS_PER_COLUMN = 3
#: Residuals below this share of the rewards' size are the rounding errors of float32.
_ROUNDING = 1e-5
#: An episode's mean reward counts as a mean of at most this many samples, because the regression's bias does not average out.
_MOST_EVIDENCE = 100
#: The standard error of the kurtosis of n uniform draws, times the square root of n
_UNIFORM_ERROR = 1.15
#: The critical value of a two-sided z-test at that false positive rate
_CRITICAL_Z = -special.ndtri(FALSE_ALARMS / 2)


class _Summary(NamedTuple):
    mean_costs: np.ndarray
    mean_reward: float
    steps: int
    #: Whether its rewards changed from step to step in a way that is more than noise
    varied: bool


class SignalDetector:
    """Tests the successive episodes of one environment for a signal."""

    def __init__(self) -> None:
        self._earlier: deque[_Summary] = deque(maxlen=MEMORY)

    def has_signal(self, rewards: np.ndarray, actions: np.ndarray, terminated: bool) -> bool:
        """Return whether an episode's rewards hold a signal.

        They do if they vary within the episode, if they differ from those of earlier episodes, or if the episode terminated
        and its length affects its return.

        :param rewards: (steps,), with at least 8 steps.
        :param actions: (steps, dimensions), as the environment received them.
        """
        costs = _action_costs(actions)
        # The first step's change of action is not known, so that step is left out of the regression.
        fit = _CostFit(costs[1:], rewards[1:])
        summary = _Summary(costs[1:].mean(0), rewards[1:].mean(), len(rewards) - 1, fit.is_more_than_noise(actions[1:]))
        # Termination is like a reward of 0 for ever, with no action cost. If the steps before it paid anything else, the
        # episode's length affects its return, which is a signal.
        after_the_end = _Summary(np.zeros_like(summary.mean_costs), 0.0, _MOST_EVIDENCE, True)
        found = summary.varied or (terminated and abs(fit.lead_over(after_the_end)) > 1)
        for earlier in () if found else self._earlier:
            lead = fit.lead_over(earlier)
            # Earning more than an earlier episode is a signal. Earning less than one whose rewards varied is not: this episode
            # has missed a reward that the other found, which is a reason to search again.
            found |= lead > 1 or (lead < -1 and not earlier.varied)
        self._earlier.extend([summary, after_the_end] if terminated else [summary])
        return bool(found)


def _action_costs(actions: np.ndarray) -> np.ndarray:
    """Return (steps, costs): the usual penalties on actions and on their changes, with the commonest first."""
    both = np.stack([actions, np.diff(actions, axis=0, prepend=actions[:1])], 2)
    squares, sizes = np.square(both), np.abs(both)
    columns = [squares.sum(1), sizes.sum(1)]
    if np.issubdtype(actions.dtype, np.integer):
        columns.append((sizes > 0).sum(1))
    if actions.shape[1] > 1:
        columns += [np.sqrt(squares.sum(1)), squares.reshape(len(actions), -1), sizes.reshape(len(actions), -1)]
    return np.concatenate(columns, 1, dtype=float)


def _column_space(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the singular value decomposition, without the directions in which the columns do not vary."""
    left, values, right = np.linalg.svd(columns, full_matrices=False)
    kept = values > _ROUNDING * values[0]
    return left[:, kept], values[kept], right[kept]


def _moments(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and scale. Standardized columns make the tests independent of the actions' units."""
    means = columns.mean(0)
    return means, np.maximum(columns.std(0), 1e-3 * np.abs(means)).clip(1e-100)


def _kurtosis_less_skew(values: np.ndarray) -> float:
    """Return the kurtosis minus the squared skewness."""
    scaled = (values - values.mean()) / values.std()
    return np.mean(scaled**4) - np.mean(scaled**3) ** 2


class _CostFit:
    """The least-squares fit of an episode's rewards by a constant and by as many action costs as its length allows."""

    def __init__(self, costs: np.ndarray, rewards: np.ndarray) -> None:
        self.rewards, self.steps, self.width = rewards, len(rewards), max(len(rewards) // _STEPS_PER_COLUMN - 1, 0)
        self.means, self.scales = _moments(costs[:, : self.width])
        design = np.c_[np.ones(self.steps), (costs[:, : self.width] - self.means) / self.scales]
        self.basis, self.singular_values, self.directions = _column_space(design)
        self.coordinates = self.basis.T @ rewards
        self.residuals = rewards - self.basis @ self.coordinates
        self.freedom = self.steps - len(self.singular_values)
        self.squared_error = self.residuals @ self.residuals
        self.rounding = _ROUNDING * np.sqrt(rewards @ rewards / self.steps)
        self.noise_std = np.sqrt(self.squared_error / self.freedom)

    def is_more_than_noise(self, actions: np.ndarray) -> bool:
        return self.noise_std > self.rounding and (
            self._is_predictable(actions) or self._has_spike() or self._is_skewed() or self._has_two_levels()
        )

    def _is_predictable(self, actions: np.ndarray) -> bool:
        """An F-test of whether the last residual or the action predicts the next residual, as with most dense rewards."""
        added = np.c_[np.r_[0, self.residuals[:-1]], actions[:, : self.freedom // 2]]
        means, scales = _moments(added)
        added = (added - means) / scales
        basis = _column_space(added - self.basis @ (self.basis.T @ added))[0]
        explained, count = np.square(basis.T @ self.residuals).sum() / self.squared_error, basis.shape[1]
        return count > 0 and special.betainc((self.freedom - count) / 2, count / 2, max(1 - explained, 0)) < FALSE_ALARMS

    def _has_spike(self) -> bool:
        """A t-test of whether one step stands out from a fit to the others, as a sparse reward does."""
        leverages = np.square(self.basis).sum(1)
        explained = (np.square(self.residuals) / np.maximum(1 - leverages, _ROUNDING)).max() / self.squared_error
        return special.betainc((self.freedom - 1) / 2, 1 / 2, max(1 - explained, 0)) * self.steps < FALSE_ALARMS

    def _is_skewed(self) -> bool:
        """A test of skewness, which detects random rewards that are too frequent to stand out as spikes."""
        skewness = np.mean((self.residuals / self.noise_std) ** 3)
        return abs(skewness) > _CRITICAL_Z * np.sqrt(6 / self.steps)

    def _has_two_levels(self) -> bool:
        """A test of whether the rewards take two values, as with successes that are about as frequent as failures.

        Such rewards are not skewed, and may depend only on the observation, so the other tests miss them. The kurtosis minus
        the squared skewness is 1 for two values, and 3 for Gaussian noise. The threshold also allows for uniform noise, which
        has 1.8. Action costs blur the two levels in the rewards, and the fit's error does so in the residuals, so both
        are tested.
        """
        limit = 1.8 - _CRITICAL_Z * _UNIFORM_ERROR / np.sqrt(self.steps)
        is_unexplained = 2 * self.noise_std**2 > self.rewards.var()
        return _kurtosis_less_skew(self.residuals) < limit or (is_unexplained and _kurtosis_less_skew(self.rewards) < limit)

    def lead_over(self, other: _Summary) -> float:
        """Compare the mean reward that this episode's fit predicts for another episode's actions with what that one earned.

        The result is the difference divided by the smallest significant difference, so above 1 this episode paid significantly
        more. It is 0 if this episode's actions varied too little to tell what the other's would have cost.
        """
        row = np.r_[1, (other.mean_costs[: self.width] - self.means) / self.scales]
        inside = self.directions @ row
        if np.linalg.norm(row - inside @ self.directions) > _ROUNDING * np.linalg.norm(row):
            return 0.0
        weights = inside / self.singular_values
        expected = weights @ self.coordinates
        variance = weights @ weights * max(self.steps / _MOST_EVIDENCE, 1) + 1 / min(other.steps, _MOST_EVIDENCE)
        error = -special.stdtrit(self.freedom, FALSE_ALARMS / 2) * self.noise_std * np.sqrt(variance)
        return (expected - other.mean_reward) / max(error + self.rounding + _ROUNDING * abs(other.mean_reward), 1e-300)
