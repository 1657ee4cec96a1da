"""SB3's DQN policies with LKTD as their optimizer. Saved models refer to these classes by module path."""

from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.dqn.policies import CnnPolicy, DQNPolicy, MultiInputPolicy

from sb3_coherent_lktd.lktd.optimizer import LKTD


class LKTDPolicy(DQNPolicy):
    """DQN's ``MlpPolicy`` with :class:`LKTD` in place of Adam. ``optimizer_kwargs`` holds LKTD's arguments."""

    def __init__(self, *args: Any, optimizer_class: type[th.optim.Optimizer] = LKTD, **kwargs: Any) -> None:
        super().__init__(*args, optimizer_class=optimizer_class, **kwargs)  # type: ignore[misc]

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        if isinstance(self.optimizer, LKTD):
            self.optimizer.follow(self.q_net)


class LKTDCnnPolicy(LKTDPolicy, CnnPolicy):
    """DQN's ``CnnPolicy`` with :class:`LKTD` in place of Adam."""


class LKTDMultiInputPolicy(LKTDPolicy, MultiInputPolicy):
    """DQN's ``MultiInputPolicy`` with :class:`LKTD` in place of Adam."""
