"""The parts of a reward that no decision changes: fixed effects of episodes and times, and autocorrelated errors."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse

from sb3_coherent_lktd.tables.analysis.decisions import Decisions


@dataclass(frozen=True)
class Adjustments:
    """The fixed effects and the autocorrelation that the regression adjusts for."""

    #: Whether each episode has a fixed effect
    by_episode: bool
    #: The number of knots of a linear spline in time. With a knot at every time, each period has a fixed effect.
    knots: int
    #: The lengths of the seasonal cycles, in ticks. Each position in a cycle has a fixed effect.
    seasons: tuple[int, ...] = ()
    #: The coefficients of the errors' autoregression
    autoregression: tuple[float, ...] = ()


def indicators(labels: np.ndarray) -> sparse.csr_array:
    """Return the (n, distinct labels) one-hot matrix of the labels."""
    places = np.unique(labels, return_inverse=True)[1]
    return sparse.csr_array((np.ones(len(places)), (np.arange(len(places)), places)))


def _time_spline(ticks: np.ndarray, count: int) -> sparse.csr_array:
    distinct = np.unique(ticks)
    knots = distinct if count >= len(distinct) else np.unique(np.quantile(distinct, np.linspace(0, 1, count)))
    left, share = np.divmod(np.interp(ticks, knots, np.arange(len(knots))), 1)
    rows, columns = np.tile(np.arange(len(ticks)), 2), np.concatenate([left, np.minimum(left + 1, len(knots) - 1)])
    return sparse.csr_array((np.concatenate([1 - share, share]), (rows, columns.astype(int))))


def _whitening(decisions: Decisions, coefficients: tuple[float, ...]) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the matrix that subtracts each row's autoregressive prediction, and the rows that have enough lags for that."""
    size, order = len(decisions), len(coefficients)
    is_kept = (decisions.positions >= order) & (decisions.rows - np.roll(decisions.rows, order) == order)
    kept = np.flatnonzero(is_kept)
    columns = (kept[:, None] - np.arange(order + 1)).ravel()
    entries = np.tile(np.append(1, np.negative(coefficients)), len(kept))
    return sparse.csr_array((entries, columns, np.arange(len(kept) + 1) * (order + 1)), (len(kept), size)), kept


class Effects:
    """The linear maps that remove the autocorrelation and the fixed effects. All but ``whitening`` act on whitened rows."""

    def __init__(self, decisions: Decisions, adjustments: Adjustments) -> None:
        self.whitening, self.kept = _whitening(decisions, adjustments.autoregression)
        self._by_episode = adjustments.by_episode
        groups = np.unique(decisions.episodes[self.kept] * self._by_episode, return_inverse=True)[1]
        self._groups, self._members, self._sizes = groups, sparse.csr_array(indicators(groups).T), np.bincount(groups)
        labels = [*(decisions.ticks % length for length in adjustments.seasons), *decisions.words.T]
        parts = [_time_spline(decisions.ticks, adjustments.knots), *map(indicators, labels)]
        self._design = self.whitening @ sparse.hstack(parts, "csr")
        # Episodes may be very many, so their effects are taken out by subtracting means, and only the others are solved for.
        sums = self._members @ self._design
        gram = (self._design.T @ self._design).toarray()
        ridge = 1e-9 * gram.diagonal().max() * np.eye(len(gram))
        self._factor = linalg.cho_factor(gram - (sums.T @ sums.multiply(1 / self._sizes[:, None])).toarray() + ridge)
        #: The degrees of freedom that the effects take
        self.count = len(self._sizes) + len(gram) - len(parts)

    def _demeaned(self, values: np.ndarray) -> np.ndarray:
        return values - ((self._members @ values).T / self._sizes).T[self._groups]

    def remove(self, values: np.ndarray) -> np.ndarray:
        """Return the residuals of a regression on the effects."""
        coefficients = linalg.cho_solve(self._factor, self._design.T @ self._demeaned(values), check_finite=False)
        return self._demeaned(values - self._design @ coefficients)

    def instruments(self, values: np.ndarray) -> np.ndarray:
        """Return (n, k) instruments for some features, that are orthogonal to the effects.

        Subtracting an episode's mean would mix later states into the instruments, and those depend on the present error
        (Nickell's bias). So a feature is compared with its mean over the earlier rows, and an error with its mean over
        the later ones (forward orthogonal deviations). The second step is applied here in its transposed form.
        """
        if not self._by_episode:
            return self.remove(values)
        first = (self._sizes.cumsum() - self._sizes)[self._groups]
        before = (np.arange(len(values)) - first)[:, None]
        after = self._sizes[self._groups, None] - 1 - before

        def sum_before(part: np.ndarray) -> np.ndarray:
            sums = part.cumsum(0) - part
            return sums - sums[first]

        values = values - values.mean(0)
        shares = (values - sum_before(values) / (before + 1)) * ((after > 0) / (after + 1))
        return self.remove(shares * after - sum_before(shares))
