"""Least-squares policy iteration that departs from the usual logged action only if another is significantly better."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special
from scipy.stats import qmc

from sb3_coherent_lktd.tables.analysis.behaviour import Behaviour
from sb3_coherent_lktd.tables.analysis.equation import Equation, Fit
from sb3_coherent_lktd.tables.analysis.features import ActionFeatures

#: The standard errors by which an action's value must exceed the usual action's: a one-sided test at 5%
CAUTION = 1.645
#: How far a continuous action may move from the usual one, in residual standard deviations of the logged actions
REACH = 2.0
#: Candidate prior scales for how much an action's effect varies with the state. The marginal likelihood picks one.
_VARIATIONS = 0.01, 0.1, 0.3, 1.0
#: The maximum rounds of policy iteration, the posterior draws for a standard error, the candidate actions for each continuous
#: dimension, and the states that are evaluated at once
_ITERATIONS, _DRAWS, _OFFSETS, _CHUNK = 3, 32, 15, 4096


@dataclass
class Rule:
    """A policy. It takes the features of states, and returns actions as the schema encodes them."""

    features: ActionFeatures
    behaviour: Behaviour
    #: (context features, action features, 1 + draws): the coefficients of the advantages, and draws of their error
    coefficients: np.ndarray

    def __call__(self, states: np.ndarray) -> np.ndarray:
        return np.concatenate([self._choose(states[start : start + _CHUNK]) for start in range(0, len(states), _CHUNK)])

    def _choose(self, states: np.ndarray) -> np.ndarray:
        usual, slopes = self.behaviour.usual(states), np.tensordot(states[:, : len(self.coefficients)], self.coefficients, 1)
        best, bound, origin = usual, np.zeros(len(states)), self.features(usual)
        for actions in self._alternatives(states):
            leads = ((self.features(actions) - origin)[:, None] @ slopes)[:, 0]
            lower = leads[:, 0] - CAUTION * np.sqrt(np.einsum("ij,ij->i", leads[:, 1:], leads[:, 1:]) / _DRAWS)
            best, bound = np.where((lower > bound)[:, None], actions, best), np.maximum(lower, bound)
        return best

    def _alternatives(self, states: np.ndarray) -> Iterator[np.ndarray]:
        size, offsets = int(self.features.is_range.sum()), [0.0] * (not self.features.is_range.all())
        points = qmc.Halton(size, scramble=False).random(_OFFSETS * min(size, 4) + 1)[1:] if size else np.zeros(0)
        offsets += [offset / max(np.linalg.norm(offset) / REACH, 1) for offset in special.ndtri(points) * REACH / 1.5]
        for combination, offset in itertools.product(range(len(self.features.common)), offsets):
            yield self.behaviour.given(states, combination, offset)


def learn(equation: Equation) -> Rule:
    decisions, behaviour = equation.decisions, Behaviour(equation.decisions)
    actions = behaviour.usual(decisions.next_states)
    for _ in range(_ITERATIONS):
        fit = equation.fit(decisions.action_features(actions))
        fit = max((dataclasses.replace(fit, variation=variation) for variation in _VARIATIONS), key=Fit.evidence)
        draws = fit.root @ np.random.default_rng(0).standard_normal((len(fit.prior), _DRAWS))
        coefficients = np.column_stack([fit.coefficients, draws])[equation.state_size :]
        rule = Rule(
            decisions.action_features, behaviour, coefficients.reshape(-1, decisions.context_size, 1 + _DRAWS).swapaxes(0, 1)
        )
        actions, before = rule(decisions.next_states), actions
        if (actions != before).any(1).mean() < 0.01:
            break
    return rule
