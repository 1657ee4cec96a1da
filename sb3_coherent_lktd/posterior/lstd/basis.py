"""The basis functions in which Q is linear, and random functions from the prior ("probes") that measure their error."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch as th
from torch import Tensor

from sb3_coherent_lktd.posterior.lstd.kernel import Scales, fourier_features, matern, spread_out

#: The number of probes, which are the random Fourier features that make up a draw from the prior
PROBES = 384
#: Added to the diagonal of the kernel matrix, which is singular if two centres nearly coincide
_JITTER = 1e-5


class Points(NamedTuple):
    """States, each with an action or with a distribution of them."""

    #: (n, features)
    states: Tensor
    #: (n, draws, coordinates). For Discrete actions there is one draw, which holds each action's probability.
    actions: Tensor


@dataclass
class Basis:
    """A kernel function at each of a set of centres (Nyström's method), followed by a constant feature.

    Each function is the product of a state factor and an action factor, so evaluating all discrete actions at a state costs
    about as much as evaluating one.
    """

    state_scales: Tensor
    action_scales: Tensor
    #: (centres, features) and (centres, coordinates), scaled
    state_centres: Tensor
    action_centres: Tensor
    #: (features + 2, probes): the frequencies, phases and amplitudes of the probes' state factors
    state_waves: Tensor
    #: (coordinates + 1, probes): the frequencies and phases of the probes' action factors
    action_waves: Tensor
    discrete: bool

    @classmethod
    def around(cls, states: Tensor, actions: Tensor, counts: Tensor, scales: Scales, size: int, discrete: bool) -> "Basis":
        """Return a basis with up to ``size`` centres, chosen among distinct state-action pairs that occur ``counts`` times."""
        states, actions, generator = states * scales.states, actions * scales.actions, th.Generator().manual_seed(0)
        chosen = spread_out(th.cat([states, actions], 1), counts, size)
        state_waves = th.vstack(fourier_features(states.shape[1], PROBES, generator))
        frequencies, phases, sizes = fourier_features(actions.shape[1], PROBES, generator)
        # Only the state factors have amplitudes, so the action frequencies are resampled by their squared amplitudes instead.
        drawn = th.multinomial(sizes.square(), PROBES, replacement=True, generator=generator)
        widths = frequencies.norm(dim=0)[drawn] * th.nn.functional.normalize(
            th.randn(frequencies.shape, generator=generator), dim=0
        )
        return cls(*scales, states[chosen], actions[chosen], state_waves, th.vstack([widths, phases]), discrete)

    def __len__(self) -> int:
        return len(self.state_centres)

    def precision(self) -> Tensor:
        """Return the prior precision of the kernels' weights, for a prior variance of 1."""
        gram = matern(self.state_centres, self.state_centres) * matern(self.action_centres, self.action_centres)
        gram.diagonal().add_(_JITTER)
        return gram

    def missed_share(self, points: Points) -> float:
        """Return the share of the prior variance at the points that no linear combination of the kernels can represent."""
        kernels = self.features(points)[:, :-1]
        return 1 - (kernels * th.linalg.solve(self.precision(), kernels.T).T).sum(1).mean().item()

    def state_kernels(self, states: Tensor) -> Tensor:
        return matern(states * self.state_scales, self.state_centres)

    def action_kernels(self, actions: Tensor) -> Tensor:
        return self._averaged(lambda scaled: matern(scaled, self.action_centres), actions)

    def state_probes(self, states: Tensor) -> Tensor:
        waves = self.state_waves
        return th.addmm(waves[-2], (states * self.state_scales).float(), waves[:-2]).cos_().mul_(waves[-1])

    def action_probes(self, actions: Tensor) -> Tensor:
        waves = self.action_waves
        return self._averaged(
            lambda scaled: th.addmm(waves[-1], scaled.float(), waves[:-1]).cos_().mul_(math.sqrt(2)), actions
        )

    def features(self, points: Points) -> Tensor:
        """Return the (n, centres + 1) values of the kernels and the constant."""
        kernels = self.state_kernels(points.states).mul_(self.action_kernels(points.actions))
        return th.cat([kernels, kernels.new_ones(len(kernels), 1)], 1)

    def probes(self, points: Points) -> Tensor:
        """Return the (n, probes) values of the probes. Their sum with standard normal weights is a draw from the prior."""
        return self.state_probes(points.states).mul_(self.action_probes(points.actions))

    def _averaged(self, function: Callable[[Tensor], Tensor], actions: Tensor) -> Tensor:
        if self.discrete:
            table = function(self.action_scales.diag())
            return actions[:, 0].to(table) @ table
        total = function(actions[:, 0] * self.action_scales)
        for draw in actions.unbind(1)[1:]:
            total += function(draw * self.action_scales)
        return total if actions.shape[1] == 1 else total.div_(actions.shape[1])
