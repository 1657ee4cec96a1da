"""SAC's and TQC's policies around a :class:`CoherentActor`. Saved models refer to these classes by module path."""

from typing import Any

from sb3_contrib.tqc.policies import TQCPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.sac.policies import SACPolicy

from sb3_coherent_lktd.coherent.actor import CoherentActor
from sb3_coherent_lktd.coherent.layer import CoherentPolicy
from sb3_coherent_lktd.coherent.optimizers import make_optimizer
from sb3_coherent_lktd.coherent.settings import POLICY_ARGUMENTS
from sb3_coherent_lktd.common import checks

#: gSDE's policy arguments, and the values that leave it off.
SDE_DEFAULTS = {"use_sde": False, "use_expln": False, "log_std_init": -3}


class _CoherentActorPolicy(CoherentPolicy):
    """A mixin that builds a :class:`CoherentActor`. List it before the stock policy in a class's bases."""

    trained_by = "CoherentSAC or CoherentTQC"

    actor: CoherentActor
    actor_kwargs: dict[str, Any]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._noise_arguments = {name: kwargs.pop(name) for name in POLICY_ARGUMENTS if name in kwargs}
        kwargs = self._stock_arguments(TQCPolicy if isinstance(self, TQCPolicy) else SACPolicy, args, kwargs, SDE_DEFAULTS)
        kwargs["clip_mean"] = checks.non_negative("clip_mean", kwargs.get("clip_mean", 0))
        super().__init__(**kwargs)

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        return CoherentActor(**self._update_features_extractor(self.actor_kwargs, features_extractor)).to(self.device)

    def _build(self, lr_schedule: Schedule) -> None:
        self.actor_kwargs |= self._noise_arguments
        super()._build(lr_schedule)  # type: ignore[misc]
        if not isinstance(self.actor, CoherentActor):
            checks.refuse("make_actor", type(self.actor), f"a method that returns a {CoherentActor.__module__}.CoherentActor")
        self.actor.optimizer = make_optimizer(self, self.actor, lr_schedule(1))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.actor.settings() | {"adaptive_noise": self.actor.adaptive_noise}


class CoherentSACPolicy(_CoherentActorPolicy, SACPolicy):  # type: ignore[misc]
    """Policy for :class:`CoherentSAC`. It takes the noise's arguments, and those of ``SACPolicy`` except for gSDE's."""


class CoherentSACCnnPolicy(CoherentSACPolicy):
    """:class:`CoherentSACPolicy` for image observations."""

    default_features_extractor = NatureCNN


class CoherentSACMultiInputPolicy(CoherentSACPolicy):
    """:class:`CoherentSACPolicy` for Dict observations."""

    default_features_extractor = CombinedExtractor


class CoherentTQCPolicy(_CoherentActorPolicy, TQCPolicy):  # type: ignore[misc]
    """Policy for :class:`CoherentTQC`. It takes the noise's arguments, and those of ``TQCPolicy`` except for gSDE's."""


class CoherentTQCCnnPolicy(CoherentTQCPolicy):
    """:class:`CoherentTQCPolicy` for image observations."""

    default_features_extractor = NatureCNN


class CoherentTQCMultiInputPolicy(CoherentTQCPolicy):
    """:class:`CoherentTQCPolicy` for Dict observations."""

    default_features_extractor = CombinedExtractor
