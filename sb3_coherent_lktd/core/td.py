"""Temporal-difference targets (eq. 6 and 23 of the LKTD paper), and the behaviour policy (eq. 40).

With several chains, every tensor has an extra leading axis.
"""

import torch as th
from torch import Tensor


def td_targets(rewards: Tensor, discounts: Tensor, next_values: Tensor, next_actions: Tensor | None = None) -> Tensor:
    """Return r + γ Q(s', a') for SARSA, or r + γ max Q(s', ·) for Q-learning, (n,).

    :param rewards: (n,)
    :param discounts: (n,), 0 where the episode has terminated.
    :param next_values: (n, actions)
    :param next_actions: (n,), or ``None`` for Q-learning.
    """
    return rewards + discounts * (next_values.max(-1).values if next_actions is None else chosen(next_values, next_actions))


def chosen(values: Tensor, actions: Tensor) -> Tensor:
    """Return each row's value for its action. ``values`` is (n, actions), and ``actions`` is (n,) of any integer type."""
    return values.gather(-1, actions.long().unsqueeze(-1)).squeeze(-1)


def boltzmann_scores(values: Tensor, inverse_temperature: float) -> Tensor:
    """Perturb (n, actions) values so that each is the largest of its row with probability softmax(β_act Q)."""
    scaled = th.where(values.isfinite(), inverse_temperature * values, values)  # Keep masked actions at -inf when β_act = 0.
    return scaled - th.empty_like(values).exponential_().log()
