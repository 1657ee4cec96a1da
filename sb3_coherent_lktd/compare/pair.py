"""The comparison that needs no study file: a stock class against ours, on one task with one config."""

import re
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import rl_zoo3
import yaml
from scipy import stats

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.compare.entries import config_path, entry_name
from sb3_coherent_lktd.compare.report import number
from sb3_coherent_lktd.zoo.registration import register

#: Each stock algorithm's name in the Zoo, and ours
OURS = {name: f"coherent_{name}" for name in ("a2c", "ddpg", "dqn", "ppo", "sac", "td3", "tqc")}
#: The Zoo's entries often have a million steps, and ten such runs take most of a day.
MOST_STEPS = 100_000
EVALUATIONS = 10


def write_study(folder: Path, env: str, algo: str, steps: int | None, seeds: str) -> Path:
    """Write the study, so that it can be resumed and edited like any other, and return its path.

    :param algo: The Zoo name of either the stock algorithm or ours.
    """
    register()
    stocks = {name: stock for stock, ours in OURS.items() for name in (stock, ours)} | {"lktd_dqn": "dqn"}
    if (stock := stocks.get(chosen := algo.strip().lower())) is None:
        raise ValueError(f"`--algo` cannot be `{algo}`. {checks.suggestion(algo, stocks)}")
    if env not in gym.registry:
        raise ValueError(f"gymnasium has no environment `{env}`. {checks.suggestion(env, gym.registry)}")
    if steps is None:
        entries = yaml.safe_load(config_path(f"{stock}.yml", None).read_bytes())
        steps = min(int(entries[entry_name(entries, env)]["n_timesteps"]), MOST_STEPS)
    ours = OURS[stock] if chosen == stock else chosen
    arms = {rl_zoo3.ALGOS[name].__name__: {"algo": name, "config": f"{stock}.yml"} for name in (stock, ours)}
    study: dict[str, Any] = {"environments": {env: {"steps": steps}}, "seeds": seeds, "arms": arms}
    # The study gets its own folder, because a `config` is looked up next to the study first and could match another file.
    path = folder / "pairs" / (re.sub(r"[^\w-]+", "_", f"{stock}-{env}") + ".yml")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(study | {"eval_freq": max(steps // EVALUATIONS, 1)}, sort_keys=False), encoding="utf-8")
    return path


def verdict(env: str, scores: dict[str, np.ndarray]) -> str:
    """Return one sentence that compares the second arm with the first, by Welch's t-test at the 5% level.

    :param scores: Each arm's mean evaluations, one for each seed.
    """
    (stock, theirs), (name, ours) = scores.items()
    seeds = f"{len(ours)} seed{'s' * (len(ours) > 1)}"
    means = f"their mean evaluations are {number(ours.mean())} and {number(theirs.mean())}"
    summaries = [part for each in (ours, theirs) for part in (each.mean(), each.std(ddof=len(each) > 1), len(each))]
    if len(ours) > 1 and stats.ttest_ind_from_stats(*summaries, equal_var=False).pvalue < 0.05:
        return f"On {env}, {name} is {'ahead of' if ours.mean() > theirs.mean() else 'behind'} {stock}: {means}, over {seeds}."
    return f"On {env}, {name} and {stock} are too close to tell with {seeds}: {means}."
