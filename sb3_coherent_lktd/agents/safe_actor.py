"""An actor that learns from a log, and keeps to the actions that the log can speak of."""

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

#: The lengths of the steps of a search for better actions, as shares of how far it may go
_STEPS = 0.5, 0.5, 0.25, 0.25, 0.12
#: An option counts as tried in a state where the log takes it at least this often.
_LEAST_CHANCE = 0.03
_TINY = 1e-9


@th.no_grad()
def scatter(clone: Perceptrons, head: Head, states: Tensor, actions: Tensor) -> Tensor:
    """Return (numbers,): the standard deviation of the logged numbers around a clone's, on rows that it has not seen."""
    numbers, chosen = head.split(actions[:: cloning.HELD_OUT])
    return (head.before_tanh(clone(states[:: cloning.HELD_OUT])[0], chosen).tanh() - numbers).square().mean(0).sqrt()


def variety(stds: Tensor) -> float:
    """Return 1 for a log of uniformly random actions, and nearly 0 for a controller's with a little noise.

    The first has rows wherever a policy can go, and supports policy iteration. With the second, each round of improvement
    leads further from the logged states, where the critic is confidently wrong. It supports only one small step.
    """
    return min(3 * stds.square().mean().item(), 1.0) ** 2


@th.no_grad()
def safe_actions(critic: Members, head: Head, states: Tensor, outputs: Tensor, stds: Tensor, config: DDPGConfig) -> Tensor:
    """Climb the critic from the usual actions, within the logged ones' scatter, for as long as the gain is clear.

    So a log with no variety gives its own controller back, and a random one leaves the actor free. Each option that the log
    sometimes takes in a state is a further start, with its own usual numbers.

    :param outputs: Those of the clone of the log's behaviour.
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
    """Yield the usual choices, and those with one option changed, each with the rows at which the log has tried it."""
    scores = head.scores(outputs)
    yield head.best(scores), th.ones(len(outputs), dtype=th.bool, device=outputs.device)
    chances = [column for part in scores.split(head.sizes, 1) for column in part.softmax(1).T]
    for option, chance in enumerate(chances):
        yield head.best(scores.index_fill(1, th.tensor(option, device=scores.device), th.inf)), chance > _LEAST_CHANCE
