"""Train an LKTD class with its defaults, on rewards of any scale, and append the result to a JSON-lines file.

python scripts/try_lktd_defaults.py --envs CartPole-v1 Acrobot-v1
python scripts/try_lktd_defaults.py --envs Acrobot-v1 --reward-scale 0.01 --arguments "{td_error_std: 0.04}"
python scripts/try_lktd_defaults.py      # only print the table
"""

import argparse
import contextlib
import itertools
import re
import warnings
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
import yaml
from evaluations import Evaluations
from result_files import append, grouped, print_table
from stable_baselines3 import DQN

from sb3_coherent_lktd import LKTDDQN, LKTDSARSA

CLASSES = {cls.__name__: cls for cls in (DQN, LKTDDQN, LKTDSARSA)}


def run(algo: str, env_id: str, seed: int, steps: int, reward_scale: float, arguments: str) -> dict[str, Any]:
    """Train once. The evaluations are in the task's own rewards."""
    env = gym.wrappers.TransformReward(gym.make(env_id), lambda reward: reward_scale * reward)
    model = CLASSES[algo]("MlpPolicy", env, seed=seed, device="cpu", **yaml.safe_load(arguments) or {})
    evaluations = Evaluations(env_id, seed, interval=5000, logs=["train/td_error_std", "train/drift_to_noise"])
    with warnings.catch_warnings(record=True) as caught, contextlib.suppress(ValueError):  # Divergence is a result.
        model.learn(steps, evaluations)
    advice = re.search(r"Pass `td_error_std`=([^,]+)", " ".join(str(warning.message) for warning in caught))
    return {
        "algo": algo,
        "env": env_id,
        "reward_scale": reward_scale,
        "arguments": arguments,
        "seed": seed,
        "steps": steps,
        "rewards": evaluations.rewards,
        "logs": evaluations.logs,
        "advice": advice and float(advice[1]),
        "diverged": model.num_timesteps < steps,
    }


def report(path: Path) -> None:
    """Print one row for each setting, and in each cell one figure for each seed."""
    rows = []
    for key, runs in grouped(path, "env", "algo", "reward_scale", "arguments").items():
        cells = [
            [
                f"{max(run['rewards'], default=np.nan):.0f}",
                "diverged" if run["diverged"] else f"{np.mean(run['rewards']):.0f}",
                "diverged" if run["diverged"] else f"{run['rewards'][-1]:.0f}",
                f"{run['advice']:g}" if run["advice"] else "none",
            ]
            for run in runs
        ]
        rows.append([*key, *map(", ".join, zip(*cells, strict=True))])
    print_table(["Task", "Class", "Rewards times", "Arguments", "Best", "Mean over the run", "Last", "Advised"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--algo", choices=CLASSES, default="LKTDDQN")
    parser.add_argument("--envs", nargs="+", default=[])
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--reward-scale", type=float, default=1.0)
    parser.add_argument("--arguments", default="", help="for the class, as a YAML mapping")
    parser.add_argument("--out", type=Path, default=Path("results/lktd_defaults.jsonl"))
    args = parser.parse_args()

    th.set_num_threads(1)
    for env_id, seed in itertools.product(args.envs, args.seeds):
        append(args.out, run(args.algo, env_id, seed, args.steps, args.reward_scale, args.arguments))
    report(args.out)


if __name__ == "__main__":
    main()
