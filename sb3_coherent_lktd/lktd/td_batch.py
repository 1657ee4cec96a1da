"""A batch of transitions, as the observations of eq. 6 or 23."""

from typing import Any

import torch as th
from stable_baselines3.dqn.policies import QNetwork
from torch import Tensor

from sb3_coherent_lktd.core import td
from sb3_coherent_lktd.core.jacobian import norm
from sb3_coherent_lktd.lktd.linearization import pull_back


class TDBatch:
    """Gives the batch's n TD errors at the weights of the moment, as often as an optimizer asks.

    :param samples: From a replay buffer.
    :param next_actions: SARSA's, or ``None`` for Q-learning.
    :param target_network: It fixes the semi-gradient's targets. ``None`` selects the true gradient.
    """

    def __init__(
        self, samples: Any, next_actions: Tensor | None, gamma: float, network: QNetwork, target_network: QNetwork | None
    ) -> None:
        self.samples, self.next_actions, self.network = samples, next_actions, network
        self.discounts = ((1 - samples.dones) * (gamma if samples.discounts is None else samples.discounts)).flatten()
        with th.no_grad():
            self.fixed_targets = None if target_network is None else self._targets(target_network(samples.next_observations))
        #: The errors of each evaluation so far.
        self.history: list[Tensor] = []

    def errors(self) -> Tensor:
        """Return the errors with their graph."""
        values = td.chosen(self.network(self.samples.observations), self.samples.actions)
        targets = self.fixed_targets
        errors = (self._targets(self.network(self.samples.next_observations)) if targets is None else targets) - values
        self.history.append(errors.detach())
        return errors

    def clipped_errors(self, max_grad_norm: float) -> Tensor:
        """Scale the errors and not their Jacobian, so that the gradient of their mean square is no longer than this."""
        errors = self.errors()
        parameters: list[Tensor] = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        length = norm([*pull_back(errors, 2 * errors.detach() / len(errors), parameters).values()])
        return errors - errors.detach() * (1 - max_grad_norm / max(length, max_grad_norm))

    def _targets(self, next_values: Tensor) -> Tensor:
        return td.td_targets(self.samples.rewards.flatten(), self.discounts, next_values, self.next_actions)
