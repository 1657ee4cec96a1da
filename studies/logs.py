"""Learn from a mediocre controller's log, beside d3rlpy's algorithms, and from ICU-Sepsis's clinicians.

    python -m studies.logs      # runs what results/logs.jsonl lacks, and writes logs.md

For the peers, install d3rlpy in an environment of its own, and set D3RLPY_PYTHON to its Python. For ICU-Sepsis, run
`pip install --no-deps icu-sepsis`.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_coherent_lktd import CoherentDDPG, CoherentDQN
from studies import peers, sepsis
from studies.known_tasks import record
from studies.measuring import Measurement, table

#: Each task's rows, and the episodes that a policy is scored on
TASKS = {"Pendulum-v1": (20_000, 50), "Hopper-v5": (50_000, 20), "LunarLander-v3": (50_000, 50)}
SEEDS, PEER_LOGS = range(901, 906), 3
#: The share of Discrete actions that are random, and the noise on a Box's, over half of its range
RANDOM_SHARE, NOISE = 0.2, 0.3
Act = Callable[[np.ndarray], Any]


def _pendulum(state: np.ndarray) -> np.ndarray:
    """Swing up with a quarter of the torque, and hold too loosely."""
    cosine, sine, speed = state
    if cosine > 0.9:
        return np.array([-6 * sine - speed])
    return np.array([np.sign(speed) * np.sign(15 * (1 - cosine) - speed**2 / 2) / 2])


@functools.cache
def _hopper() -> Act:
    """A linear policy, fitted to an actor that had trained for 8,000 steps. It hops a few times, and falls."""
    weights = np.loadtxt(Path(__file__).with_name("hopper_controller.txt"))
    return lambda state: np.tanh(np.append(state, 1) @ weights)


def rule(env: Any) -> Act:
    """A mediocre policy. The lander's pilot is blind to sideways drift."""
    if env.spec.id == "LunarLander-v3":
        from gymnasium.envs.box2d.lunar_lander import heuristic

        return lambda state: heuristic(env, state * [0, 1, 0, 1, 1, 1, 1, 1])
    return _pendulum if env.spec.id == "Pendulum-v1" else _hopper()


def behaviour(env: Any, seed: int) -> Act:
    rng, act, space = np.random.default_rng([seed, 1]), rule(env), env.action_space
    if isinstance(space, gym.spaces.Box):
        return lambda state: rng.normal(act(state), NOISE * space.high).clip(space.low, space.high).astype(np.float32)
    return lambda state: rng.integers(space.n) if rng.random() < RANDOM_SHARE else act(state)


def mean_return(env: Any, act: Act, seed: int) -> float:
    total, episodes = 0.0, TASKS[env.spec.id][1]
    for episode in range(episodes):
        (state, _), over = env.reset(seed=1000 * seed + episode), False
        while not over:
            state, reward, terminated, truncated, _ = env.step(act(state))
            total, over = total + float(reward), terminated or truncated
    return total / episodes


def logged(task: str, seed: int) -> tuple[Any, dict[str, np.ndarray]]:
    env = gym.make(task)
    return env, record(env, behaviour(env, seed), TASKS[task][0], seed)


def ours(task: str, seed: int) -> dict[str, float]:
    env, log = logged(task, seed)
    cls: Any = CoherentDDPG if isinstance(env.action_space, gym.spaces.Box) else CoherentDQN
    model = cls.from_transitions(log, action_space=env.action_space, seed=seed).learn_offline()
    policies = {"ours": lambda state: model.predict(state)[0], "the log's": behaviour(env, seed)}
    return {name: mean_return(env, act, seed) for name, act in policies.items()} | {"updates": model.num_timesteps}


def peer(task: str, seed: int) -> dict[str, float]:
    env, log = logged(task, seed)
    return {"peer's": mean_return(env, peers.policy(env, log, seed), seed)}


def report(study: Measurement) -> str:
    runs = study.frame(ours).merge(study.frame(peer), how="left")
    runs["logs on which ours is lower"] = runs["ours"] < runs["the log's"]
    tasks, paired = (rows.groupby("task", sort=False) for rows in (runs, runs.dropna()))
    means = tasks[["the log's", "ours"]].mean().join(tasks["logs on which ours is lower"].sum())
    means = means.join(paired[["ours", "peer's"]].mean(), rsuffix=f", on the peer's {PEER_LOGS} logs")
    return (
        "# Policies from logs\n\nFrom `python -m studies.logs`. The peer is TD3+BC for a Box, and CQL otherwise.\n\n"
        f"## Mean returns\n\n{table(means)}\n\n"
        f"## Each log\n\n{table(runs.iloc[:, :-1].astype({'seed': str}).set_index('task'))}\n\n"
        f"## ICU-Sepsis\n\n{sepsis.report(study.frame(sepsis.run))}\n"
    )


STUDY = Measurement(
    "logs",
    [
        *((ours, {"task": task, "seed": seed}) for seed in SEEDS for task in TASKS),
        *((peer, {"task": task, "seed": seed}) for seed in SEEDS[:PEER_LOGS] for task in TASKS),
        *((sepsis.run, {"seed": seed}) for seed in SEEDS[:2]),
    ],
    report,
)

if __name__ == "__main__":
    STUDY.main(__doc__)
