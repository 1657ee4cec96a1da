"""Checks of what the analysis assumes. If one fails, no gain is claimed."""

from dataclasses import dataclass

import numpy as np

from sb3_coherent_lktd.tables.analysis import significance
from sb3_coherent_lktd.tables.analysis.features import ridge
from sb3_coherent_lktd.tables.analysis.significance import LEVEL
from sb3_coherent_lktd.tables.analysis.specification import Specification

#: The least share of the actions' variance that the states and the fixed effects must leave unexplained
MIN_VARIETY = 0.01
#: The greatest share of a policy's decisions that may be out of distribution
MAX_UNSEEN = 0.2
#: The number of earlier rows whose errors an action must not predict
_EARLIER = 5


@dataclass(frozen=True)
class Check:
    """The outcome of one check, for programs and for people."""

    name: str
    question: str
    passed: bool
    #: A p-value or a share, and the threshold that it is compared with
    statistic: float
    limit: float
    #: If it failed: what was found, and what to log or to try next
    reason: str = ""


def _check(name: str, question: str, statistic: float, limit: float, passed: bool, reason: str) -> Check:
    return Check(name, question, bool(passed), float(statistic), limit, "" if passed else reason)


def of_log(found: Specification) -> list[Check]:
    decisions, adjustments = found.equation.decisions, found.equation.adjustments
    effects = found.equation.plain_effects

    def unexplained(*predictors: np.ndarray) -> np.ndarray:
        features, actions = effects.remove(np.hstack(predictors)), effects.remove(decisions.taken)
        return actions - features @ ridge(features, actions)

    variety = np.square(unexplained(decisions.states)).sum() / max(np.square(decisions.taken).sum(), 1e-300)
    # People often repeat their last action. The test needs uncorrelated rows, so it uses only the part of an action that the
    # state and the earlier actions do not predict.
    surprises = unexplained(decisions.states, *(decisions.earlier(decisions.taken, lag + 1) for lag in range(_EARLIER)))
    earlier = [decisions.earlier(found.errors, lag + 1) for lag in range(_EARLIER)]
    p_before = significance.least([significance.of_slopes(surprises, errors) for errors in (earlier[0], np.mean(earlier, 0))])
    # Without autocorrelated errors, an action that reacts to an earlier error says nothing about the next, and causes no bias.
    p_before = p_before if adjustments.autoregression and variety >= MIN_VARIETY else 1.0
    lag, column, _ = found.earlier.cell or (0, "", False)
    return [
        _check(
            "variety",
            "Were different actions taken in like circumstances?",
            variety,
            MIN_VARIETY,
            variety >= MIN_VARIETY,
            "The episode, the time and the observations all but fix the action, so its effect cannot be told from theirs. "
            "Try another action now and then, at random, within each episode and not in all episodes at once.",
        ),
        _check(
            "negative_control",
            "Is an action unrelated to the luck that came before it?",
            p_before,
            LEVEL,
            p_before >= LEVEL,
            "Actions seem to change results that came before them, which they cannot do. So those who decided knew of good "
            "or bad spells that the table does not show, and the actions get the credit. Log what they went by, such as a "
            "forecast or recent results, and name it among the observations. Or choose some actions at random.",
        ),
        _check(
            "history",
            "Are all earlier rows that matter allowed for?",
            found.earlier.p_value,
            LEVEL / 10,
            found.earlier.p_value >= LEVEL / 10,
            f"`{column}` still predicts results up to {lag} rows later, which is more history than can be allowed for. Log "
            "what carries that effect, such as a stock or a running total, and name it among the observations. Or use "
            "longer steps, such as weeks in place of days.",
        ),
    ]


def of_policy(unseen: float) -> Check:
    return _check(
        "overlap",
        "Has the log tried what the policy does?",
        unseen,
        MAX_UNSEEN,
        unseen <= MAX_UNSEEN,
        f"In {unseen:.0%} of decisions the policy does what no similar decision has tried, or has driven an observation "
        "to the edge of what the log has seen. Try its actions for a while in a few episodes, and log the results.",
    )
