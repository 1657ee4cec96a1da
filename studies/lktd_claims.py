"""Print the measures in which section 4.2 of "A Sampling Framework for Value-Based Reinforcement Learning" compares
LKTD with Adam. They come from the curves that the study ``table6.yml`` has stored.

python -m studies.lktd_claims
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from sb3_coherent_lktd.compare import records, report
from sb3_coherent_lktd.compare.study import load
from studies.measuring import print_table

ROOT = Path(__file__).parents[1]
#: The evaluation at which a policy counts as optimal.
OPTIMAL = {"CartPole-v1": 500, "MountainCar-v0": -110, "LunarLander-v3": 200, "Acrobot-v1": -80}
HEADER = ["Training", "Lowest training", "Evaluation", "Its last quarter", "Best so far", "Lowest best", "Optimal at step"]


def measures(curves: report.Curves, optimal: float) -> list[str]:
    """Return one arm's figures on one task, in the order of ``HEADER``."""
    best = np.maximum.accumulate(curves.evaluation, axis=1)
    # A seed has no training reward until its first episode ends.
    training = curves.training[:, ~np.isnan(curves.training).any(axis=0)]
    late = curves.evaluation[:, curves.steps > 0.75 * curves.steps[-1]]
    means = training, training.min(axis=0), curves.evaluation, late, best, best[:, -1].min()
    reached = sorted(min(curves.steps[run >= optimal], default=np.inf) for run in curves.evaluation)
    steps = ", ".join(f"{step / 1000:g}k" if step < np.inf else "never" for step in reached)
    return [*(f"{np.mean(rewards):.0f}" for rewards in means), steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arms", nargs="+", default=["Adam, Table 6", "LKTD, Table 6", "Adam, RL Zoo", "Swap"])
    parser.add_argument("--results", type=Path, default=ROOT / "results/studies", help="the folder of the curves")
    args = parser.parse_args()
    path = args.results / "table6.jsonl"
    try:
        study = load(ROOT / "studies/table6.yml", build_models=False).only(args.arms)
        seeds, curves = report.gather(study, records.read(path, study))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    if not seeds:
        sys.exit(f"error: {path} has no seed that has ended in each of these arms and tasks, under today's settings.")
    print(f"{len(seeds)} of {len(study.seeds)} seeds: {', '.join(map(str, seeds))}.\n")
    cells = [(env, arm, curves[arm, env]) for env in study.environments for arm in study.arms]
    rows = [[env, arm, *measures(cell, OPTIMAL[env]), str(cell.failed)] for env, arm, cell in cells]
    print_table(["Task", "Arm", *HEADER, "Failed"], rows)


if __name__ == "__main__":
    main()
