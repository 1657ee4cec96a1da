"""Score `evaluate_offline` on tasks whose values are known.

    python -m studies.evaluation      # runs what results/evaluation.jsonl lacks, and writes evaluation.md

A log has 3,000 rows of a poor, noisy behaviour. The policy is a good one, and the baseline is the log's behaviour.
For FQE, install d3rlpy in an environment of its own, and set D3RLPY_PYTHON to its Python.
"""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from sb3_coherent_lktd import evaluate_offline
from studies import peers
from studies.known_tasks import HELD_BACK, TASKS, FiniteTask
from studies.measuring import Measurement, peak_and_time, table

ROWS, LOGS, BOX_LOGS, FQE_LOGS, FIRST_SEED = 3000, 100, 25, 3, 1001
#: Each task's gamma, and the share of the policy's actions that are random
CASES = {
    "Inventory": (0.9, 0),
    "NoisyRing": (0.9, 0.2),
    "SlipperyLake": (0.99, 0),
    "Thermostat": (0.9, 0),
    "Machine": (0.99, 0),
    "Queue": (0.95, 0.2),
    "Cart": (0.95, 0),
}
#: The share of a finite task's logged actions that are random, and the noise on a Box's
RANDOM_SHARE, NOISE = 0.6, 0.5


class Setting(NamedTuple):
    env: Any
    #: From a generator and states to actions
    behaviour: Callable[..., np.ndarray]
    policy: Callable[[np.ndarray], np.ndarray]
    #: The true values of the policy and of the behaviour
    values: tuple[float, float]
    #: The variances that the efficiency bound gives to one transition and to one start, if the task is finite
    bound: tuple[float, float] = (np.nan, np.nan)


def _draw(rng: np.random.Generator, chances: np.ndarray) -> np.ndarray:
    return (chances.cumsum(1)[:, :-1] < rng.random((len(chances), 1))).sum(1)


def _finite(env: FiniteTask, random_share: float) -> Setting:
    """The behaviour mostly prefers what pays best at once, and the policy is the best one."""
    myopic = (env.chances * env.rewards).sum(2).argmax(1)
    pairs = (env.q_values().argmax(1), random_share), (myopic, RANDOM_SHARE)
    ours, logged = ((1 - share) * np.eye(env.actions)[best] + share / env.actions for best, share in pairs)
    values, their_values = ((env.q_values(chances) * chances).sum(1) for chances in (ours, logged))
    moves = np.einsum("sao,saot->sat", env.chances * ~env.ends, np.eye(env.states)[env.following])
    first = np.isin(np.arange(env.states), env.starts) / len(env.starts)
    visits = np.linalg.solve((np.eye(env.states) - env.gamma * np.einsum("sa,sat->st", ours, moves)).T, first)[:, None] * ours
    step = np.einsum("sa,sat->st", logged, moves)
    seen = sum(first @ np.linalg.matrix_power(step, count) for count in range(env.limit))[:, None] * logged
    targets = env.rewards + env.gamma * ~env.ends * values[env.following]
    noise = (env.chances * targets**2).sum(2) - (env.chances * targets).sum(2) ** 2 + env.reward_std**2
    bound = (visits**2 * noise)[seen > 0] @ (seen.sum() / seen[seen > 0]), values[env.starts].var() * seen.sum()
    rng = np.random.default_rng(0)
    return Setting(
        env,
        lambda generator, states: _draw(generator, logged[states]),
        lambda observations: _draw(rng, ours[observations.astype(int).ravel()]),
        (values @ first, their_values @ first),
        bound,
    )


def _continuous(env: Any) -> Setting:
    """The behaviour corrects too weakly, and the policy three times as much."""

    def control(gain: float, states: np.ndarray, noise: Any = 0.0) -> np.ndarray:
        return (noise - gain * states.sum(1, keepdims=True)).clip(-1, 1).astype(np.float32)

    starts, draws = env.initial(np.random.default_rng(0), 200_000), np.random.default_rng(1)
    values = []
    for gain, noise in (0.9, 0.0), (0.3, NOISE):  # By simulation, whose error is a small part of any interval's width
        states, total = starts, 0.0
        for step in range(round(10 / (1 - env.gamma))):
            states, rewards, _ = env.advance(draws, states, control(gain, states, draws.normal(0, noise, (len(states), 1))))
            total += env.gamma**step * rewards.mean()
        values.append(total)
    return Setting(
        env,
        lambda rng, states: control(0.3, states, rng.normal(0, NOISE, (len(states), 1))),
        lambda observations: control(0.9, observations),
        (values[0], values[1]),
    )


