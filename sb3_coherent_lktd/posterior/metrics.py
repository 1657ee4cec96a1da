"""Score an ensemble against Q-values that are known."""

import numpy as np

from sb3_coherent_lktd.posterior.summary import QPosterior


def optimal_probabilities(values: np.ndarray, tolerance: float = 1e-6) -> np.ndarray:
    """Return the mean optimal policy probability: equal shares for the actions whose value, (..., actions), is highest."""
    optimal = values >= values.max(-1, keepdims=True) - tolerance
    return optimal / optimal.sum(-1, keepdims=True)


def score(q: QPosterior, values: np.ndarray) -> dict[str, np.ndarray]:
    """Return the LKTD paper's metrics and two more, each as one mean over the observations for each action.

    - ``mse``: of the mean Q-value.
    - ``vote_mse``: of the vote shares, against :func:`optimal_probabilities`.
    - ``soar``: the sub-optimal action rate, an action's vote share where it is not optimal. NaN if it always is.
    - ``coverage`` and ``width``: of the intervals.
    - ``interval_score``: the width, and 2 / (1 - level) times the distance by which an interval misses. Lower is better
      (Gneiting and Raftery, 2007, *Strictly Proper Scoring Rules, Prediction, and Estimation*).

    :param q: What ``predict_q`` returned for a batch.
    :param values: (batch, actions), the true Q-values.
    """
    values = np.asarray(values)
    if values.ndim != 2 or values.shape != q.mean.shape:
        raise ValueError(
            f"`values` and the Q-values must both be (batch, actions), but are {values.shape} and {q.mean.shape}."
        )
    probabilities = optimal_probabilities(values)
    wrong, miss = probabilities == 0, np.maximum(q.lower - values, 0) + np.maximum(values - q.upper, 0)
    with np.errstate(invalid="ignore"):
        soar = (q.votes * wrong).sum(0) / wrong.sum(0)
    return {
        "mse": np.square(q.mean - values).mean(0),
        "vote_mse": np.square(q.votes - probabilities).mean(0),
        "soar": soar,
        "coverage": (miss == 0).mean(0),
        "width": (q.upper - q.lower).mean(0),
        "interval_score": (q.upper - q.lower + 2 / (1 - q.level) * miss).mean(0),
    }
