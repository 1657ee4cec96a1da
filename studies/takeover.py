"""Take over from a simple controller, beside learning the same task from nothing.

python -m studies.takeover   # runs what results/takeover.jsonl lacks, and writes takeover.md and .png
"""

from typing import Any

import gymnasium as gym
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from stable_baselines3.common.monitor import Monitor

from sb3_coherent_lktd import CoherentDDPG, CoherentDQN
from studies.known_tasks import record
from studies.measuring import RESULTS, Measurement, table
from studies.mixed_tasks import AsBox
from studies.real_tasks import controller, make, returns

#: Each task's setting of its controller. That of the motor is hard to beat, and the others are mediocre.
SETTINGS = {"Motor": 1.0, "Inventory": 1.0, "Pendulum-v1": 1.0, "CartPole-v1": 0.4}
SEEDS, STEPS, INTERVAL, FIRST_STEPS = [931, 932, 933, 934, 935], 30_000, 2500, 5000
#: The episodes of an evaluation. The pendulum's controller catches it by luck, so that ten returns would be mostly noise.
EPISODES = dict.fromkeys(SETTINGS, 10) | {"Pendulum-v1": 100}
CONTROLLER, LOG, NOTHING, WRAPPER = "a controller", "a log", "nothing", "nothing, behind a float wrapper"


class Falls(gym.Wrapper[Any, Any, Any, Any]):
    """Counts the episodes that end before their time limit: the motor trips, or the pole falls."""

    count = 0

    def step(self, action: Any) -> Any:
        result = super().step(action)
        self.count += bool(result[2])
        return result


def _model(task: str, start: str, env: gym.Env[Any, Any], seed: int) -> Any:
    space = env.action_space
    cls: Any = CoherentDDPG if isinstance(space, gym.spaces.Box) else CoherentDQN
    if start == CONTROLLER:
        return cls.from_controller(controller(task, space, SETTINGS[task]), env, seed=seed, device="cpu")
    if start != LOG:
        return cls("MlpPolicy", env, seed=seed, device="cpu")
    log = record(make(task), controller(task, space, SETTINGS[task], 0.05, seed), 10_000, seed)
    model = cls.from_transitions(log, action_space=space, seed=seed, device="cpu").learn_offline()
    model.set_env(env)
    return model


def learn(task: str, start: str, seed: int) -> list[dict[str, Any]]:
    env, other = (AsBox(make(task)) if start == WRAPPER else make(task) for _ in range(2))
    model, curve = _model(task, start, monitor := Monitor(counted := Falls(env)), seed), []
    for steps in range(0, FIRST_STEPS + 1 if start == LOG else STEPS + 1, INTERVAL):
        if steps:
            model.learn(INTERVAL, reset_num_timesteps=False)
        found = returns(other, lambda state: model.predict(state, deterministic=True)[0], EPISODES[task], seed=seed)
        played = monitor.episode_returns or [0.0]
        training = {"training": np.mean(played), "episodes": len(played), "falls": counted.count}
        curve.append({"steps": steps, "return": found.mean()} | training)
    return curve


def references(task: str, seed: int) -> dict[str, float]:
    """The evaluations' own starts serve for the evaluations, and many more for the training episodes."""
    env = make(task)
    env.action_space.seed(seed)
    teacher = returns(env, controller(task, env.action_space, SETTINGS[task]), 100, seed=seed)
    random = returns(env, lambda _: env.action_space.sample(), 30, seed=seed)
    return {"teacher": teacher[: EPISODES[task]].mean(), "teacher in general": teacher.mean(), "random": random.mean()}


def teachers_falls(task: str, seed: int) -> dict[str, float]:
    env = make(task)
    log = record(env, controller(task, env.action_space, SETTINGS[task]), FIRST_STEPS, seed)
    return {"the teacher's falls": int(log["terminations"].sum())}


def _falls(study: Measurement) -> pd.DataFrame:
    runs = study.frame(learn).query(f"steps == {FIRST_STEPS}").merge(study.frame(teachers_falls))
    runs = runs[runs["start"] != NOTHING].copy()
    runs["runs over the limit"] = runs["falls"] > 2 * runs["the teacher's falls"] + 1
    how = {"falls": "mean", "the teacher's falls": "mean", "runs over the limit": "sum"}
    return runs.groupby(["task", "start"], sort=False).agg(how)


def _curves(study: Measurement) -> pd.DataFrame:
    runs = study.frame(learn).merge(study.frame(references))
    runs["score"] = (runs["return"] - runs["random"]) / (runs["teacher"] - runs["random"])
    runs["training"] = (runs["training"] - runs["random"]) / (runs["teacher in general"] - runs["random"])
    return runs


def report(study: Measurement) -> str:
    runs = _curves(study)
    groups = runs.groupby(["task", "start", "seed"], sort=False)
    each = groups.agg(lowest=("score", "min"), last=("score", "last"), final=("return", "last"), teacher=("teacher", "last"))
    each["training"] = runs[runs["steps"] == FIRST_STEPS].set_index(["task", "start", "seed"])["training"]
    summary = each.groupby(["task", "start"], sort=False).agg(
        **{
            "lowest evaluation": ("lowest", "min"),
            "first training episodes": ("training", "mean"),
            "last evaluation": ("last", "mean"),
            "its return": ("final", "mean"),
            "the teacher's": ("teacher", "mean"),
        }
    )
    return (
        f"# Taking over\n\nFrom `python -m studies.takeover`, with the seeds {SEEDS}. A run has {STEPS:,} steps, or "
        f"{FIRST_STEPS:,} after a log, and is evaluated every {INTERVAL:,}, on {EPISODES['Motor']} episodes or "
        f"{EPISODES['Pendulum-v1']} for the pendulum. The first three "
        "columns are on a scale on which random actions have 0 and the controller 1. The lowest evaluation is that of any "
        f"seed, and the rest are means. The first training episodes are those of {FIRST_STEPS:,} steps.\n\n"
        f"{table(summary)}\n\nThe mean number of trips and falls in those steps. The limit is twice the teacher's, plus one."
        f"\n\n{table(_falls(study))}\n"
    )


def picture(study: Measurement) -> Figure:
    runs, figure = _curves(study), Figure((9, 2.7), layout="constrained")
    for ax, task in zip(figure.subplots(1, len(SETTINGS)), SETTINGS, strict=True):
        rows = runs[runs["task"] == task]
        for start in CONTROLLER, NOTHING:
            ax.plot(rows[rows["start"] == start].groupby("steps")["return"].mean(), label=f"From {start}")
        ax.axhline(rows["teacher"].mean(), color="black", linestyle=":", label="The controller")
        ax.set(title=task, xlabel="Steps")
    figure.axes[0].set(ylabel="Return")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    return figure


_RUNS = [*((task, start) for task in SETTINGS for start in (CONTROLLER, NOTHING)), ("Motor", LOG), ("Inventory", WRAPPER)]
CASES = [(learn, {"task": task, "start": start, "seed": seed}) for seed in SEEDS for task, start in _RUNS]
CASES += [(references, {"task": task, "seed": seed}) for seed in SEEDS for task in SETTINGS]
CASES += [(teachers_falls, {"task": task, "seed": seed}) for seed in SEEDS for task in ("Motor", "CartPole-v1")]
STUDY = Measurement("takeover", CASES, report)

if __name__ == "__main__":
    STUDY.main(__doc__)
    if not STUDY.missing():
        picture(STUDY).savefig(RESULTS / "takeover.png", dpi=90)
