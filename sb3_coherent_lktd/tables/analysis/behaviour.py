"""What the log usually does in a state, and whether it has tried what a policy does there."""

import numpy as np
from scipy.spatial import distance

from sb3_coherent_lktd.tables.analysis.decisions import Decisions
from sb3_coherent_lktd.tables.analysis.features import ridge, some

#: The similar decisions among which an action must occur, and the decisions at which that is looked into
NEIGHBOURS, _QUERIES = 100, 300


class Behaviour:
    """A regression of the action on the state's features. For choices it is a linear probability model."""

    def __init__(self, decisions: Decisions) -> None:
        self._features, actions = decisions.action_features, decisions.actions
        targets = actions if self._features.is_range else (actions[:, None] == self._features.common).all(2)
        self._mean = targets.mean(0)
        self._coefficients = ridge(decisions.states, targets - self._mean, 1.0)
        #: For ranges, the standard deviation of the logged actions around the usual ones
        self.scatter = (targets - self._mean - decisions.states @ self._coefficients).std(0)

    def usual(self, states: np.ndarray) -> np.ndarray:
        found, features = self._mean + states @ self._coefficients, self._features
        return found.clip(features.low, features.high) if features.is_range else features.common[found.argmax(1)]


def unseen_share(decisions: Decisions, actions: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Return the share of decisions at which no similar one has the policy's action, or for a range one on each side of it.

    :param actions: (draws, n, dimensions)
    :param weights: How much each decision counts.
    """
    features, places = decisions.action_features, np.arange(len(decisions))
    known, chances = some(places), None if weights is None else weights.clip(0) / weights.clip(0).sum()
    asked = np.random.default_rng(0).choice(places, _QUERIES, p=chances)
    points = decisions.state_features.present(decisions.states)
    count = min(max(NEIGHBOURS, 0 if features.is_range else 8 * len(features.common)), max(len(known) // 4, 10), len(known))
    distances = distance.cdist(points[asked], points[known], "sqeuclidean")
    is_near = distances <= np.partition(distances, count - 1)[:, count - 1, None]
    logged, chosen = decisions.actions[known], actions[:, asked]
    if not features.is_range:
        return 1 - float(np.mean([((draw[:, None] == logged).all(2) & is_near).any(1) for draw in chosen]))
    slack = 0.01 * (features.high - features.low)
    low, high = (np.array([extreme(logged[near], 0) for near in is_near]) for extreme in (np.min, np.max))
    return float(((chosen < low - slack) | (chosen > high + slack)).any(2).mean())
