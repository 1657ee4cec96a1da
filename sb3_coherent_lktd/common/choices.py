"""Treat Discrete, MultiDiscrete and MultiBinary actions alike: each dimension chooses one of its *options*.

An array with an entry for each option, such as Q-values or masks, concatenates the options of all dimensions on its last axis,
as in sb3-contrib. So its size is the sum of the dimensions' sizes.
"""

import numpy as np
from gymnasium import spaces

from sb3_coherent_lktd.common import checks

CHOICE_SPACES = spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


def choice_sizes(space: spaces.Space) -> list[int]:
    """Return the number of options in each dimension, and refuse any other kind of action space."""
    if not isinstance(space, CHOICE_SPACES) or len(space.shape or ()) > 1 or np.any(getattr(space, "start", 0)):
        allowed = (
            "Discrete, or a flat MultiDiscrete or MultiBinary, and start at 0. CoherentDDPG takes a space with a Box in it"
        )
        checks.refuse("action_space", space, allowed)
    if isinstance(space, spaces.MultiBinary):
        return [2] * space.shape[0]
    return [int(space.n)] if isinstance(space, spaces.Discrete) else space.nvec.tolist()


def spans(sizes: list[int]) -> list[slice]:
    """Return the slice that each dimension's options take up on the concatenated axis."""
    return [slice(stop - size, stop) for size, stop in zip(sizes, np.cumsum(sizes).tolist(), strict=True)]


def allows(masks: np.ndarray, sizes: list[int]) -> np.ndarray:
    """Return whether (..., options) masks allow at least one option in every dimension, with the shape (...)."""
    return np.logical_and.reduce([masks[..., span].any(-1) for span in spans(sizes)])
