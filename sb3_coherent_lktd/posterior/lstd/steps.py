"""Transitions in the form that the solver takes. A row is one logged transition, and identical rows share one step."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch as th
from torch import Tensor

from sb3_coherent_lktd.common import replay
from sb3_coherent_lktd.common.returns import possible_returns, return_size
from sb3_coherent_lktd.posterior.lstd.basis import Points

#: The number of steps whose features are computed at once
CHUNK = 2048
#: The share of a sample that is drawn in proportion to the rewards' deviations from their median
_BY_REWARD = 0.2
#: Data with at least this many rows per distinct state is taken to come from a task with finitely many states.
ROWS_PER_STATE = 5


def identify(*columns: Any) -> tuple[np.ndarray, np.ndarray]:
    """Give each distinct row of some arrays, or dicts of arrays, an id. Return each row's id, and each id's first row."""
    keys, rng = np.zeros(replay.length(columns[0]), np.uint64), np.random.default_rng(0)
    for part in (part for column in columns for part in (column.values() if isinstance(column, dict) else [column])):
        content = np.ascontiguousarray(part).reshape(len(keys), -1).view(np.uint8)
        keys += np.einsum("ij,j->i", content, rng.integers(2**64, size=content.shape[1], dtype=np.uint64))
    numbers = pd.factorize(keys)[0]
    return numbers, np.unique(numbers, return_index=True)[1]


def in_chunks(function: Callable[..., Tensor], *columns: Any, size: int = 256) -> Tensor:
    """Apply a function to a few rows of some arrays, or of dicts of them, at a time."""
    starts = range(0, max(replay.length(columns[0]), 1), size)
    return th.cat([function(*(replay.rows(item, slice(start, start + size)) for item in columns)) for start in starts])


def sampling_chances(counts: Tensor, deviations: Tensor, size: int) -> Tensor:
    """Return each item's probability of being in a sample of about ``size``. One with a rare, large reward is always in."""
    shares = (1 - _BY_REWARD) * counts / counts.sum() + _BY_REWARD * (deviations / deviations.sum()).nan_to_num()
    return (shares * size).clamp(max=1) if len(counts) > size else th.ones_like(shares)


@dataclass
class Steps:
    """The distinct transitions, and the logged rows that each stands for.

    Merging identical rows keeps a finite task cheap however large its dataset is.
    """

    #: (states, features), the distinct states
    states: Tensor
    #: (steps,), indices into ``states``
    origins: Tensor
    successors: Tensor
    #: The action that was taken, and the policy's action at the next state, in the format of :class:`Points`
    actions: Tensor
    next_actions: Tensor
    #: γ, or 0 where the episode terminates
    discounts: Tensor
    #: (rows,): each row's step, its reward, and its weight. The weights have mean 1.
    step_of: Tensor
    rewards: Tensor
    weights: Tensor
    discrete: bool
    #: (steps, options), true for the discrete actions that are allowed next. It is set only if the optimal policy is sought.
    allowed: Tensor | None = None

    def __len__(self) -> int:
        return len(self.origins)

    def is_tabular(self) -> bool:
        """Whether the actions are Discrete, and the same states occur again and again."""
        return self.discrete and ROWS_PER_STATE * len(self.states) <= len(self.rewards)

    def total(self, values: Tensor) -> Tensor:
        """Return the weighted sum of (rows,) values over the rows of each step."""
        return th.bincount(self.step_of, values * self.weights, len(self))

    def counts(self) -> Tensor:
        return self.total(th.ones_like(self.rewards))

    def spans(self) -> Iterator[slice]:
        return (slice(start, start + CHUNK) for start in range(0, len(self), CHUNK))

    def here(self, index: Any) -> Points:
        return Points(self.states[self.origins[index]], self.actions[index])

    def next(self, index: Any) -> Points:
        return Points(self.states[self.successors[index]], self.next_actions[index])

    def choosing(self, choices: Tensor) -> "Steps":
        """Return the same steps with the given (steps,) discrete actions as their next actions."""
        actions = th.zeros_like(self.next_actions).scatter_(2, choices[:, None, None], 1)
        return dataclasses.replace(self, next_actions=actions)

    def sample(self, size: int) -> "Steps":
        """Return a sample of about ``size`` steps, whose rows are weighted by their inverse sampling probabilities."""
        if len(self) <= size:
            return self
        chances = sampling_chances(self.counts(), self.total((self.rewards - self.rewards.median()).abs()), size)
        kept = th.rand(len(self), generator=th.Generator().manual_seed(size)) < chances
        names = "origins", "successors", "actions", "next_actions", "discounts", "allowed"
        changes: dict[str, Any] = {name: column[kept] for name in names if (column := getattr(self, name)) is not None}
        rows = kept[self.step_of]
        step_of, weights = (kept.cumsum(0) - 1)[self.step_of[rows]], (self.weights / chances[self.step_of])[rows]
        return dataclasses.replace(
            self, **changes, step_of=step_of, rewards=self.rewards[rows], weights=weights / weights.mean()
        )

    def pairs(self) -> tuple[Tensor, Tensor, Tensor]:
        """Give each distinct state-action pair an id. Return each step's id, and each pair's first step and row count."""
        pairs, first = map(th.as_tensor, identify(self.origins, self.actions))
        return pairs, first, th.bincount(pairs[self.step_of]).double()

    def return_size(self) -> float:
        return return_size(self.rewards.numpy(), self.discounts[self.step_of].numpy(), self.weights.numpy())

    def return_range(self) -> tuple[float, float]:
        return possible_returns(self.rewards.numpy(), self.discounts[self.step_of].numpy())
