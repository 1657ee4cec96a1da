"""How far an agent may depart from the teacher that it has taken over from, judged by the returns of its episodes."""

import math
from dataclasses import dataclass

import numpy as np

from sb3_coherent_lktd.agents.config import TakeoverConfig
from sb3_coherent_lktd.common.boldness import LONGEST

#: The largest radius. At this size the pull towards the teacher is negligible.
_MAX_RADIUS = 20.0


@dataclass
class Trust:
    """The radius of a trust region around the teacher.

    The critics say which way to depart, but they overestimate the actions that were optimized against them. So real returns
    say how far: the radius grows while the episodes do as well as the teacher's did, and shrinks when they do not.
    """

    #: Roughly how far continuous actions, scaled to [-1, 1], may move from the teacher's where the critics agree
    radius: float
    #: The updates since the takeover began
    updates: float = 0
    #: The teacher's episodes: their number, their mean return, and the sum of the returns' squared deviations from that mean
    episodes: float = 0
    mean: float = 0.0
    squares: float = 0.0

    def __post_init__(self) -> None:
        #: The return and the steps of each environment's episode so far
        self._running = np.zeros((2, 0))

    def is_settling(self, config: TakeoverConfig) -> bool:
        """Whether the critics are still learning the teacher's values, so that the policy has to wait."""
        return self.updates <= config.settling_updates

    def trial_chance(self, config: TakeoverConfig) -> float:
        """Return the probability that a step tries another discrete action."""
        return min(config.first_trials * self.radius / config.least_radius, config.most_trials)

    def required_lead(self, config: TakeoverConfig) -> float:
        """Return the advantage, in standard deviations over the members, that another discrete action must have."""
        return math.inf if self.is_settling(config) else config.takeover_lead / math.sqrt(min(self.radius, 1.0))

    def record(self, starts: np.ndarray, rewards: np.ndarray, dones: np.ndarray, config: TakeoverConfig) -> None:
        """Record one step of all environments. ``starts`` is true for those in which this step began an episode."""
        if self._running.shape[1] != len(rewards):
            self._running = np.zeros((2, len(rewards)))
        self._running[:, np.asarray(starts, bool)] = 0
        self._running += rewards, np.ones(len(rewards))
        for env in np.flatnonzero(dones | (self._running[1] == LONGEST)):
            total, steps = self._running[:, env].tolist()
            self._judge(total, steps, config)
            self._running[:, env] = 0

    def _judge(self, total: float, steps: float, config: TakeoverConfig) -> None:
        if self.is_settling(config) or self.episodes < 2:
            self.episodes += 1
            change = total - self.mean
            self.mean += change / self.episodes
            self.squares += change * (total - self.mean)
            return
        # A return within 1% of the teacher's counts as equal, even if the teacher's never varies.
        std = math.hypot(math.sqrt(self.squares / (self.episodes - 1)), 0.01 * self.mean) or 1.0
        lead = min(max((total - self.mean) / std, -3.0), 3.0) + config.tolerated_loss
        radius = self.radius * math.exp(min(lead, 1.5) * steps / config.radius_steps)
        self.radius = min(max(radius, config.least_radius), _MAX_RADIUS)
