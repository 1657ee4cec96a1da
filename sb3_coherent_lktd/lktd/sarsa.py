"""SARSA with LKTD."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise

from sb3_coherent_lktd.common import checks, replay
from sb3_coherent_lktd.lktd import behaviour, buffers
from sb3_coherent_lktd.lktd.dqn import LKTDDQN


class LKTDSARSA(LKTDDQN):
    """:class:`LKTDDQN` with the SARSA rule of eq. 6: the target uses the Q-value of the action that was taken next.

    It takes the same arguments. The next action is chosen as soon as its observation arrives, and stored with the transition.
    A truncated episode has no next action, so one is sampled from the behaviour policy at its last observation.
    """

    #: The observations that the next actions were chosen for, and those actions.
    _planned: tuple[Any, np.ndarray] | None = None

    def _read_settings(self) -> None:
        super()._read_settings()
        if self.replay_buffer_class and issubclass(self.replay_buffer_class, HerReplayBuffer):
            allowed = "a buffer without HER, because SARSA's next action was taken for the old goal (LKTDDQN takes HER)"
            checks.refuse("replay_buffer_class", self.replay_buffer_class, allowed)

    def add_transitions(self, data: Any) -> None:
        raise ValueError("SARSA needs the next actions, which logged data lacks. LKTDDQN and CoherentDQN take such data.")

    def _check_replay_buffer(self, buffer: ReplayBuffer) -> None:
        buffers.check(buffer)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        buffers.check(self.replay_buffer)
        return super()._setup_learn(*args, **kwargs)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        planned, self._planned = self._planned, None
        if planned is not None and planned[0] is self._last_obs:
            return planned[1], planned[1]
        return super()._sample_action(learning_starts, action_noise, n_envs)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: np.ndarray | dict[str, np.ndarray],
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        stored, row = buffers.next_actions(replay_buffer), replay_buffer.pos
        stored[row] = buffers.UNKNOWN
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        actions, _ = self._sample_action(self.learning_starts, n_envs=self.n_envs)
        self._planned = self._last_obs, actions
        following = actions.copy()
        for index, info in enumerate(infos):
            # During the warm-up every action is uniform, whatever the observation.
            if dones[index] and info.get("TimeLimit.truncated") and self.num_timesteps >= self.learning_starts:
                following[index] = self.predict(info["terminal_observation"])[0]
        stored[row] = following

    def _sample_batch(self, batch_size: int) -> tuple[Any, th.Tensor | None]:
        buffer: Any = self.replay_buffer
        if (batch := self._masked_batch(batch_size)) is None:
            return buffers.sample(buffer, batch_size, self._vec_normalize_env)
        return replay.as_samples(batch, self.device), buffer.to_torch(buffer.next_actions[batch.outcomes[0].places])

    def _target_policy(self) -> Callable[[th.Tensor], th.Tensor]:
        return functools.partial(behaviour.probabilities, self.exploration_rate, self.action_inverse_temperature)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_planned"]
