"""Check the 95% intervals of `predict_q` on tasks that others wrote, early and late in training.

python -m studies.real_intervals   # runs what results/real_intervals.jsonl lacks, and writes real_intervals.md
"""

import io
import time
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import make_vec_env

from sb3_coherent_lktd import CoherentDDPG, CoherentDQN
from sb3_coherent_lktd.posterior import checking
from studies.measuring import Measurement, table
from studies.real_tasks import MINATAR, make

#: For each task, the steps of its two checks and their episodes
DEVELOPMENT = {
    "CartPole-v1": (3000, 10_000, 10),
    "Acrobot-v1": (5000, 15_000, 20),
    "LunarLander-v3": (8000, 25_000, 12),
    "Highway": (1500, 4000, 6),
    "Breakout": (4000, 15_000, 30),
    "Pendulum-v1": (3000, 8000, 20),
    "Reacher-v5": (4000, 12_000, 20),
    "Hopper-v5": (6000, 20_000, 10),
    "Motor": (4000, 12_000, 20),
    "Ant-v5": (5000, 12_000, 5),
    "finger-spin": (5000, 12_000, 5),
}
HELD_BACK = {
    "SpaceInvaders": (4000, 15_000, 30),
    "Walker2d-v5": (5000, 15_000, 10),
    "BipedalWalker-v3": (5000, 12_000, 4),
    "Pusher-v5": (4000, 10_000, 20),
    "quadruped-walk": (4000, 10_000, 5),
}
TASKS, SEEDS = DEVELOPMENT | HELD_BACK, [902, 903, 904]
#: In these tasks the start decides the return, so it is the truth itself, and needs no allowance for noise.
DETERMINISTIC = {*TASKS} - {*MINATAR, "Highway", "Motor", "LunarLander-v3"}


def _at_actions(q: Any, visits: checking.Visits) -> list[np.ndarray]:
    taken: Any = ... if q.mean.ndim == 1 else (np.arange(len(q.mean)), visits.actions[:, 0])
    return [part[taken].astype(float) for part in (q.mean, q.lower, q.upper)]


def check(task: str, seed: int) -> list[dict[str, Any]]:
    env, (*stages, episodes), extras = make(task), TASKS[task], {}
    if task in MINATAR:
        from studies.minatar_task import SmallCNN

        extras = {"policy_kwargs": {"features_extractor_class": SmallCNN}}
    cls: Any = CoherentDDPG if isinstance(env.action_space, gym.spaces.Box) else CoherentDQN
    model, found = cls("MlpPolicy", env, seed=seed, device="cpu", **extras), []
    for steps in stages:
        model.learn(steps - model.num_timesteps, reset_num_timesteps=False)
        started = time.process_time()
        model.save(file := io.BytesIO())
        seconds, loaded = time.process_time() - started, cls.load(file, device="cpu")
        visits = checking.roll_out(loaded, make_vec_env(lambda: make(task), seed=seed + 10_000), episodes)
        ours, networks = (
            _at_actions(loaded.predict_q(visits.observations, estimator=name), visits) for name in ("checked", "ensemble")
        )
        first, second = (checking.compare(visits, env.observation_space, *parts, 0.95) for parts in (ours, networks))
        figures = {"size": first.size, "coverage": first.coverage, "error": first.error, "networks' error": second.error}
        if task in DETERMINISTIC:
            slack, errors = (
                1e-4 * first.size,
                [np.sqrt(np.square(part[0] - visits.returns).mean()) for part in (ours, networks)],
            )
            figures["coverage"] = np.mean((ours[1] - slack <= visits.returns) & (visits.returns <= ours[2] + slack))
            figures["error"], figures["networks' error"] = errors
        found.append({"steps": steps} | figures | {"width": first.width, "save, s": seconds})
    return found


def report(study: Measurement) -> str:
    runs = study.frame(check)
    runs["task"] = [f"{task}, held back" if task in HELD_BACK else task for task in runs["task"]]
    runs["width over the limit"] = runs["width"] / np.maximum(7 * runs["error"], runs["size"] / 5)
    checks = runs.groupby(["task", "steps"], sort=False)
    means = checks[["coverage", "error", "networks' error", "width"]].mean()
    means.insert(1, "lowest coverage", checks["coverage"].min())
    too_far = runs["error"] > 1.1 * runs["networks' error"]
    return (
        f"# `predict_q` on tasks that others wrote\n\nFrom `python -m studies.real_intervals`, with the seeds {SEEDS}. "
        "Each model is saved and loaded, and then checked on new episodes of its deterministic policy. The size is the "
        "root mean square return. The limit on the width is 7 times the error or a fifth of the size, whichever is "
        f"greater. Only on {', '.join(sorted(TASKS.keys() - DETERMINISTIC))} is a single return's noise allowed for.\n\n"
        f"The mean coverage is {runs['coverage'].mean():.2f}. Of {len(runs)} checks, the coverage is under 0.85 in "
        f"{(runs['coverage'] < 0.85).sum()}, the error is over 1.1 times the networks' in {too_far.sum()}, and the width is "
        f"over the limit in {(runs['width over the limit'] > 1).sum()}.\n\n"
        f"## Means over the seeds\n\n{table(means)}\n\n## Each check\n\n{table(runs.set_index('task'))}\n"
    )


STUDY = Measurement("real_intervals", [(check, {"task": task, "seed": seed}) for seed in SEEDS for task in TASKS], report)

if __name__ == "__main__":
    STUDY.main(__doc__)
