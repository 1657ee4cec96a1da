"""CoherentDQN's intervals, where Q* is known, and its search."""

from typing import Any

import gymnasium as gym
import numpy as np

from sb3_coherent_lktd import CoherentDQN, envs
from sb3_coherent_lktd.envs import escape_solution
from sb3_coherent_lktd.posterior import metrics
from studies.known_tasks import TASKS, random_log

OFFLINE_UPDATES = 3000
Figures = dict[str, float]


def make(task: str) -> tuple[Any, float, np.ndarray, np.ndarray]:
    """Return the environment, its gamma, the observations that are scored, and their Q*."""
    if task == "IndoorEscape":
        centres = escape_solution.grid_centres()
        return gym.make(envs.ESCAPE_ID), 0.9, centres, escape_solution.optimal_q(centres)
    env = TASKS[task]()
    return env, env.gamma, env.observe(env.starts), env.q_values()[env.starts]


def scores(model: CoherentDQN, observations: np.ndarray, truth: np.ndarray) -> Figures:
    q = model.predict_q(observations)
    means, best = (
        {name: values.mean() for name, values in metrics.score(q, truth).items()},
        metrics.optimal_probabilities(truth) > 0,
    )
    return {
        "Coverage": means["coverage"],
        "RMS error": means["mse"] ** 0.5,
        "Width": means["width"],
        "Interval score": means["interval_score"],
        "Best action's MSE": np.square(q.mean - truth)[best].mean(),
        "Best action's width": (q.upper - q.lower)[best].mean(),
    }


def online(task: str, steps: int, seed: int) -> Figures:
    env, gamma, *known = make(task)
    return scores(CoherentDQN("MlpPolicy", env, gamma=gamma, seed=seed).learn(steps), *known)


def offline(task: str, size: int, seed: int) -> Figures:
    env, gamma, *known = make(task)
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    model = CoherentDQN.from_transitions(random_log(env, size, seed), gamma=gamma, seed=seed, **spaces)
    return scores(model.learn_offline(OFFLINE_UPDATES), *known)


def far(task: str, size: int, seed: int) -> Figures:
    """Leave the lower left 0.6 x 0.6 of the escape task out of a log, and compare that corner with the far side."""
    env, gamma, observations, truth = make(task)
    log = random_log(env, size, seed)
    kept = log["observations"].max(1) >= 0.6
    model = CoherentDQN.from_transitions({key: array[kept] for key, array in log.items()}, gamma=gamma, seed=seed)
    model.learn_offline(OFFLINE_UPDATES)
    unseen, seen = (
        scores(model, observations[at], truth[at]) for at in (observations.max(1) < 0.3, observations.max(1) > 0.7)
    )
    return {"Width far from data, over that near it": unseen["Width"] / seen["Width"], "Coverage there": unseen["Coverage"]}


def deep_sea(task: str, size: int, seed: int) -> Figures:
    """Count the episodes until 16 of the last 20 find the goal, up to 100 for each row."""
    model = CoherentDQN("MlpPolicy", gym.make(envs.DEEP_SEA_ID, size=size, mapping_seed=seed), train_freq=1, seed=seed)
    model.learn(100 * size**2, lambda *_: sum(list(model.ep_success_buffer)[-20:]) < 16)
    return {"Episodes": model.num_timesteps // size}
