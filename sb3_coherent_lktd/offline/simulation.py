"""Roll out policies in a model of the task that was learned from a dataset.

Its errors are of a different kind from those of the LSTD estimate, and it shows where a policy ends up after many steps, which
no single transition does.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from torch import Tensor

from sb3_coherent_lktd.common import choices, returns
from sb3_coherent_lktd.offline import queries
from sb3_coherent_lktd.offline.dataset import Dataset
from sb3_coherent_lktd.offline.dynamics import MEMBERS, Regressor
from sb3_coherent_lktd.posterior.lstd import encoding, kernel, steps, support

#: Simulation needs at least ``MIN_ROWS`` rows, and at most ``MAX_FEATURES`` numbers in an observation. The model is trained on
#: at most ``MAX_ROWS`` rows.
MIN_ROWS, MAX_FEATURES, MAX_ROWS = 500, 256, 200_000
#: The episodes that each member plays, their length in horizons, and the steps between two out-of-distribution tests
EPISODES, HORIZONS, LOOK_INTERVAL = 64, 4, 4
#: The rows are cut into this many contiguous blocks, which are assigned to the members in turn as held-out data.
_BLOCKS = 5 * MEMBERS
#: A simulated state may exceed the range of the logged states by this share of that range.
_MARGIN = 0.25
#: The number of logged states that represent the data in the out-of-distribution test
_LANDMARKS = 1000

#: From (n, ...) observations to (n, dimensions) actions, as a buffer holds them
Policy = Callable[[np.ndarray], np.ndarray]


class Rollouts(NamedTuple):
    #: (members, episodes), the discounted returns
    returns: np.ndarray
    #: The share of the discounted steps that come after an episode has gone out of distribution
    unseen: float


def can_simulate(log: Dataset) -> bool:
    """Whether the dataset is large enough to simulate, and has vector observations that seldom repeat and no action masks.

    Masks are unknown at simulated states, the model cannot generate images, and states that repeat need no model.
    """
    space = log.observation_space
    is_vector = isinstance(space, spaces.Box) and not encoding.has_images(space) and spaces.flatdim(space) <= MAX_FEATURES
    if not is_vector or len(log) < MIN_ROWS or log.next_masks is not None:
        return False
    return steps.ROWS_PER_STATE * len(steps.identify(log.observations)[1]) > len(log)


def play_all(log: Dataset, policies: list[Any], starts: np.ndarray, gamma: float, deterministic: bool) -> list[Rollouts]:
    """Return the rollouts of the cloned behaviour policy, and then those of each policy. ``None`` is the behaviour policy."""
    simulator = Simulator(log)

    def scaled(policy: Any) -> Policy:
        return lambda states: log.scaled_actions(queries.policy_actions(policy, log, states, None, deterministic))

    clone = simulator.play(None, starts, gamma)
    return [clone if policy is None else simulator.play(scaled(policy), starts, gamma) for policy in policies]


class Simulator:
    """An ensemble of dynamics models, and an ensemble that clones the behaviour policy."""

    def __init__(self, log: Dataset) -> None:
        rows = slice(None, None, math.ceil(len(log) / MAX_ROWS))
        states, following = (_flat(part[rows]) for part in (log.observations, log.next_observations))
        actions, rewards = _flat(log.scaled_actions()[rows]), _flat(log.rewards[rows])
        self.space: Any = log.observation_space
        self.states, self.rewards = _Range(th.cat([states, following])), _Range(rewards)
        folds, inputs = th.arange(len(states)) * _BLOCKS // len(states) % MEMBERS, self.states.normalized(states)
        if isinstance(log.action_space, spaces.Box):
            self.sizes, self.actions = [], _Range(actions)
            self.behaviour = Regressor(inputs, actions, actions[:, :0].long(), [], folds)
            self.scatter = (actions - self._usual(inputs)).std(0).clamp(min=1e-2 * self.actions.std)
        else:
            self.sizes = choices.choice_sizes(log.action_space)
            self.behaviour = Regressor(inputs, actions[:, :0], actions.long(), self.sizes, folds)
        changes, ends = (following - states) / self.states.std, th.tensor(log.terminations[rows])[:, None].long()
        self.dynamics = Regressor(self._inputs(inputs, actions), th.cat([changes, rewards], 1), ends, [2], folds)
        some = inputs[:: math.ceil(len(inputs) / (10 * _LANDMARKS))]
        self.landmarks = some[kernel.spread_out(some, th.ones(len(some)), _LANDMARKS)]

    def _usual(self, states: Tensor) -> Tensor:
        return steps.in_chunks(lambda part: self.behaviour(part.expand(MEMBERS, -1, -1)).means.mean(0), states, size=2048)

    def _inputs(self, states: Tensor, actions: Tensor) -> Tensor:
        """Return the dynamics model's inputs. A Box action is split into the behaviour policy's mean and the deviation.

        A controller's action is nearly a function of the state. Given the action itself, a model would infer the state from
        it, and mistake the state's effect for the action's.
        """
        if self.sizes:
            parts = [2 * th.eye(size)[column.long()] for size, column in zip(self.sizes, actions.T, strict=True)]
            return th.cat([states, *parts], 1)
        usual = self._usual(states)
        return th.cat([states, self.actions.normalized(usual), (actions - usual) / self.scatter], 1)

    def _clone(self, states: Tensor, generator: th.Generator) -> Tensor:
        means, stds, logits = (part.flatten(0, 1) for part in self.behaviour(states.unflatten(0, (MEMBERS, -1))))
        if not self.sizes:
            return self.actions.possible(means + stds * th.randn(means.shape, generator=generator)).clamp(-1, 1)
        scores = logits - th.empty_like(logits).exponential_(generator=generator).log()
        return th.stack([part.argmax(1) for part in scores.split(self.sizes, 1)], 1)

    def play(self, policy: Policy | None, starts: np.ndarray, gamma: float) -> Rollouts:
        """Roll out a policy, or the cloned behaviour policy for ``None``. Every call uses the same starts and noise."""
        task, own = (th.Generator().manual_seed(seed) for seed in (0, 1))
        states = _flat(starts[np.arange(EPISODES) * len(starts) // EPISODES]).repeat(MEMBERS, 1)
        weights, has_left, reach = th.ones(len(states)), th.zeros(len(states), dtype=th.bool), support.reach(self.landmarks)
        totals, seen, unseen = th.zeros(len(states)), 0.0, 0.0
        for step in range(round(HORIZONS * returns.horizon(gamma))):
            inputs = self.states.normalized(states)
            if step % LOOK_INTERVAL == 0:
                has_left |= th.cdist(inputs, self.landmarks).amin(1) > reach
            actions = self._clone(inputs, own) if policy is None else _flat(policy(self._observations(states)))
            means, stds, logits = self.dynamics(self._inputs(inputs, actions).unflatten(0, (MEMBERS, -1)))
            changes = (means + stds * th.randn(means.shape[1:], generator=task)).flatten(0, 1)[:, :-1]
            rewards = means[..., -1].flatten().clamp(self.rewards.low, self.rewards.high)
            totals += weights * rewards
            seen, unseen = seen + weights.sum().item(), unseen + weights[has_left].sum().item()
            states, going_on = self.states.possible(states + changes * self.states.std), logits.softmax(2)[..., 0].flatten()
            if (weights := weights * gamma * going_on).max() < 1e-3:
                break
        # The remaining steps make up a few per cent of the return. Extrapolate them with the last reward.
        totals += weights * rewards / (1 - gamma * going_on).clamp(min=1 / returns.MAX_HORIZON)
        return Rollouts(totals.view(MEMBERS, -1).double().numpy(), unseen / seen)

    def _observations(self, states: Tensor) -> np.ndarray:
        return states.numpy().reshape(-1, *self.space.shape).clip(self.space.low, self.space.high)


class _Range:
    """The range, the mean and the spread of each column of (n, columns) values, and whether it is binary or integer."""

    def __init__(self, values: Tensor) -> None:
        self.low, self.high, self.mean = values.amin(0), values.amax(0), values.mean(0)
        self.std = values.std(0) + 1e-6 * (1 + self.mean.abs())
        self.is_flag, self.is_whole = ((values == self.low) | (values == self.high)).all(0), (values == values.round()).all(0)

    def normalized(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std

    def possible(self, values: Tensor) -> Tensor:
        """Clip values to near the logged range. Round binary and integer columns, which a policy may test or index with."""
        margin = _MARGIN * (self.high - self.low)
        values = values.nan_to_num().clamp(self.low - margin * ~self.is_whole, self.high + margin * ~self.is_whole)
        flags = th.where(2 * values > self.low + self.high, self.high, self.low)
        return th.where(self.is_flag, flags, th.where(self.is_whole, values.round(), values))


def _flat(values: np.ndarray) -> Tensor:
    return th.tensor(values, dtype=th.float32).reshape(len(values), -1)
