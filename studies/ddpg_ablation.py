"""Take each rule out of CoherentDDPG in turn, and see what its first steps of learning lose. It needs the `dmc` extra.

python -m studies.ddpg_ablation   # runs what results/ddpg_ablation.jsonl lacks, and writes ddpg_ablation.md
"""

import itertools
from typing import Any

import numpy as np
import pandas as pd

from sb3_coherent_lktd import CoherentDDPG
from studies import control_suite
from studies.measuring import Measurement, table
from studies.training import learning_curve, make_task

NO_NOISE = "No noise in the targets"
#: For each arm, the changes to ``config``
ARMS: dict[str, dict[str, Any]] = {
    "The defaults": {},
    "No lasting noise in calm episodes": {"lasting_share": 0},
    "No bold episodes": {"bold_episodes": 0},
    "One-step targets": {"target_steps": 1},
    "No preference for recent transitions": {"recent_share": 0},
    NO_NOISE: {"target_noise": 0},
    "No pull towards the middle action": {"centring": 0},
    "No averaged actor": {"actor_averaging": 1, "actor_target_rate": 1},
}
#: For each task, the steps of a run, and the return that counts as 1
TASKS = {
    "cheetah-run": (12_000, 1000),
    "finger-spin": (12_000, 1000),
    "reacher-hard": (12_000, 1000),
    "walker-walk": (12_000, 1000),
    "Hopper-v5": (12_000, 3500),
    "MountainCarContinuous-v0": (6000, 100),
    "SparsePendulum-v0": (8000, 160),
}
SEEDS = 821, 822
#: Two rules are meant to keep a policy steady once it has learned something, so they also get longer runs.
STEADYING_ARMS, LONG_STEPS = ("The defaults", NO_NOISE, "No averaged actor"), 36_000
LONG_TASKS = {"finger-spin": 1000, "quadruped-walk": 1000, "Hopper-v5": 3500, "Walker2d-v5": 5000}


def _score(arm: str, task: str, seed: int, steps: int) -> dict[str, float]:
    model = CoherentDDPG("MlpPolicy", make_task(task), seed=seed, device="cpu", config=ARMS[arm])
    curve = learning_curve(model, task, seed, {steps * sixths // 6: 2 for sixths in (4, 5, 6)})
    return {"score": float(np.mean([point["return"] for point in curve]))}


def train(arm: str, task: str, seed: int) -> dict[str, float]:
    return _score(arm, task, seed, TASKS[task][0])


def train_longer(arm: str, task: str, seed: int) -> dict[str, float]:
    return _score(arm, task, seed, LONG_STEPS)


def train_as_in_suite(task: str, seed: int) -> dict[str, float]:
    """Repeat a run of `control_suite` with no noise in the targets. Then evaluate the latest actor in place of its average."""
    model = CoherentDDPG("MlpPolicy", make_task(task), seed=seed, device="cpu", config=ARMS[NO_NOISE])
    averaged = learning_curve(model, task, seed, control_suite.EPISODES)[-1]
    model.policy.actor.network.load_state_dict(model.policy.actor_learner.moving.state_dict())
    latest = learning_curve(model, task, seed, {averaged["steps"]: control_suite.EPISODES[averaged["steps"]]})[-1]
    return {NO_NOISE: averaged["return"], "And no averaged actor": latest["return"]}


def _on_suite(study: Measurement) -> str:
    rows = study.frame(train_as_in_suite).drop(columns="seed").groupby("task", sort=False).mean()
    rows.insert(0, "The defaults", control_suite.returns(control_suite.STUDY)["Ours"])
    rows.loc["Mean"] = rows.mean()
    return table(rows.round())


def _summary(runs: pd.DataFrame, bests: dict[str, int]) -> str:
    runs["share"] = runs["score"] / runs["task"].map(bests)
    scores = runs.pivot_table("score", "arm", "task", sort=False).round() + 0
    return table(scores.join(runs.pivot_table("share", "arm", "seed", sort=False).round(2).add_prefix("mean, seed ")))


def report(study: Measurement) -> str:
    lengths = ", ".join(f"{steps:,} on {task}" for task, (steps, _) in TASKS.items())
    return (
        f"# An ablation of CoherentDDPG\n\nFrom `python -m studies.ddpg_ablation`, with the seeds {SEEDS}. A cell is the mean "
        "return over the seeds, of two episodes each after four, five and six sixths of a run. The steps of a run are "
        f"{lengths}. The last columns have each seed's mean share of a very good return.\n\n"
        f"{_summary(study.frame(train), {task: best for task, (_, best) in TASKS.items()})}\n\n"
        f"## Runs of {LONG_STEPS:,} steps\n\n{_summary(study.frame(train_longer), LONG_TASKS)}\n\n"
        f"## The development tasks of DeepMind Control\n\nThe runs of `studies.control_suite`, with its seeds and evaluation. "
        f"The last two columns are two evaluations of the same runs.\n\n{_on_suite(study)}\n"
    )


CASES = [
    (measure, {"arm": arm, "task": task, "seed": seed})
    for measure, arms, tasks in ((train, ARMS, TASKS), (train_longer, STEADYING_ARMS, LONG_TASKS))
    for seed, arm, task in itertools.product(SEEDS, arms, tasks)
]
CASES += [
    (train_as_in_suite, {"task": task, "seed": seed}) for seed in control_suite.SEEDS for task in control_suite.DEVELOPMENT
]
STUDY = Measurement("ddpg_ablation", CASES, report)

if __name__ == "__main__":
    STUDY.main(__doc__)
