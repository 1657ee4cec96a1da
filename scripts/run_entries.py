"""Train Zoo entries through the Zoo's own command, and append each result to a JSON-lines file.

python scripts/run_entries.py --algo coherent_ppo --envs Pendulum-v1 --seeds 101 102 103
python scripts/run_entries.py --algo lktd_dqn --envs Acrobot-v1 --stop-at-target
python scripts/run_entries.py      # only print the table
"""

import argparse
import contextlib
import itertools
import subprocess
import sys
import tempfile
import time
import zipfile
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
TARGETS |= {
    (algo, env_id): target
    for algo in ("dqn", "lktd_dqn", "lktd_sarsa")
    for env_id, target in {"CartPole-v1": 400, "MountainCar-v0": -140, "LunarLander-v3": 100, "Acrobot-v1": -100}.items()
}
TARGETS |= {
    (algo, env_id): target
    for algo in ("sac", "coherent_sac", "coherent_tqc")
    for env_id, target in {"MountainCarContinuous-v0": 90, "Pendulum-v1": -200, "LunarLanderContinuous-v3": 200}.items()
}
EVAL_STEPS = 5000


def evaluations(folder: str) -> list[float]:
    """Return the mean rewards so far, or none while the file is being written."""
    with contextlib.suppress(StopIteration, OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
        return np.load(next(Path(folder).rglob("evaluations.npz")))["results"].mean(axis=1).tolist()
    return []


def run(algo: str, env_id: str, seed: int, zoo_arguments: list[str], stop_at: float) -> dict[str, Any]:
    """Train once, with a deterministic evaluation of 10 episodes every 5,000 steps, until one reaches ``stop_at``."""
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "rl_zoo3.train", "--algo", algo, "--env", env_id, "--seed", str(seed)]
        command += ["--eval-freq", str(EVAL_STEPS), "--eval-episodes", "10", "--n-eval-envs", "10", "--num-threads", "1"]
        command += ["--device", "cpu", "--log-folder", folder, "--tensorboard-log", folder, *zoo_arguments]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while True:
                finished = process.poll() is not None
                rewards = evaluations(folder)
                if finished or max(rewards, default=-np.inf) >= stop_at:
                    break
                time.sleep(2)
            process.terminate()
        events = EventAccumulator(str(next(Path(folder).rglob("events.*")))).Reload()
        shares = [event.value for event in events.Scalars("rollout/coherent_share")] if "coherent" in algo else []
    return {
        "algo": algo,
        "env": env_id,
        "zoo_arguments": " ".join(zoo_arguments),
        "seed": seed,
        "eval_steps": EVAL_STEPS,
        "rewards": [round(reward, 1) for reward in rewards],
        "share": round(float(np.mean(shares)), 3) if shares else None,
        "ending": "stopped" if not finished else "failed" if process.returncode else "finished",
        "seconds": round(time.perf_counter() - started),
    }


def report(path: Path) -> None:
    """Print one row for each entry, and in each cell one figure for each seed."""

    def reached_at(result: dict[str, Any], target: float) -> str:
        hits = np.flatnonzero(np.array(result["rewards"]) >= target)
        return f"{(hits[0] + 1) * result['eval_steps'] / 1000:.0f}k" if len(hits) else "never"

    def last(result: dict[str, Any]) -> str:
        ending = result.get("ending", "finished")
        return f"{result['rewards'][-1]:.0f}" if ending == "finished" else ending

    rows = []
    for (algo, env_id, arguments), runs in grouped(path, "algo", "env", "zoo_arguments").items():
        target = TARGETS.get((algo, env_id))
        columns = [
            [reached_at(result, target) for result in runs] if target is not None else [],
            [f"{max(result['rewards'], default=np.nan):.0f}" for result in runs],
            [last(result) for result in runs],
            [f"{result['share']:.2f}" for result in runs if result["share"] is not None],
        ]
        rows.append([f"{algo} {arguments}".strip(), env_id, "" if target is None else target, *map(", ".join, columns)])
    header = ["Algorithm", "Task", "Target", "Reached at step", "Best", "Last", "Coherent share"]
    width = len(header) if any(row[-1] for row in rows) else -1
    print_table(header[:width], [row[:width] for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--algo", default="coherent_ppo")
    parser.add_argument("--envs", nargs="+", default=[])
    parser.add_argument("--seeds", nargs="+", type=int, default=[101, 102, 103])
    parser.add_argument("--out", type=Path, default=Path("results/entries.jsonl"))
    parser.add_argument("--stop-at-target", action="store_true", help="end a run early, on the full run's schedules")
    parser.add_argument("--zoo", nargs=argparse.REMAINDER, default=[], help="all that follows goes to the Zoo")
    args = parser.parse_args()

    for env_id, seed in itertools.product(args.envs, args.seeds):
        stop_at = TARGETS[args.algo, env_id] if args.stop_at_target else np.inf
        append(args.out, run(args.algo, env_id, seed, args.zoo, stop_at))
    report(args.out)


if __name__ == "__main__":
    main()
