"""Detect state-action pairs that are out of distribution, by their distance from the data."""

import math

import torch as th
from torch import Tensor

from sb3_coherent_lktd.posterior.lstd.steps import Steps, in_chunks

#: A pair is out of distribution if its distance from the data exceeds ``FAR`` times the 95th percentile of the distances
#: between nearest neighbours. The data is represented by about ``LANDMARKS`` logged pairs.
FAR, LANDMARKS = 2.5, 2000
#: A pair within this distance is never out of distribution. States have a norm of about 1, and an action's range has length 1.
NEAR = 0.2


class Support:
    """Tells which state-action pairs are out of distribution, by their distance to the nearest logged pair.

    A smooth fit extrapolates trends beyond the data with high confidence, so its own variance cannot show where the data ends.

    :param scales: How much each coordinate of a state matters.
    """

    def __init__(self, steps: Steps, scales: Tensor) -> None:
        self.discrete, self.scales = steps.discrete, (scales / scales.square().mean().sqrt()).float()
        first = steps.pairs()[1]
        first = first[th.randperm(len(first), generator=th.Generator().manual_seed(0))]
        if self.discrete:  # Each discrete action gets its own landmarks, since some actions are rare.
            taken, options = steps.actions[first, 0].argmax(1), steps.actions.shape[2]
            groups = [first[taken == option][: max(LANDMARKS // options, 100)] for option in range(options)]
            self.landmarks = [steps.states[steps.origins[group]] * self.scales for group in groups]
        else:
            chosen = first[:LANDMARKS]
            self.landmarks = [self._joined(steps.states[steps.origins[chosen]], steps.actions[chosen, 0])]
        # Policy iteration seeks out any pair that is overestimated, so in a tabular task it is restricted to the logged pairs.
        is_strict = steps.allowed is not None and steps.is_tabular() and sum(map(len, self.landmarks)) == len(first)
        self.reaches = [NEAR if is_strict else reach(points) for points in self.landmarks]

    def _joined(self, states: Tensor, actions: Tensor) -> Tensor:
        return th.cat([states * self.scales, actions / math.sqrt(8)], 1)

    def _is_far(self, points: Tensor, group: int) -> Tensor:
        if not len(landmarks := self.landmarks[group]):
            return th.ones(len(points))
        return (in_chunks(lambda part: th.cdist(part, landmarks).amin(1), points) > self.reaches[group]).float()

    def unseen_options(self, states: Tensor) -> Tensor:
        """Return (n, options), with 1 for a Discrete action that no row has taken near the state."""
        return th.stack([self._is_far(states * self.scales, option) for option in range(len(self.landmarks))], 1)

    def unseen(self, states: Tensor, actions: Tensor) -> Tensor:
        """Return the probability that a policy's action is out of distribution, for actions in :class:`Points` format."""
        if self.discrete:
            return (self.unseen_options(states) * actions[:, 0]).sum(1)
        return th.stack([self._is_far(self._joined(states, draw), 0) for draw in actions.unbind(1)]).mean(0)


def reach(points: Tensor) -> float:
    """Return the distance from the nearest of these points beyond which a new point is out of distribution."""
    if len(points) < 2:
        return NEAR
    return max(FAR * th.cdist(points[:500], points).kthvalue(2).values.quantile(0.95).item(), NEAR)


def is_near(points: Tensor, landmarks: Tensor) -> Tensor:
    """Return whether each of the (n, features) points is in distribution, for data that the landmarks represent."""
    return in_chunks(lambda part: th.cdist(part, landmarks).amin(1), points) <= reach(landmarks)
