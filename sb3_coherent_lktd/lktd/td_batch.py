"""A batch of transitions, as the observations of eq. 6 or 23."""

from typing import Any, NamedTuple

import torch as th
from stable_baselines3.dqn.policies import QNetwork
from torch import Tensor

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.plain_mlp import PlainMLP
from sb3_coherent_lktd.core import td
from sb3_coherent_lktd.core.jacobian import Jacobian, norm
from sb3_coherent_lktd.lktd.linearization import pull_back


class Transitions(NamedTuple):
    """Samples of a replay buffer, with what their TD targets are made of."""

    observations: Any
    actions: Tensor
    next_observations: Any
    rewards: Tensor
    discounts: Tensor
    #: SARSA's, or ``None`` for Q-learning
    next_actions: Tensor | None
    #: The semi-gradient's, or ``None`` for the true gradient
    fixed_targets: Tensor | None = None

    @classmethod
    def of(cls, samples: Any, next_actions: Tensor | None, gamma: float, target_network: QNetwork | None) -> "Transitions":
        """:param target_network: It fixes the semi-gradient's targets. ``None`` selects the true gradient."""
        discounts = ((1 - samples.dones) * (gamma if samples.discounts is None else samples.discounts)).flatten()
        rewards, discounts = samples.rewards.flatten().float(), discounts.float()  # A NumPy gamma makes them float64.
        batch = cls(samples.observations, samples.actions, samples.next_observations, rewards, discounts, next_actions)
        if target_network is None:
            return batch
        with th.no_grad():
            return batch._replace(fixed_targets=batch.targets(target_network(samples.next_observations)))

    def targets(self, next_values: Tensor) -> Tensor:
        return td.td_targets(self.rewards, self.discounts, next_values, self.next_actions)

    def chunks(self, count: int) -> list["Transitions"]:
        """Cut into equal batches. Dict observations can only be left whole."""
        if count == 1:
            return [self]
        columns = ([None] * count if column is None else column.chunk(count) for column in self)
        return [Transitions(*row) for row in zip(*columns, strict=True)]


class TDBatch:
    """Gives a batch's n TD errors at the weights of the moment, as often as an optimizer asks."""

    def __init__(self, network: QNetwork, transitions: Transitions) -> None:
        self.network, self.transitions = network, transitions
        #: The errors of each evaluation so far.
        self.history: list[Tensor] = []

    def errors(self) -> Tensor:
        """Return the errors with their graph."""
        batch = self.transitions
        values, targets = td.chosen(self.network(batch.observations), batch.actions), batch.fixed_targets
        errors = (batch.targets(self.network(batch.next_observations)) if targets is None else targets) - values
        self.history.append(errors.detach())
        return errors

    def backward(self, mlp: PlainMLP | None, max_grad_norm: float) -> None:
        """Leave the clipped gradient of the mean squared error (eq. 43) in ``.grad``, or raise if it is not finite."""
        if mlp:
            with th.no_grad():
                errors, jacobian = self.linearized(mlp)
                gradients = jacobian.transposed_times(errors * (-2 / len(errors)))
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
            length = th.stack(th._foreach_norm([*gradients.values()])).sum()
        else:
            self.errors().square().mean().backward()
            length = th.nn.utils.clip_grad_norm_(self.network.parameters(), max_grad_norm)
        checks.check_finite("loss or gradient", (self.history[-1].square().mean() + length).item())

    def clipped_errors(self, max_grad_norm: float) -> Tensor:
        """Scale the errors and not their Jacobian, so that the gradient of their mean square is no longer than this."""
        errors = self.errors()
        parameters: list[Tensor] = [parameter for parameter in self.network.parameters() if parameter.requires_grad]
        length = norm([*pull_back(errors, 2 * errors.detach() / len(errors), parameters).values()])
        return errors - errors.detach() * (1 - max_grad_norm / max(length, max_grad_norm))

    def linearized(self, mlp: PlainMLP) -> tuple[Tensor, Jacobian]:
        """Return the errors r - h and the Jacobian of h, if the network is this plain one."""

        def jacobian_of(trace: list[Tensor], actions: Tensor) -> Jacobian:
            return mlp.jacobian(trace, th.zeros_like(trace[-1]).scatter_(1, actions.long().view(-1, 1), 1.0))

        batch = self.transitions
        trace, targets = mlp.trace(batch.observations), batch.fixed_targets
        jacobian = jacobian_of(trace, batch.actions)
        if targets is None:
            following = mlp.trace(batch.next_observations)
            next_actions = following[-1].argmax(1) if batch.next_actions is None else batch.next_actions
            jacobian = jacobian.plus(jacobian_of(following, next_actions), -batch.discounts)
            targets = batch.targets(following[-1])
        self.history.append(targets - td.chosen(trace[-1], batch.actions))
        return self.history[-1], jacobian
