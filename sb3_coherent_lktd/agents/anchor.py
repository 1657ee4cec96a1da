"""The trust region that keeps an actor near the teacher that it has taken over from."""

import copy

import torch as th
from torch import Tensor, nn

from sb3_coherent_lktd.agents.config import TakeoverConfig
from sb3_coherent_lktd.agents.perceptrons import Perceptrons


class Anchor(nn.Module):
    """A frozen copy of the actor from when it imitated the teacher, and a trust region around that copy."""

    def __init__(self, network: Perceptrons, config: TakeoverConfig) -> None:
        super().__init__()
        self.network, self.config = copy.deepcopy(network).requires_grad_(False), config
        #: A running mean of the root mean square distance that the actions have moved from the anchor's
        self.distance = 0.0

    def get_extra_state(self) -> Tensor:
        return th.tensor(self.distance)

    def set_extra_state(self, state: Tensor) -> None:
        self.distance = state.item()

    def restrain(self, moves: Tensor, slopes: Tensor, offsets: Tensor, radius: float) -> Tensor:
        """Shorten the (n, numbers) moves where the members disagree, and add a pull towards the anchor.

        :param slopes: (members, n, numbers), each member's gradient with respect to the continuous actions.
        :param offsets: The actor's actions minus the anchor's.
        """
        chance = 1 / len(slopes)
        self.distance += self.config.distance_rate * (offsets.square().mean().sqrt().item() - self.distance)
        # This ratio is 1 if the members' gradients are equal, and about 1 / members if they are independent.
        shared = slopes.mean(0).square().sum(1, keepdim=True) / slopes.square().sum(2, keepdim=True).mean(0).add_(1e-30)
        agreement = ((shared - chance) / (1 - chance)).clamp(min=0).square()
        return min(radius, 1.0) * (agreement * moves - offsets / radius)