def setting(task: str) -> Setting:
    env = TASKS[task](CASES[task][0])
    return _finite(env, CASES[task][1]) if isinstance(env, FiniteTask) else _continuous(env)


def _evaluate(case: Setting, log: dict[str, Any], **kwargs: Any) -> Any:
    spaces = {"observation_space": case.env.observation_space, "action_space": case.env.action_space}
    return evaluate_offline(case.policy, log, gamma=case.env.gamma, **spaces, **kwargs)


def coverage(task: str, first_seed: int, logs: int) -> list[dict[str, Any]]:
    case, stages = setting(task), []
    for seed in range(first_seed, first_seed + logs):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            value = _evaluate(case, case.env.log(ROWS, seed, case.behaviour), baseline="log")
        truth, gain = case.values[0], np.subtract(*case.values)
        figures = {
            "value's coverage": value.lower <= truth <= value.upper,
            "gain's coverage": value.gain.lower <= gain <= value.gain.upper,
        }
        bound = 2 * 1.96 * np.sqrt(sum(case.bound) / ROWS)
        figures |= {"width over the bound": (value.upper - value.lower) / bound, "gain shown": value.gain.lower > 0}
        stages.append({"seed": seed} | figures | {"warned": float(bool(caught)), "error": value.mean - truth})
    return stages


def fqe(task: str, seed: int) -> dict[str, float]:
    case = setting(task)
    return {"error": peers.fqe(case.env, case.env.log(ROWS, seed, case.behaviour), case.policy, seed) - case.values[0]}


def cost(task: str, rows: int) -> dict[str, float]:
    case = setting(task)
    log = case.env.log(rows, FIRST_SEED, case.behaviour)
    return peak_and_time(lambda: _evaluate(case, log))


def _logs(task: str) -> int:
    return LOGS if issubclass(TASKS[task], FiniteTask) else BOX_LOGS


def _root_mean_square(errors: pd.Series) -> float:
    return float(np.sqrt(np.square(errors).mean()))


def report(study: Measurement) -> str:
    ours, theirs = study.frame(coverage), study.frame(fqe)
    columns = ["value's coverage", "gain's coverage", "gain shown", "warned"]
    tasks = ours.groupby("task", sort=False)
    summary = tasks[columns].mean().assign(**{"width over the bound": tasks["width over the bound"].median()})
    summary.insert(0, "gamma", [CASES[task][0] for task in summary.index])
    paired = ours.merge(theirs, on=["task", "seed"], suffixes=("", " of FQE")).groupby("task")[["error", "error of FQE"]]
    errors = paired.agg(_root_mean_square)
    summary["error over FQE's"] = errors["error"] / errors["error of FQE"]
    summary.index = pd.Index(
        [f"{task}, held back" if TASKS[task] in HELD_BACK else task for task in summary.index], name="task"
    )
    return (
        f"# `evaluate_offline`\n\nFrom `python -m studies.evaluation`, on {LOGS} logs of {ROWS:,} rows for each task, "
        f"or {BOX_LOGS} with Box actions. "
        f"The width is a median. The errors are root mean squares over the first {FQE_LOGS} logs.\n\n"
        f"{table(summary)}\n\n## Cost\n\nOne call, on one thread.\n\n{table(study.frame(cost).set_index('task'))}\n"
    )


STUDY = Measurement(
    "evaluation",
    [
        *((coverage, {"task": task, "first_seed": FIRST_SEED, "logs": _logs(task)}) for task in CASES),
        *((fqe, {"task": task, "seed": FIRST_SEED + index}) for task in CASES for index in range(FQE_LOGS)),
        *((cost, {"task": "Cart", "rows": rows}) for rows in (3000, 10_000, 100_000, 1_000_000)),
    ],
    report,
)

if __name__ == "__main__":
    STUDY.main(__doc__)
