"""Find the rows of a dataset that record an environment's reset, and not a real transition."""

from typing import Any

import numpy as np

from sb3_coherent_lktd.common import replay

#: Such rows must be found at this share of the episode ends. It is below 1 because there is none where one environment's rows
#: meet the next one's.
_MOST = 0.75
#: A row is taken for a reset if the observation changes this many times as much as in the step before it.
_JUMP = 3
#: Rewards of 0 in all candidate rows count as evidence of resets if their probability by chance is below this.
_CHANCE = 1e-3
#: Two kinds of step differ if their means are ``_ERRORS`` standard errors apart, in up to ``_COMPARED`` rows of each.
_ERRORS, _COMPARED = 3.5, 2000


def reset_rows(
    observations: Any, following: Any, rewards: np.ndarray, terminations: np.ndarray, truncations: np.ndarray
) -> np.ndarray:
    """Flag the rows in which one of Gymnasium's vector environments resets, on the step after an episode's end.

    Such a row starts from the episode's last observation, has a reward of 0, and has neither end flag set. A real step can
    look the same: in a continuing process that was only cut into episodes, or if an episode's last row leads to the next
    start.
    """
    ends, resets = terminations | truncations, np.zeros(len(rewards), bool)
    after = np.flatnonzero(ends[:-1]) + 1
    rows = after[~ends[after] & (rewards[after] == 0)]
    rows = rows[_distances(observations, rows, following, rows - 1) == 0] if len(rows) else rows
    if not len(rows) or len(rows) < _MOST * len(after):
        return resets
    jump, step = (_distances(observations, at, following, at).mean() for at in (rows, rows - 1))
    # The dataset's first observation is a start state. Whether it recurs as these rows' observation or as their next
    # observation shows on which side of them the episodes start.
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


def shifted_rows(observations: Any, following: Any, cut: np.ndarray, ordinary: np.ndarray) -> np.ndarray:
    """Flag the truncated rows whose next observation is the next episode's start, as when a table was shifted by one row.

    That also holds in a continuing process that was only cut into episodes, so the rows are flagged only if their changes of
    state differ from those of ordinary steps.
    """
    rows, shifted = np.flatnonzero(cut), np.zeros(len(cut), bool)
    others = np.flatnonzero(ordinary)[:: len(cut) // _COMPARED + 1]
    if not cut[:-1].any() or not len(others):
        return shifted
    leads_on = _distances(following, rows, observations, (rows + 1) % len(cut)) == 0
    if leads_on[rows < len(cut) - 1].mean() < _MOST:
        return shifted
    ours, usual = (_changes(observations, following, at) for at in (rows[leads_on][:_COMPARED], others))
    error = usual.std(0) * np.sqrt(1 / len(ours) + 1 / len(usual))
    shifted[rows] = (np.abs(ours.mean(0) - usual.mean(0)) > _ERRORS * error + 1e-6 * np.abs(usual).mean(0)).any()
    return shifted


def _changes(observations: Any, following: Any, rows: np.ndarray) -> np.ndarray:
    """Return (rows, numbers): the signed and the absolute changes of a subset of the features."""
    pairs = replay.rows(observations, rows), replay.rows(following, rows)
    parts = replay.each(lambda a, b: (b.astype(float) - a).reshape(len(a), -1)[:, :: a[0].size // 100 + 1], *pairs)
    changes = np.hstack([*parts.values()]) if isinstance(parts, dict) else parts
    return np.hstack([changes, np.abs(changes)])


def _distances(first: Any, first_rows: np.ndarray, second: Any, second_rows: np.ndarray) -> np.ndarray:
    pairs = replay.rows(first, first_rows), replay.rows(second, second_rows)
    parts = replay.each(lambda a, b: np.abs(a.astype(float) - b).reshape(len(a), -1).sum(1), *pairs)
    return np.sum([*parts.values()], 0) if isinstance(parts, dict) else parts
