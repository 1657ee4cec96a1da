"""The critics' trained weights, and the Kalman step that updates them."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch as th
from torch import Tensor, nn

from sb3_coherent_lktd.agents.members import HALVINGS, Members
from sb3_coherent_lktd.common.normalization import weight_of_newest
from sb3_coherent_lktd.core.jacobian import Linearization
from sb3_coherent_lktd.core.langevin import relative_step


class Share(NamedTuple):
    """The part of a batch that each member learns from."""

    #: (members, m), indices into the batch
    rows: Tensor
    #: (members, m), 1 for a real row and 0 for padding
    weights: Tensor


class Learner(nn.Module):
    """Holds the members' trained weights (``moving``). The policy's critic, their moving average, is their target network."""

    halves: Tensor

    def __init__(self, moving: Members, averaged: Members) -> None:
        super().__init__()
        moving.normalizer, moving.returns = averaged.normalizer, averaged.returns
        moving.prior, moving.frozen = averaged.prior, averaged.frozen
        self.moving, self.config, members = moving, moving.config, moving.settings.n_chains
        self.restart(averaged)
        self.register_buffer("halves", th.rand(HALVINGS, members).argsort(1) < members / 2)
        #: The number of updates so far, and the step size before its decay
        self.updates, self.base_gain = 0, self.config.critic_gain
        #: The running mean of the absolute normalized TD errors
        self.error = 0.0

    def get_extra_state(self) -> Tensor:
        return th.tensor([self.updates, self.base_gain, self.error], dtype=th.float32)

    def set_extra_state(self, state: Tensor) -> None:
        updates, self.base_gain, self.error = state.tolist()
        self.updates = int(updates)

    @property
    def gain(self) -> float:
        return self.base_gain * self.config.decay(self.updates)

    def restart(self, averaged: Members, *_: object) -> None:
        """Reset the trained weights to those of the moving average, as is needed after a warm start."""
        self.moving.q_net.load_state_dict(averaged.q_net.state_dict())
        self.restart_extractor(averaged.features_extractor)
        self.moving.frozen = averaged.frozen

    def restart_extractor(self, extractor: nn.Module, *_: object) -> None:
        self.moving.features_extractor.load_state_dict(extractor.state_dict())

    def freeze_like(self, averaged: Members) -> None:
        """Copy ``requires_grad`` from the averaged critic's extractor, which is the one that users see and freeze."""
        pairs = averaged.features_extractor.parameters(), self.moving.features_extractor.parameters()
        for seen, moving in zip(*pairs, strict=True):
            moving.requires_grad = seen.requires_grad

    def bootstrap_share(self, identities: np.ndarray) -> Share:
        """Give each member its bootstrap sample of a batch. A transition always belongs to the same half of the members."""
        owners, most = self.halves[th.as_tensor(identities % HALVINGS)].T, (len(identities) + 1) // 2
        owned, rows = owners.float().sort(dim=1, descending=True, stable=True)
        return Share(rows[:, :most], owned[:, :most])

    def even_share(self, size: int, parts: int) -> Share:
        """Split a batch into equal parts, and give each member one. Over many batches, every member sees all of the data."""
        return _even_share(size, parts, self.halves.shape[1], self.halves.device)

    def step(self, linearization: Linearization) -> None:
        """Apply the Kalman step to the members' networks."""
        config, layers = self.config, self.moving.q_net.layers()
        relative_step(linearization, layers, config.first_layer_share, config.critic_damping, self.gain, config.min_trace)

    @th.no_grad()
    def average(self, averaged: Members, error: float) -> None:
        """Finish an update by moving the averages towards the trained weights. ``error`` is its mean absolute TD error."""
        self.updates += 1
        self.error += weight_of_newest(self.updates, 0.01) * (error - self.error)
        rate = min(self.config.target_rate * math.sqrt(self.base_gain / self.config.critic_gain), 1.0)
        th._foreach_lerp_(averaged.weights(), self.moving.weights(), rate)
        for kept, newest in zip(averaged.features_extractor.buffers(), self.moving.features_extractor.buffers(), strict=True):
            kept.copy_(newest)


@functools.lru_cache(8)
@th.inference_mode(False)
def _even_share(size: int, parts: int, members: int, device: th.device) -> Share:
    # The parts interleave, because a buffer may sort its batch: HER's puts the real transitions before the relabelled ones.
    starts = np.arange(0, size, parts)
    offsets = np.repeat(np.arange(members)[:, None], len(starts), 1)
    # With more members than parts, the extra members would repeat the rows of the first ones, so they get random rows.
    offsets[parts:] = np.random.default_rng(0).integers(parts, size=offsets[parts:].shape)
    places = (starts + offsets) % size
    return Share(th.as_tensor(places, device=device), th.ones(places.shape, device=device))
