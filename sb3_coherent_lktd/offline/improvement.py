"""Learn a policy from one part of a log, and measure on the rest what it gains."""

import dataclasses
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sb3_coherent_lktd.offline.evaluation import MIN_EPISODES, PolicyValue, evaluate_offline
from sb3_coherent_lktd.posterior.summary import PosteriorWarning
from sb3_coherent_lktd.tables.log import Log

#: One episode in so many is held out. A log with few is cut into so many stretches.
HELD_OUT, STRETCHES = 3, 30
MIN_TRANSITIONS = 100
#: Most held-out rows that are advised on
_ADVISED = 20_000


@dataclass
class Improvement:
    #: A CoherentDQN or a CoherentDDPG
    model: Any
    #: The learned policy's, on the held-out rows, with the log's behaviour as its baseline
    value: PolicyValue
    #: Whether the model has gone back to a clone of that behaviour, as the learned policy showed no gain
    is_withheld: bool
    learned_from: Log
    held_out: Log
    #: Some held-out rows, and the learned policy's ``predict_table`` of them
    rows: pd.DataFrame
    advice: pd.DataFrame


def split(log: Log, seed: int) -> tuple[Log, Log]:
    """Return the transitions to learn from, and those that are held out."""
    if len(log) < MIN_TRANSITIONS:
        raise ValueError(f"The table has {len(log)} decisions whose outcome is known. A gain needs {MIN_TRANSITIONS} or more.")
    groups = pd.factorize(log.episodes)[0]
    if groups.max() + 1 < 2 * HELD_OUT:
        groups = np.arange(len(log)) * STRETCHES // len(log)
    is_held = (np.random.default_rng(seed).permutation(groups.max() + 1) % HELD_OUT == 0)[groups]
    return log.at(~is_held), log.at(is_held)


def improve(cls: Any, log: Log, gamma: float, seed: int, say: Callable[[str], None]) -> Improvement:
    """:param say: It is told of each stage as that starts."""
    learned_from, held_out = split(log, seed)
    rows = log.table.iloc[held_out.rows[:: len(held_out) // _ADVISED + 1]]
    # A few long episodes have too few starts to average over, so every held-out row counts as a start.
    starts = None if len(np.unique(held_out.episodes)) >= MIN_EPISODES // HELD_OUT else rows

    def measure() -> PolicyValue:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PosteriorWarning)  # The result has `unseen`, for the report.
            return evaluate_offline(model, held_out, gamma=gamma, baseline="log", start_observations=starts, seed=seed)

    say(f"Learning from {len(learned_from):,} decisions, until the values have settled")
    model = cls.from_transitions(learned_from, gamma=gamma, seed=seed).learn_offline(progress_bar=True)
    say(f"Measuring the gain on {len(held_out):,} other decisions")
    result = Improvement(model, measure(), False, learned_from, held_out, rows, model.predict_table(rows))
    assert result.value.gain is not None
    if result.value.gain.lower > 0:
        return result
    # If the log's actions were mostly random, always taking the likeliest is no safer than the learned policy.
    learned = {name: tensor.clone() for name, tensor in model.policy.state_dict().items()}
    model._clone_behaviour()
    if (gain := measure().gain) is not None and gain.upper >= 0 and gain.lower >= result.value.gain.lower:
        return dataclasses.replace(result, is_withheld=True)
    model.policy.load_state_dict(learned)
    return result
