"""SB3's DQN policies with LKTD as their optimizer. Saved models refer to these classes by module path."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.dqn.policies import CnnPolicy, DQNPolicy, MultiInputPolicy, QNetwork

from sb3_coherent_lktd.common.plain_mlp import PlainMLP, set_mode
from sb3_coherent_lktd.lktd.optimizer import LKTD


class LKTDPolicy(DQNPolicy):
    """DQN's ``MlpPolicy`` with :class:`LKTD` in place of Adam. ``optimizer_kwargs`` holds LKTD's arguments."""

    def __init__(self, *args: Any, optimizer_class: type[th.optim.Optimizer] = LKTD, **kwargs: Any) -> None:
        super().__init__(*args, optimizer_class=optimizer_class, **kwargs)  # type: ignore[misc]

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)
        if isinstance(self.optimizer, LKTD):
            self.optimizer.follow(self.q_net)

    def set_training_mode(self, mode: bool) -> None:
        if type(self.q_net) is not QNetwork:
            return super().set_training_mode(mode)
        set_mode(self.q_net, mode)
        vars(self)["training"] = mode

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return the greedy actions, as in SB3, and at less cost for a batch and a plain network."""
        batched = (
            isinstance(observation, np.ndarray)
            and observation.ndim > 0
            and observation.shape[1:] == self.observation_space.shape
        )
        if not (batched and type(self) is LKTDPolicy and not self.training and (mlp := PlainMLP.of(self.q_net))):
            return super().predict(observation, state, episode_start, deterministic)
        with th.inference_mode():
            return mlp.trace(th.as_tensor(np.array(observation), device=mlp.layers[0][0].device))[-1].cpu().numpy().argmax(
                1
            ), state


class LKTDCnnPolicy(LKTDPolicy, CnnPolicy):
    """DQN's ``CnnPolicy`` with :class:`LKTD` in place of Adam."""


class LKTDMultiInputPolicy(LKTDPolicy, MultiInputPolicy):
    """DQN's ``MultiInputPolicy`` with :class:`LKTD` in place of Adam."""
