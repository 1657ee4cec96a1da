"""Convert a task's observations and actions to the coordinates in which the kernel measures distances."""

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

#: An image is average-pooled to this height and width if there is no network to extract its features.
_POOLED = 12
#: The maximum number of rows from which the normalization of the states is computed
_UNIT_ROWS = 10_000


class Rows(NamedTuple):
    """Arrays with a row for each transition. A Box's actions are scaled to [-1, 1]."""

    observations: Any
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Any
    terminations: np.ndarray
    #: (n, options), true for the discrete actions that are allowed at the next state
    next_masks: np.ndarray | None = None
    weights: np.ndarray | None = None
    #: A given policy's actions at the next states, in the format of :class:`Points`
    next_actions: Tensor | None = None

    def at(self, index: np.ndarray) -> "Rows":
        columns: list[Any] = [None if column is None else replay.rows(column, index) for column in self]
        return Rows(*columns)


def has_images(space: Any) -> bool:
    return any(len(part.shape or ()) > 2 for part in (space.values() if isinstance(space, spaces.Dict) else [space]))


@th.no_grad()
def features(observations: Any, space: spaces.Space, network: Any) -> Tensor:
    """Return the (n, features) features of the observations, on the CPU.

    The network's learned features are used only for images, because they have been fitted to the noise in the data.
    """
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
    """Return the observations as tensors on the device. Arrays are copied, since those from pandas may be read-only."""
    return replay.each(
        lambda part: part.to(device) if isinstance(part, Tensor) else th.tensor(part, device=device), observations
    )


def embedded(actions: Any, space: spaces.Space) -> Tensor:
    """Convert (n, dimensions) actions to (n, 1, coordinates) kernel inputs. Discrete actions are one-hot encoded."""
    actions = th.as_tensor(actions).cpu()
    if isinstance(space, spaces.Box):
        return (actions.float() / math.sqrt(actions.shape[1] / 2)).unsqueeze(1)
    sizes = choices.choice_sizes(space)
    places = actions.long() + th.tensor([span.start for span in choices.spans(sizes)])
    return th.zeros(len(actions), sum(sizes)).scatter_(1, places, len(sizes) ** -0.5).unsqueeze(1)


def distinct_steps(
    rows: Rows, gamma: float, observation_space: spaces.Space, action_space: spaces.Space, network: BaseModel | None
) -> tuple[Steps, np.ndarray, Normalizer]:
    """Merge identical transitions into steps.

    :return: The steps, the index of each step's first row, and the normalizer of the states. If the rows have no
        ``next_actions``, those of the steps are a placeholder for the caller to replace.
    """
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
