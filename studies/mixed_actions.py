"""Train CoherentDDPG on actions that mix a choice with numbers, beside SB3's SAC behind the usual wrapper.

python -m studies.mixed_actions   # runs what results/mixed_actions.jsonl lacks, and writes mixed_actions.md
"""

import time
from typing import Any

from stable_baselines3 import SAC

from sb3_coherent_lktd import CoherentDDPG
from studies.measuring import Measurement, table
from studies.mixed_tasks import AsBox, Gearbox, Platform, SwitchedPendulum
from studies.real_tasks import returns

#: Each task with the steps of a run. No rule was chosen on any, and the pendulum was not run before.
TASKS: dict[str, Any] = {"Gearbox": (Gearbox, 5000), "Platform": (Platform, 8000), "Pendulum": (SwitchedPendulum, 5000)}
OURS, WRAPPED, PEER = "CoherentDDPG", "CoherentDDPG, wrapped", "SAC, wrapped"
SEEDS, EPISODES = [931, 932, 933, 934, 935], 30


def learn(task: str, arm: str, seed: int) -> dict[str, float]:
    make, steps = TASKS[task]
    env, other = (make() if arm == OURS else AsBox(make()) for _ in range(2))
    model = (SAC if arm == PEER else CoherentDDPG)("MlpPolicy", env, seed=seed, device="cpu")
    started = time.process_time()
    model.learn(steps)
    milliseconds = 1000 * (time.process_time() - started) / steps
    found = returns(other, lambda state: model.predict(state, deterministic=True)[0], EPISODES, seed=seed)
    return {"return": found.mean(), "ms": milliseconds}


def report(study: Measurement) -> str:
    runs = study.frame(learn)
    means, times = (runs.pivot_table(name, "task", "arm", sort=False) for name in ("return", "ms"))
    means["time over wrapped"] = times[OURS] / times[WRAPPED]
    lengths = ", ".join(f"{steps:,} on {task}" for task, (_, steps) in TASKS.items())
    return (
        f"# Mixed actions\n\nFrom `python -m studies.mixed_actions`: the mean return of {EPISODES} episodes with the seeds "
        f"{SEEDS}, and all defaults. The steps are {lengths}. The best return is {Gearbox.best_return:.1f} on Gearbox, and 1 "
        f"on Platform.\n\n{table(means)}\n"
    )


CASES = [
    (learn, {"task": task, "arm": arm, "seed": seed}) for seed in SEEDS for task in TASKS for arm in (OURS, WRAPPED, PEER)
]
STUDY = Measurement("mixed_actions", CASES, report)

if __name__ == "__main__":
    STUDY.main(__doc__)
