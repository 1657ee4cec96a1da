"""Apply action masks in evaluation loops that know nothing of them.

Such a loop passes ``predict`` only an observation, so a context variable records which environment it came from.
"""

import contextvars
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback, EventCallback
from stable_baselines3.common.vec_env import SubprocVecEnv, VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvObs, VecEnvStepReturn

from sb3_coherent_lktd.common.calls import holding

#: The observations that an evaluation is about to pass to ``predict``, and the environment that they came from
_latest: contextvars.ContextVar[tuple[Any, VecEnv] | None] = contextvars.ContextVar("latest", default=None)


class _HoldsMasks(type):
    def __instancecheck__(cls, env: gym.Env[Any, Any]) -> bool:
        return not callable(env.get_wrapper_attr("action_masks"))


class _WithMasksAsData(metaclass=_HoldsMasks):
    """An environment counts as an instance of this class if its ``action_masks`` is data, and not a method.

    That lets ``env_is_wrapped``, which calls ``isinstance``, run the test inside a subprocess.
    """


def offers_masks(env: VecEnv) -> bool:
    """Whether the environments have a method ``action_masks``."""
    if not env.has_attr("action_masks"):
        return False
    if isinstance(env.unwrapped, SubprocVecEnv):  # To fetch a method from another process would pickle its whole environment.
        return not any(env.env_is_wrapped(_WithMasksAsData))  # type: ignore[arg-type]
    return callable(env.get_attr("action_masks")[0])


def current_masks(env: VecEnv) -> np.ndarray:
    return np.stack([np.ravel(mask) for mask in env.env_method("action_masks")])


class _MaskedModel:
    """A proxy for the model in an ``EvalCallback``, which passes the masks of that callback's environment to ``predict``."""

    def __init__(self, model: Any, env: VecEnv) -> None:
        vars(self).update(_model=model, _env=env)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_model"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._model, name, value)

    def predict(self, observation: Any, *args: Any, **kwargs: Any) -> Any:
        with holding(_latest, (observation, self._env)):
            return self._model.predict(observation, *args, **kwargs)


def mask_evaluations(callback: BaseCallback) -> None:
    """Make every ``EvalCallback`` within a callback obey action masks. Call it once the callbacks have their model."""
    for each in _within(callback):
        if isinstance(each, EvalCallback) and offers_masks(each.eval_env):
            each.model = _MaskedModel(each.model, each.eval_env)  # type: ignore[assignment]


def _within(callback: BaseCallback) -> Iterator[BaseCallback]:
    yield callback
    for child in callback.callbacks if isinstance(callback, CallbackList) else ():
        yield from _within(child)
    if isinstance(callback, EventCallback) and callback.callback:
        yield from _within(callback.callback)


def masks_for(observation: Any) -> np.ndarray | None:
    """Return the current masks if ``observation`` is the very object that an evaluation's environment last returned."""
    latest = _latest.get()
    return current_masks(latest[1]) if latest and latest[0] is observation else None


class VecOfferMasks(VecEnvWrapper):
    """Lets ``predict`` find the masks for this environment's observations, when the model was loaded with no environment."""

    def reset(self) -> VecEnvObs:
        _latest.set((observations := self.venv.reset(), self))
        return observations

    def step_wait(self) -> VecEnvStepReturn:
        step = self.venv.step_wait()
        _latest.set((step[0], self))
        return step
