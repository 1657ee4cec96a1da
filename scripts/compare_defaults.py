"""Train a stock or a coherent class with its defaults, and append the result to a JSON-lines file.

python scripts/compare_defaults.py --algos PPO CoherentPPO --envs Reacher-v5 --seeds 101 102 103
python scripts/compare_defaults.py      # only print the table
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from result_files import append, grouped, print_table
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.env_util import make_vec_env

from sb3_coherent_lktd import CoherentA2C, CoherentPPO

CLASSES = {cls.__name__: cls for cls in (PPO, CoherentPPO, A2C, CoherentA2C)}
NETWORKS: dict[str, dict[str, Any]] = {
    "tanh64": {},
    "relu256": {"net_arch": [256, 256], "activation_fn": th.nn.ReLU},
}
EVALUATIONS = 10
EPISODES = 10


class ShareRecorder(BaseCallback):
    """Collect the coherent share that each rollout logs."""

    def __init__(self) -> None:
        super().__init__()
        self.shares: list[float] = []

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        self.shares.append(self.logger.name_to_value.get("rollout/coherent_share", 0.0))


def run(algo: str, env_id: str, network: str, seed: int, steps: int, **arguments: Any) -> dict[str, Any]:
    """Train once, and return the evaluation curve and the mean coherent share."""
    model = CLASSES[algo](
        "MlpPolicy", gym.make(env_id), seed=seed, device="cpu", policy_kwargs=dict(NETWORKS[network]), **arguments
    )
    shares = ShareRecorder()
    with tempfile.TemporaryDirectory() as folder:
        evaluation = EvalCallback(
            make_vec_env(env_id, n_envs=EPISODES, seed=10_000 + seed, env_kwargs={"render_mode": None}),
            n_eval_episodes=EPISODES,
            eval_freq=steps // EVALUATIONS,
            log_path=folder,
            verbose=0,
        )
        model.learn(steps, callback=[shares, evaluation])
    return {
        "algo": algo,
        "env": env_id,
        "network": network,
        "seed": seed,
        "steps": steps,
        "rewards": np.mean(evaluation.evaluations_results, axis=1).round(1).tolist(),
        "share": round(float(np.mean(shares.shares)), 3),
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
