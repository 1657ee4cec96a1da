"""Turn a Gaussian action into an action of any space.

A discrete action is the argmax of a Gaussian with one entry for each option, and a binary action is a Gaussian's sign. The
argmax is treated as part of the environment, as clipping is for a Box, so the Gaussian's likelihood stays exact.
"""

import numpy as np
import torch as th
from gymnasium import spaces


def gaussian_size(space: spaces.Space) -> int:
    """Return the number of entries in the Gaussian action."""
    return int(spaces.flatdim(space))


def first_choices(space: spaces.Space) -> list[int]:
    """Return the lowest action of each dimension of a ``Discrete`` or a ``MultiDiscrete``. Other spaces give an empty list."""
    return np.ravel(getattr(space, "start", [])).tolist()


def choice_sizes(space: spaces.Space) -> list[int]:
    """Return the number of options in each dimension of a ``Discrete`` or a ``MultiDiscrete``."""
    return np.ravel(space.nvec if isinstance(space, spaces.MultiDiscrete) else gaussian_size(space)).tolist()


def to_env_action(gaussian: th.Tensor, space: spaces.Space) -> th.Tensor:
    """Map (batch, entries) to (batch, *space.shape). SB3 clips Box actions later."""
    if isinstance(space, spaces.Discrete):
        return gaussian.argmax(dim=1) + int(space.start)
    actions = gaussian
    if isinstance(space, spaces.MultiBinary):
        actions = (gaussian > 0).to(gaussian.dtype)
    elif isinstance(space, spaces.MultiDiscrete):
        groups = zip(gaussian.split(choice_sizes(space), dim=1), first_choices(space), strict=True)
        actions = th.stack([group.argmax(dim=1) + first for group, first in groups], dim=1)
    assert space.shape is not None
    return actions.reshape(-1, *space.shape)
