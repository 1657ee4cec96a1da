"""The features in which a Q-value is linear: Q(s, a) = state(s)·θ + (action(a) ⊗ context(s))·θ′."""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy import linalg
from scipy.spatial import distance

from sb3_coherent_lktd.tables.schema import Column, Schema

#: The maximum number of spline knots for one column at each level of flexibility, and for all columns together
_KNOTS, MAX_SPLINES = (2, 4, 10), 60
MOST_FLEXIBLE = len(_KNOTS) - 1
#: The maximum number of Gaussian kernels, and of features that are multiplied in pairs
MAX_KERNELS, MAX_PAIRED = 30, 10
#: The maximum number of products of an action feature and a state feature
MAX_PRODUCTS = 160
#: The maximum number of discrete actions that get their own indicator. Rarer ones are pooled.
MAX_CHOICES = 60
#: The default number of rows that :func:`some` samples
_SAMPLE = 5000


def some(rows: np.ndarray, count: int = _SAMPLE) -> np.ndarray:
    """Return a random sample of the rows. Taking every nth row could fall in step with a cycle."""
    return rows if len(rows) <= count else rows[np.sort(np.random.default_rng(0).choice(len(rows), count, replace=False))]


def hats(values: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return the linear B-splines on the knots, except the two at the ends, which the constant and linear features replace."""
    columns = [np.interp(values, knots, heights) for heights in np.eye(len(knots))[1:-1]]
    return np.array(columns).reshape(-1, len(values)).T


def _spans(columns: Sequence[Column]) -> list[np.ndarray]:
    return np.split(np.arange(sum(column.width for column in columns)), np.cumsum([column.width for column in columns])[:-1])


class Curves:
    """Nonlinear features of a row's standardized observations. Their number grows with the rows."""

    def __init__(self, sample: np.ndarray, is_amount: np.ndarray, has_several: bool, count: int, flexibility: int) -> None:
        """Choose the spline knots, the kernel centres and the pairs from a sample of the rows.

        :param has_several: Whether the features come from several columns. If not, kernels and pairs are left out, because
            splines or indicators already span the functions of one column.
        """
        most = min(count ** (1 / 3) / 2, 2 + MAX_SPLINES / max(is_amount.sum(), 1), _KNOTS[flexibility])
        levels = np.linspace(0, 1, int(max(most, 2)))
        self._knots = {
            place: np.unique(np.quantile(sample[:, place], levels, method="lower")) for place in np.flatnonzero(is_amount)
        }
        room = int(np.sqrt(count) / 3) * has_several
        self._centres, self._width = _centres(sample, min(room, MAX_KERNELS) * (flexibility == MOST_FLEXIBLE))
        paired = min(sample.shape[1], MAX_PAIRED, room) * (flexibility > 0)
        self._pairs = np.array([*itertools.combinations(range(paired), 2)], int).reshape(-1, 2).T

    def __call__(self, present: np.ndarray) -> np.ndarray:
        splines = [hats(present[:, place], knots) for place, knots in self._knots.items()]
        kernels = np.exp(-0.5 * distance.cdist(present, self._centres, "sqeuclidean") / self._width**2)
        return np.hstack([*splines, kernels, present[:, self._pairs[0]] * present[:, self._pairs[1]]])


class StateFeatures:
    """The state features: a constant, the observations, their first lag, curves, further lags and the expected action, in
    order.

    The expected action (the propensity score) is fitted on the most flexible curves, and is also multiplied by the
    observations. That keeps an effect of the state that the chosen curves miss from being credited to the action.

    A column with very many categories is left out, because it has fixed effects instead.

    :param taken: The features of the logged actions.
    :param flexibility: 0 for no curves, 1 for coarse splines and products of pairs, and 2 for fine splines and kernels too.
    """

    def __init__(self, schema: Schema, observations: np.ndarray, taken: np.ndarray, flexibility: int) -> None:
        varies, self.flexibility = observations.min(0) < observations.max(0), flexibility
        pairs = zip(schema.observations, _spans(schema.observations), strict=True)
        #: For each (column, lag) that is used, the indices of its features in the observations
        self.places = {
            (column.name, column.lag): span[varies[span]]
            for column, span in pairs
            if not column.is_hashed and varies[span].any()
        }
        self._now, self._latest, self._earlier = (
            np.array([place for (_, lag), span in self.places.items() if min(lag, 2) == age for place in span], int)
            for age in range(3)
        )
        is_flag = ((observations == 0) | (observations == 1)).all(0)
        self._shift = observations.mean(0, dtype=float)
        self._scale = np.where(is_flag | ~varies, 1, observations.std(0, dtype=float))
        present, has_several = (
            ((observations - self._shift) / self._scale)[:, self._now],
            sum(not lag for _, lag in self.places) > 1,
        )
        #: The nonlinear features for each level of flexibility
        self.curves = [
            Curves(some(present), ~is_flag[self._now], has_several, len(present), level) for level in range(len(_KNOTS))
        ]
        self._curve_means = self.curves[flexibility](some(present)).mean(0)
        flexible = np.hstack([present, self.curves[-1](present)])
        self._flexible_means = flexible.mean(0)
        self._propensity = ridge(flexible - self._flexible_means, taken, penalty=1.0)

    def present(self, states: np.ndarray) -> np.ndarray:
        """Return the part of the state features that holds the row's own standardized observations."""
        return states[:, 1 : 1 + len(self._now)]

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        scaled = (observations - self._shift) / self._scale
        present = scaled[:, self._now]
        curves = self.curves[self.flexibility](present) - self._curve_means
        parts = [np.ones((len(present), 1)), present, scaled[:, self._latest], curves, scaled[:, self._earlier]]
        if self.flexibility < MOST_FLEXIBLE:
            expected = (np.hstack([present, self.curves[-1](present)]) - self._flexible_means) @ self._propensity
            parts.append(products(expected, np.hstack(parts[:2])[:, : max(MAX_PRODUCTS // 4 // expected.shape[1], 1)]))
        return np.hstack(parts)

    def context_size(self, action_size: int) -> int:
        """Return how many of the first features an action's effect may depend on."""
        size = 1 + len(self._now) + len(self._latest) + len(self._curve_means)
        return min(size, max(MAX_PRODUCTS // max(action_size, 1), 1))


def ridge(features: np.ndarray, targets: np.ndarray, penalty: float = 1e-2) -> np.ndarray:
    return np.linalg.solve(features.T @ features + penalty * np.eye(features.shape[1]), features.T @ targets)


def _centres(points: np.ndarray, count: int) -> tuple[np.ndarray, float]:
    """Return points that are spread over the data, as k-means++ picks them, and a width that makes their kernels overlap."""
    rng, squares, chosen = np.random.default_rng(0), np.ones(len(points)), list[int]()
    while len(chosen) < count and squares.any():
        chosen.append(rng.choice(len(points), p=squares / squares.sum()))
        new = np.square(points - points[chosen[-1]]).sum(1)
        squares = np.minimum(squares, new) if len(chosen) > 1 else new
    centres = points[chosen]
    return centres, 1.5 * np.median(np.sort(distance.cdist(centres, centres))[:, 1]) if len(chosen) > 1 else 1.0


class ActionFeatures:
    """The action features: indicators for discrete actions, and a cubic polynomial for continuous ones.

    If the discrete columns have few combinations, those are encoded, and otherwise each column's options are. The features are
    centred, so features of 0 stand for the average logged action.
    """

    def __init__(self, schema: Schema, actions: np.ndarray) -> None:
        #: Which action columns are continuous
        self.is_range = np.array([column.values is None for column in schema.actions])
        numbers, chosen = actions[:, self.is_range], actions[:, ~self.is_range].astype(int)
        self.low, self.high = numbers.min(0), numbers.max(0)
        distinct, counts = np.unique(chosen, axis=0, return_counts=True)
        #: The commonest logged combinations of the discrete columns. Without such columns there is one, which is empty.
        self.common = distinct[np.argsort(-counts, kind="stable")[:MAX_CHOICES]]
        self._is_joint = len(distinct) <= MAX_CHOICES // 3
        self._options = [np.argsort(-np.bincount(part), kind="stable")[:MAX_CHOICES] for part in chosen.T]
        self._means = np.zeros(1)
        self._means = self(actions).mean(0)

    @property
    def size(self) -> int:
        return len(self._means)

    def __call__(self, actions: np.ndarray) -> np.ndarray:
        numbers, chosen = actions[:, self.is_range], actions[:, ~self.is_range]
        parts = [self._polynomial(numbers)] if numbers.shape[1] else []
        parts += [self._flags(chosen)] if chosen.shape[1] else []
        if len(parts) == 2:  # The best continuous action may depend on the discrete one.
            parts.append(products(parts[0][:, : 2 * numbers.shape[1]], parts[1])[:, :MAX_CHOICES])
        return np.hstack(parts) - self._means

    def combinations(self, actions: np.ndarray) -> np.ndarray:
        """Return (n, common combinations), true at each action's own."""
        return (actions[:, None, ~self.is_range] == self.common).all(2)

    def joined(self, numbers: np.ndarray, chosen: np.ndarray) -> np.ndarray:
        """Assemble actions from (n, ranges) continuous parts, and a discrete combination for all rows or one for each."""
        actions = np.empty((len(numbers), len(self.is_range)), float if self.is_range.any() else int)
        actions[:, self.is_range], actions[:, ~self.is_range] = numbers.clip(self.low, self.high), chosen
        return actions

    def _polynomial(self, numbers: np.ndarray) -> np.ndarray:
        # A polynomial extrapolates badly, so it is held constant beyond the logged range.
        x = 2 * (numbers.clip(self.low, self.high) - self.low) / np.where(self.high > self.low, self.high - self.low, 1) - 1
        first, second = np.triu_indices(x.shape[1], 1)
        return np.hstack([x, x**2, x**3, (x[:, first] * x[:, second])[:, :MAX_CHOICES]])

    def _flags(self, chosen: np.ndarray) -> np.ndarray:
        if not self._is_joint:
            return np.hstack([part[:, None] == options for part, options in zip(chosen.T, self._options, strict=True)])
        found = (chosen[:, None] == self.common).all(2)
        # Helmert contrasts need one feature fewer than indicators, and treat all discrete actions symmetrically.
        return found @ linalg.helmert(len(self.common)).T if len(self.common) > 1 else found


def products(actions: np.ndarray, contexts: np.ndarray) -> np.ndarray:
    """Return each row's Kronecker product."""
    return (actions[:, :, None] * contexts[:, None]).reshape(len(contexts), actions.shape[1] * contexts.shape[1])
