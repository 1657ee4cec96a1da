"""A policy's Bellman equation as a regression: least-squares temporal difference learning (LSTD) for panel data.

With features x, and x′ for the next state and the policy's action there, the Q-values x·θ solve two equations:

    reward = x·β + effects + residual
    x·β = (x − discount · x′)·θ + effects + surprise

The effects are the fixed effects, and the surprise is the unpredictable part of the next state's value. The residual and the
surprise add up to the TD error. Only the residuals can be autocorrelated, so only the first equation is whitened. Without
autocorrelation, this is plain LSTD.
"""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from sb3_coherent_lktd.tables.analysis.decisions import Decisions
from sb3_coherent_lktd.tables.analysis.effects import Adjustments, Effects
from sb3_coherent_lktd.tables.analysis.features import ridge

#: The prior standard deviation of an action's effect, and of a state's effect per step, in standard deviations of the rewards
#: or of the errors
WIDE = 3.0
#: The least noise that is assumed, as a share of the rewards' standard deviation. A fit with no noise would ignore the prior.
_LEAST_NOISE = 1e-2
#: As shares of the rewards' standard deviation: the smallest errors that are tested for patterns, and the size above which
#: shared noise counts as large
_NOTABLE, _MUCH = 0.1, 0.3
#: The ridge penalty that regularizes the directions in which the features do not vary
_RIDGE = 1e-4


def _instruments(effects: Effects, features: np.ndarray, state_size: int) -> np.ndarray:
    """Return orthonormal instruments for whitened features, so that the errors' moments are uncorrelated and of one size."""
    instruments, states = effects.instruments(features), features[:, :state_size]
    # The fixed effects absorb features such as the constant. Such a feature is kept as its own instrument, because the level
    # of the values matters wherever an action changes the discount.
    is_absorbed = np.square(effects.remove(states)).sum(0) <= 1e-8 * np.square(states).sum(0)
    instruments[:, np.flatnonzero(is_absorbed)] = states[:, is_absorbed]
    squares, directions = np.linalg.eigh(instruments.T @ instruments)
    is_kept = squares > 1e-8 * max(squares[-1], 1)
    return instruments @ (directions[:, is_kept] / np.sqrt(squares[is_kept]))


