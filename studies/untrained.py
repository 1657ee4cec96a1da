"""Print what a study's first arm scores before any training. It is the low end of the `scale` in the one_word studies.

python -m studies.untrained studies/one_word.yml
"""

import argparse
from pathlib import Path

import numpy as np
import torch as th
from rl_zoo3 import ALGOS
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_coherent_lktd.compare.study import load
from studies.measuring import print_table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", type=Path)
    study = load(parser.parse_args().study, build_models=False)
    th.set_num_threads(1)
    scores: dict[str, list] = {env: [] for env in study.environments}
    for run in study.only(study.arms[:1]).runs:
        network = eval(run.hyperparams.get("policy_kwargs", "None"), {"nn": th.nn})  # as the Zoo does
        model = ALGOS[run.algo](run.hyperparams["policy"], run.env, policy_kwargs=network, seed=run.seed, device="cpu")
        scores[run.env].append(evaluate_policy(model, model.get_env(), run.eval_episodes)[0])
    print_table(["Task", "Untrained"], [[env, f"{np.mean(values):.0f}"] for env, values in scores.items()])


if __name__ == "__main__":
    main()
