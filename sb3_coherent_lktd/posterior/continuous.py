"""Intervals for the values of Box actions."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch as th
from numpy.typing import ArrayLike
from stable_baselines3.common.type_aliases import PyTorchObs

from sb3_coherent_lktd.common import checks, replay
from sb3_coherent_lktd.posterior import summary
from sb3_coherent_lktd.posterior.critics import BoxCritic
from sb3_coherent_lktd.posterior.intervals import HasIntervals
from sb3_coherent_lktd.posterior.predictor import Observation, read_observation

#: By how much of half their range actions may be rounded past their bounds
_ROUNDING = 1e-4
#: The observations that the actor takes at a time
_CHUNK = 1024


class BoxPredictor(HasIntervals):
    """Adds ``predict_q`` to a model with a deterministic actor and an ensemble of critics."""

    policy: Any
    action_space: Any

    def _critic(self) -> BoxCritic:
        return BoxCritic(self, self.policy.critic)

    def predict_q(
        self, observation: Observation, actions: ArrayLike | None = None, level: float = 0.95, *, raw: bool = False
    ) -> summary.QPosterior:
        """Return the Q-values' mean, standard deviation, interval and samples, with one value for each row.

        ``votes`` is the share of the samples that prefer the action to the policy's own, and ``regret`` its expected loss.

        :param observation: One or a batch, as for ``predict``.
        :param actions: One or a batch, in the environment's units. By default the policy's own. One observation serves for
            a batch of actions, and one action for a batch of observations.
        :param level: The probability in the interval.
        :param raw: Whether to apply the model's ``VecNormalize`` first.
        """
        level, (observations, batched) = checks.between(0, 1)("level", level), read_observation(self, observation, raw)
        own, solved = self._own_actions(observations), self._closed_form()
        evaluate = functools.partial(solved.of_actions, self._critic()) if solved else self._action_values
        given = theirs = evaluate(observations, own)
        if actions is not None:
            scaled, many = self._scaled(actions, len(own))
            size, batched = len(scaled) if len(own) == 1 else len(own), batched or many
            observations = replay.each(lambda part: part.expand(size, *part.shape[1:]), observations)
            given = evaluate(observations, th.as_tensor(scaled).to(own).expand(size, -1))
        samples = np.stack(np.broadcast_arrays(given, theirs), -1)
        q = summary.summarize(samples if batched else samples[:, 0], level, independent=True, bounds=self._bounds())
        return dataclasses.replace(q, **{name: value[..., 0] for name, value in vars(q).items() if np.ndim(value)})

    def _bounds(self) -> tuple[float, float]:
        return solved.bounds if (solved := self._closed_form()) else summary.UNBOUNDED

    def _action_values(self, observations: PyTorchObs, actions: th.Tensor) -> np.ndarray:
        """Return (members, batch), for (batch, dimensions) actions in [-1, 1]."""
        raise NotImplementedError

    @th.no_grad()
    def _own_actions(self, observations: PyTorchObs) -> th.Tensor:
        starts = range(0, max(replay.length(observations), 1), _CHUNK)
        return th.cat(
            [self.policy._predict(replay.rows(observations, slice(start, start + _CHUNK)), True) for start in starts]
        )

    def _scaled(self, actions: ArrayLike, observations: int) -> tuple[np.ndarray, bool]:
        """Return (rows, dimensions) in [-1, 1], and whether a batch was given."""
        array, space = np.asarray(actions, float), self.action_space
        one = array.shape == space.shape or array.ndim == 0 == space.low.size - 1
        rows = 1 if one else len(np.atleast_1d(array))
        if array.size != rows * space.low.size or (rows != observations and 1 not in (rows, observations)):
            checks.refuse("actions", array.shape, f"in the shape {space.shape}, or {(observations, *space.shape)} for a batch")
        scaled = self.policy.scale_action(array.reshape(rows, *space.shape)).reshape(rows, space.low.size)
        if not (inside := (np.abs(scaled) <= 1 + _ROUNDING).all(1)).all():
            checks.refuse("actions", array.reshape(rows, -1)[inside.argmin()].tolist(), f"in the environment's {space}")
        return scaled, not one


class ActionSweep:
    """Answers for evenly spaced values of one entry of a Box action as if they were discrete actions."""

    def __init__(self, model: BoxPredictor, dimension: int, count: int) -> None:
        if not isinstance(model, BoxPredictor):
            checks.refuse("model", type(model), "one with Box actions")
        space = model.action_space
        if checks.whole("action_dimension", dimension) >= space.low.size:
            checks.refuse("action_dimension", dimension, f"below {space.low.size}")
        self._owner: Any = model
        self.dimension, self.values = dimension, np.linspace(space.low.flat[dimension], space.high.flat[dimension], count)

    def own_actions(self, observation: Observation, raw: bool) -> np.ndarray:
        """Return (batch, dimensions), in the environment's units."""
        model = self._owner
        scaled = model._own_actions(read_observation(model, observation, raw)[0]).cpu().numpy()
        return model.policy.unscale_action(scaled.reshape(-1, *model.action_space.shape)).reshape(scaled.shape)

    def predict_q(self, observation: Observation, level: float = 0.95, *, raw: bool = False) -> summary.QPosterior:
        """Return (batch, values) arrays."""
        actions, samples = self.own_actions(observation, raw), []
        for value in self.values:
            actions[:, self.dimension] = value
            shaped = actions.reshape(-1, *self._owner.action_space.shape)
            samples.append(self._owner.predict_q(observation, shaped, level, raw=raw).samples)
        return summary.summarize(np.stack(samples, -1), level, independent=True, bounds=self._owner._bounds())
