"""CoherentDQN's ensemble with Adam in place of the Kalman step, which shows what that step buys."""

from typing import Any

import torch as th

from sb3_coherent_lktd import CoherentDQNPolicy
from sb3_coherent_lktd.core.jacobian import Linearization
from sb3_coherent_lktd.critic.learner import Learner


class AdamLearner(Learner):
    adam: th.optim.Adam

    def step(self, linearization: Linearization) -> None:
        errors, jacobian = linearization
        for weight, gradient in jacobian.transposed_times(-errors / errors.shape[-1]).items():
            weight.grad = gradient.contiguous()
        self.adam.step()
        self.adam.zero_grad()


class AdamChainsPolicy(CoherentDQNPolicy):
    learner_class = AdamLearner

    def __init__(self, *args: Any, adam_rate: float = 1e-3, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.learner.adam = th.optim.Adam(self.learner.moving.q_net.parameters(), adam_rate, fused=True)
