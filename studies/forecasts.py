"""See whether LKTD learns worse with one forecast in 16 steps than with one in each, which giving a temperature selects.

python -m studies.forecasts   # runs what results/forecasts.jsonl lacks, and writes forecasts.md
"""

import numpy as np
from stable_baselines3 import DQN

from sb3_coherent_lktd import LKTD, LKTDDQN
from studies.measuring import Measurement, table
from studies.training import learning_curve

CLASS, SWAP, EACH, DEFAULT = "LKTDDQN", "The swap", "in each step", "in one step of 16"
#: Five seeds left CartPole undecided, so it has ten.
SEEDS = {"CartPole-v1": range(831, 841), "Acrobot-v1": range(831, 836)}
STEPS, EVALUATIONS = 24_000, 8


def train(arm: str, forecast: str, task: str, seed: int) -> dict[str, float]:
    given = {"temperature": 1e-3 if arm == CLASS else 1e-4} if forecast == EACH else {}
    if arm == CLASS:
        model = LKTDDQN("MlpPolicy", task, seed=seed, device="cpu", **given)
    else:
        swap = {"optimizer_class": LKTD, "optimizer_kwargs": given}
        model = DQN("MlpPolicy", task, 1e-3, batch_size=64, target_update_interval=250, policy_kwargs=swap, seed=seed)
    curve = learning_curve(model, task, seed, {STEPS * (index + 1) // EVALUATIONS: 2 for index in range(EVALUATIONS)})
    return {"score": float(np.mean([point["return"] for point in curve]))}


def report(study: Measurement) -> str:
    scores = study.frame(train).groupby(["arm", "forecast", "task"], sort=False)["score"]
    cells = scores.agg(lambda each: f"{each.mean():.0f} ± {each.sem():.0f}").unstack()[[*SEEDS]]
    seeds = " and ".join(f"{each[0]} to {each[-1]} on {task}" for task, each in SEEDS.items())
    return (
        f"# LKTD with fewer forecasts\n\nFrom `python -m studies.forecasts`, with the seeds {seeds}. A "
        f"run's score is its mean return in {EVALUATIONS} evaluations over {STEPS:,} steps, and a cell has the seeds' mean "
        "and its standard error. `LKTDDQN` has its defaults, and the swap has the same step size, batch size and target "
        f"interval.\n\n{table(cells)}\n"
    )


ARMS = [(arm, forecast) for arm in (CLASS, SWAP) for forecast in (EACH, DEFAULT)]
CASES = [
    (train, {"arm": a, "forecast": f, "task": task, "seed": seed}) for a, f in ARMS for task in SEEDS for seed in SEEDS[task]
]
STUDY = Measurement("forecasts", CASES, report)

if __name__ == "__main__":
    STUDY.main(__doc__)