class Equation:
    """The parts of the regression that depend only on the decisions, and so are shared by all policies."""

    def __init__(self, decisions: Decisions, adjustments: Adjustments) -> None:
        self.decisions, self.adjustments, self.state_size = decisions, adjustments, decisions.states.shape[1]
        self.features = np.hstack([decisions.states, decisions.products(decisions.taken, decisions.states)])
        #: The "plain" versions are not whitened, and belong to the second equation. The others belong to the first.
        self.plain_effects = self.effects = Effects(decisions, dataclasses.replace(adjustments, autoregression=()))
        self.plain_instruments = self.instruments = _instruments(self.effects, self.features, self.state_size)
        plain_moments = self.moments = self.instruments.T @ self.features
        if adjustments.autoregression:
            self.effects = Effects(decisions, adjustments)
            self.instruments = _instruments(self.effects, whitened := self.effects.whitening @ self.features, self.state_size)
            self.moments = self.instruments.T @ whitened
        left, values, right = np.linalg.svd(plain_moments, full_matrices=False)
        #: Maps the plain instruments' products with a variable to the coefficients of its regression on the features
        self._solver = right.T * (values / (values**2 + _RIDGE)) @ left.T
        self._next_moments = self.plain_instruments.T @ (decisions.discounts[:, None] * decisions.next_states)

        ending = 1 - decisions.discounts
        self.horizon = 1 / max(ending.mean(), 1e-3)
        #: The value of always earning the mean reward. It is subtracted through the rewards, and so is the constant's prior
        #: mean.
        self.level = decisions.rewards.mean() * self.horizon
        self.rewards = whole = decisions.rewards - self.level * ending
        #: The noise that a reward shares with the next observation, as sales do with the remaining stock. It is counted as
        #: part of the surprise, because whitening would carry it into the next row, whose state depends on it.
        self.shared_noise = self._shared_noise()
        self.rewards = whole - self.shared_noise
        self.whitened_rewards = self.effects.whitening @ self.rewards
        self.reward_moments = self.instruments.T @ self.whitened_rewards
        floor = 1e-7 * np.sqrt(np.square(decisions.rewards).mean()) or 1.0
        self.spread = max(whole.std(), floor)
        #: The rewards' standard deviation without the effects
        self.scale = max(self.plain_effects.remove(whole).std(), 1e-2 * self.spread, floor)

    def _shared_noise(self) -> np.ndarray:
        decisions = self.decisions
        following = decisions.discounts[:, None] * decisions.state_features.present(decisions.next_states)
        unexplained = self.unexplained(np.column_stack([following, self.rewards]))
        within = self.plain_effects.remove(unexplained)
        return unexplained[:, :-1] @ ridge(within[:, :-1], within[:, -1], penalty=1.0)

    def unexplained(self, values: np.ndarray) -> np.ndarray:
        """Return the residuals of a plain regression on the features, with no prior and no whitening."""
        return values - self.features @ (self._solver @ (self.plain_instruments.T @ values))

    @property
    def shares_much_noise(self) -> bool:
        """Whether the noise that the rewards share with the next observations is large.

        If so, a fit's residuals contain much of what its prior has shrunk away. That part depends on the state, so it is
        autocorrelated. It cancels in the TD errors, but a test of the residuals alone would mistake it for autocorrelated
        errors or for an effect of earlier rows.
        """
        return bool(self.shared_noise.std() > _MUCH * self.scale)

    def is_notable(self, errors: np.ndarray) -> bool:
        """Whether errors are large enough to test. Small ones are mostly approximation error, whose patterns do not matter."""
        return bool(errors.std() > _NOTABLE * self.scale)

    def projected(self, weights: np.ndarray) -> np.ndarray:
        """Return weights whose product with any variable equals that of ``weights`` with the variable's regression fit."""
        return self.plain_instruments @ (self._solver.T @ (self.features.T @ weights))

    def prior(self, noise: float, variation: float) -> np.ndarray:
        """Return each coefficient's prior standard deviation.

        :param variation: How much an action's effect may vary with the state, as a share of the rewards' standard deviation.
        """
        scale = max(self.scale, noise)
        of_actions = np.full((self.decisions.taken.shape[1], self.decisions.context_size), variation * scale)
        of_actions[:, 0] = WIDE * scale
        return np.append(np.full(self.state_size, WIDE * max(self.spread, scale) * self.horizon), of_actions)

    def fit(self, next_actions: np.ndarray | None = None) -> "Fit":
        """Fit one policy's Q-values.

        :param next_actions: The features of the policy's actions at the next states. By default the mean of the logged ones.
        """
        decisions = self.decisions
        following = decisions.discounts[:, None] * (np.zeros_like(decisions.taken) if next_actions is None else next_actions)
        of_actions = self.plain_instruments.T @ decisions.products(following, decisions.next_states)
        to_rewards = np.eye(self.features.shape[1]) - self._solver @ np.hstack([self._next_moments, of_actions])
        first = Fit(self, following, to_rewards, self.scale)
        return dataclasses.replace(first, noise=max(float(first.weighted_errors.std()), _LEAST_NOISE * self.scale))


