"""Measure what a learning curve does not show of CoherentDQN: its intervals, its search, and its use of logs.

    python -m scripts.chains            # in a clone: runs what results/chains.jsonl lacks, and prints the tables
    python -m scripts.chains --only DeepSea

Every run has the class defaults, with the task's gamma.
"""

import argparse
import json
import re
import time
import tracemalloc
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gymnasium as gym
import joblib
import numpy as np
import pandas as pd
import torch as th

from sb3_coherent_lktd import CoherentDQN, PosteriorWarning, envs, evaluate_offline
from sb3_coherent_lktd.envs import escape_solution
from sb3_coherent_lktd.posterior import metrics
from scripts import result_files
from studies.known_tasks import TASKS, random_log

RESULTS = Path(__file__).parents[1] / "results/chains.jsonl"
SEEDS = range(621, 626)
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


def update_time(model: CoherentDQN, count: int = 100) -> float:
    model.learn_offline(5)
    started = time.process_time()
    model.learn_offline(count)
    return 1000 * (time.process_time() - started) / count


def growth(task: str, chains: int, seed: int) -> Figures:
    model = CoherentDQN.from_transitions(random_log(gym.make(task), 1000, seed), n_chains=chains, seed=seed)
    tensors = [*model.policy.parameters(), *model.policy.buffers()]
    return {"ms for an update": update_time(model), "MB in the chains": sum(tensor.nbytes for tensor in tensors) / 2**20}


def loading(task: str, size: int, seed: int) -> Figures:
    log = {key: np.concatenate([array] * (size // 1000)) for key, array in random_log(gym.make(task), 1000, seed).items()}
    CoherentDQN("MlpPolicy", task)  # torch imports much when its first optimizer is made.
    tracemalloc.start()
    started, model = time.process_time(), CoherentDQN.from_transitions(log, seed=seed)
    seconds, peak = time.process_time() - started, tracemalloc.get_traced_memory()[1] / 2**20
    tracemalloc.stop()
    arrays = sum(array.nbytes for array in log.values()) / 2**20
    return {"Seconds to load": seconds, "MB of arrays": arrays, "Peak MB more": peak, "ms for an update": update_time(model)}


_SHORT = "Inventory", "NoisyRing", "SlipperyLake", "Machine"
#: For each measure: its function, and its tasks with their sizes and seeds
MEASURES: dict[str, tuple[Callable[[str, int, int], Figures], list[tuple[str, int, range]]]] = {
    "DeepSea": (deep_sea, [("DeepSea", 20, SEEDS)]),
    "Online": (online, [*((task, 10_000, SEEDS) for task in TASKS), ("IndoorEscape", 150_000, SEEDS[:3])]),
    "Far": (far, [("IndoorEscape", 10_000, SEEDS)]),
    "Offline": (offline, [(task, size, SEEDS) for task in ("Inventory", "Machine") for size in (300, 3000, 30_000)]),
    "Evaluation": (evaluation, [(task, 3000, range(621, 631)) for task in _SHORT]),
    "Growth": (growth, [("CartPole-v1", chains, SEEDS[:1]) for chains in (10, 100)]),
    "Loading": (loading, [("CartPole-v1", 10**power, SEEDS[:1]) for power in (4, 6, 7)]),
}


def run(measure: str, task: str, size: int, seed: int) -> dict[str, Any]:
    th.set_num_threads(1)
    started, figures = time.process_time(), MEASURES[measure][0](task, size, seed)
    figures = {name: float(f"{value:.4g}") for name, value in figures.items()}
    return {"key": [measure, task, size, seed], "figures": figures, "seconds": round(time.process_time() - started)}


def stored() -> list[dict[str, Any]]:
    return [json.loads(line) for line in RESULTS.read_text().splitlines()] if RESULTS.exists() else []


def table(measure: str) -> str:
    """Return the means over the seeds, and the range of the first figure."""
    rows = [
        dict(Task=record["key"][1], Size=record["key"][2], **record["figures"])
        for record in stored()
        if record["key"][0] == measure
    ]
    groups, names = pd.DataFrame(rows).groupby(["Task", "Size"]), [*rows[0]][2:]
    lines = [["Task", "Size", "Seeds", *names], ["---"] * (3 + len(names))]
    for (task, size), group in groups:
        cells = [f"{float(f'{group[name].mean():.3g}'):,g}" for name in names]
        cells[0] += f" ({group[names[0]].min():.3g} to {group[names[0]].max():.3g})" * (
            measure != "Evaluation" and len(group) > 1
        )
        lines.append([task, f"{size:,}", str(len(group)), *cells])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def planned() -> list[list[Any]]:
    return [[name, task, size, seed] for name, (_, cases) in MEASURES.items() for task, size, seeds in cases for seed in seeds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="a pattern for 'measure task size seed'")
    parser.add_argument("--jobs", type=int, default=-1)
    args, done = parser.parse_args(), [record["key"] for record in stored()]
    left = [key for key in planned() if key not in done and re.search(args.only, " ".join(map(str, key)))]
    for record in joblib.Parallel(args.jobs, return_as="generator_unordered")(joblib.delayed(run)(*key) for key in left):
        result_files.append(RESULTS, record)
    for name in dict.fromkeys(record["key"][0] for record in stored()):
        print(f"{name}\n\n{table(name)}\n")
