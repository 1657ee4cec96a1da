"""Q-values from the LSTD estimate, with draws of its error."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch as th
from torch import Tensor

from sb3_coherent_lktd.common import replay
from sb3_coherent_lktd.common.normalization import Normalizer
from sb3_coherent_lktd.posterior.critics import Critic, Query
from sb3_coherent_lktd.posterior.lstd import encoding, errors, solver, support
from sb3_coherent_lktd.posterior.lstd.basis import Basis
from sb3_coherent_lktd.posterior.lstd.encoding import Rows
from sb3_coherent_lktd.posterior.lstd.steps import Steps
from sb3_coherent_lktd.posterior.summary import DRAWS, Draws

#: The number of observations that are evaluated at once
_CHUNK = 512


@dataclass
class SolvedValues:
    """Random functions of a state and an action, whose mean is the LSTD estimate and whose spread is that of its error."""

    basis: Basis
    #: The normalization of the states
    shift: Tensor
    factor: Tensor
    #: The estimate's (features,) weights, and the weights of the error draws, (features, draws) and (probes, draws)
    weights: Tensor
    feature_errors: Tensor
    probe_errors: Tensor
    #: The least and the greatest return that the rewards can add up to
    bounds: tuple[float, float]
    #: In files of format 3 the networks' value is an extra feature, just before the constant. These are its mean and its
    #: scale.
    guess_units: tuple[float, float] | None = None

    @classmethod
    def fit(cls, basis: Basis, steps: Steps, normalizer: Normalizer, bounds: tuple[float, float]) -> "SolvedValues":
        solution = solver.solve(basis, steps)
        return cls(solution.basis, normalizer.shift, normalizer.factor, *errors.draw_errors(solution, DRAWS), bounds)

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "SolvedValues":
        return dataclasses.replace(cls(**state), basis=Basis(**state["basis"]))

    def depends_on_networks(self, critic: Critic) -> bool:
        has_guess = len(self.weights) > len(self.basis) + 1
        return has_guess or not critic.is_optimal or encoding.has_images(critic.model.observation_space)

    def draw(self, critic: Critic, query: Query) -> Draws:
        basis, size, weights = self.basis, len(self.basis), th.cat([self.weights[:, None], self.feature_errors], 1)
        samples = np.empty((DRAWS, len(query.policy_values), len(query.actions)), np.float32)
        for span in (slice(start, start + _CHUNK) for start in range(0, samples.shape[1], _CHUNK)):
            states = (critic.features(replay.rows(query.observations, span)) - self.shift) * self.factor
            kernels, probes = basis.state_kernels(states), basis.state_probes(states)
            for index, (action, guess) in enumerate(zip(query.actions, query.values, strict=True)):
                action = critic.embedded(action[span])
                values = th.addmm(weights[-1], basis.action_kernels(action).mul_(kernels), weights[:size])
                if self.guess_units:
                    values += (
                        (guess[span, None].double() - self.guess_units[0]) / self.guess_units[1] * weights[size:-1].sum(0)
                    )
                draws = values[:, 1:] + basis.action_probes(action).mul_(probes) @ self.probe_errors
                samples[:, span, index] = (values[:, :1].clamp(*self.bounds) + draws).T
        return Draws(samples, self.bounds)

    def supports(self, critic: Critic, observations: Any) -> np.ndarray:
        """Return whether each observation is near the data, which the centres of the basis represent."""
        centres = (self.basis.state_centres / self.basis.state_scales).float().unique(dim=0)
        return support.is_near((critic.features(observations) - self.shift) * self.factor, centres).numpy()


def distinct_steps(critic: Critic, rows: Rows) -> tuple[Steps, Normalizer]:
    """Return the distinct steps and the normalizer of their states.

    The next actions are those of the model's policy. If Q* is wanted, policy iteration starts from them.
    """
    model = critic.model
    steps, first, normalizer = encoding.distinct_steps(
        rows, model.gamma, model.observation_space, model.policy.action_space, critic.network
    )
    rows = rows.at(first)
    actions, allowed = critic.policy(rows.next_observations, rows.next_masks)[0], None
    if critic.is_optimal:
        allowed = th.ones_like(actions[:, 0], dtype=th.bool) if rows.next_masks is None else th.tensor(rows.next_masks)
    return dataclasses.replace(steps, next_actions=actions, allowed=allowed), normalizer
