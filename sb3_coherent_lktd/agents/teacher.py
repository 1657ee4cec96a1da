"""A wrapper that lets a user's controller be queried in batches, and saved with the model."""

import inspect
import io
import pickle
from typing import Any

import cloudpickle
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecNormalize

from sb3_coherent_lktd.common import checks, replay
from sb3_coherent_lktd.common.action_codec import ActionCodec
from sb3_coherent_lktd.offline.queries import in_space


class Teacher:
    """The controller that a model takes over from.

    :param controller: A function of one observation, an object whose ``predict`` is such a function, or a model with SB3's
        ``predict``.
    """

    #: Whether SB3 has transposed the environment's images, so that they must be transposed back for the controller
    channels_last = False
    #: Why the controller could not be loaded, if it could not
    _failure: str | None = None
    #: It is kept between calls, because building it costs more than a simple controller does.
    _codec: ActionCodec | None = None

    def __init__(self, controller: Any) -> None:
        if not (hasattr(controller, "predict") or callable(controller)):
            checks.refuse("controller", controller, "a function of one observation, or a model with SB3's `predict`")
        self.controller = controller
        # These stay pickled, because a VecNormalize that has been unpickled cannot be pickled again.
        self._pickled = {"controller's": pickle.dumps(None), "student's": pickle.dumps(None)}
        self._normalizers: dict[str, VecNormalize | None] = dict.fromkeys(self._pickled)
        if isinstance(controller, BaseAlgorithm):
            self._keep("controller's", controller.get_vec_normalize_env())

    def _keep(self, name: str, normalizer: VecNormalize | None) -> None:
        if normalizer is not None:
            self._pickled[name] = pickle.dumps(normalizer)
            self._normalizers[name] = pickle.loads(self._pickled[name])

    def keep_normalization(self, normalizer: VecNormalize | None) -> None:
        """Store the ``VecNormalize`` of the student (the learning model), for when that is loaded with no environment."""
        self._keep("student's", normalizer)

    def unnormalized(self, observations: Any, normalizer: VecNormalize | None) -> Any:
        """Undo the student's normalization. A value within rounding error of an integer, such as a flag, is rounded."""
        if (normalizer := normalizer or self._normalizers["student's"]) is None:
            return observations

        def restored(values: np.ndarray, shifted: np.ndarray) -> np.ndarray:
            error = 1e-6 * (np.abs(values) + 10 * np.abs(shifted - values))
            return np.where(np.abs(values - values.round()) < error, values.round(), values)

        shifted = replay.each(lambda part: part + 1, observations)
        return replay.each(restored, normalizer.unnormalize_obs(observations), normalizer.unnormalize_obs(shifted))

    def actions(self, observations: Any, observation_space: Any, action_space: spaces.Space, masks: np.ndarray | None) -> Any:
        """Return the controller's actions for a batch, as an ``ActionCodec``'s columns.

        Continuous actions are clipped to their bounds, as an actuator would clip them.
        """
        if self._failure:
            raise ValueError(
                f"This model acts through a controller that could not be loaded: {self._failure}. Make its module importable "
                "and load the model again, or set `model.teacher = None` to act by the networks alone."
            )
        observations = self._as_given(in_space(observations, observation_space), observation_space)
        ask, count = getattr(self.controller, "predict", self.controller), replay.length(observations)
        is_model = hasattr(self.controller, "predict") and _takes(ask, "deterministic", or_any=True)
        takes_masks = masks is not None and _takes(ask, "action_masks")
        if is_model:
            normalizer = self._normalizers["controller's"]
            seen = normalizer.normalize_obs(observations) if normalizer else observations
            actions = ask(seen, deterministic=True, **{"action_masks": masks} if takes_masks else {})[0]
        else:
            extras = [{"action_masks": mask} for mask in masks] if masks is not None and takes_masks else [{}] * count
            actions = [ask(replay.rows(observations, row), **extras[row]) for row in range(count)]
        self._codec = self._codec or ActionCodec(action_space)
        columns = self._codec.read(actions, "the controller's actions", clip=True)[0]
        if len(columns) != count:
            raise ValueError(f"The controller gave {len(columns)} actions of {action_space} for {count} observations.")
        return columns

    def _as_given(self, observations: Any, space: Any) -> Any:
        if isinstance(space, spaces.Dict):
            return {key: self._as_given(observations[key], part) for key, part in space.items()}
        return observations.transpose(0, 2, 3, 1) if self.channels_last and is_image_space(space) else observations

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the controller. An SB3 model is stored by its own ``save``, without its environment and its data."""
        state = vars(self) | {"controller": None, "_normalizers": None, "_codec": None}
        if self._failure:
            return state
        if not isinstance(self.controller, BaseAlgorithm):
            return state | {"_saved": (cloudpickle.dumps(self.controller), None)}
        self.controller.save(file := io.BytesIO(), exclude=["intervals", "ensemble"])
        return state | {"_saved": (cloudpickle.dumps(type(self.controller)), file.getvalue())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _failure=None)
        self._normalizers = {name: pickle.loads(content) for name, content in self._pickled.items()}
        try:
            found, file = pickle.loads(state["_saved"][0]), state["_saved"][1]
            # A controller only predicts, and HER's buffer could not be built without an environment.
            changes: dict[str, Any] = {"replay_buffer_class": None, "replay_buffer_kwargs": {}}
            self.controller = found if file is None else found.load(io.BytesIO(file), None, "cpu", changes, seed=None)
        except Exception as error:  # Whatever a user's code raises, the weights still load, and a save keeps the controller.
            self._failure = repr(error)


def _takes(function: Any, name: str, or_any: bool = False) -> bool:
    parameters = inspect.signature(function).parameters
    return name in parameters or (or_any and any(each.kind == each.VAR_KEYWORD for each in parameters.values()))
