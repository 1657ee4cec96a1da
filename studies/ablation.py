"""Take each rule out of CoherentDQN in turn, and see what its first steps of learning lose.

python -m studies.ablation   # runs what results/ablation.jsonl lacks, and writes ablation.md
"""

from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd

from sb3_coherent_lktd import CoherentDQN, envs
from studies.measuring import Measurement, table
from studies.training import learning_curve, make_task

DEFAULTS = "The defaults"
#: For each arm, the constructor's arguments
DQN_ARMS: dict[str, dict[str, Any]] = {
    DEFAULTS: {},
    "No priors": {"prior_scale": 0},
    "One-step targets": {"n_steps": 1},
    "A fixed gain": {"config": {"gain_rate": 0}},
    "No dither": {"config": {"dither": 0}},
}
#: For each task, the steps of a run
DQN_TASKS = {"CartPole-v1": 4000, "MountainCar-v0": 6000, "Acrobot-v1": 4000}
SEA_SIZE, SEA_EPISODES = 12, 300
SEEDS = [811, 812]


def dqn(arm: str, task: str, seed: int) -> dict[str, float]:
    if task in DQN_TASKS:
        model = CoherentDQN("MlpPolicy", make_task(task), seed=seed, device="cpu", **DQN_ARMS[arm])
        curve = learning_curve(model, task, seed, {DQN_TASKS[task] * quarters // 4: 2 for quarters in (2, 3, 4)})
        return {"score": float(np.mean([point["return"] for point in curve]))}
    env = gym.make(envs.DEEP_SEA_ID, size=SEA_SIZE, mapping_seed=seed)
    model = CoherentDQN("MlpPolicy", env, train_freq=1, seed=seed, device="cpu", **DQN_ARMS[arm])
    model.learn(SEA_EPISODES * SEA_SIZE, lambda *_: sum(list(model.ep_success_buffer)[-20:]) < 16)
    return {"score": model.num_timesteps // SEA_SIZE}


def _table(runs: pd.DataFrame) -> str:
    cells = runs.groupby(["arm", "task"], sort=False)["score"].agg(lambda scores: ", ".join(f"{each:.0f}" for each in scores))
    return table(cells.unstack().loc[runs["arm"].unique(), runs["task"].unique()])


def report(study: Measurement) -> str:
    lengths = ", ".join(f"{steps:,} on {task}" for task, steps in DQN_TASKS.items())
    return (
        "# An ablation of CoherentDQN\n\nFrom `python -m studies.ablation`. "
        f"A cell has one score for each of the seeds {SEEDS}: the mean return of two episodes each after a half, three "
        f"quarters and all of a run. The steps of a run are {lengths}. For DeepSea {SEA_SIZE} the score is the episodes until "
        f"16 of the last 20 find the goal, and a run gives up at {SEA_EPISODES}.\n\n{_table(study.frame(dqn))}\n"
    )


TASKS = *DQN_TASKS, f"DeepSea {SEA_SIZE}"
CASES = [(dqn, {"arm": arm, "task": task, "seed": seed}) for seed in SEEDS for arm in DQN_ARMS for task in TASKS]
STUDY = Measurement("ablation", CASES, report)

if __name__ == "__main__":
    STUDY.main(__doc__)
