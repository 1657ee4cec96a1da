"""The rules that give a next state's value, and the TD targets from them. All values are normalized."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch as th
from torch import Tensor

from sb3_coherent_lktd.agents.actions import OneOutput
from sb3_coherent_lktd.agents.batches import Encoded
from sb3_coherent_lktd.agents.behaviour import BehaviourModel
from sb3_coherent_lktd.agents.heads import Head
from sb3_coherent_lktd.agents.members import Members, at, own, spread


class Rule(Protocol):
    def next_values(self, critic: Members, states: Tensor, rows: Tensor) -> Tensor:
        """Return each member's values of the (n, features) next states, at its own (members, m) rows."""


def td_targets(rule: Rule, critic: Members, batch: Encoded, rows: Tensor, bounds: tuple[float, float]) -> Tensor:
    """Return the TD targets of (members, m) rows, clipped to ``bounds``.

    If the batch has several outcomes, one for each n of the n-step returns, they are assigned to the members in rotation.
    """
    size = len(batch.states)
    if len(batch.rewards) > size:
        rows = rows + th.arange(0, size * len(rows), size, device=rows.device).remainder_(len(batch.rewards)).unsqueeze(1)
    following = rule.next_values(critic, batch.next_states, rows)
    return batch.rewards.take(rows).addcmul_(batch.discounts.take(rows), following).clamp_(*bounds)


def _own_outputs(critic: Members, inputs: Tensor, rows: Tensor) -> Tensor:
    return critic.with_priors(critic.q_net(at(inputs, rows)), inputs, rows)


@dataclass
class Greedy:
    """Each member takes the best action by its own values.

    With many features, noise and the remainder of the prior functions bias every maximum upwards. That optimism would add up
    over the horizon to values that no policy can earn, so its mean over the batch is subtracted. It is measured as in double
    Q-learning: the maximum, minus the member's value (without its prior function) of the action that another member prefers.
    """

    encoding: OneOutput
    #: (n, options), true for those that are allowed
    masks: np.ndarray | None
    #: The share of the mean optimism that is subtracted
    centring: float = field(default=0.0, kw_only=True)

    def next_values(self, critic: Members, states: Tensor, rows: Tensor) -> Tensor:
        inputs = at(states, rows)
        learned = critic.q_net(inputs)
        values = critic.with_priors(learned, states, rows)
        best = self.encoding.value(values, self._best(values, rows))
        if not self.centring:
            return best
        neighbours = critic.q_net(inputs.roll(1, 0)).roll(-1, 0)
        return best.sub_((best - self.encoding.value(learned, self._best(neighbours, rows))).mean(), alpha=self.centring)

    def _best(self, scores: Tensor, rows: Tensor) -> Tensor:
        if self.masks is not None:
            scores = scores.masked_fill(~at(th.as_tensor(self.masks, device=rows.device), rows), -th.inf)
        return self.encoding.best(scores)


@dataclass
class Cautious(Greedy):
    """The offline rule: the target's action is chosen with a penalty on actions that are rare, or on which members disagree.

    With no new data, an overestimate of such an action would never be corrected.
    """

    behaviour: BehaviourModel
    #: The weight of ``BehaviourModel.uncertainty`` in the penalty
    caution: float

    def next_values(self, critic: Members, states: Tensor, rows: Tensor) -> Tensor:
        learned = critic.q_net(states)
        values = learned.add(critic.prior(states), alpha=critic.prior_size)
        mean = values.mean(0)
        # The outputs for different action dimensions can have offsets that cancel in Q, so use the spread of whole Q-values.
        penalty = spread(self.encoding.alternatives(values, mean)).mul_(self.encoding.dimensions)
        if self.caution:
            penalty.add_(self.behaviour.uncertainty(states, values), alpha=self.caution)
        # Choosing the action by a member's own values overestimates, and choosing it by the members' mean underestimates. Half
        # of the members do each, so that their spread covers both errors.
        learned[1::2] = mean
        return self.encoding.value(own(values, rows), self._best(own(learned - penalty, rows), rows))


@dataclass
class ActorPolicy:
    """The next state's value is that of an actor's action, with noise added as in TD3's target policy smoothing."""

    #: Maps (n, features) states and their masks to (n, dimensions) actions in [-1, 1].
    actor: Callable[[Tensor, Tensor | None], Tensor]
    head: Head
    noise: float
    masks: np.ndarray | None = None

    def next_values(self, critic: Members, states: Tensor, rows: Tensor) -> Tensor:
        masks = None if self.masks is None else th.as_tensor(self.masks, device=states.device)
        numbers, chosen = self.head.split(self.actor(states, masks))
        actions = self.head.join(numbers.add(th.randn_like(numbers), alpha=self.noise).clamp_(-1, 1), chosen)
        return _own_outputs(critic, critic.encoding.encode(states, actions)[0], rows).squeeze(2)
