"""Obey an environment's ``action_masks()``, and store them for the targets."""

import warnings
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback

from sb3_coherent_lktd.common import replay
from sb3_coherent_lktd.common.action_codec import option_counts
from sb3_coherent_lktd.common.masked_evaluation import current_masks, mask_evaluations, offers_masks
from sb3_coherent_lktd.common.off_policy import CheckedOffPolicyAlgorithm


class MaskedAlgorithm(CheckedOffPolicyAlgorithm):
    #: Whether the action has a discrete component, and the environment has `action_masks()`
    _has_masks = False

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        result = super()._setup_learn(*args, **kwargs)
        self._has_masks = self.env is not None and bool(option_counts(self.action_space)) and offers_masks(self.env)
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
        if (stored := replay.next_masks(replay_buffer, 0 if masks is None else masks.shape[1])) is not None:
            stored[row] = True if masks is None else masks
            # At the end of an episode the environment has already been reset, so the next state's mask is not available. After
            # a time limit it is stored as unknown (all false). After a termination it does not matter.
            for index in np.flatnonzero(dones) if masks is not None else ():
                stored[row, index] = not infos[index].get("TimeLimit.truncated", False)
