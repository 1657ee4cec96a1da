"""Learn a policy from a whole table, and measure its gain by cross-fitting.

For each fold, a policy is learned from the other folds and evaluated with the errors of that fold alone.
"""

import dataclasses
from dataclasses import dataclass

import numpy as np

from sb3_coherent_lktd.tables.analysis import checks, estimate, learner
from sb3_coherent_lktd.tables.analysis.behaviour import unseen_share
from sb3_coherent_lktd.tables.analysis.decisions import sampled
from sb3_coherent_lktd.tables.analysis.equation import Equation, Fit
from sb3_coherent_lktd.tables.analysis.estimate import Interval
from sb3_coherent_lktd.tables.analysis.specification import Specification, specify
from sb3_coherent_lktd.tables.log import Log

#: The number of folds, the confidence level of the gain's interval, and the fewest decisions that can be analysed
FOLDS, LEVEL, MIN_DECISIONS = 5, 0.95, 100


@dataclass(frozen=True)
class Analysis:
    specification: Specification
    rule: learner.Rule
    #: The gain over the behaviour policy, per decision, or per unit of time if the steps differ in length
    gain: Interval
    checks: list[checks.Check]

    @property
    def is_sound(self) -> bool:
        """Whether all checks passed. If not, the gain's interval cannot be trusted."""
        return all(check.passed for check in self.checks)

    @property
    def is_shown(self) -> bool:
        return self.is_sound and self.gain.lower > 0


def analyse(log: Log, gamma: float, seed: int) -> Analysis:
    if len(log) < MIN_DECISIONS:
        raise ValueError(f"The table has {len(log)} decisions whose outcome is known. A gain needs {MIN_DECISIONS} or more.")
    found = specify(sampled(log), gamma)
    equation, decisions = found.equation, found.equation.decisions
    rule, folds = learner.learn(equation), folds_of(estimate.clusters(decisions), seed)
    parts, spreads = [], []
    for fold in range(FOLDS):
        theirs = learner.learn(Equation(decisions.at(folds != fold), equation.adjustments))
        fit, loads = _fit(found, theirs(decisions.states), theirs(decisions.next_states))
        parts.append(estimate.estimate(fit, loads, folds == fold))
        spreads.append(fit.weights(loads))
    total, actions = sum(parts[1:], parts[0]), rule(decisions.states)
    fit, loads = _fit(found, actions, rule(decisions.next_states))
    # Each fold's errors also shape the other folds' policies, which correlates the folds. The jackknife measures by how much.
    instability = np.sqrt((FOLDS - 1) * np.var(spreads, 0) @ np.square(fit.weighted_errors))
    total = dataclasses.replace(total, unidentified=np.append(total.unidentified, instability))
    unseen = min(unseen_share(decisions, actions[None]) + estimate.drift_share(fit, loads * found.step), 1)
    # A rare large loss counts even if it is not among the rows that were sampled.
    errors = np.append(fit.weighted_errors, max(np.ptp(log.rewards) - np.ptp(found.log.rewards), 0))
    gain = estimate.interval(total, errors, estimate.clusters(decisions), LEVEL, found.unseen_margin(unseen) / found.step)
    return Analysis(found, rule, gain, [*checks.of_log(found), checks.of_policy(unseen)])


def folds_of(clusters: np.ndarray, seed: int) -> np.ndarray:
    return (np.random.default_rng(seed).permutation(clusters[-1] + 1) % FOLDS)[clusters]


def measure(found: Specification, actions: np.ndarray, next_actions: np.ndarray) -> Interval:
    """Return a given policy's gain without cross-fitting, so it is optimistic if the policy was learned from the same rows."""
    fit, loads = _fit(found, actions, next_actions)
    return estimate.interval(
        estimate.estimate(fit, loads), fit.weighted_errors, estimate.clusters(fit.equation.decisions), LEVEL
    )


def _fit(found: Specification, actions: np.ndarray, next_actions: np.ndarray) -> tuple[Fit, np.ndarray]:
    fit = estimate.fit_policy(found.equation, next_actions[None])
    return fit, estimate.advantages(fit, actions[None]).mean(0) / found.step
