"""Train a stock or a coherent class with its defaults, and append the result to a JSON-lines file.

python scripts/compare_defaults.py --algos PPO CoherentPPO --envs Reacher-v5 --seeds 101 102 103
python scripts/compare_defaults.py      # only print the table
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from evaluations import Evaluations
from result_files import append, grouped, print_table
from stable_baselines3 import A2C, PPO, SAC
from stable_baselines3.common.logger import KVWriter, Logger

from sb3_coherent_lktd import CoherentA2C, CoherentPPO, CoherentSAC

CLASSES = {cls.__name__: cls for cls in (PPO, CoherentPPO, A2C, CoherentA2C, SAC, CoherentSAC)}
NETWORKS: dict[str, dict[str, Any]] = {
    "tanh64": {"net_arch": [64, 64], "activation_fn": th.nn.Tanh},  # the default of PPO and A2C
    "relu256": {"net_arch": [256, 256], "activation_fn": th.nn.ReLU},  # the default of SAC
}
EVALUATIONS = 10


class ShareRecorder(KVWriter):
    """Collect the coherent shares that are logged."""

    def __init__(self) -> None:
        self.shares: list[float] = []

    def write(self, key_values: dict[str, Any], key_excluded: dict[str, tuple[str, ...]], step: int = 0) -> None:
        self.shares.append(key_values.get("rollout/coherent_share", 0.0))


def run(algo: str, env_id: str, network: str, seed: int, steps: int) -> dict[str, Any]:
    """Train once, and return the evaluation curve and the coherent share."""
    model = CLASSES[algo]("MlpPolicy", gym.make(env_id), seed=seed, device="cpu", policy_kwargs=dict(NETWORKS[network]))
    recorder, evaluations = ShareRecorder(), Evaluations(env_id, seed, interval=steps // EVALUATIONS)
    model.set_logger(Logger(None, [recorder]))
    model.learn(steps, evaluations, log_interval=1)
    return {
        "algo": algo,
        "env": env_id,
        "network": network,
        "seed": seed,
        "steps": steps,
        "rewards": evaluations.rewards,
        "share": round(float(np.mean(recorder.shares)), 3),
        "last_share": round(recorder.shares[-1], 3),
    }


def report(path: Path) -> None:
    """Print a Markdown table with one row for each task, network and class."""

    def mean_and_error(values: list[float]) -> str:
        error = np.std(values, ddof=1) / np.sqrt(len(values)) if len(values) > 1 else np.nan
        digits = 1 if abs(np.mean(values)) < 20 else 0
        return f"{np.mean(values):.{digits}f} ± {error:.{digits}f}"

    rows = []
    for key, runs in grouped(path, "env", "network", "steps", "algo").items():
        over_the_run = mean_and_error([np.mean(run["rewards"]) for run in runs])
        last = mean_and_error([run["rewards"][-1] for run in runs])
        rows.append([*key, len(runs), over_the_run, last, f"{min(run['share'] for run in runs):.2f}"])
    print_table(["Task", "Network", "Steps", "Class", "Seeds", "Mean over the run", "Last evaluation", "Lowest share"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--algos", nargs="+", choices=CLASSES, default=["PPO", "CoherentPPO"])
    parser.add_argument("--envs", nargs="+", default=[])
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=["tanh64"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--out", type=Path, default=Path("results/defaults.jsonl"))
    args = parser.parse_args()

    th.set_num_threads(1)
    for settings in itertools.product(args.algos, args.envs, args.networks, args.seeds):
        append(args.out, run(*settings, args.steps))
    report(args.out)


if __name__ == "__main__":
    main()
