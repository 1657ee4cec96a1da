"""Train one of the two agents on one task, in this process, and return its learning curve."""

from typing import Any

import gymnasium as gym
import numpy as np
from rl_zoo3.wrappers import FrameSkip
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

import studies.sparse_pendulum  # noqa: F401


def make_task(task: str) -> gym.Env[Any, Any]:
    """Return a Gymnasium task, or one of DeepMind Control with the wrappers of `hyperparams/coherent_ddpg.yml`."""
    if task in gym.registry:
        return gym.make(task)
    return gym.wrappers.FlattenObservation(FrameSkip(gym.make(f"shimmy:dm_control/{task}-v0"), 2))


def learning_curve(model: BaseAlgorithm, task: str, seed: int, episodes: dict[int, int]) -> list[dict[str, Any]]:
    """Return the deterministic policy's mean return after some numbers of steps, on an environment of its own.

    :param episodes: For each number of steps, the episodes of its evaluation.
    """
    (env := Monitor(make_task(task))).reset(seed=seed + 10_000)
    curve = []
    for steps, count in episodes.items():
        model.learn(steps - model.num_timesteps, reset_num_timesteps=False)
        curve.append({"steps": steps, "return": float(np.mean(evaluate_policy(model, env, count)[0]))})
    return curve
