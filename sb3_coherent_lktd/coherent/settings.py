"""The arguments that the coherent classes add, and what gSDE's arguments mean for them."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.settings import Settings, setting

#: The default ``beta`` with ``adaptive_noise``, and without. A saved model stores ``None`` for the default, so changing these
#: would change how saved models behave.
CALM_BETA, FIXED_BETA = 0.7, 0.01


@dataclasses.dataclass
class NoiseSettings(Settings):
    """The settings that a model and its policy share, as described in :class:`CoherentPPO`. ``None`` selects a default."""

    beta: float | None = setting(None, checks.optional(checks.fraction))
    adaptive_noise: bool | None = setting(None, checks.optional(checks.flag))
    weight_std_init: float | None = setting(None, checks.optional(checks.positive))
    action_std_init: float | None = setting(None, checks.optional(checks.positive))
    learn_action_std: bool | None = setting(None, checks.optional(checks.flag))
    learn_noise_features: bool | None = setting(None, checks.optional(checks.flag))
    noise_lr_scale: float = setting(1.0, checks.non_negative)
    restart_on_update: bool = setting(False, checks.flag)

    @property
    def is_adaptive(self) -> bool:
        """``adaptive_noise``, or its default, which is off if the user has set ``beta`` or ``weight_std_init``."""
        if self.adaptive_noise is None:
            return self.beta is None and self.weight_std_init is None
        return self.adaptive_noise

    @property
    def drift(self) -> float:
        """``beta``, or its default."""
        if self.beta is None:
            return CALM_BETA if self.is_adaptive else FIXED_BETA
        return self.beta

    def fill(self, values: Mapping[str, Any]) -> None:
        """Take values for the fields that are still ``None``."""
        self.update({name: value for name, value in values.items() if getattr(self, name) is None})


#: The fields that a policy takes too
POLICY_ARGUMENTS = {
    name: reader for name, reader in NoiseSettings.readers().items() if name not in ("noise_lr_scale", "restart_on_update")
}


@dataclasses.dataclass
class OnPolicySettings(NoiseSettings):
    sequence_length: int | None = setting(32, checks.optional(checks.count))
    max_storage_mb: float = setting(4096, checks.positive)


def read_sde(settings: NoiseSettings, sample_freq: int, policy_kwargs: dict[str, Any]) -> list[str]:
    """Translate each of gSDE's arguments to the nearest coherent setting, unless the user has given that setting.

    :param policy_kwargs: The keys that have no coherent counterpart are removed from it, in place.
    :return: One sentence for each argument, which says how it was interpreted.
    """
    read = []
    if settings.adaptive_noise is None:
        settings.adaptive_noise = settings.is_adaptive
    if sample_freq > 0 and settings.beta is None:
        settings.beta = 1 / sample_freq
        read.append(f"`sde_sample_freq`={sample_freq} is read as `beta`={settings.beta:.3g}.")
    elif sample_freq > 0:
        read.append("`sde_sample_freq` gives way to `beta`.")
    if (log_std := policy_kwargs.get("log_std_init")) is not None and settings.weight_std_init is None:
        settings.weight_std_init = math.exp(checks.finite("log_std_init", log_std))
        read.append(f"`log_std_init`={log_std} is read as `weight_std_init`={settings.weight_std_init:.3g}.")
    for name in ("use_expln", "full_std"):
        if policy_kwargs.pop(name, None) is not None:
            read.append(f"`{name}` has no counterpart, and no effect.")
    return read
