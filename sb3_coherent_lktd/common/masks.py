"""Action masks, as in sb3-contrib: true marks an action that is allowed."""

import contextlib
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_coherent_lktd.common import choices
from sb3_coherent_lktd.common.calls import hooked


def read_masks(masks: Any, shape: tuple[int, ...], sizes: list[int]) -> np.ndarray:
    """Validate masks, and return them in the (..., options) shape of the Q-values.

    A single mask is broadcast over the batch. A mask may have any shape with the right size, such as that of a game board.

    :param sizes: The number of options in each dimension of the action.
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
    """Replace each forbidden discrete action by a random allowed one, so that uniform draws stay uniform."""
    if masks is None:
        return actions
    sizes = choices.choice_sizes(space)
    rows = np.array(actions).reshape(-1, len(sizes))
    for row, mask in zip(rows, read_masks(masks, (len(rows), sum(sizes)), sizes), strict=True):
        for dimension, span in enumerate(choices.spans(sizes)):
            if not mask[span][row[dimension]]:
                row[dimension] = np.random.choice(np.flatnonzero(mask[span]))
    return rows.reshape(np.shape(actions))
