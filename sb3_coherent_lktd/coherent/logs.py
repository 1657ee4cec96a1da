"""Metrics that describe the exploration noise."""

from collections import defaultdict

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.logger import Logger


class ExplorationLog:
    """Running statistics of the actions taken since the last :meth:`clear`.

    A2C's rollouts are too short to estimate an autocorrelation from, so the sums accumulate across rollouts.
    """

    def __init__(self, action_space: spaces.Space) -> None:
        self._range = None
        if isinstance(action_space, spaces.Box):
            low, high = action_space.low.ravel(), action_space.high.ravel()
            self._range = low, high, np.where(high > low, high - low, 1)
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._last_step: np.ndarray | None = None

    def clear(self) -> None:
        self._sums.clear()

    def update(
        self,
        actions: np.ndarray,
        noise: np.ndarray,
        coherent_variance: np.ndarray,
        action_variance: np.ndarray,
        episode_starts: np.ndarray,
        bold: np.ndarray | bool = False,
    ) -> None:
        """Add consecutive steps.

        :param actions: (steps, envs, actions), not yet clipped.
        :param noise: (steps, envs, actions), the Gaussian sample's offset from its mean.
        :param coherent_variance: (steps, envs, actions), the variance that comes from the weights.
        :param action_variance: (actions,) or (steps, envs, actions), the independent variance.
        :param episode_starts: (steps, envs). A pair of steps counts only within an episode.
        :param bold: (steps, envs)
        """
        variance = coherent_variance + action_variance
        self._sums["steps"] += variance.size
        self._sums["share"] += float((coherent_variance / variance).sum())
        self._sums["bold"] += np.count_nonzero(bold) * noise.shape[2]

        # `steps` holds each step's standardized noise and action. Row 0 is the last step of the previous call.
        steps = np.empty((len(noise) + 1, noise.shape[1], 2, noise.shape[2]))
        steps[1:, :, 0], steps[1:, :, 1], paired = noise / np.sqrt(variance), self._within_range(actions), ~episode_starts
        if self._last_step is None or self._last_step.shape != steps.shape[1:]:
            paired[0] = False
        else:
            steps[0] = self._last_step
        self._last_step, before, after = steps[-1], steps[:-1][paired], steps[1:][paired]

        first, second, change = before[:, 0].ravel(), after[:, 0].ravel(), (after[:, 1] - before[:, 1]).ravel()
        self._sums["pairs"] += len(first)
        self._sums["product"] += float(first @ second)
        self._sums["square"] += float(first @ first + second @ second) / 2
        self._sums["change"] += float(change @ change)

    def record(self, logger: Logger, weight_std: np.ndarray, action_std: np.ndarray) -> None:
        logger.record("rollout/weight_std", float(weight_std.sum()) / weight_std.size)
        logger.record("rollout/action_std", float(action_std.sum()) / action_std.size)
        if self._sums["steps"] > 0:
            logger.record("rollout/coherent_share", self._sums["share"] / self._sums["steps"])
            logger.record("rollout/bold_share", self._sums["bold"] / self._sums["steps"])
        if self._sums["square"] > 0:
            logger.record("rollout/noise_autocorrelation", self._sums["product"] / self._sums["square"])
        if self._sums["pairs"] > 0 and self._range is not None:
            logger.record("rollout/continuity_cost", self._sums["change"] / self._sums["pairs"])

    def _within_range(self, actions: np.ndarray) -> np.ndarray:
        """Clip Box actions as the environment received them, and divide by the width of the action range."""
        if self._range is None:
            return actions
        low, high, width = self._range
        return np.minimum(np.maximum(actions, low), high) / width
