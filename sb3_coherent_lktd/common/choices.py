"""Discrete, MultiDiscrete and MultiBinary actions, as one choice for each dimension.

Anything with an entry for each option, such as Q-values and masks, has those of all dimensions side by side on its last
axis, as in sb3-contrib. So its size is the sum of the dimensions' sizes.
"""

import numpy as np
from gymnasium import spaces

from sb3_coherent_lktd.common import checks

CHOICE_SPACES = spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


def choice_sizes(space: spaces.Space) -> list[int]:
    """Return the number of options in each dimension, and refuse a space that is not made of choices."""
    if not isinstance(space, CHOICE_SPACES) or len(space.shape or ()) > 1 or np.any(getattr(space, "start", 0)):
        allowed = (
            "Discrete, or a flat MultiDiscrete or MultiBinary, and start at 0. CoherentDDPG takes a space with a Box in it"
        )
        checks.refuse("action_space", space, allowed)
    if isinstance(space, spaces.MultiBinary):
        return [2] * space.shape[0]
    return [int(space.n)] if isinstance(space, spaces.Discrete) else space.nvec.tolist()


def spans(sizes: list[int]) -> list[slice]:
    """Return where each dimension's options lie."""
    return [slice(stop - size, stop) for size, stop in zip(sizes, np.cumsum(sizes).tolist(), strict=True)]


def allows(masks: np.ndarray, sizes: list[int]) -> np.ndarray:
    """From (..., options) to (...): whether each dimension has an option that is allowed."""
    return np.logical_and.reduce([masks[..., span].any(-1) for span in spans(sizes)])
