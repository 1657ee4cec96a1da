"""Train CoherentDDPG on DeepMind Control for 100,000 frames, and set it beside published returns. It needs the `dmc` extra.

python -m studies.control_suite   # runs what results/control_suite.jsonl lacks, and writes control_suite.md and .png
"""

from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from sb3_coherent_lktd import CoherentDDPG
from studies.measuring import RESULTS, Measurement, table
from studies.training import learning_curve, make_task

PEERS = "MR.Q", "SimbaV2", "BRO"
#: The tasks on which the defaults were chosen, with the peers' mean returns at 100,000 frames. MR.Q's are from its authors'
#: result files, and the others from those of the authors of SimbaV2.
DEVELOPMENT = {
    "acrobot-swingup": (56, 88, 107),
    "cartpole-swingup_sparse": (286, 60, 797),
    "cheetah-run": (648, 642, 531),
    "finger-spin": (733, 727, 979),
    "finger-turn_hard": (230, 386, 516),
    "fish-swim": (122, 438, 194),
    "hopper-hop": (18, 47, 172),
    "hopper-stand": (177, 229, 862),
    "quadruped-walk": (884, 804, 810),
    "reacher-hard": (806, 919, 889),
    "walker-walk": (891, 962, 963),
}
#: The suite's other easy and medium tasks. They were first run with the final defaults, so do not tune on them.
HELD_BACK = {
    "ball_in_cup-catch": (965, 965, 977),
    "cartpole-balance": (993, 1000, 995),
    "cartpole-balance_sparse": (978, 916, 922),
    "cartpole-swingup": (853, 861, 872),
    "finger-turn_easy": (362, 557, 633),
    "pendulum-swingup": (617, 245, 819),
    "quadruped-run": (613, 474, 693),
    "reacher-easy": (940, 967, 877),
    "walker-run": (479, 680, 672),
    "walker-stand": (956, 967, 977),
}
TASKS, SEEDS = DEVELOPMENT | HELD_BACK, [801, 802, 803]
#: An action is held for two frames. For each number of steps, the episodes of its evaluation.
EPISODES = {25_000: 2, 50_000: 10}


def train(task: str, seed: int) -> list[dict[str, Any]]:
    return learning_curve(CoherentDDPG("MlpPolicy", make_task(task), seed=seed, device="cpu"), task, seed, EPISODES)


def returns(study: Measurement) -> pd.DataFrame:
    """Return a row for each task, and a column for each method."""
    last = study.frame(train).query(f"steps == {max(EPISODES)}").groupby("task")["return"].mean()
    peers = pd.DataFrame.from_dict(TASKS, "index", columns=PEERS)
    return pd.concat([last.rename("Ours"), peers], axis=1).rename_axis("task")


def report(study: Measurement) -> str:
    rows = returns(study)
    groups = {"Mean of the development tasks": DEVELOPMENT, "Mean of the held-back tasks": HELD_BACK, "Mean of all": TASKS}
    for name, tasks in groups.items():
        rows.loc[name] = rows.loc[[*tasks]].mean()
    return (
        "# DeepMind Control\n\nFrom `python -m studies.control_suite`: the mean return of ten episodes after 100,000 frames, "
        f"with the seeds {SEEDS}. The peers' returns are published ones, and were not run here.\n\n{table(rows.round())}\n"
    )


def picture(study: Measurement) -> Figure:
    rows = returns(study).sort_values("Ours")
    rows = pd.concat([rows.mean().rename("Mean").to_frame().T, rows])
    figure = Figure((8, 6), layout="constrained")
    ax = figure.subplots()
    ax.barh(rows.index, rows["Ours"], color=["C0"] + ["#9ecae1"] * (len(rows) - 1))
    for peer, marker, color in zip(PEERS, "s^o", ("C2", "C4", "C3"), strict=True):
        ax.plot(rows[peer], rows.index, marker, color=color, markersize=5, label=f"{peer}, published")
    ax.set(xlabel="Return after 100,000 frames. The bars are CoherentDDPG's.", xlim=(0, 1000))
    figure.legend(loc="outside lower center", ncols=len(PEERS), frameon=False)
    return figure


STUDY = Measurement("control_suite", [(train, {"task": task, "seed": seed}) for seed in SEEDS for task in TASKS], report)

if __name__ == "__main__":
    STUDY.main(__doc__)
    if not STUDY.missing():
        picture(STUDY).savefig(RESULTS / "control_suite.png", dpi=90)
