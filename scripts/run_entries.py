"""Train Zoo entries through the Zoo's own command, and append each result to a JSON-lines file.

python scripts/run_entries.py --algo coherent_ppo --envs Pendulum-v1 --seeds 101 102 103
python scripts/run_entries.py      # only print the table
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from result_files import append, grouped, print_table
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

TARGETS = {
    ("coherent_ppo", "CartPole-v1"): 475,
    ("coherent_ppo", "Acrobot-v1"): -100,
    ("coherent_ppo", "Pendulum-v1"): -200,
    ("coherent_ppo", "MountainCarContinuous-v0"): 90,
    ("coherent_a2c", "CartPole-v1"): 475,
    ("coherent_a2c", "MountainCarContinuous-v0"): 85,
}


def run(algo: str, env_id: str, seed: int, zoo_arguments: list[str]) -> dict[str, Any]:
    """Train once, with a deterministic evaluation of 10 episodes every 5,000 steps."""
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "rl_zoo3.train", "--algo", algo, "--env", env_id, "--seed", str(seed)]
        command += ["--eval-freq", "5000", "--eval-episodes", "10", "--n-eval-envs", "10", "--num-threads", "1"]
        command += ["--device", "cpu", "--log-folder", folder, "--tensorboard-log", folder, *zoo_arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        with np.load(next(Path(folder).rglob("evaluations.npz"))) as evaluations:
            steps, rewards = evaluations["timesteps"], evaluations["results"].mean(axis=1)
        events = EventAccumulator(str(next(Path(folder).rglob("events.*")))).Reload()
        share = np.mean([event.value for event in events.Scalars("rollout/coherent_share")])
    return {
        "algo": algo,
        "env": env_id,
        "zoo_arguments": " ".join(zoo_arguments),
        "seed": seed,
        "eval_steps": int(steps[0]),
        "rewards": rewards.astype(float).round(1).tolist(),
        "share": round(float(share), 3),
        "seconds": round(time.perf_counter() - started),
    }


def report(path: Path) -> None:
    """Print one row for each entry, and in each cell one figure for each seed."""

    def reached_at(result: dict[str, Any], target: float) -> str:
        hits = np.flatnonzero(np.array(result["rewards"]) >= target)
        return f"{(hits[0] + 1) * result['eval_steps'] / 1000:.0f}k" if len(hits) else "never"

    rows = []
    for (algo, env_id, arguments), runs in grouped(path, "algo", "env", "zoo_arguments").items():
        target = TARGETS.get((algo, env_id))
        columns = [
            [reached_at(result, target) for result in runs] if target is not None else [],
            [f"{max(result['rewards']):.0f}" for result in runs],
            [f"{result['rewards'][-1]:.0f}" for result in runs],
            [f"{result['share']:.2f}" for result in runs],
        ]
        rows.append([f"{algo} {arguments}".strip(), env_id, "" if target is None else target, *map(", ".join, columns)])
    print_table(["Algorithm", "Task", "Target", "Reached at step", "Best", "Last", "Coherent share"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--algo", default="coherent_ppo")
    parser.add_argument("--envs", nargs="+", default=[])
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    parser.add_argument("--out", type=Path, default=Path("results/entries.jsonl"))
    parser.add_argument("--zoo", nargs=argparse.REMAINDER, default=[], help="all that follows goes to the Zoo")
    args = parser.parse_args()

    for env_id, seed in itertools.product(args.envs, args.seeds):
        append(args.out, run(args.algo, env_id, seed, args.zoo))
    report(args.out)


if __name__ == "__main__":
    main()
