"""Tasks of other suites, which are imported only when one is made."""

from typing import Any

import gymnasium as gym


def cartpole_swingup_sparse(**kwargs: Any) -> gym.Env[Any, Any]:
    """It needs `dm-control` and `shimmy`."""
    return gym.wrappers.FlattenObservation(gym.make("shimmy:dm_control/cartpole-swingup_sparse-v0", **kwargs))


def fetch_reach(**kwargs: Any) -> gym.Env[Any, Any]:
    """It needs `gymnasium-robotics`, whose release 1.4.2 runs with MuJoCo 3 and not with 4."""
    return gym.make("gymnasium_robotics:FetchReach-v4", **kwargs)


gym.register("CartpoleSwingupSparse-v0", cartpole_swingup_sparse)
gym.register("FetchReachSparse-v0", fetch_reach)
