"""The trust region that keeps an actor near the teacher that it has taken over from."""

import copy
import math
from dataclasses import astuple, dataclass

import numpy as np
import torch as th
from torch import Tensor, nn

from sb3_coherent_lktd.agents.config import TakeoverConfig
from sb3_coherent_lktd.agents.perceptrons import Perceptrons
from sb3_coherent_lktd.common.boldness import LONGEST

#: The largest radius. At this size the pull towards the teacher is negligible.
_MAX_RADIUS = 20.0


@dataclass
class Progress:
    #: Roughly how far the actions, scaled to [-1, 1], may move from the teacher's where the critics agree
    radius: float
    #: A running mean of the root mean square distance that they have moved
    distance: float = 0.0
    updates: float = 0
    #: The teacher's episodes: their number, their mean return, and the sum of the returns' squared deviations from that mean
    episodes: float = 0
    mean: float = 0.0
    squares: float = 0.0


class Anchor(nn.Module):
    """A frozen copy of the actor from when it imitated the teacher, and a trust region around that copy.

    The critics give the direction in which to move, but they overestimate the actions that were optimized against them. So
    real returns set the distance: the region grows while the episodes do as well as the teacher's did, and shrinks when they
    do not.
    """

    def __init__(self, network: Perceptrons, config: TakeoverConfig) -> None:
        super().__init__()
        self.network, self.config = copy.deepcopy(network).requires_grad_(False), config
        self.progress = Progress(config.least_radius)
        #: The return and the steps of each environment's episode so far
        self._running = np.zeros((2, 0))

    def get_extra_state(self) -> Tensor:
        return th.tensor(astuple(self.progress), dtype=th.float32)

    def set_extra_state(self, state: Tensor) -> None:
        self.progress = Progress(*state.tolist())

    @property
    def is_settling(self) -> bool:
        """Whether the critics are still learning the teacher's values, so that the actor has to wait."""
        return self.progress.updates <= self.config.settling_updates

    def record(self, starts: np.ndarray, rewards: np.ndarray, dones: np.ndarray) -> None:
        """Record one step of all environments. ``starts`` is true for those in which this step began an episode."""
        if self._running.shape[1] != len(rewards):
            self._running = np.zeros((2, len(rewards)))
        self._running[:, np.asarray(starts, bool)] = 0
        self._running += rewards, np.ones(len(rewards))
        for env in np.flatnonzero(dones | (self._running[1] == LONGEST)):
            self._judge(*self._running[:, env])
            self._running[:, env] = 0

    def _judge(self, total: float, steps: float) -> None:
        progress, config = self.progress, self.config
        if self.is_settling or progress.episodes < 2:
            progress.episodes += 1
            change = total - progress.mean
            progress.mean += change / progress.episodes
            progress.squares += change * (total - progress.mean)
            return
        # A return within 1% of the teacher's counts as equal, even if the teacher's never varies.
        std = math.hypot(math.sqrt(progress.squares / (progress.episodes - 1)), 0.01 * progress.mean) or 1.0
        lead = min(max((total - progress.mean) / std, -3.0), 3.0) + config.tolerated_loss
        radius = progress.radius * math.exp(min(lead, 1.5) * steps / config.radius_steps)
        progress.radius = min(max(radius, config.least_radius), _MAX_RADIUS)

    def restrain(self, moves: Tensor, slopes: Tensor, offsets: Tensor) -> Tensor:
        """Shorten the (n, numbers) moves where the members disagree, and add a pull towards the anchor.

        :param slopes: (members, n, numbers), each member's gradient with respect to the continuous actions.
        :param offsets: The actor's actions minus the anchor's.
        """
        progress, chance = self.progress, 1 / len(slopes)
        progress.distance += self.config.distance_rate * (offsets.square().mean().sqrt().item() - progress.distance)
        # This ratio is 1 if the members' gradients are equal, and about 1 / members if they are independent.
        shared = slopes.mean(0).square().sum(1, keepdim=True) / slopes.square().sum(2, keepdim=True).mean(0).add_(1e-30)
        agreement = ((shared - chance) / (1 - chance)).clamp(min=0).square()
        return min(progress.radius, 1.0) * (agreement * moves - offsets / progress.radius)
