"""Start from a controller, or from a dataset's safe policy, and deviate only as far as the critics agree on a gain."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import cloudpickle
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.type_aliases import GymEnv, PyTorchObs
from stable_baselines3.common.vec_env import VecTransposeImage, is_vecenv_wrapped
from torch import Tensor

from sb3_coherent_lktd.agents.policies import LearnerPolicy
from sb3_coherent_lktd.agents.structured import StructuredActions
from sb3_coherent_lktd.agents.teacher import Teacher
from sb3_coherent_lktd.agents.trust import Trust
from sb3_coherent_lktd.common import replay
from sb3_coherent_lktd.common.action_codec import option_counts
from sb3_coherent_lktd.common.masks import read_masks

SelfTakeover = TypeVar("SelfTakeover", bound="Takeover")


class Takeover(StructuredActions):
    """Lets an agent take over from a teacher. List it before the SB3 algorithm in the agent's bases.

    The agent defines how it follows the teacher (``_follow``), and how it explores around that (``_perturb``).
    """

    policy: LearnerPolicy
    #: The controller that the model has taken over from
    teacher: Teacher | None = None
    #: Whether the model acts near a teacher: that controller, or else the safe policy from a dataset
    is_taking_over = False

    @classmethod
    def from_controller(
        cls: type[SelfTakeover], controller: Callable[[Any], Any] | BaseAlgorithm, env: GymEnv | str, **kwargs: Any
    ) -> SelfTakeover:
        """Return a model that acts as a controller does. ``learn`` moves it away only as far as the data shows a gain.

        :param controller: A function from one of the environment's observations to an action, or a model with SB3's
            ``predict``. It must have no memory, as it is also asked about past observations. It is pickled with the model.
        :param kwargs: The constructor's arguments. The default ``policy`` suits the observations.
        """
        teacher, env = Teacher(controller), cls._wrap_env(maybe_make_env(env, 0), kwargs.get("verbose", 0))
        space = env.observation_space
        policy = (
            "MultiInputPolicy" if isinstance(space, spaces.Dict) else "CnnPolicy" if is_image_space(space) else "MlpPolicy"
        )
        model = cls(kwargs.pop("policy", policy), env, **kwargs)
        teacher.channels_last = is_vecenv_wrapped(env, VecTransposeImage)
        model.teacher = teacher
        model._begin_takeover()
        return model

    def _begin_takeover(self) -> None:
        self.is_taking_over, self.policy.trust = True, Trust(self.policy.config.least_radius)

    def _setup_model(self) -> None:
        super()._setup_model()
        if self.is_taking_over:  # The model is being loaded, and its weights will bring their trust.
            self.policy.trust = Trust(self.policy.config.least_radius)

    @property
    def _trust(self) -> Trust:
        assert self.policy.trust is not None
        return self.policy.trust

    def _has_safe_policy(self) -> bool:
        """Whether the model has learned only from datasets, so that it acts by the safe policy."""
        raise NotImplementedError

    def _follow(self, observations: PyTorchObs, taught: Tensor | None, masks: Tensor | None) -> Tensor:
        """Return the deterministic (n, dimensions) actions, given the controller's if there is one. All are flat."""
        raise NotImplementedError

    def _perturb(self, actions: np.ndarray, masks: np.ndarray | None) -> np.ndarray:
        """Return the flat actions with a little exploration added. They are for the latest observations."""
        raise NotImplementedError

    def _setup_learn(self, *args: Any, **kwargs: Any) -> tuple[int, BaseCallback]:
        # SB3's setup hides that the model has never acted, but it may also raise an error, and then nothing should change.
        begins, result = self._has_safe_policy() and not self.is_taking_over, super()._setup_learn(*args, **kwargs)
        if begins:
            self._begin_takeover()
        return result

    def _taught(self, observations: PyTorchObs, masks: np.ndarray | None = None, raw: Any = None) -> Tensor | None:
        """Return the controller's flat actions, for a batch of observations in the form that the networks take.

        :param raw: The same batch before ``VecNormalize``, if it is known. ``VecNormalize`` clips, so it cannot always be
            undone.
        """
        if self.teacher is None:
            return None
        if raw is None:
            arrays = replay.each(lambda part: part.cpu().numpy(), observations)
            raw = self.teacher.unnormalized(arrays, self.get_vec_normalize_env())
        actions = self.teacher.actions(raw, self.observation_space, self.action_space, masks)
        return th.as_tensor(self.policy.stored_actions(actions, "the controller's actions"), device=self.device)

    def _actions_near_teacher(self, observations: PyTorchObs, masks: Tensor | None, raw: Any = None) -> Tensor:
        return self._follow(
            observations, self._taught(observations, None if masks is None else masks.cpu().numpy(), raw), masks
        )

    @th.no_grad()
    def _predict_near_teacher(self, observation: Any, action_masks: Any) -> Any:
        self.policy.set_training_mode(False)
        tensor, is_batch = self.policy.obs_to_tensor(observation)
        masks = None
        if action_masks is not None:
            sizes = option_counts(self.action_space)
            masks = read_masks(action_masks, (replay.length(tensor), sum(sizes)), sizes)
        raw = self._last_original_obs if observation is self._last_obs and self._vec_normalize_env else None
        flat = self._actions_near_teacher(tensor, None if masks is None else th.tensor(masks, device=self.device), raw)
        actions = self.policy.from_stored(flat.cpu().numpy())
        return actions if is_batch else actions[0] if actions.dtype == object else actions[0, ...]

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        if not self.is_taking_over:
            return super()._sample_action(learning_starts, action_noise, n_envs)
        masks = self._action_masks()
        actions = self.predict(self._last_obs, deterministic=True, **{} if masks is None else {"action_masks": masks})[0]
        flat = self._with_noise(self._perturb(self.policy.stored_actions(actions), masks), action_noise)
        return self.policy.from_stored(flat), flat

    def _warn_of_export(self) -> None:
        warnings.warn(
            "This model keeps near the teacher that it took over from, and a stock model holds its networks alone. "
            "Its actions can differ from those of `predict`, so evaluate it before you deploy it.",
            stacklevel=3,
        )

    def _values_to_save(self) -> dict[str, Any]:
        if self.teacher is not None:
            self.teacher.keep_normalization(self.get_vec_normalize_env())
        try:
            cloudpickle.dumps(self.teacher)
        except Exception as error:  # A user's function can fail to pickle in any way, and the weights must still be saved.
            warnings.warn(
                f"The model is saved without its controller, which cannot be pickled: {error!r}. Once loaded it acts by its "
                "networks alone.",
                stacklevel=3,
            )
            return super()._values_to_save() | {"teacher": None}
        return super()._values_to_save()
