"""Learn a policy from a table, put it into a model that can be saved, and report its gain."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from sb3_coherent_lktd.tables import advice, imitation
from sb3_coherent_lktd.tables.analysis import crossfit
from sb3_coherent_lktd.tables.analysis.crossfit import Analysis
from sb3_coherent_lktd.tables.analysis.estimate import Interval
from sb3_coherent_lktd.tables.analysis.features import some
from sb3_coherent_lktd.tables.log import Log
from sb3_coherent_lktd.tables.model import TableModel, predicted_columns

#: The maximum number of rows on which the report describes the policy, and that a network evaluates at once
_ADVISED, _CHUNK = 20_000, 8192


@dataclass
class Improvement:
    model: TableModel
    #: Its gain is that of the network's imitation of the learned policy.
    analysis: Analysis
    #: How much value the network loses against the policy that it imitates. It is already subtracted from the gain.
    shortfall: float
    #: Whether the model was reset to a clone of the behaviour policy, because the learned policy showed no gain
    is_withheld: bool
    #: A sample of the table's rows, and the learned policy's advice for them
    rows: pd.DataFrame
    advice: pd.DataFrame

    def figures(self) -> dict[str, Any]:
        """Return what ``result.json`` holds."""
        analysis, found = self.analysis, self.analysis.specification
        log, decisions, adjustments = found.log, found.equation.decisions, found.equation.adjustments
        gain, rate = analysis.gain, float(decisions.rewards.mean() / found.step)

        def times(factor: float) -> dict[str, float]:
            return {"estimate": gain.mean * factor, "lower": gain.lower * factor, "upper": gain.upper * factor}

        # The gain is given as a percentage only if the mean reward is clearly different from 0.
        is_clear = abs(decisions.rewards.mean()) > 4 * decisions.rewards.std() / np.sqrt(len(decisions))
        return {
            "gain_is_shown": analysis.is_shown,
            "saved_policy": "logged behaviour" if self.is_withheld else "learned",
            "per": log.timeline.unit,
            "level": crossfit.LEVEL,
            "gamma": decisions.gamma,
            "logged_result": rate,
            "gain": times(1) if analysis.is_sound else None,
            "percent_gain": times(100 / abs(rate)) if analysis.is_sound and is_clear else None,
            "discounted_gain": times(found.step * found.equation.horizon) if analysis.is_sound else None,
            "horizon": float(found.equation.horizon),
            "imitation_shortfall": self.shortfall,
            "changed_share": float(1 - self.advice.iloc[:, -1].mean()),
            "decisions": len(log),
            "decisions_left_out": log.left_out,
            "episodes": len(np.unique(log.episodes)),
            "allowed_for": {
                "episode_effects": adjustments.by_episode,
                "time_knots": adjustments.knots,
                "seasons": [*adjustments.seasons],
                "autoregression": [*adjustments.autoregression],
                "earlier_rows": log.schema.lags,
            },
            "checks": [*map(dataclasses.asdict, analysis.checks)],
        }


def improve(build: Callable[[Log], TableModel], log: Log, gamma: float, seed: int, say: Callable[[str], None]) -> Improvement:
    """Learn a policy from the table, measure its gain, and return both, with an agent that holds the policy.

    :param build: Returns a new agent whose buffer holds the given dataset.
    :param say: Called with a description of each stage as it starts.
    """
    say(f"Learning a policy, and measuring its gain in {crossfit.FOLDS} folds")
    analysis = crossfit.analyse(log, gamma, seed)
    found, adjusted = analysis.specification, imitation.adjusted_log(analysis)
    log, decisions, observations = found.log, found.equation.decisions, found.log.observations()

    def measure() -> Interval:
        parts = np.split(observations, range(_CHUNK, len(observations), _CHUNK))
        actions = np.concatenate([predicted_columns(model, part) for part in parts])
        return crossfit.measure(found, actions[log.rows], actions[log.next_rows])

    say("Training the network that holds the policy and its values")
    model, actions = build(adjusted).learn_offline(progress_bar=True), analysis.rule(decisions.states)
    imitation.imitate(model, build(adjusted), actions)
    shortfall = max(crossfit.measure(found, actions, analysis.rule(decisions.next_states)).mean - measure().mean, 0.0)
    analysis = dataclasses.replace(analysis, gain=analysis.gain.moved(-shortfall))
    rows = some(log.rows, _ADVISED)
    advised = advice.advise(model, log.schema, observations[rows], np.ones(len(rows), bool), crossfit.LEVEL)
    result = Improvement(model, analysis, shortfall, False, log.table.iloc[rows], advised)
    if analysis.is_shown:
        return result
    # Fall back on the behaviour clone, unless it measures worse. If the logged actions were mostly random, always taking the
    # likeliest one is no safer than the learned policy.
    learned = {name: tensor.clone() for name, tensor in model.policy.state_dict().items()}
    model._clone_behaviour()
    if not analysis.is_sound or ((gain := measure()).upper >= 0 and gain.lower >= analysis.gain.lower):
        return dataclasses.replace(result, is_withheld=True)
    model.policy.load_state_dict(learned)
    return result
