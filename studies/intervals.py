"""Score the 95% intervals of `predict_q` on tasks whose values are known.

    python -m studies.intervals      # runs what results/intervals.jsonl lacks, and writes intervals.md

Every model has its class's defaults, and the case's gamma.
"""

import itertools
import time
from typing import Any

import numpy as np
import pandas as pd
from stable_baselines3 import DQN

from sb3_coherent_lktd import LKTDDQN, LKTDSARSA, CoherentDDPG, CoherentDQN, LKTDPolicy, QEnsembleCallback
from sb3_coherent_lktd.envs import escape_solution
from sb3_coherent_lktd.posterior.metrics import optimal_probabilities
from studies.known_tasks import HELD_BACK, TASKS, Escape, FiniteTask, Thermostat
from studies.measuring import Measurement, table

GAMMAS, STEPS, ROWS = (0.9, 0.99), (5000, 30_000), (300, 3000, 30_000, 300_000)
CLASSES = {cls.__name__: cls for cls in (CoherentDQN, LKTDDQN, LKTDSARSA, CoherentDDPG)}
#: The solve depends little on the networks, so they get few updates on a log.
OFFLINE_UPDATES = 50


def truth_and_intervals(env: Any, model: Any, source: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the true (states, actions) values, which of them are the policy's, and `predict_q`'s means and two ends."""
    observations = env.observe(env.starts)
    if isinstance(env, Thermostat):
        policy = [model.predict(env.observe(env.grid))[0]]
        actions = model.predict(observations)[0], env.random_actions(np.random.default_rng(0), len(observations))
        truth = np.stack([env.q_values(env.starts, item, policy) for item in actions], 1)
        found = np.stack([(q.mean, q.lower, q.upper) for q in (source.predict_q(observations, item) for item in actions)], 2)
        return truth, np.broadcast_to([True, False], truth.shape), found
    if isinstance(env, Escape):
        truth = escape_solution.optimal_q(observations, env.gamma)
    elif isinstance(model, LKTDSARSA):
        states = np.tile(np.arange(env.states), 200)  # Observations may be noisy.
        greedy = np.eye(env.actions)[model.predict(env.observe(states), deterministic=True)[0]]
        chances = greedy.reshape(200, env.states, -1).mean(0) * (1 - model.exploration_rate)
        truth = env.q_values(chances + model.exploration_rate / env.actions)[env.starts]
    else:
        truth = env.q_values()[env.starts]
    q = source.predict_q(observations)
    return truth, optimal_probabilities(truth, 1e-6 * np.ptp(truth)) > 0, np.stack([q.mean, q.lower, q.upper])


def scores(env: Any, model: Any, source: Any, rows: Any = slice(None)) -> dict[str, float]:
    started = time.process_time()
    source.predict_q(env.observe(env.starts[:1]))
    seconds, (truth, best, found) = time.process_time() - started, truth_and_intervals(env, model, source)
    truth, best, (mean, lower, upper) = truth[rows], best[rows], found[:, rows]
    rounding = 1e-6 * np.abs(truth)
    return {
        "coverage": np.mean((lower <= truth + rounding) & (truth - rounding <= upper)),
        "error": np.sqrt(np.square(mean - truth)[best].mean()),
        "width": (upper - lower)[best].mean(),
        "seconds": seconds,
    }


def online(task: str, gamma: float, algorithm: str, size: int, seed: int) -> dict[str, float]:
    env, callback = TASKS[task](gamma), QEnsembleCallback() if algorithm == "The swap" else None
    model = CLASSES.get(algorithm, DQN)(LKTDPolicy if callback else "MlpPolicy", env, gamma=gamma, seed=seed)
    return scores(env, model.learn(size, callback), callback or model)


def from_log(env: Any, log: dict[str, Any], seed: int) -> Any:
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    cls: Any = CoherentDDPG if isinstance(env, Thermostat) else CoherentDQN
    return cls.from_transitions(log, gamma=env.gamma, seed=seed, **spaces).learn_offline(OFFLINE_UPDATES)


def logged(task: str, gamma: float, size: int, seed: int) -> dict[str, float]:
    env = TASKS[task](gamma)
    model = from_log(env, env.log(size, seed), seed)
    return scores(env, model, model)


def far(task: str, gamma: float, seed: int) -> dict[str, float]:
    """Leave a part of the states out of a log of 10,000 rows, and compare its inside with the states far from it."""
    env = TASKS[task](gamma)
    log, observations = env.log(10_000, seed), env.observe(env.starts)
    edge, inside, beyond = {"Escape": (0.6, 0.3, 0.7), "Thermostat": (-0.8, -1.4, 0)}[task]
    kept = log["observations"].max(1) >= edge
    model = from_log(env, {key: column[kept] for key, column in log.items()}, seed)
    unseen, seen = (scores(env, model, model, at) for at in (observations.max(1) < inside, observations.max(1) > beyond))
    return {"coverage": unseen["coverage"], "width over that near the data": unseen["width"] / seen["width"]}


def _algorithms(task: str) -> list[str]:
    if issubclass(TASKS[task], Thermostat):
        return ["CoherentDDPG"]
    # SARSA's true values are known only for a finite task.
    return ["CoherentDQN", "LKTDDQN", "The swap"] + ["LKTDSARSA"] * issubclass(TASKS[task], FiniteTask)


def summary(runs: pd.DataFrame) -> pd.Series:
    """The ratio is taken within each gamma and size, over their runs, and then averaged."""
    cells = runs.groupby(["gamma", "size"])
    ratios = cells["width"].mean() / cells["error"].agg(lambda errors: np.sqrt(np.square(errors).mean()))
    coverages = cells["coverage"].mean()
    return pd.Series(
        {
            "runs": len(runs),
            "coverage": runs["coverage"].mean(),
            "lowest cell": coverages.min(),
            "worst run": runs["coverage"].min(),
            "width over error": ratios.median(),
            "longest solve, s": runs["seconds"].max(),
        }
    )


def report(study: Measurement) -> str:
    trained, logs = study.frame(online), study.frame(logged)
    every = pd.concat([trained, logs])
    every["task"] = [f"{task}, held back" if TASKS[task] in HELD_BACK else task for task in every["task"]]
    parts = {
        "Each task": table(every.groupby("task", sort=False).apply(summary, include_groups=False)),
        "Each class, online": table(trained.groupby(["algorithm", "size"])["coverage"].agg(["count", "mean", "min"])),
        "Far from the data": table(study.frame(far).drop(columns="seed").groupby(["task", "gamma"]).mean()),
    }
    for name, runs in ("Coverage after so many steps", trained), ("Coverage from a log of so many rows", logs):
        parts[name] = table(runs.pivot_table("coverage", ["task", "gamma"], "size", sort=False))
    head = (
        "# The intervals of `predict_q`\n\nFrom `python -m studies.intervals`. Coverage is over the states that episodes "
        "start in, and all actions. Width and error are at the best actions, and their ratio is the median over the cells. "
        "A cell is a gamma and a size.\n"
    )
    return head + "".join(f"\n## {name}\n\n{text}\n" for name, text in parts.items())


_PAIRS = [{"task": task, "gamma": gamma} for task, gamma in itertools.product(TASKS, GAMMAS)]
_SEEDS = 831, 832


def _trainings(index: int, pair: dict[str, Any]) -> list[dict[str, Any]]:
    """Every class has a short run. At the larger gamma the classes take turns at a long one."""
    names = _algorithms(pair["task"])
    runs = [(name, STEPS[0]) for name in names] + [(names[index // 2 % len(names)], STEPS[1])] * (index % 2)
    return [pair | {"algorithm": name, "size": size, "seed": _SEEDS[0] + i} for i, (name, size) in enumerate(runs)]


STUDY = Measurement(
    "intervals",
    [
        *((logged, pair | {"size": size, "seed": seed}) for seed in _SEEDS[:1] for pair in _PAIRS for size in ROWS),
        *((far, pair | {"seed": seed}) for pair in _PAIRS if pair["task"] in ("Escape", "Thermostat") for seed in _SEEDS),
        *((online, case) for index, pair in enumerate(_PAIRS) for case in _trainings(index, pair)),
    ],
    report,
)

if __name__ == "__main__":
    STUDY.main(__doc__)
