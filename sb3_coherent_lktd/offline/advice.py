"""A model that is made from a log, and answers for a table's rows in that table's own words."""

import dataclasses
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch as th
from gymnasium import spaces
from torch import Tensor

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.lstd import encoding
from sb3_coherent_lktd.lstd.steps import in_chunks
from sb3_coherent_lktd.offline import dataset, sources
from sb3_coherent_lktd.offline.schema import Schema
from sb3_coherent_lktd.offline.table_files import Table, read_table
from sb3_coherent_lktd.offline.training import SPARE_ROOM, OfflineAlgorithm
from sb3_coherent_lktd.posterior import summary
from sb3_coherent_lktd.posterior.intervals import HasIntervals, read_buffer

SelfAdvisor = TypeVar("SelfAdvisor", bound="Advisor")

#: Most rows that the safe policy is fitted to, and most numbers in their observations
MAX_ROWS, MAX_NUMBERS = 50_000, 2**26
#: The rows for each step of that fit
_ROWS_PER_STEP = 50
#: A Box action, scaled to [-1, 1], counts as the usual one within this distance.
_SAME = 0.05
_CHUNK = 8192


class Advisor(HasIntervals, OfflineAlgorithm):
    """It comes before the SB3 algorithm in a class's bases."""

    policy: Any
    #: Whether the actions that a log shows are taken for a Box's
    _has_box_actions = False

    @classmethod
    def from_transitions(
        cls: type[SelfAdvisor],
        data: sources.Data,
        policy: Any = "MlpPolicy",
        *,
        observation_space: Any = None,
        action_space: Any = None,
        **kwargs: Any,
    ) -> SelfAdvisor:
        """Return a model with no environment, whose buffer holds ``data``. The spaces default to what the data shows.

        :param data: What ``read_log`` returns, an SB3 replay buffer or the path of a saved one, a Minari dataset, or a
            mapping of arrays.
        :param kwargs: The constructor's arguments. There is no random warm-up unless ``learning_starts`` is given.
        """
        arguments: dict[str, Any] = {"learning_starts": 0} | kwargs | {"env": None, "_init_setup_model": False}
        model = cls(policy, **arguments)
        source = sources.read(data, model.max_storage_mb, observation_space, is_box=cls._has_box_actions)
        logged = dataset.read(source, observation_space, action_space, model.max_storage_mb, cls._has_box_actions)
        model.observation_space, model.action_space, model.n_envs = logged.observation_space, logged.action_space, 1
        model._check_action_space(model.action_space)
        model.schema = logged.schema
        model._space_is_guessed = observation_space is None and (source.observation_space is None or bool(logged.schema))
        if policy == "MlpPolicy" and isinstance(model.observation_space, spaces.Dict):
            model.policy_class = model.policy_aliases["MultiInputPolicy"]
        room = int(model.max_storage_mb * 2**20) // sources.transition_bytes(model.observation_space)
        model.buffer_size = kwargs.get("buffer_size", min(len(logged) + SPARE_ROOM, room))
        model._setup_model()
        model._add_log(logged)
        return model

    @property
    def _knows_only_logs(self) -> bool:
        return self._episode_num == 0 and self._last_obs is None

    @th.no_grad()
    def _fit_to_log(self, steps: int) -> None:
        assert self.replay_buffer is not None
        critic, size = self.policy.ensemble, min(MAX_ROWS, max(MAX_NUMBERS // spaces.flatdim(self.observation_space), 100))
        rows = read_buffer(self.replay_buffer, self._vec_normalize_env, size)
        states = in_chunks(lambda part: critic.inputs(encoding.on_device(part, self.device)), rows.observations)
        some = th.randperm(len(states))[: _ROWS_PER_STEP * steps]
        self._fit_policy(states, th.as_tensor(rows.actions, device=self.device), some, steps)

    def _fit_policy(self, states: Tensor, actions: Tensor, some: Tensor, steps: int) -> None:
        """Fit the model of the behaviour to the log's actions, and the safe policy at some of its states."""
        raise NotImplementedError

    def _usual_actions(self, states: Tensor) -> Tensor:
        """Return what the log's behaviour most likely does at (n, features), as a buffer holds actions."""
        raise NotImplementedError

    def _clone_behaviour(self) -> None:
        """Make the policy the model of the behaviour, as ``learn_offline`` has fitted it."""
        raise NotImplementedError

    def predict_table(self, table: Table, level: float = 0.95) -> pd.DataFrame:
        """Return a row for each of a table's, with the action under its own columns' names, and these further columns:

        - ``value``, ``lower`` and ``upper``: the discounted return of that action, and its interval. A cost is negative.
        - ``supported``: whether the log has rows like this one.
        - ``as_logged``: whether the action is what the log usually does there, for want of a clearly better one.

        :param table: A DataFrame, or the path of a CSV or a Parquet file. Columns go by name, and others are ignored.
        """
        level, schema = checks.between(0, 1)("level", level), self.schema
        if schema is None or not schema.actions:
            raise ValueError("This model does not know a table's columns. Make it with `from_transitions(read_log(...))`.")
        if (solved := self._closed_form()) is None or (critic := self._critic()) is None:
            raise ValueError("This model was saved without its intervals. Give it the log again, with `add_transitions`.")
        frame = read_table(table, [column.name for column in schema.observations])
        observations, parts = schema.encode_observations(frame), []
        for batch in np.split(observations, range(_CHUNK, len(observations), _CHUNK)) if len(frame) else ():
            actions = self.predict(batch, deterministic=True)[0].reshape(len(batch), -1)
            stored = th.as_tensor(self.policy.scale_action(actions) if self._has_box_actions else actions)
            q = summary.summarize(solved.of_actions(critic, batch, stored)[..., None], level, None, True, None, solved.bounds)
            with th.no_grad():
                usual = self._usual_actions(self.policy.ensemble.inputs(encoding.on_device(batch, self.device))).cpu()
            is_usual = ((stored - usual).abs() <= _SAME).all(1).numpy()
            parts.append((actions, q.mean[:, 0], q.lower[:, 0], q.upper[:, 0], solved.supports(critic, batch), is_usual))
        actions, *columns = map(np.concatenate, zip(*parts, strict=True)) if parts else np.zeros((6, 0), int)
        advice = schema.decode_actions(actions)
        for name, column in zip(("value", "lower", "upper", "supported", "as_logged"), columns, strict=True):
            advice[f"{name}_of_action" if name in advice else name] = column
        return advice.set_axis(frame.index) if isinstance(table, pd.DataFrame) else advice

    def _encoded(self, observation: Any) -> Any:
        return observation if self.schema is None else self.schema.by_name(observation)

    def _read_settings(self) -> None:
        super()._read_settings()
        if isinstance(self.schema, dict):
            self.schema = Schema(**self.schema)

    def _values_to_save(self) -> dict[str, Any]:
        return super()._values_to_save() | {"schema": self.schema and dataclasses.asdict(self.schema)}
