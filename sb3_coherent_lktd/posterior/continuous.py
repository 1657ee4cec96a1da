"""Intervals for the values of Box actions."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch as th
from numpy.typing import ArrayLike
from stable_baselines3 import DDPG

from sb3_coherent_lktd.common import checks, replay
from sb3_coherent_lktd.posterior import summary
from sb3_coherent_lktd.posterior.predictor import Observation, read_observation

#: By how much of half their range actions may be rounded past their bounds
_ROUNDING = 1e-4


@th.no_grad()
def predict_q(model: Any, observation: Observation, actions: ArrayLike | None, level: float, raw: bool) -> summary.QPosterior:
    """Do the work of ``CoherentDDPG.predict_q``."""
    level, (observations, batched) = checks.between(0, 1)("level", level), read_observation(model, observation, raw)
    critic = model._critic()
    own, solved = critic.for_all(critic.own_actions, observations), model._intervals.get(critic)
    evaluate = functools.partial(solved.of_actions, critic) if solved else model._action_values
    given = theirs = evaluate(observations, own)
    if actions is not None:
        scaled, many = _scaled(model, actions, len(own))
        size, batched = len(scaled) if len(own) == 1 else len(own), batched or many
        observations = replay.each(lambda part: part.expand(size, *part.shape[1:]), observations)
        given = evaluate(observations, th.as_tensor(scaled).to(own).expand(size, -1))
    samples = np.stack(np.broadcast_arrays(given, theirs), -1)
    q = summary.summarize(samples if batched else samples[:, 0], level, independent=True, bounds=_bounds(model))
    return dataclasses.replace(q, **{name: value[..., 0] for name, value in vars(q).items() if np.ndim(value)})


def _bounds(model: Any) -> tuple[float, float]:
    return solved.bounds if (solved := model._intervals.get(model._critic())) else summary.UNBOUNDED


def _scaled(model: Any, actions: ArrayLike, observations: int) -> tuple[np.ndarray, bool]:
    """Return (rows, dimensions) in [-1, 1], and whether a batch was given."""
    array, space = np.asarray(actions, float), model.action_space
    one = array.shape == space.shape or array.ndim == 0 == space.low.size - 1
    rows = 1 if one else len(np.atleast_1d(array))
    if array.size != rows * space.low.size or (rows != observations and 1 not in (rows, observations)):
        checks.refuse("actions", array.shape, f"in the shape {space.shape}, or {(observations, *space.shape)} for a batch")
    scaled = model.policy.scale_action(array.reshape(rows, *space.shape)).reshape(rows, space.low.size)
    if not (inside := (np.abs(scaled) <= 1 + _ROUNDING).all(1)).all():
        checks.refuse("actions", array.reshape(rows, -1)[inside.argmin()].tolist(), f"in the environment's {space}")
    return scaled, not one


class ActionSweep:
    """Answers for evenly spaced values of one entry of a Box action as if they were discrete actions."""

    def __init__(self, model: Any, dimension: int, count: int) -> None:
        if not isinstance(model, DDPG):
            checks.refuse("model", type(model), "one with Box actions")
        space: Any = model.action_space
        if checks.whole("action_dimension", dimension) >= space.low.size:
            checks.refuse("action_dimension", dimension, f"below {space.low.size}")
        self._owner: Any = model
        self.dimension, self.values = dimension, np.linspace(space.low.flat[dimension], space.high.flat[dimension], count)

    @th.no_grad()
    def own_actions(self, observation: Observation, raw: bool) -> np.ndarray:
        """Return (batch, dimensions), in the environment's units."""
        model, critic = self._owner, self._owner._critic()
        scaled = critic.for_all(critic.own_actions, read_observation(model, observation, raw)[0]).numpy()
        return model.policy.unscale_action(scaled.reshape(-1, *model.action_space.shape)).reshape(scaled.shape)

    def predict_q(self, observation: Observation, level: float = 0.95, *, raw: bool = False) -> summary.QPosterior:
        """Return (batch, values) arrays."""
        actions, samples = self.own_actions(observation, raw), []
        for value in self.values:
            actions[:, self.dimension] = value
            shaped = actions.reshape(-1, *self._owner.action_space.shape)
            samples.append(self._owner.predict_q(observation, shaped, level, raw=raw).samples)
        return summary.summarize(np.stack(samples, -1), level, independent=True, bounds=_bounds(self._owner))
