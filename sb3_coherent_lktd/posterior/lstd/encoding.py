"""From a task's observations and actions to the kernel's coordinates."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from sb3_coherent_lktd.common import choices, replay
from sb3_coherent_lktd.common.calls import evaluating
from sb3_coherent_lktd.common.normalization import Normalizer
from sb3_coherent_lktd.posterior.lstd.steps import Steps, identify, in_chunks

#: The side that an image is pooled to, where no network has features for it
_POOLED = 12
#: The states that set the units
_UNIT_ROWS = 10_000


class Rows(NamedTuple):
    """Arrays with a row for each transition. A Box's actions are scaled to [-1, 1]."""

    observations: Any
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Any
    terminations: np.ndarray
    #: (n, options), true for those that are allowed next
    next_masks: np.ndarray | None = None
    weights: np.ndarray | None = None
    #: What a given policy does next, as :class:`Points` has it
    next_actions: Tensor | None = None

    def at(self, index: np.ndarray) -> "Rows":
        columns: list[Any] = [None if column is None else replay.rows(column, index) for column in self]
        return Rows(*columns)


def has_images(space: Any) -> bool:
    return any(len(part.shape or ()) > 2 for part in (space.values() if isinstance(space, spaces.Dict) else [space]))


@th.no_grad()
def features(observations: Any, space: spaces.Space, network: Any) -> Tensor:
    """Return (n, features), on the CPU. A network's own serve only for images, since they are fitted to the data's noise."""
    if network is not None and has_images(space):
        with evaluating(network):
            return network.extract_features(on_device(observations, network.device), network.features_extractor).cpu()
    parts: Any = preprocess_obs(on_device(observations, th.device("cpu")), space)
    return th.cat([_flat(part) for part in ([parts[key] for key in sorted(parts)] if isinstance(parts, dict) else [parts])], 1)


def all_features(observations: Any, space: spaces.Space, network: BaseModel | None) -> Tensor:
    return in_chunks(lambda part: features(part, space, network), observations)


def _flat(part: Tensor) -> Tensor:
    if part.dim() == 4 and min(part.shape[2:]) > _POOLED:
        part = th.nn.functional.adaptive_avg_pool2d(part, _POOLED)
    return part.reshape(len(part), math.prod(part.shape[1:]))


def on_device(observations: Any, device: th.device) -> PyTorchObs:
    """Read-only arrays, as pandas gives, are copied."""
    return replay.each(
        lambda part: part.to(device) if isinstance(part, Tensor) else th.tensor(part, device=device), observations
    )


def embedded(actions: Any, space: spaces.Space) -> Tensor:
    """From (n, dimensions) actions to (n, 1, coordinates). A choice is one-hot."""
    actions = th.as_tensor(actions).cpu()
    if isinstance(space, spaces.Box):
        return (actions.float() / math.sqrt(actions.shape[1] / 2)).unsqueeze(1)
    sizes = choices.choice_sizes(space)
    places = actions.long() + th.tensor([span.start for span in choices.spans(sizes)])
    return th.zeros(len(actions), sum(sizes)).scatter_(1, places, len(sizes) ** -0.5).unsqueeze(1)


def distinct_steps(
    rows: Rows, gamma: float, observation_space: spaces.Space, action_space: spaces.Space, network: BaseModel | None
) -> tuple[Steps, np.ndarray, Normalizer]:
    """Return the steps, which may have no policy yet, the first row of each, and the units of their states."""
    count = len(rows.rewards)
    both = replay.each(lambda *parts: np.concatenate(parts), rows.observations, rows.next_observations)
    state_of, first_states = identify(both)
    states = in_chunks(lambda index: features(replay.rows(both, index), observation_space, network), first_states)
    units, some = Normalizer(states.shape[1]), state_of[: count : math.ceil(count / _UNIT_ROWS)]
    units.follow(states[some], 1, pooled=network is not None and has_images(observation_space))
    others = [column for column in (rows.next_masks, rows.next_actions) if column is not None]
    step_of, first = identify(state_of[:count], rows.actions, state_of[count:], rows.terminations, *others)
    origins, successors = (th.as_tensor(part[first]) for part in (state_of[:count], state_of[count:]))
    actions = embedded(rows.actions[first], action_space)
    discounts, weights = th.as_tensor(gamma * ~rows.terminations[first], dtype=th.float64), rows.weights
    numbers = (
        th.tensor(part, dtype=th.float64)
        for part in (rows.rewards, np.ones(count) if weights is None else weights / weights.mean())
    )
    discrete = isinstance(action_space, spaces.Discrete)
    states = states.sub_(units.shift).mul_(units.factor)
    following = actions if rows.next_actions is None else rows.next_actions[first]
    columns: list[Any] = [origins, successors, actions, following, discounts, th.as_tensor(step_of), *numbers, discrete]
    return Steps(states, *columns), first, units
