"""Find the rows in which one of Gymnasium's vector environments resets, on the step after an episode's end."""

from typing import Any

import numpy as np

from sb3_coherent_lktd.common import replay

#: The share of the ends that such a row has to follow. Where one environment's rows meet the next one's, there is none.
_MOST = 0.75
#: A reset is a jump, if it is this many times as long as the step before it.
_JUMP = 3
#: The chance below which rewards of 0 on all of those rows are no coincidence
_CHANCE = 1e-3


def reset_rows(
    observations: Any, following: Any, rewards: np.ndarray, terminations: np.ndarray, truncations: np.ndarray
) -> np.ndarray:
    """Return a flag for each row. A reset leads on from an episode's last observation, pays nothing, and ends nothing.

    A real step can look the same: in a process that is only cut into pieces, or if an end's row leads to the next start.
    """
    ends, resets = terminations | truncations, np.zeros(len(rewards), bool)
    after = np.flatnonzero(ends[:-1]) + 1
    rows = after[~ends[after] & (rewards[after] == 0)]
    rows = rows[_distances(observations, rows, following, rows - 1) == 0] if len(rows) else rows
    if not len(rows) or len(rows) < _MOST * len(after):
        return resets
    jump, step = (_distances(observations, at, following, at).mean() for at in (rows, rows - 1))
    # The log's first observation is a start, so it shows on which side of these rows the starts are.
    before, beyond = (
        np.count_nonzero(_distances(observations, 0 * rows, side, rows) == 0) for side in (observations, following)
    )
    if terminations[rows - 1].any():
        resets[rows] = beyond > before or (beyond == before and jump >= step)
    else:
        resets[rows] = jump > _JUMP * step or (
            beyond >= before and np.mean(np.delete(rewards, rows) == 0) ** len(rows) < _CHANCE and jump >= step
        )
    return resets


def _distances(first: Any, first_rows: np.ndarray, second: Any, second_rows: np.ndarray) -> np.ndarray:
    pairs = replay.rows(first, first_rows), replay.rows(second, second_rows)
    parts = replay.each(lambda a, b: np.abs(a.astype(float) - b).reshape(len(a), -1).sum(1), *pairs)
    return np.sum([*parts.values()], 0) if isinstance(parts, dict) else parts
