"""CoherentDQN and CoherentDDPG with Adam in place of the Kalman step, which shows what that step buys."""

from typing import Any

import torch as th

from sb3_coherent_lktd import CoherentDDPGPolicy, CoherentDQNPolicy
from sb3_coherent_lktd.agents.actor import ActorLearner
from sb3_coherent_lktd.agents.learner import Learner
from sb3_coherent_lktd.core.jacobian import Linearization


def descend(adam: th.optim.Adam, linearization: Linearization) -> None:
    """Take a step on half of the mean squared error."""
    errors, jacobian = linearization
    for weight, gradient in jacobian.transposed_times(-errors / errors.shape[-1]).items():
        weight.grad = gradient.contiguous()
    adam.step()
    adam.zero_grad()


class AdamLearner(Learner):
    adam: th.optim.Adam

    def step(self, linearization: Linearization) -> None:
        descend(self.adam, linearization)


class AdamActorLearner(ActorLearner):
    adam: th.optim.Adam

    def step(self, linearization: Linearization, gain: float) -> None:
        descend(self.adam, linearization)


class AdamChainsPolicy(CoherentDQNPolicy):
    learner_class = AdamLearner

    def __init__(self, *args: Any, adam_rate: float = 1e-3, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.learner.adam = th.optim.Adam(self.learner.moving.q_net.parameters(), adam_rate, fused=True)


class AdamDDPGPolicy(CoherentDDPGPolicy):
    learner_class, actor_learner_class = AdamLearner, AdamActorLearner

    def __init__(self, *args: Any, adam_rate: float = 1e-3, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.learner.adam = th.optim.Adam(self.learner.moving.q_net.parameters(), adam_rate, fused=True)
        self.actor_learner.adam = th.optim.Adam(self.actor_learner.moving.parameters(), adam_rate, fused=True)
