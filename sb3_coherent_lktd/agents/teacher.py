"""A user's controller, as something that answers batches and can be saved."""

import inspect
import io
import pickle
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space

from sb3_coherent_lktd.common import checks, replay
from sb3_coherent_lktd.common.action_codec import ActionCodec
from sb3_coherent_lktd.offline.queries import in_space


class Teacher:
    """:param controller: A function of one observation, or anything with SB3's ``predict``."""

    #: Whether SB3 has transposed the environment's images, which the controller knows as they were
    channels_last = False

    def __init__(self, controller: Any) -> None:
        if not (hasattr(controller, "predict") or callable(controller)):
            checks.refuse("controller", controller, "a function of one observation, or a model with SB3's `predict`")
        self.controller = controller
        normalizer = controller.get_vec_normalize_env() if isinstance(controller, BaseAlgorithm) else None
        # A model's own normalization is kept as it is now. A VecNormalize that has been unpickled cannot be pickled again.
        self._pickled_normalizer = pickle.dumps(normalizer)
        self.normalizer = pickle.loads(self._pickled_normalizer)

    def actions(self, observations: Any, observation_space: Any, action_space: spaces.Space, masks: np.ndarray | None) -> Any:
        """Return the columns of a batch's actions. Numbers are clipped to their bounds, as an actuator would."""
        observations = self._as_given(in_space(observations, observation_space), observation_space)
        ask, count = getattr(self.controller, "predict", self.controller), replay.length(observations)
        takes_masks = masks is not None and "action_masks" in inspect.signature(ask).parameters
        if hasattr(self.controller, "predict"):
            seen = self.normalizer.normalize_obs(observations) if self.normalizer else observations
            actions = ask(seen, deterministic=True, **{"action_masks": masks} if takes_masks else {})[0]
        else:
            extras = [{"action_masks": mask} for mask in masks] if masks is not None and takes_masks else [{}] * count
            actions = [ask(replay.rows(observations, row), **extras[row]) for row in range(count)]
        columns = ActionCodec(action_space).read(actions, "the controller's actions", clip=True)[0]
        if len(columns) != count:
            raise ValueError(f"The controller gave {len(columns)} actions of {action_space} for {count} observations.")
        return columns

    def _as_given(self, observations: Any, space: Any) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: self._as_given(observations[key], part) for key, part in space.items()}
        return observations.transpose(0, 2, 3, 1) if self.channels_last and is_image_space(space) else observations

    def __getstate__(self) -> dict[str, Any]:
        """An SB3 model is kept as its own ``save`` writes it, without its environment and its data."""
        if not isinstance(self.controller, BaseAlgorithm):
            return vars(self)
        self.controller.save(file := io.BytesIO(), exclude=["intervals", "ensemble"])
        return vars(self) | {"controller": None, "normalizer": None, "saved": (type(self.controller), file.getvalue())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if saved := vars(self).pop("saved", None):
            self.controller = saved[0].load(io.BytesIO(saved[1]), device="cpu", seed=None)
            self.normalizer = pickle.loads(self._pickled_normalizer)
