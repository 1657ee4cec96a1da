"""The safe policy for continuous actions, which improves on a dataset's behaviour only within the data's support."""

import math
from collections.abc import Iterator

import torch as th
from torch import Tensor

from sb3_coherent_lktd.agents import cloning
from sb3_coherent_lktd.agents.actor import values_and_slopes
from sb3_coherent_lktd.agents.config import DDPGConfig
from sb3_coherent_lktd.agents.heads import Head
from sb3_coherent_lktd.agents.members import Members, spread
from sb3_coherent_lktd.agents.perceptrons import Perceptrons

#: The lengths of the successive steps in the search for better actions, as shares of the search radius
_STEPS = 0.5, 0.5, 0.25, 0.25, 0.12
#: An option counts as tried in a state if the behaviour model gives it more than this probability there.
_LEAST_CHANCE = 0.03
_TINY = 1e-9


@th.no_grad()
def scatter(clone: Perceptrons, head: Head, states: Tensor, actions: Tensor) -> Tensor:
    """Return the (numbers,) standard deviations of the logged actions around the behaviour clone's, on its held-out rows."""
    numbers, chosen = head.split(actions[:: cloning.HELD_OUT])
    return (head.before_tanh(clone(states[:: cloning.HELD_OUT])[0], chosen).tanh() - numbers).square().mean(0).sqrt()


def variety(stds: Tensor) -> float:
    """Return the variety of a dataset's actions: 1 if they are uniformly random, and near 0 for a slightly noisy controller.

    A random dataset has rows wherever a policy can go, and supports policy iteration. With a controller's dataset, each round
    of improvement leads further from the logged states, to where the critic is confidently wrong. So it supports only one
    small step of policy improvement.
    """
    return min(3 * stds.square().mean().item(), 1.0) ** 2


@th.no_grad()
def safe_actions(critic: Members, head: Head, states: Tensor, outputs: Tensor, stds: Tensor, config: DDPGConfig) -> Tensor:
    """Return improved actions, found by gradient ascent on the critic from the behaviour policy's usual actions.

    The search stays within the spread of the logged actions, and accepts a step only if it raises the lower bound on the
    advantage. So a dataset with no variety gives its own controller back, and a random one leaves the actor free. The search
    is repeated from each option that the behaviour sometimes takes in a state, with that option's usual continuous actions.

    :param outputs: The outputs of the behaviour clone at ``states``.
    """

    def values(actions: Tensor) -> Tensor:
        return critic.outputs(critic.encoding.encode(states, actions)[0])[..., 0]

    radius = (config.trust_radius + (1 - config.trust_radius) * variety(stds)) * (math.sqrt(len(stds)) + 1)
    best, bound = head(outputs), outputs.new_zeros(len(outputs))
    before = values(best)

    def lower_bound(actions: Tensor) -> Tensor:
        leads = values(actions) - before
        return leads.mean(0) - config.required_lead * spread(leads)

    for chosen, is_tried in _starts(head, outputs):
        usual = head.before_tanh(outputs, chosen).tanh()
        reached, offsets = head.join(usual, chosen), th.zeros_like(usual)
        own_bound = lower_bound(reached)
        for length in _STEPS:
            slopes = head.split(values_and_slopes(critic, states, reached)[1].sum(0))[0] * stds
            tried = (offsets + length * radius * th.nn.functional.normalize(slopes, eps=1e-30)).renorm(2, 0, radius)
            actions = head.join((usual + tried * stds).clamp(-1, 1), chosen)
            lower = lower_bound(actions)
            reached, own_bound = th.where((lower > own_bound)[:, None], actions, reached), lower.maximum(own_bound)
            offsets = (head.split(reached)[0] - usual) / (stds + _TINY)
        is_better = (own_bound > bound) & is_tried
        best, bound = th.where(is_better[:, None], reached, best), th.where(is_better, own_bound, bound)
    return best


def _starts(head: Head, outputs: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the starts of the search: the usual discrete actions, and then those with one option changed.

    Each comes with a mask of the rows at which the behaviour policy has tried it.
    """
    scores = head.scores(outputs)
    yield head.best(scores), th.ones(len(outputs), dtype=th.bool, device=outputs.device)
    chances = [column for part in scores.split(head.sizes, 1) for column in part.softmax(1).T]
    for option, chance in enumerate(chances):
        yield head.best(scores.index_fill(1, th.tensor(option, device=scores.device), th.inf)), chance > _LEAST_CHANCE
