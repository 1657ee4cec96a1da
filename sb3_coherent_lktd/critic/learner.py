"""From inputs, directions and targets to new weights, for all of the members at once."""

import math
from typing import NamedTuple

import numpy as np
import torch as th
from torch import Tensor, nn

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.core.jacobian import Linearization
from sb3_coherent_lktd.core.langevin import relative_step
from sb3_coherent_lktd.critic.network import Members, at, own
from sb3_coherent_lktd.critic.units import weight_of_newest


class Share(NamedTuple):
    """The part of a batch that each member learns from."""

    #: (members, m)
    rows: Tensor
    #: 1 for those rows that are not padding
    weights: Tensor


class Record(NamedTuple):
    """What an update did, in the perceptrons' unit."""

    errors: Tensor
    gain: float


class Learner(nn.Module):
    """Holds the members' moving weights. The policy's critic is their moving average, and their target."""

    halves: Tensor

    def __init__(self, moving: Members, averaged: Members) -> None:
        super().__init__()
        moving.units, moving.prior, moving.frozen = averaged.units, averaged.prior, averaged.frozen
        self.moving, self.config, members = moving, moving.config, moving.settings.n_chains
        self.restart(averaged)
        self.register_buffer("halves", th.rand(self.config.halvings, members).argsort(1) < members / 2)
        self.updates, self.gain = 0, self.config.first_gain
        #: The mean size of the errors, in the perceptrons' unit
        self.error = 0.0

    def get_extra_state(self) -> Tensor:
        return th.tensor([self.updates, self.gain, self.error], dtype=th.float32)

    def set_extra_state(self, state: Tensor) -> None:
        updates, self.gain, self.error = state.tolist()
        self.updates = int(updates)

    def restart(self, averaged: Members, *_: object) -> None:
        """Go on from the weights that the average has, as after a warm start."""
        self.moving.load_state_dict(averaged.state_dict())

    def restart_extractor(self, extractor: nn.Module, *_: object) -> None:
        self.moving.features_extractor.load_state_dict(extractor.state_dict())

    def freeze_like(self, averaged: Members) -> None:
        """Users freeze the extractor that they see, which is the average's."""
        pairs = averaged.features_extractor.parameters(), self.moving.features_extractor.parameters()
        for seen, moving in zip(*pairs, strict=True):
            moving.requires_grad = seen.requires_grad

    def owners(self, identities: np.ndarray) -> Tensor:
        """Return (members, n), which is true for the half of the members that each transition belongs to."""
        return self.halves[th.as_tensor(identities % self.config.halvings)].T

    def deal(self, identities: np.ndarray) -> Share:
        """Choose each member's rows of a batch."""
        size, members, device = len(identities), self.halves.shape[1], self.halves.device
        if self.config.bootstrap:
            owned, rows = self.owners(identities).float().sort(dim=1, descending=True, stable=True)
            return Share(rows[:, : (size + 1) // 2], owned[:, : (size + 1) // 2])
        # Every fourth row, since a buffer may put one kind of row first, as HER's does with the real ones.
        starts = np.arange(0, size, 4)
        offsets = np.repeat(np.arange(members)[:, None], len(starts), 1)
        offsets[4:] = np.random.randint(4, size=offsets[4:].shape)  # Further members would repeat the first four's rows.
        places = (starts + offsets) % size
        return Share(th.as_tensor(places, device=device), th.ones(places.shape, device=device))

    @th.no_grad()
    def update(
        self,
        averaged: Members,
        inputs: Tensor,
        directions: Tensor,
        targets: Tensor,
        share: Share,
        asymmetry: Tensor | None = None,
    ) -> Record:
        """Move each member's values along some directions towards its targets.

        :param inputs: (n, inputs). If they have a graph, the extractor behind them is left with its gradient.
        :param directions: (n, outputs)
        :param targets: (members, m), for the rows of ``share``.
        :param asymmetry: (members, m). An error counts by this share less if it is positive, and by as much more if not.
        """
        own_inputs, directions = at(inputs, share.rows), at(directions, share.rows) * share.weights.unsqueeze(2)
        trace = self.moving.q_net.trace(own_inputs)
        values = own(averaged.prior_values(inputs), share.rows).add_(trace.outputs)
        errors = targets * share.weights - values.mul_(directions).sum(2)
        checks.check_finite("loss", error := errors.abs().mean().item())
        if asymmetry is not None:
            errors.addcmul_(errors.abs(), asymmetry, value=-1)
        jacobian = trace.jacobian(directions, averaged.gap_factor)
        if inputs.requires_grad:
            first = trace.layers[0][0]
            gradients = (jacobian.terms[first][0].left * errors.unsqueeze(2) @ first) / -errors.numel()
            total = th.zeros_like(inputs)
            total[:, : first.shape[2]].index_add_(0, share.rows.flatten(), gradients.flatten(0, 1))
            # The units take the features' mean away. A push on it would never be answered, and would kill ReLUs.
            inputs.backward(total - total.mean(0))
        if self.config.min_gain < self.config.max_gain:
            self._set_gain((trace.outputs - averaged.q_net(own_inputs)).mul_(directions).sum(2), errors)
        self.step(Linearization(errors, jacobian))
        self.updates += 1
        self.error += weight_of_newest(self.updates, 0.01) * (error - self.error)
        return Record(errors, self.gain * self.config.decay(self.updates))

    def _set_gain(self, lead: Tensor, errors: Tensor) -> None:
        """The gain rises while new errors agree with the weights' lead over their average, and falls when they are noise."""
        cosine = th.cosine_similarity(lead, errors, dim=1).mean().item()
        gain = self.gain * math.exp(self.config.gain_rate * (cosine - self.config.gain_balance))
        self.gain = min(max(gain, self.config.min_gain), self.config.max_gain)

    def step(self, linearization: Linearization) -> None:
        """Move the perceptrons by the Kalman analysis."""
        config, gain = self.config, self.gain * self.config.decay(self.updates)
        relative_step(linearization, self.moving.q_net.layers(), config.first_layer_share, config.damping, gain)

    @th.no_grad()
    def average(self, averaged: Members) -> None:
        th._foreach_lerp_(averaged.weights(), self.moving.weights(), self.config.averaging * math.sqrt(self.gain))
        for kept, newest in zip(averaged.features_extractor.buffers(), self.moving.features_extractor.buffers(), strict=True):
            kept.copy_(newest)
