"""The optimizer's settings, and the parameter groups that are views of them."""

from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.settings import Settings, setting


@dataclass
class SamplerSettings(Settings):
    """See :class:`LKTD`."""

    temperature: float = setting(1e-4, checks.non_negative)
    prior_std: float = setting(5.0, checks.positive)
    td_error_std: float = setting(0.2, checks.positive)
    method: str = setting("kalman", checks.choice("kalman", "augmented"))
    alpha: float = setting(0.9, checks.between(0, 1))
    inner_steps: int = setting(1, checks.count)
    inner_decay: float = setting(0.0, checks.non_negative)
    population: int | None = setting(None, checks.optional(checks.count))


SAMPLER = SamplerSettings.readers()
#: All of the optimizer's arguments
ARGUMENTS = SAMPLER | {"lr": checks.non_negative, "loss_scale": checks.positive}
#: A parameter group may have its own values of these. The other settings describe the observations, so all groups share them.
PER_GROUP = ("lr", "temperature", "prior_std")


def _read(name: str, value: Any) -> Any:
    if name == "lr":  # SB3's last rollout can overshoot, and take a linear schedule below 0.
        return max(checks.finite(name, value), 0.0)
    return ARGUMENTS[name](name, value) if name in ARGUMENTS else value


class Group(MutableMapping[str, Any]):
    """A parameter group that reads and writes its optimizer's shared settings, except for the values in ``own``."""

    def __init__(self, optimizer: Any, values: dict[str, Any], leave_out: set[str]) -> None:
        self.optimizer = optimizer
        self.own = {name: _read(name, value) for name, value in values.items() if name not in leave_out}

    def __getitem__(self, name: str) -> Any:
        if name in self.own or name not in SAMPLER:
            return self.own[name]
        value = getattr(self.optimizer.settings, name)
        return self.optimizer.replay_size() if value == "replay" else value

    def __setitem__(self, name: str, value: Any) -> None:
        if name in SAMPLER and not (name in PER_GROUP and (name in self.own or len(self.optimizer.param_groups) > 1)):
            setattr(self.optimizer.settings, name, value)
        else:
            self.own[name] = _read(name, value)

    def __delitem__(self, name: str) -> None:
        del self.own[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.own | SAMPLER)

    def __len__(self) -> int:
        return len(self.own | SAMPLER)

    def copy(self) -> dict[str, Any]:
        return dict(self)
