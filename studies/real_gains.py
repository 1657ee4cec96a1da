"""Score the gains of `evaluate_offline`, and the safe policy, on logs of tasks that others wrote.

    python -m studies.real_gains   # runs what results/real_gains.jsonl lacks, and writes real_gains.md

A log has 10,000 rows of a controller with a little noise. The policies are that controller with other settings and no noise,
and the safe policy that was learned from another such log.
"""

import warnings
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_coherent_lktd import CoherentDDPG, CoherentDQN, PosteriorWarning, evaluate_offline
from studies.known_tasks import record
from studies.measuring import Measurement, table
from studies.real_tasks import controller, make, returns

#: For each task: the log's noise, the controller's other settings, and the episodes that measure a policy's true return
TASKS = {
    "Motor": (0.05, (0.7, 1.5), 30),
    "Pendulum-v1": (0.3, (0.7, 2), 80),
    "Hopper-v5": (0.1, (0.4, 3), 40),
    "Reacher-v5": (0.05, (0.5, 2), 30),
    "CartPole-v1": (0.1, (0.6, 2), 80),
    "LunarLander-v3": (0.1, (0.4, 2), 80),
    "LunarLanderContinuous-v3": (0.05, (0.4, 2), 60),
}
HELD_BACK, SEEDS = {"LunarLanderContinuous-v3"}, [913, 914]
ROWS, GAMMA, STEPS = 10_000, 0.99, 450


def gains(task: str, seed: int) -> list[dict[str, Any]]:
    (noise, settings, episodes), env, endless = TASKS[task], make(task), make(task, STEPS)
    space = env.action_space
    first, second = (record(env, controller(task, space, 1, noise, each), ROWS, each) for each in (seed, seed + 100))
    cls: Any = CoherentDDPG if isinstance(space, gym.spaces.Box) else CoherentDQN
    model = cls.from_transitions(first, action_space=space, seed=seed, device="cpu").learn_offline()
    rules = {f"setting {setting}": controller(task, space, setting) for setting in settings}
    logged, found = returns(endless, controller(task, space, 1, noise, seed), episodes, GAMMA, seed), []
    for name, act in (rules | {"safe": lambda state: model.predict(state, deterministic=True)[0]}).items():
        policy = model if name == "safe" else lambda states, act=act: np.array([act(state) for state in states])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PosteriorWarning)
            gain: Any = evaluate_offline(policy, second, gamma=GAMMA, baseline="log", action_space=space).gain
        true = returns(endless, act, episodes, GAMMA, seed) - logged
        figures = {"the log's return": logged.mean(), "true gain": true.mean(), "its error": true.std(ddof=1) / episodes**0.5}
        found.append({"policy": name} | figures | {"lower": gain.lower, "upper": gain.upper})
    return found


def report(study: Measurement) -> str:
    runs = study.frame(gains).astype({"seed": str})
    runs["task"] = [f"{task}, held back" if task in HELD_BACK else task for task in runs["task"]]
    true, shown = runs["true gain"], runs["lower"] > 0
    is_none, is_real = true <= 0, true >= runs["the log's return"].abs() / 10
    counts = {
        "policies": 1,
        "covered": (runs["lower"] <= true) & (true <= runs["upper"]),
        "no better": is_none,
        "of those, shown": is_none & shown,
        "a tenth better": is_real,
        "of these, shown": is_real & shown,
        "safe policies below the log": (runs["policy"] == "safe") & (true < -2 * runs["its error"]),
    }
    summary = runs[["task"]].assign(**counts).groupby("task", sort=False).sum()
    summary.loc["All"] = summary.sum()
    return (
        f"# Gains on tasks that others wrote\n\nFrom `python -m studies.real_gains`, with the seeds {SEEDS}. Returns are "
        f"discounted by {GAMMA} over {STEPS} steps. A safe policy is below the log if it is so by two standard errors.\n\n"
        f"{table(summary)}\n\n## Each policy\n\n{table(runs.set_index('task'))}\n"
    )


STUDY = Measurement("real_gains", [(gains, {"task": task, "seed": seed}) for seed in SEEDS for task in TASKS], report)

if __name__ == "__main__":
    STUDY.main(__doc__)
