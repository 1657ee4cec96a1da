"""Tasks of other suites, which are imported only when one is made."""

from typing import Any

import gymnasium as gym


def control_suite(task: str, **kwargs: Any) -> gym.Env[Any, Any]:
    """It needs `dm-control` and `shimmy`."""
    return gym.wrappers.FlattenObservation(gym.make(f"shimmy:dm_control/{task}-v0", **kwargs))


def fetch_reach(**kwargs: Any) -> gym.Env[Any, Any]:
    """It needs `gymnasium-robotics`, whose release 1.4.2 runs with MuJoCo 3 and not with 4."""
    return gym.make("gymnasium_robotics:FetchReach-v4", **kwargs)


gym.register("BallInCup-v0", control_suite, kwargs={"task": "ball_in_cup-catch"})
gym.register("SparseReacher-v0", control_suite, kwargs={"task": "reacher-easy"})
gym.register("FetchReachSparse-v0", fetch_reach)