@dataclass
class Fit:
    """One policy's regression, under a Gaussian prior. What the data does not identify keeps its prior variance."""

    equation: Equation
    #: The features of the policy's next actions, times the discounts
    following: np.ndarray
    #: The matrix that takes θ to β
    to_rewards: np.ndarray
    #: The standard deviation of the errors
    noise: float
    variation: float = 1.0

    def __post_init__(self) -> None:
        self.prior = self.equation.prior(self.noise, self.variation)
        self._moments = self.equation.moments @ self.to_rewards
        # The QR decomposition keeps the precision that the normal equations would lose under so wide a prior.
        upper = np.linalg.qr(np.vstack([self._moments * (self.prior / self.noise), np.eye(len(self.prior))]), "r")
        self._shrinking = linalg.solve_triangular(upper, np.eye(len(upper)), check_finite=False)
        #: A square root of the posterior covariance
        self.root = self.prior[:, None] * self._shrinking
        self.coefficients = self.root @ (self.root.T @ (self._moments.T @ self.equation.reward_moments)) / self.noise**2

    def evidence(self) -> float:
        """Return the log marginal likelihood of the moments, up to a constant that depends on the noise."""
        misfit = (self.equation.reward_moments - self._moments @ self.coefficients) / self.noise
        penalty = np.square(misfit).sum() + np.square(self.coefficients / self.prior).sum()
        return np.log(np.abs(self._shrinking.diagonal())).sum() - penalty / 2

    @cached_property
    def raw_residuals(self) -> np.ndarray:
        """The residuals of the first equation, with the fixed effects still in them."""
        return self.equation.rewards - self.equation.features @ (self.to_rewards @ self.coefficients)

    @cached_property
    def next_values(self) -> np.ndarray:
        """The discounted value of each next state, less that of the equation's ``level``."""
        decisions, (of_states, of_actions) = self.equation.decisions, np.split(self.coefficients, [self.equation.state_size])
        slopes = decisions.next_states[:, : decisions.context_size] @ of_actions.reshape(-1, decisions.context_size).T
        return decisions.discounts * (decisions.next_states @ of_states) + (slopes * self.following).sum(1)

    @cached_property
    def residuals(self) -> np.ndarray:
        """The residuals of the first equation, whitened and with the fixed effects removed."""
        return self._cleaned(self.equation.effects, self.raw_residuals)

    @cached_property
    def surprises(self) -> np.ndarray:
        expected = self.equation.features @ (self.coefficients - self.to_rewards @ self.coefficients)
        return self._cleaned(self.equation.plain_effects, self.next_values - expected + self.equation.shared_noise)

    @property
    def errors(self) -> np.ndarray:
        """The part of each TD error that the rows before it do not predict."""
        return self.residuals + self.surprises[self.equation.effects.kept]

    @property
    def testable(self) -> list[np.ndarray]:
        """The errors to test for misspecification. The residuals alone are the most sensitive to a wrong reward model."""
        return [self.errors] if self.equation.shares_much_noise else [self.residuals, self.errors]

    @cached_property
    def weighted_errors(self) -> np.ndarray:
        """Like :attr:`errors`, but with residuals and surprises weighted as they enter the estimate of an action's effect.

        An action that is seldom changed is measured by few whitened residuals, but by all of the surprises.
        """
        if not self.equation.adjustments.autoregression:
            return self.errors
        weights = self.weights(np.eye(len(self.prior))[self.equation.state_size])
        ratio = np.linalg.norm(self.surprise_weights(weights)) / (np.linalg.norm(weights) or 1)
        return self.residuals + ratio * self.surprises[self.equation.effects.kept]

    def _cleaned(self, effects: Effects, errors: np.ndarray) -> np.ndarray:
        """Whiten the errors, remove the fixed effects, and correct for the degrees of freedom used by those and by the fit."""
        errors, fitted = effects.remove(effects.whitening @ errors), len(self.prior) - np.square(self._shrinking).sum()
        return errors * np.sqrt(len(errors) / max(len(errors) - effects.count - fitted, 1))

    def weights(self, loads: np.ndarray) -> np.ndarray:
        """Return the weight of each whitened reward in the estimate of ``loads``·θ."""
        return self.equation.instruments @ (self._moments @ (self.root @ (self.root.T @ loads))) / self.noise**2

    def loads(self, weights: np.ndarray) -> np.ndarray:
        """Return the combination of θ that a weighted sum of the whitened rewards estimates."""
        return self.to_rewards.T @ (self.equation.features.T @ (self.equation.effects.whitening.T @ weights))

    def test_instruments(self, whitened: np.ndarray) -> np.ndarray:
        """Return the instruments of candidate features, minus the part that the fit of θ already accounts for."""
        instruments = self.equation.effects.instruments(whitened)
        return instruments - self.weights(self.loads(instruments))

    def surprise_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return the weight of each surprise in an estimate, given those of the whitened rewards."""
        return self.equation.projected(self.equation.effects.whitening.T @ weights)
