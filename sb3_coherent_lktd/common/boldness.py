"""Decide which episodes are *bold*, with large and temporally correlated noise, and which are *calm*, with ordinary noise.

Bold noise finds a distant reward, but it ruins tasks that need fine control, such as balancing. So episodes are calm by
default, and a bold one follows an episode whose rewards gave the policy nothing to learn from. The decision depends only on
the past, so the likelihood of the actions can condition on it.
"""

from typing import Any

import numpy as np

from sb3_coherent_lktd.common.reward_signal import SignalDetector

#: The ``beta`` of a bold episode, whose noise thus stays correlated for about 50 steps
BOLD_BETA = 0.02
#: An episode's rewards are tested for a signal when it ends, or after ``LONGEST`` steps. One with fewer than ``SHORTEST``
#: steps is not tested, since it is too short for temporal correlation to matter.
LONGEST, SHORTEST = 1000, 10


def bold_betas(bold: np.ndarray, beta: float) -> np.ndarray:
    """Return the ``beta`` of each step, given which steps are bold and the ``beta`` of calm ones."""
    return np.where(bold, min(beta, BOLD_BETA), beta)


class Boldness:
    """Tracks the episodes of several environments, and says which are bold.

    :param most_in_a_row: How many bold episodes may follow one another. A calm one then follows, so that a signal which
        only calm episodes can find is not missed.
    """

    def __init__(self, n_envs: int, most_in_a_row: int) -> None:
        self.most_in_a_row, self._in_a_row = most_in_a_row, np.zeros(n_envs, dtype=int)
        self.bold = np.zeros(n_envs, dtype=bool)
        self._switched = np.zeros(n_envs, dtype=bool)
        self._episodes: list[list[tuple[float, list[float]]]] = [[] for _ in range(n_envs)]
        self._detectors = [SignalDetector() for _ in range(n_envs)]

    def restarts(self, episode_starts: np.ndarray) -> np.ndarray:
        """Return where the noise process must restart: at a new episode, and at a switch between calm and bold.

        Call it before each step.
        """
        for env in episode_starts.nonzero()[0]:
            self._episodes[env].clear()
        restarts = np.logical_or(self._switched, episode_starts)
        self._switched.fill(False)
        return restarts

    def record(self, actions: np.ndarray, rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Any]]) -> None:
        """Record a step. Where it completes an episode, decide whether the next one is bold."""
        for env, step in enumerate(zip(rewards.tolist(), actions.reshape(len(rewards), -1).tolist(), strict=True)):
            episode = self._episodes[env]
            episode.append(step)
            if dones[env] or len(episode) == LONGEST:
                terminated = dones[env] and not infos[env].get("TimeLimit.truncated", False)
                paid, taken = map(np.array, zip(*episode, strict=True))
                is_blank = len(episode) >= SHORTEST and not self._detectors[env].has_signal(
                    paid.astype(float), taken, terminated
                )
                self._in_a_row[env] = (self._in_a_row[env] + 1) * self.bold[env]
                bold = is_blank and self._in_a_row[env] < self.most_in_a_row
                self._switched[env], self.bold[env] = bold != self.bold[env], bold
                episode.clear()

    def calm_down(self) -> None:
        self._switched |= self.bold
        self.bold[:] = False
