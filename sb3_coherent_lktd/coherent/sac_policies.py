"""SAC's and TQC's policies around a :class:`CoherentActor`. Saved models refer to these classes by module path."""

import inspect
import warnings
from typing import Any, ClassVar

import numpy as np
import torch as th
from sb3_contrib.tqc.policies import TQCPolicy
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.sac.policies import SACPolicy

from sb3_coherent_lktd.coherent.actor import CoherentActor
from sb3_coherent_lktd.coherent.chains import advance_state
from sb3_coherent_lktd.coherent.policies import POLICY_ARGUMENTS, checked_actions, make_optimizer, refuse_sde
from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.core import chain

#: gSDE's policy arguments, and the values that leave it off.
SDE_DEFAULTS = {"use_sde": False, "use_expln": False, "log_std_init": -3}


class _CoherentActorPolicy(BasePolicy):
    """It comes before the stock policy in a class's bases."""

    default_features_extractor: ClassVar[type[BaseFeaturesExtractor]] = FlattenExtractor

    actor: CoherentActor
    actor_kwargs: dict[str, Any]
    share_features_extractor: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._noise_arguments = {name: kwargs.pop(name, None) for name in POLICY_ARGUMENTS}
        kwargs = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        refuse_sde(kwargs, SDE_DEFAULTS)
        kwargs["clip_mean"] = checks.non_negative("clip_mean", kwargs.get("clip_mean", 0))
        kwargs.setdefault("features_extractor_class", self.default_features_extractor)
        super().__init__(**kwargs)

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        arguments = self._update_features_extractor(self.actor_kwargs, features_extractor)
        return CoherentActor(**arguments, **self._noise_arguments).to(self.device)

    def _build(self, lr_schedule: Schedule) -> None:
        super()._build(lr_schedule)  # type: ignore[misc]
        self.actor.optimizer = make_optimizer(self, self.actor, lr_schedule(1))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        shared = {"share_features_extractor": self.share_features_extractor}
        return super()._get_constructor_parameters() | self.actor.settings() | shared

    def set_training_mode(self, mode: bool) -> None:
        if mode and not self.actor.has_chain:
            warnings.warn(
                "A stock algorithm acts with this coherent policy's marginal, so `beta` has no effect. "
                "Coherent exploration needs CoherentSAC or CoherentTQC.",
                stacklevel=2,
            )
        super().set_training_mode(mode)

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Return an action and the state of its noise. Training's own chain is left alone.

        :param state: What the last call returned, to keep the noise coherent. ``None`` starts a new chain.
        :param episode_start: (envs,), true where an episode starts, and with it a new chain.
        :param deterministic: Whether to act with no noise. ``state`` then comes back unchanged.
        """
        if deterministic or self.actor.draw is not None:  # The algorithm is acting with its own chain.
            return super().predict(observation, state, episode_start, deterministic)

        def draw(features: th.Tensor, weight_std: th.Tensor, action_std: th.Tensor) -> th.Tensor:
            nonlocal state
            noise = advance_state(state, episode_start, self.actor.beta, len(features), weight_std)
            state = (noise.cpu().numpy(),)
            return chain.action_noise(features, noise, weight_std, action_std)

        with self.actor.acting(draw):
            actions, _ = super().predict(observation)
        return checked_actions(actions), state


class CoherentSACPolicy(_CoherentActorPolicy, SACPolicy):  # type: ignore[misc]
    """Policy for :class:`CoherentSAC`. It takes the arguments of ``SACPolicy``, less those of gSDE, and of the noise."""


class CoherentSACCnnPolicy(CoherentSACPolicy):
    """:class:`CoherentSACPolicy` for image observations."""

    default_features_extractor = NatureCNN


class CoherentSACMultiInputPolicy(CoherentSACPolicy):
    """:class:`CoherentSACPolicy` for Dict observations."""

    default_features_extractor = CombinedExtractor


class CoherentTQCPolicy(_CoherentActorPolicy, TQCPolicy):  # type: ignore[misc]
    """Policy for :class:`CoherentTQC`. It takes the arguments of ``TQCPolicy``, less those of gSDE, and of the noise."""


class CoherentTQCCnnPolicy(CoherentTQCPolicy):
    """:class:`CoherentTQCPolicy` for image observations."""

    default_features_extractor = NatureCNN


class CoherentTQCMultiInputPolicy(CoherentTQCPolicy):
    """:class:`CoherentTQCPolicy` for Dict observations."""

    default_features_extractor = CombinedExtractor
