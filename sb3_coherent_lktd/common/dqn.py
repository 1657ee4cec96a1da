"""What the classes that extend DQN share."""

import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.dqn.policies import CnnPolicy, DQNPolicy, MultiInputPolicy

from sb3_coherent_lktd.common import checks, replay
from sb3_coherent_lktd.common.masked_evaluation import current_masks, mask_evaluations, masks_for, offers_masks
from sb3_coherent_lktd.common.masks import masking, redraw_forbidden
from sb3_coherent_lktd.common.off_policy import CheckedOffPolicyAlgorithm

Prediction = tuple[np.ndarray, tuple[np.ndarray, ...] | None]


class CheckedDQN(CheckedOffPolicyAlgorithm, DQN):
    """Action masks, one ε coin for each observation, and a way back to the stock class."""

    action_space: spaces.Discrete
    #: Whether the environment has `action_masks()`, which are obeyed, and stored for the targets
    _has_masks = False

    @classmethod
    def _check_action_space(cls, space: spaces.Space) -> None:
        if not isinstance(space, spaces.Discrete) or space.start != 0:
            checks.refuse("action_space", space, "Discrete and start at 0, because each action has its Q-value")

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> Prediction:
        """Return the greedy actions, or draws from the behaviour policy.

        :param action_masks: (batch, actions), true for those that are allowed.
        """
        checks.check_observation(observation := self._encoded(observation))
        action_masks = masks_for(observation) if action_masks is None else action_masks
        with masking(self.policy.q_net, action_masks):
            actions, state = self._predict_without_epsilon(observation, state, episode_start, deterministic)
        if not deterministic and self.exploration_rate:
            actions = np.array(actions)
            rows = actions.reshape(-1, *self.action_space.shape or ())
            for index in np.flatnonzero(np.random.random_sample(len(rows)) < self.exploration_rate):
                rows[index] = self.action_space.sample()
        return redraw_forbidden(actions, action_masks, self.action_space), state

    def _predict_without_epsilon(self, *arguments: Any) -> Prediction:
        return self.policy.predict(*arguments)

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        result = super()._setup_learn(*args, **kwargs)
        self._has_masks = self.env is not None and offers_masks(self.env)
        if self._has_masks and not replay.is_plain(self.replay_buffer):
            warnings.warn("With this replay buffer `action_masks()` holds for acting, and not for the targets.", stacklevel=2)
        return result

    def _init_callback(self, *args: Any, **kwargs: Any) -> BaseCallback:
        mask_evaluations(callback := super()._init_callback(*args, **kwargs))
        return callback

    def _action_masks(self) -> np.ndarray | None:
        if self.env is None or not self._has_masks:
            return None
        return current_masks(self.env)

    def _sample_action(self, *args: Any, **kwargs: Any) -> tuple[np.ndarray, np.ndarray]:
        if (masks := self._action_masks()) is None:
            return super()._sample_action(*args, **kwargs)
        with masking(self.q_net, masks):
            actions = redraw_forbidden(super()._sample_action(*args, **kwargs)[0], masks, self.action_space)
        return actions, actions

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: np.ndarray | dict[str, np.ndarray],
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        row, masks = replay_buffer.pos, self._action_masks()
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        if (stored := replay.next_masks(replay_buffer, create=masks is not None)) is not None:
            stored[row] = True if masks is None else masks
            # After an episode the environment has been reset, so the mask where a time limit struck is unknown.
            for index in np.flatnonzero(dones) if masks is not None else ():
                stored[row, index] = not infos[index].get("TimeLimit.truncated", False)

    def _stock_model(self, **changes: Any) -> DQN:
        """Return an untrained DQN for the same task, with this model's extractor and DQN's own way to learn."""
        policy = next(stock for stock in (CnnPolicy, MultiInputPolicy, DQNPolicy) if isinstance(self.policy, stock))
        kept = "net_arch", "activation_fn", "features_extractor_class", "features_extractor_kwargs", "normalize_images"
        arguments = {name: getattr(self.policy, name) for name in kept} | changes
        return self._untrained(DQN, policy, arguments)
