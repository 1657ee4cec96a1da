"""A model of a table's behaviour policy, and a test of whether another policy's actions are out of distribution."""

import numpy as np
from scipy.spatial import distance

from sb3_coherent_lktd.tables.analysis.decisions import Decisions
from sb3_coherent_lktd.tables.analysis.features import ridge, some

#: The number of nearest decisions among which an action must occur, and the number of decisions at which that is tested
NEIGHBOURS, _QUERIES = 100, 300


class Behaviour:
    """A linear regression of the logged action on the state's features (a linear probability model if it is discrete)."""

    def __init__(self, decisions: Decisions) -> None:
        self._features, actions = decisions.action_features, decisions.actions
        taken, numbers, states = self._features.combinations(actions), actions[:, self._features.is_range], decisions.states
        self._shares = taken.mean(0)
        self._choosing = ridge(states, taken - self._shares, 1.0)
        # Each combination of discrete actions has its own intercept for the continuous actions.
        self._levels = taken.T @ numbers / taken.sum(0)[:, None]
        offsets = numbers - self._levels[taken.argmax(1)]
        self._slopes = ridge(states, offsets, 1.0)
        #: The residual standard deviation of the continuous actions
        self.scatter = (offsets - states @ self._slopes).std(0)

    def usual(self, states: np.ndarray) -> np.ndarray:
        return self.given(states, (self._shares + states @ self._choosing).argmax(1))

    def given(self, states: np.ndarray, combination: np.ndarray | int, offset: np.ndarray | float = 0.0) -> np.ndarray:
        """Return actions with the given discrete part, and with a continuous part near the behaviour policy's mean.

        :param combination: An index into ``ActionFeatures.common``.
        :param offset: The distance from that mean, in units of ``scatter``.
        """
        features = self._features
        numbers = (self._levels[combination] + states @ self._slopes).clip(features.low, features.high)
        return features.joined(numbers + offset * self.scatter, features.common[combination])


def unseen_share(decisions: Decisions, actions: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Return the share of decisions at which the policy's action is out of distribution.

    It is so if no decision in a similar state took that action. A continuous action needs logged actions on both sides of it.

    :param actions: (draws, n, dimensions)
    :param weights: How much each decision counts.
    """
    features, places = decisions.action_features, np.arange(len(decisions))
    known, chances = some(places), None if weights is None else weights.clip(0) / weights.clip(0).sum()
    asked = np.random.default_rng(0).choice(places, _QUERIES, p=chances)
    points = decisions.state_features.present(decisions.states)
    count = min(max(NEIGHBOURS, 8 * len(features.common)), max(len(known) // 4, 10), len(known))
    distances = distance.cdist(points[asked], points[known], "sqeuclidean")
    is_near = distances <= np.partition(distances, count - 1)[:, count - 1, None]
    logged, slack, found = decisions.actions[known], 0.01 * (features.high - features.low), []
    for draw in actions[:, asked]:
        is_alike = (draw[:, None, ~features.is_range] == logged[:, ~features.is_range]).all(2) & is_near
        is_seen = is_alike.any(1)
        for column, margin in zip(np.flatnonzero(features.is_range), slack, strict=True):
            gaps = logged[:, column] - draw[:, None, column]
            is_seen &= (is_alike & (gaps <= margin)).any(1) & (is_alike & (gaps >= -margin)).any(1)
        found.append(is_seen)
    return 1 - float(np.mean(found))
