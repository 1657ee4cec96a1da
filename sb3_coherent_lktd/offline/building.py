"""Build a model from a dataset, with no environment."""

from typing import Any

from gymnasium import spaces

from sb3_coherent_lktd.offline import dataset, sources
from sb3_coherent_lktd.offline.training import SPARE_ROOM


def from_transitions(
    cls: Any, data: sources.Data, policy: Any, observation_space: Any, action_space: Any, **kwargs: Any
) -> Any:
    """Return a model of class ``cls``, with no environment, whose replay buffer holds the data."""
    arguments: dict[str, Any] = {"learning_starts": 0} | kwargs | {"env": None, "_init_setup_model": False}
    model = cls(policy, **arguments)
    source = sources.read(data, model.max_storage_mb, observation_space, is_box=cls._has_box_actions)
    logged = dataset.read(source, observation_space, action_space, model.max_storage_mb, cls._has_box_actions)
    model.observation_space, model.action_space, model.n_envs = logged.observation_space, logged.task_action_space, 1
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
