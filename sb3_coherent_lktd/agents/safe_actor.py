"""An actor that learns from a log, and keeps to the actions that the log can speak of."""

import math

import torch as th
from torch import Tensor

from sb3_coherent_lktd.agents import cloning
from sb3_coherent_lktd.agents.actor import action_slopes
from sb3_coherent_lktd.agents.config import DDPGConfig
from sb3_coherent_lktd.agents.members import Members, spread
from sb3_coherent_lktd.agents.perceptrons import Perceptrons

#: The lengths of the steps of a search for better actions, as shares of how far it may go
_STEPS = 0.5, 0.5, 0.25, 0.25, 0.12
_TINY = 1e-9


def squared_error(outputs: Tensor, actions: Tensor) -> Tensor:
    return (outputs.tanh() - actions).square().mean()


@th.no_grad()
def scatter(clone: Perceptrons, states: Tensor, actions: Tensor) -> Tensor:
    """Return (dimensions,): the standard deviation of the logged actions around a clone's, on rows that it has not seen."""
    return (clone(states[:: cloning.HELD_OUT])[0].tanh() - actions[:: cloning.HELD_OUT]).square().mean(0).sqrt()


def variety(stds: Tensor) -> float:
    """Return 1 for a log of uniformly random actions, and nearly 0 for a controller's with a little noise.

    The first has rows wherever a policy can go, and supports policy iteration. With the second, each round of improvement
    leads further from the logged states, where the critic is confidently wrong. It supports only one small step.
    """
    return min(3 * stds.square().mean().item(), 1.0) ** 2


@th.no_grad()
def safe_actions(critic: Members, states: Tensor, usual: Tensor, stds: Tensor, config: DDPGConfig) -> Tensor:
    """Climb the critic from the usual actions, within the logged ones' scatter, for as long as the gain is clear.

    So a log with no variety gives its own controller back, and a random one leaves the actor free.
    """

    def values(actions: Tensor) -> Tensor:
        return critic.outputs(critic.encoding.encode(states, actions)[0])[..., 0]

    radius, before = (
        (config.trust_radius + (1 - config.trust_radius) * variety(stds)) * (math.sqrt(len(stds)) + 1),
        values(usual),
    )
    best, offsets, bound = usual, th.zeros_like(usual), usual.new_zeros(len(usual))
    for length in _STEPS:
        slopes = action_slopes(critic, states, best) * stds
        tried = (offsets + length * radius * th.nn.functional.normalize(slopes, eps=1e-30)).renorm(2, 0, radius)
        actions = (usual + tried * stds).clamp(-1, 1)
        leads = values(actions) - before
        lower = leads.mean(0) - config.required_lead * spread(leads)
        best, bound = th.where((lower > bound)[:, None], actions, best), lower.maximum(bound)
        offsets = (best - usual) / (stds + _TINY)
    return best
