"""Temporal-difference targets (eq. 6 and 23 of the LKTD paper), and the behaviour policy (eq. 40)."""

import torch as th
from torch import Tensor


def td_targets(rewards: Tensor, discounts: Tensor, next_values: Tensor, next_actions: Tensor | None = None) -> Tensor:
    """Return r + γ Q(s', a') for SARSA, or r + γ max Q(s', ·) for Q-learning, (n,).

    :param rewards: (n,)
    :param discounts: (n,), 0 where the episode has terminated.
    :param next_values: (n, actions)
    :param next_actions: (n,), or ``None`` for Q-learning.
    """
    return rewards + discounts * (next_values.max(dim=1).values if next_actions is None else chosen(next_values, next_actions))


def chosen(values: Tensor, actions: Tensor) -> Tensor:
    """Pick one of (n, actions) values in each row."""
    return values.gather(1, actions.long().view(-1, 1)).squeeze(1)


def boltzmann_actions(values: Tensor, inverse_temperature: float) -> Tensor:
    """Draw one action for each row of (n, actions), with probabilities softmax(β_act Q)."""
    return th.argmax(inverse_temperature * values - th.empty_like(values).exponential_().log(), dim=1)
