"""Action masks for the DQN classes, as in sb3-contrib: true marks an action that is allowed."""

import contextlib
import warnings
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback

from sb3_coherent_lktd.common import choices, replay
from sb3_coherent_lktd.common.calls import hooked
from sb3_coherent_lktd.common.masked_evaluation import current_masks, mask_evaluations, offers_masks
from sb3_coherent_lktd.common.off_policy import CheckedOffPolicyAlgorithm


def read_masks(masks: Any, shape: tuple[int, ...], sizes: list[int]) -> np.ndarray:
    """Return masks in the shape of some Q-values, (..., options). One stands for a whole batch, and each may be a board.

    :param sizes: The options in each dimension of the action.
    """
    array, rows = np.asarray(masks), int(np.prod(shape[:-1]))
    fits = array.size == shape[-1] or (array.shape[:1] == (rows,) and array.size == rows * shape[-1])
    if not (fits and np.isin(array, (0, 1)).all()):
        raise ValueError(f"`action_masks` must be true or false in the shape {tuple(shape)}, but got {array!r}.")
    array = array.astype(bool).reshape(-1, shape[-1])
    if not (possible := choices.allows(array, sizes)).all():
        raise ValueError(f"`action_masks` allows no action in row {possible.argmin()}.")
    return np.broadcast_to(array, (rows, shape[-1])).reshape(shape)


def masking(network: Any, masks: Any) -> contextlib.AbstractContextManager[None]:
    """Give the forbidden actions a value of minus infinity, in this thread's calls of a Q-network."""

    def hook(network: Any, inputs: Any, values: th.Tensor) -> th.Tensor:
        allowed = read_masks(masks, values.shape, choices.choice_sizes(network.action_space))
        return values.masked_fill(th.as_tensor(~allowed, device=values.device), -th.inf)

    return contextlib.nullcontext() if masks is None else hooked([network], hook)


def redraw_forbidden(actions: np.ndarray, masks: Any, space: spaces.Space) -> np.ndarray:
    """Replace each forbidden choice by any allowed one, so that uniform draws stay uniform."""
    if masks is None:
        return actions
    sizes = choices.choice_sizes(space)
    rows = np.array(actions).reshape(-1, len(sizes))
    for row, mask in zip(rows, read_masks(masks, (len(rows), sum(sizes)), sizes), strict=True):
        for dimension, span in enumerate(choices.spans(sizes)):
            if not mask[span][row[dimension]]:
                row[dimension] = np.random.choice(np.flatnonzero(mask[span]))
    return rows.reshape(np.shape(actions))


class MaskedAlgorithm(CheckedOffPolicyAlgorithm):
    """Holds to an environment's ``action_masks()``, and stores them for the targets."""

    q_net: Any
    _has_masks = False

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
