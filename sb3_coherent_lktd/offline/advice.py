"""A model that is made from a log, and answers for a table's rows in that table's own words."""

from typing import Any

import numpy as np
import pandas as pd
import torch as th
from gymnasium import spaces

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.lstd import encoding
from sb3_coherent_lktd.offline import dataset, sources
from sb3_coherent_lktd.offline.table_files import Table, read_table
from sb3_coherent_lktd.offline.training import SPARE_ROOM
from sb3_coherent_lktd.posterior import summary

#: A Box action, scaled to [-1, 1], counts as the usual one within this distance.
_SAME = 0.05
_CHUNK = 8192


def from_transitions(
    cls: Any, data: sources.Data, policy: Any, observation_space: Any, action_space: Any, **kwargs: Any
) -> Any:
    """Return a model of a class, with no environment, whose buffer holds the data."""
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


def predict_table(model: Any, table: Table, level: float) -> pd.DataFrame:
    """Do the work of the method of this name."""
    level, schema = checks.between(0, 1)("level", level), model.schema
    if schema is None or not schema.actions:
        raise ValueError("This model does not know a table's columns. Make it with `from_transitions(read_log(...))`.")
    if (solved := model._intervals.get(critic := model._critic())) is None:
        raise ValueError("This model was saved without its intervals. Give it the log again, with `add_transitions`.")
    frame = read_table(table, [column.name for column in schema.observations])
    observations, parts = schema.encode_observations(frame), []
    for batch in np.split(observations, range(_CHUNK, len(observations), _CHUNK)) if len(frame) else ():
        actions = model.predict(batch, deterministic=True)[0].reshape(len(batch), -1)
        stored = th.as_tensor(model.policy.scale_action(actions) if model._has_box_actions else actions)
        q = summary.summarize(solved.of_actions(critic, batch, stored)[..., None], level, None, True, None, solved.bounds)
        with th.no_grad():
            usual = model._usual_actions(model.policy.ensemble.inputs(encoding.on_device(batch, model.device))).cpu()
        is_usual = ((stored - usual).abs() <= _SAME).all(1).numpy()
        parts.append((actions, q.mean[:, 0], q.lower[:, 0], q.upper[:, 0], solved.supports(critic, batch), is_usual))
    actions, *columns = map(np.concatenate, zip(*parts, strict=True)) if parts else np.zeros((6, 0), int)
    advice = schema.decode_actions(actions)
    for name, column in zip(("value", "lower", "upper", "supported", "as_logged"), columns, strict=True):
        advice[f"{name}_of_action" if name in advice else name] = column
    return advice.set_axis(frame.index) if isinstance(table, pd.DataFrame) else advice
