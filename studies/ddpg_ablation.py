"""Take each rule out of CoherentDDPG in turn, and see what its first steps of learning lose. It needs the `dmc` extra.

python -m studies.ddpg_ablation   # runs what results/ddpg_ablation.jsonl lacks, and writes ddpg_ablation.md
"""

from typing import Any

import numpy as np

from sb3_coherent_lktd import CoherentDDPG
from studies.measuring import Measurement, table
from studies.training import learning_curve, make_task

DEFAULTS, AGAIN = "The defaults", "The defaults, with another seed"
#: For each arm, the changes to ``config``
ARMS: dict[str, dict[str, Any]] = {
    DEFAULTS: {},
    AGAIN: {},
    "No lasting noise in calm episodes": {"lasting_share": 0},
    "No bold episodes": {"bold_episodes": 0},
    "One-step targets": {"target_steps": 1},
    "No preference for recent transitions": {"recent_share": 0},
    "No noise in the targets": {"target_noise": 0},
    "No pull towards the middle action": {"centring": 0},
    "No averaged actor": {"actor_averaging": 1, "actor_target_rate": 1},
}
#: For each task, the steps of a run, and the return that counts as 1
TASKS = {
    "cheetah-run": (12_000, 1000),
    "finger-spin": (12_000, 1000),
    "reacher-hard": (12_000, 1000),
    "walker-walk": (12_000, 1000),
    "MountainCarContinuous-v0": (6000, 100),
}
SEED = 821


def train(arm: str, task: str, seed: int) -> dict[str, float]:
    model = CoherentDDPG("MlpPolicy", make_task(task), seed=seed, device="cpu", config=ARMS[arm])
    curve = learning_curve(model, task, seed, {TASKS[task][0] * sixths // 6: 2 for sixths in (4, 5, 6)})
    return {"score": float(np.mean([point["return"] for point in curve]))}


def report(study: Measurement) -> str:
    scores = study.frame(train).pivot_table("score", "arm", "task", sort=False)
    shares = (scores / [best for _, best in TASKS.values()]).mean(axis=1).round(2)
    lengths = ", ".join(f"{steps:,} on {task}" for task, (steps, _) in TASKS.items())
    return (
        f"# An ablation of CoherentDDPG\n\nFrom `python -m studies.ddpg_ablation`, with the seed {SEED}, and {SEED + 1} in "
        "the second row. A cell is the mean return of two episodes each after four, five and six sixths of a run. The steps "
        f"of a run are {lengths}. The last column is the mean share of the best possible return.\n\n"
        f"{table((scores.round() + 0).assign(mean=shares))}\n"
    )


CASES = [(train, {"arm": arm, "task": task, "seed": SEED + (arm == AGAIN)}) for arm in ARMS for task in TASKS]
STUDY = Measurement("ddpg_ablation", CASES, report)

if __name__ == "__main__":
    STUDY.main(__doc__)
