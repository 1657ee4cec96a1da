"""The tests from which the specification and the checks are made. Each returns p-values."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

#: The level at which the regression is extended, and at which a check fails
LEVEL = 0.01


def of_slopes(regressors: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Test whether each of (n, k) regressors predicts errors that are uncorrelated over time.

    The variance is the larger of the classical one and White's, which alone is too small if a few rows dominate.
    """
    squares = np.square(regressors)
    sizes, sums = squares.sum(0) + 1e-300, errors @ regressors
    residuals = errors[:, None] - regressors * (sums / sizes)
    variances = np.maximum(sizes * errors.var(), np.einsum("ij,ij->j", squares, np.square(residuals)))
    return 2 * special.ndtr(-np.abs(sums) / np.sqrt(variances + 1e-300))


def of_all_slopes(regressors: np.ndarray, errors: np.ndarray) -> float:
    """Test whether (n, k) regressors together predict the errors: the score test that allows for unequal variances."""
    scores = regressors * errors[:, None]
    squares, directions = np.linalg.eigh(scores.T @ scores)
    is_kept = squares > 1e-8 * max(squares.max(initial=0), errors.var())
    statistic = (np.square(scores.sum(0) @ directions[:, is_kept]) / squares[is_kept]).sum()
    return float(special.chdtrc(is_kept.sum(), statistic)) if is_kept.any() else 1.0


def of_groups(labels: np.ndarray, errors: np.ndarray) -> float:
    """Test whether errors that share a label are correlated, by the sum of their pairwise products.

    Unlike an analysis of variance, it stays valid if the errors have unequal variances, or if they affect the size of a group.
    """
    sums, squares, fourths = (np.bincount(labels, errors**power) for power in (1, 2, 4))
    pairs = squares**2 - fourths
    if (variance := 2 * pairs.sum()) <= 0:
        return 1.0
    # The statistic is skewed, so it is compared with a chi-squared distribution. Its degrees of freedom are the effective
    # number of groups.
    freedom = np.sqrt(pairs.clip(0)).sum() ** 2 / pairs.sum()
    return float(special.chdtrc(freedom, max(freedom + (sums**2 - squares).sum() * np.sqrt(2 * freedom / variance), 0)))


def least(p_values: ArrayLike) -> float:
    """Return the least of some p-values, with Bonferroni's correction."""
    return min(float(np.min(p_values, initial=1.0)) * max(np.size(p_values), 1), 1.0)
