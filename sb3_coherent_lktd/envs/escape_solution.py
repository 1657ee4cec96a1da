"""The optimal Q-values of the indoor escape task, and the LKTD paper's scores against them."""

import functools

import numpy as np
from numpy.typing import ArrayLike

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.envs.escape import GOAL, MAX_STEP, MOVES
from sb3_coherent_lktd.posterior import metrics
from sb3_coherent_lktd.posterior.predictor import EnsemblePredictor

#: The number of cells along each side for value iteration. With this number, the goal's edge and the longest step are whole
#: numbers of cells, and each of the paper's grid centres is also the centre of a cell.
CELLS = 410


def grid_centres() -> np.ndarray:
    """Return the centres of the paper's 10 x 10 grid, (99, 2), row by row and without the last, which is the goal."""
    centres = (np.arange(10) + 0.5) / 10
    return np.stack(np.meshgrid(centres, centres), axis=-1).reshape(-1, 2)[:-1].astype(np.float32)


def optimal_q(states: ArrayLike, gamma: float = 0.9) -> np.ndarray:
    """Return Q*, (..., 4), for states (..., 2), with no time limit. It is 0 in the goal, and accurate to about 0.01."""
    points = np.asarray(states, dtype=float)
    if points.shape[-1:] != (2,) or not ((points >= 0) & (points <= 1)).all():
        raise ValueError(f"`states` must be points (x, y) of the unit square, but got {points!r}.")
    cells = np.minimum((points * CELLS).astype(int), CELLS - 1)
    return _value_iteration(checks.fraction("gamma", gamma))[cells[..., 0], cells[..., 1]].copy()


def optimal_probabilities(states: ArrayLike) -> np.ndarray:
    """Return the mean optimal policy probability: half north and half east, except along the top and right walls."""
    return metrics.optimal_probabilities(optimal_q(states))


def score_escape(model: EnsemblePredictor, level: float = 0.95) -> dict[str, np.ndarray]:
    """Return :func:`sb3_coherent_lktd.posterior.metrics.score` over the grid centres, at the model's own discount."""
    centres, normalizer = grid_centres(), model._owner.get_vec_normalize_env()
    if normalizer and normalizer.norm_reward:
        checks.refuse("norm_reward", True, "False in the model's VecNormalize, or its Q-values are not in the task's units")
    q = model.predict_q(centres, level, raw=normalizer is not None)
    return metrics.score(q, optimal_q(centres, model._owner.gamma))


@functools.lru_cache(maxsize=4)
def _value_iteration(gamma: float) -> np.ndarray:
    """Return Q* at the centres of the cells, as (x, y, actions)."""
    in_goal = np.s_[round(GOAL * CELLS) :, round(GOAL * CELLS) :]
    values = np.zeros((CELLS, CELLS))
    while True:
        q = np.stack([gamma * _mean_ahead(values, axis, sign) - 1 for axis, sign in MOVES])
        q[:, in_goal[0], in_goal[1]] = 0
        values, before = q.max(0), values
        if np.abs(values - before).max() < 1e-9:
            return np.moveaxis(q, 0, -1)


def _mean_ahead(values: np.ndarray, axis: int, sign: int) -> np.ndarray:
    """Return the expected value after a step along an axis.

    A step starts at the centre of a cell, so the first and the last cell in its range each count half.
    """
    reach = round(MAX_STEP * CELLS)
    line = np.pad(np.moveaxis(values, axis, 0)[::sign], ((0, reach), (0, 0)), mode="edge")
    integral = line.cumsum(0) - line / 2
    return np.moveaxis(((integral[reach:] - integral[:-reach]) / reach)[::sign], 0, axis)
