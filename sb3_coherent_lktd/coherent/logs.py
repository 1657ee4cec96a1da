"""Statistics that show what the exploration is doing."""

from collections import defaultdict

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.logger import Logger


class ExplorationLog:
    """Running statistics of the actions taken since the last :meth:`clear`.

    A2C's rollouts are too short to give an autocorrelation each, so sums are kept across rollouts.
    """

    def __init__(self, action_space: spaces.Space) -> None:
        self.action_space = action_space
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
    ) -> None:
        """Add consecutive steps.

        :param actions: (steps, envs, actions), not yet clipped.
        :param noise: (steps, envs, actions), the Gaussian's distance from its mean.
        :param coherent_variance: (steps, envs, actions), the variance that comes from the weights.
        :param action_variance: (actions,), the independent variance.
        :param episode_starts: (steps, envs). A pair of steps counts only within an episode.
        """
        variance = coherent_variance + action_variance
        self._sums["steps"] += variance.size
        self._sums["share"] += float((coherent_variance / variance).sum())

        steps = np.stack([noise / np.sqrt(variance), self._within_range(actions)], axis=2)
        paired = ~episode_starts
        if self._last_step is None or self._last_step.shape != steps[:1].shape:
            self._last_step, paired[0] = steps[:1], False
        before, after = np.concatenate([self._last_step, steps[:-1]])[paired], steps[paired]
        self._last_step = steps[-1:]

        self._sums["pairs"] += after[:, 0].size
        self._sums["product"] += float((before[:, 0] * after[:, 0]).sum())
        self._sums["square"] += float((before[:, 0] ** 2 + after[:, 0] ** 2).sum()) / 2
        self._sums["change"] += float(np.square(after[:, 1] - before[:, 1]).sum())

    def record(self, logger: Logger, weight_std: np.ndarray, action_std: np.ndarray) -> None:
        logger.record("rollout/weight_std", float(weight_std.mean()))
        logger.record("rollout/action_std", float(action_std.mean()))
        if self._sums["steps"] > 0:
            logger.record("rollout/coherent_share", self._sums["share"] / self._sums["steps"])
        if self._sums["square"] > 0:
            logger.record("rollout/noise_autocorrelation", self._sums["product"] / self._sums["square"])
        if self._sums["pairs"] > 0 and isinstance(self.action_space, spaces.Box):
            logger.record("rollout/continuity_cost", self._sums["change"] / self._sums["pairs"])

    def _within_range(self, actions: np.ndarray) -> np.ndarray:
        """Express the actions that a Box environment received in units of its range."""
        if not isinstance(self.action_space, spaces.Box):
            return actions
        low, high = self.action_space.low.ravel(), self.action_space.high.ravel()
        return np.clip(actions, low, high) / np.where(high > low, high - low, 1)
