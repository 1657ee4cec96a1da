"""Intervals for the values of Box actions."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd
import torch as th
from numpy.typing import ArrayLike
from stable_baselines3 import DDPG

from sb3_coherent_lktd.common import checks, replay
from sb3_coherent_lktd.common.action_codec import ActionCodec, option_counts
from sb3_coherent_lktd.common.masks import read_masks
from sb3_coherent_lktd.posterior import summary
from sb3_coherent_lktd.posterior.predictor import Observation, read_estimator, read_observation

#: How far rounding may take an action past its bounds, as a share of half its range
_ROUNDING = 1e-4


def predict_q(
    model: Any, observation: Observation, actions: ArrayLike | None, level: float, raw: bool, masks: Any, estimator: str
) -> summary.QPosterior:
    """Implement ``CoherentDDPG.predict_q``."""
    level, (observations, batched) = checks.between(0, 1)("level", level), read_observation(model, observation, raw)
    critic, given = model._critic(), []
    if actions is not None:
        count = replay.length(observations)
        scaled, many = _scaled(model, actions, count)
        size, batched = len(scaled) if count == 1 else count, batched or many
        observations = replay.each(lambda part: part.expand(size, *part.shape[1:]), observations)
        given = [th.as_tensor(scaled, dtype=th.float32).expand(size, -1)]
    if masks is not None:
        sizes = option_counts(model.action_space)
        masks = read_masks(masks, (replay.length(observations), sum(sizes)), sizes)
    # The policy's own actions are added last, so that the given actions' votes and regret are measured against them.
    own = critic.for_all(critic.own_actions, observations, masks)
    q = summary.summarize(_draw(model, observations, [*given, own], estimator, masks), level, is_batch=batched)
    return dataclasses.replace(q, **{name: value[..., 0] for name, value in vars(q).items() if np.ndim(value)})


def _draw(
    model: Any, observations: Any, actions: list[th.Tensor], estimator: str = "checked", masks: Any = None
) -> summary.Draws:
    def members() -> np.ndarray:
        return np.stack([model._action_values(observations, item) for item in actions], -1)

    if read_estimator(estimator) == "ensemble":
        return summary.Draws(members())
    critic = model._critic()
    return model._intervals.draw(critic, critic.ask(observations, actions, masks), members)


def _scaled(model: Any, actions: ArrayLike, observations: int) -> tuple[np.ndarray, bool]:
    """Return the actions as (rows, dimensions) scaled to [-1, 1], and whether a batch was given."""
    if codec := model.policy.codec:
        is_table = model.schema is not None and isinstance(actions, pd.DataFrame)
        columns, is_batch = codec.read(model.schema.actions_by_name(actions) if is_table else actions)
        if len(columns) != observations and 1 not in (len(columns), observations):
            checks.refuse("actions", len(columns), f"one action, or {observations} for this batch")
        return codec.encode(columns), is_batch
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
    """Offers ``predict_q`` for evenly spaced values of one continuous action dimension, as if they were discrete actions."""

    def __init__(self, model: Any, dimension: int, count: int) -> None:
        if not isinstance(model, DDPG):
            checks.refuse("model", type(model), "one with Box actions")
        self._owner: Any = model
        self.codec = codec = ActionCodec(model.action_space)
        low, high = codec.low[~codec.is_choice], codec.high[~codec.is_choice]
        if checks.whole("action_dimension", dimension) >= len(low):
            checks.refuse("action_dimension", dimension, f"below {len(low)}")
        self.dimension, self.values = dimension, np.linspace(low[dimension], high[dimension], count)

    @th.no_grad()
    def own_actions(self, observation: Observation, raw: bool) -> np.ndarray:
        """Return the continuous dimensions of the policy's actions, (batch, dimensions), in the environment's units."""
        critic = self._owner._critic()
        flat = critic.for_all(critic.own_actions, read_observation(self._owner, observation, raw)[0]).numpy()
        return self.codec.columns(flat)[:, ~self.codec.is_choice]

    def predict_q(self, observation: Observation, level: float = 0.95, *, raw: bool = False) -> summary.QPosterior:
        """Return the Q-values along the sweep, as (batch, values) arrays."""
        model, observations = self._owner, read_observation(self._owner, observation, raw)[0]
        own, index = (
            model._critic().for_all(model._critic().own_actions, observations),
            th.tensor(self.codec.number_places[self.dimension]),
        )
        actions = [own.index_fill(1, index, value) for value in np.linspace(-1, 1, len(self.values))]
        return summary.summarize(_draw(model, observations, actions), checks.between(0, 1)("level", level))
