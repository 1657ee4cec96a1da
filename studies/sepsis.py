"""ICU-Sepsis (Choudhary and others, *ICU-Sepsis: A Benchmark MDP Built from Real Medical Data*), whose values are exact."""

import functools
import importlib.metadata
import warnings
from typing import Any

import numpy as np
import pandas as pd
from gymnasium import spaces

from sb3_coherent_lktd import CoherentDQN, evaluate_offline
from studies.measuring import table

EPISODES, STATES, ACTIONS = 5000, 716, 25
#: The states from this one on end an episode.
ENDS = 713
SPACES = {"observation_space": spaces.Discrete(STATES), "action_space": spaces.Discrete(ACTIONS)}


@functools.cache
def dynamics() -> dict[str, np.ndarray]:
    """Read the package's arrays. To import it would need the old `gym`."""
    return dict(np.load(str(importlib.metadata.distribution("icu-sepsis").locate_file("icu_sepsis/envs/assets/dynamics.npz"))))


def q_values(policy: np.ndarray) -> np.ndarray:
    """From (states, actions) probabilities to the chances of survival."""
    moves, rewards = dynamics()["tx_mat"][..., :ENDS], (dynamics()["tx_mat"] * dynamics()["r_mat"]).sum(2)
    system = np.eye(ENDS) - np.einsum("sa,sat->st", policy, moves)[:ENDS]
    return rewards + moves @ np.linalg.solve(system, (policy * rewards).sum(1)[:ENDS])


def true_value(policy: np.ndarray) -> float:
    return float(dynamics()["d_0"] @ (q_values(policy) * policy).sum(1))


def _draw(rng: np.random.Generator, chances: np.ndarray) -> np.ndarray:
    return (chances.cumsum(-1)[..., :-1] < rng.random((*chances.shape[:-1], 1))).sum(-1)


def clinicians_log(seed: int) -> dict[str, Any]:
    rng, arrays, rows = np.random.default_rng(seed), dynamics(), []
    for state in _draw(rng, np.tile(arrays["d_0"], (EPISODES, 1))):
        while state < ENDS:
            following = _draw(rng, arrays["tx_mat"][state, action := _draw(rng, arrays["expert_policy"][state])])
            rows.append((state, action, arrays["r_mat"][state, action, following], following, following >= ENDS))
            state = following
    names = "observations", "actions", "rewards", "next_observations", "terminations"
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


def run(seed: int) -> list[dict[str, Any]]:
    """The learned policy is evaluated on a second log."""
    clinicians, rng, pure = dynamics()["expert_policy"], np.random.default_rng(seed), np.eye(ACTIONS)
    best = clinicians
    for _ in range(8):
        best = pure[q_values(best).argmax(1)]
    model = CoherentDQN.from_transitions(clinicians_log(seed), gamma=1, seed=seed, **SPACES).learn_offline()
    policies = {"The clinicians'": clinicians, "Their likeliest actions": pure[clinicians.argmax(1)], "The best": best}
    policies["Learned"], log, stages = pure[model.predict(np.arange(STATES))[0]], clinicians_log(seed + 1000), []
    for name, chances in policies.items():
        with warnings.catch_warnings(action="ignore"):
            found = evaluate_offline(lambda states, of=chances: _draw(rng, of[states]), log, gamma=1, baseline="log", **SPACES)
        truth, covers = true_value(chances), found.lower <= true_value(chances) <= found.upper
        figures = {"true value": truth, "estimate": found.mean, "width": found.upper - found.lower, "coverage": covers}
        stages.append({"policy": name} | figures | {"gain shown": found.gain.lower > 0, "least true value": truth})
    return stages


def report(runs: pd.DataFrame) -> str:
    policies = runs.drop(columns="seed").groupby("policy", sort=False)
    means = policies.mean().assign(**{"least true value": policies["least true value"].min()})
    return f"The chance of survival, from logs of {EPISODES:,} episodes.\n\n{table(means)}"
