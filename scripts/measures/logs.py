"""Policies and values from logs, beside d3rlpy's. Those need D3RLPY_PYTHON, the Python of an environment that has d3rlpy."""

import contextlib
import json
import os
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th

from sb3_coherent_lktd import CoherentDQN, PosteriorWarning, evaluate_offline
from scripts.measures.intervals import Figures, make
from studies.known_tasks import random_log, record

CONTROL_UPDATES, RANDOM_SHARE, EPISODES = 10_000, 0.2, 20
#: The best of four settings each for FQE and CQL, on seeds 1 and 2
PEERS: dict[str, dict[str, Any]] = {
    "DiscreteFQE": {"updates": 5000, "learning_rate": 1e-4, "target_update_interval": 25, "reward_stds": 10},
    "DiscreteCQL": {"updates": CONTROL_UPDATES, "learning_rate": 3e-4, "target_update_interval": 100, "alpha": 0.3},
    "DiscreteBC": {"updates": CONTROL_UPDATES // 2},
}
Act = Callable[[np.ndarray], Any]


@contextlib.contextmanager
def trained(algo: str, arrays: dict[str, np.ndarray], **settings: Any) -> Iterator[Path]:
    """Yield the folder in which a peer has left its result."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(Path(folder, "log.npz"), **arrays)
        script, order = Path(__file__).with_name("d3rlpy_peers.py"), json.dumps({"algo": algo} | PEERS[algo] | settings)
        subprocess.run([os.environ["D3RLPY_PYTHON"], "-I", script, folder, order], check=True, stdout=subprocess.DEVNULL)
        yield Path(folder)


def evaluation(task: str, size: int, seed: int) -> Figures:
    """Evaluate the optimal policy from a log of random actions."""
    env, gamma, *_ = make(task)
    actions = env.q_values().argmax(1)
    policy = SimpleNamespace(predict=lambda observations, **_: (actions[observations.astype(int).ravel()], None))
    truth = env.q_values().max(1)[env.starts].mean()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", PosteriorWarning)
        value = evaluate_offline(policy, random_log(env, size, seed), gamma=gamma, seed=seed)
    return {
        "Coverage": value.lower <= truth <= value.upper,
        "Error over the value": abs(value.mean / truth - 1),
        "Width over the value": (value.upper - value.lower) / abs(truth),
        "Warned": any(item.category is PosteriorWarning for item in caught),
    }


def fqe(task: str, size: int, seed: int) -> Figures:
    """Give DiscreteFQE the log of :func:`evaluation`, and the same starts."""
    env, gamma, *_ = make(task)
    log, q = random_log(env, size, seed), env.q_values()
    states = np.eye(env.states, dtype=np.float32) if env.discrete else env.observe(np.arange(env.states))
    visited, following = (log[key].astype(int).ravel() for key in ("observations", "next_observations"))
    starts = visited[np.r_[True, (log["terminations"] | log["truncations"])[:-1]]]
    log |= {"observations": states[visited], "next_observations": states[following]}
    with trained(
        "DiscreteFQE", log | {"states": states, "policy": q.argmax(1), "starts": starts}, gamma=gamma, seed=seed
    ) as folder:
        return {"DiscreteFQE's error": abs(np.load(folder / "value.npy") / q.max(1)[env.starts].mean() - 1)}


def rule(env: gym.Env[Any, int]) -> Act:
    """A mediocre policy. On CartPole it hardly damps the swing, and the lander's pilot is blind to sideways drift."""
    if env.spec.id == "CartPole-v1":
        return lambda state: int(state[2] + 0.01 * state[3] > 0)
    from gymnasium.envs.box2d.lunar_lander import heuristic

    return lambda state: heuristic(env, state * [0, 1, 0, 1, 1, 1, 1, 1])


def behaviour(env: gym.Env[Any, int], seed: int) -> Act:
    rng, act = np.random.default_rng([seed, 1]), rule(env)
    return lambda state: rng.integers(env.action_space.n) if rng.random() < RANDOM_SHARE else act(state)


def mean_return(env: gym.Env[Any, int], act: Act, seed: int) -> float:
    total = 0.0
    for episode in range(EPISODES):
        (state, _), over = env.reset(seed=1000 * seed + episode), False
        while not over:
            state, reward, terminated, truncated, _ = env.step(int(act(state)))
            total, over = total + reward, terminated or truncated
    return total / EPISODES


def control(task: str, size: int, seed: int) -> Figures:
    env = gym.make(task)
    model = CoherentDQN.from_transitions(record(env, behaviour(env, seed), size, seed), seed=seed)
    careful = model.learn_offline(CONTROL_UPDATES).ensemble_policy("lower")
    policies = {
        'Our "lower" policy': lambda state: careful.predict(state, deterministic=True)[0],
        "The log's": behaviour(env, seed),
        "Its rule alone": rule(env),
    }
    return {name: mean_return(env, act, seed) for name, act in policies.items()}


def peer_control(algo: str, task: str, size: int, seed: int) -> Figures:
    env = gym.make(task)
    with trained(algo, record(env, behaviour(env, seed), size, seed), seed=seed) as folder, th.no_grad():
        policy = th.jit.load(folder / "policy.pt")
        return {algo: mean_return(env, lambda state: policy(th.as_tensor(state)[None]), seed)}
