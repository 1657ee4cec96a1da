"""How the LKTD algorithms read their arguments, and hand them on to the policy."""

import inspect
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch as th
from stable_baselines3.common.type_aliases import Schedule

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.settings import setting
from sb3_coherent_lktd.lktd.optimizer import LKTD
from sb3_coherent_lktd.lktd.settings import SAMPLER
from sb3_coherent_lktd.posterior.ensemble import EnsembleSettings

#: The algorithms' defaults, where they differ from the optimizer's. The optimizer's suit errors clipped by a Huber loss.
DEFAULTS = {"temperature": 1e-3, "td_error_std": 0.5}


def _population(name: str, value: Any) -> int | str | None:
    try:
        return "replay" if str(value).strip().lower() == "replay" else SAMPLER[name](name, value)
    except ValueError:
        checks.refuse(name, value, "a whole number, 1 or more, 'replay' or None")


def _optimizer(name: str, value: Any) -> Any:
    if isinstance(value, str):
        known = {key.lower(): item for key, item in vars(th.optim).items() if isinstance(item, type)} | {"lktd": LKTD}
        value = known.get(value.rpartition(".")[2].strip().lower(), value)
    if not callable(value):
        checks.refuse(name, value, "an optimizer class, 'LKTD' or a name in torch.optim such as 'Adam'")
    return value


def _learning_rate(name: str, value: Any) -> Any:
    return value if callable(value) else checks.non_negative(name, value)


def _max_norm(name: str, value: Any) -> float:
    unlimited = str(value).strip().lower() in ("inf", ".inf")
    return math.inf if unlimited else checks.optional(checks.positive)(name, value) or math.inf


class PolicyKwargs(dict[str, Any]):
    """``policy_kwargs`` with the optimizer's arguments added. ``given`` is the user's dict, which is saved and compared."""

    given: dict[str, Any]

    @staticmethod
    def as_given(policy_kwargs: Any) -> Any:
        return getattr(policy_kwargs, "given", policy_kwargs)


@dataclass
class LKTDSettings(EnsembleSettings):
    """The arguments of :class:`LKTDDQN`. The optimizer shares this object once defaults have replaced its ``None`` fields."""

    temperature: float | None = setting(None, checks.optional(SAMPLER["temperature"]))
    prior_std: float | None = setting(None, checks.optional(SAMPLER["prior_std"]))
    td_error_std: float | None = setting(None, checks.optional(SAMPLER["td_error_std"]))
    method: str | None = setting(None, checks.optional(SAMPLER["method"]))
    alpha: float | None = setting(None, checks.optional(SAMPLER["alpha"]))
    inner_steps: int | None = setting(None, checks.optional(SAMPLER["inner_steps"]))
    inner_decay: float | None = setting(None, checks.optional(SAMPLER["inner_decay"]))
    population: int | str | None = setting(None, _population)
    learning_rate: float | Schedule = setting(1e-3, _learning_rate)  # noqa: RUF009
    max_grad_norm: float = setting(math.inf, _max_norm)
    semi_gradient: bool = setting(True, checks.flag)
    action_inverse_temperature: float | None = setting(None, checks.optional(checks.non_negative))
    init_from_prior: bool = setting(False, checks.flag)
    optimizer_class: Any = setting(None, checks.optional(_optimizer))  # noqa: RUF009

    @property
    def samples(self) -> bool:
        """Whether the optimizer is LKTD."""
        return isinstance(self.optimizer_class, type) and issubclass(self.optimizer_class, LKTD)

    def update(self, values: Mapping[str, Any]) -> None:
        """Update the settings. ``None`` selects a default only when the model is built, and is refused after that."""
        settled = [name for name in values if name in SAMPLER and name != "population" and getattr(self, name) is not None]
        checks.read_all(SAMPLER, {name: values[name] for name in settled if values[name] is not getattr(self, name)})
        super().update(values)

    def merge(self, policy_kwargs: Mapping[str, Any]) -> None:
        """Also take the optimizer's arguments from ``policy_kwargs``. Raise if one conflicts with a value that is set here."""
        given = checks.given_once("optimizer_class", self.optimizer_class, policy_kwargs, "policy_kwargs", _optimizer)
        self.optimizer_class, nested = given or LKTD, policy_kwargs.get("optimizer_kwargs") or {}
        for name in SAMPLER if self.samples else ():  # RMSprop has an `alpha` of its own.
            setattr(self, name, checks.given_once(name, getattr(self, name), nested, "optimizer_kwargs", self.readers()[name]))

    def completed(self, policy_kwargs: dict[str, Any]) -> PolicyKwargs:
        """Return the ``policy_kwargs`` to build the policy with, including the optimizer's class and arguments."""
        given = PolicyKwargs.as_given(policy_kwargs)
        result = PolicyKwargs(given, optimizer_class=self.optimizer_class, optimizer_kwargs=self._optimizer_kwargs(given))
        result.given = given
        return result

    def _optimizer_kwargs(self, policy_kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the optimizer's constructor arguments. Raise or warn about arguments that would have no effect."""
        nested = policy_kwargs.get("optimizer_kwargs") or {}
        for name in self.readers().keys() - {"optimizer_class"}:
            if name in policy_kwargs or (name in nested and name not in (*SAMPLER, "max_grad_norm")):
                raise ValueError(f"`{name}` is an argument of the algorithm. Move it out of `policy_kwargs`.")
        taken = inspect.signature(self.optimizer_class).parameters
        if not any(item.kind is item.VAR_KEYWORD for item in taken.values()) and (foreign := nested.keys() - taken):
            raise ValueError(
                f"`optimizer_kwargs` has {checks.listed(sorted(foreign))}, which `optimizer_class`={self.optimizer_class!r} "
                "does not take. To change a saved model's, pass `custom_objects=dict(policy_kwargs=...)` to `load`."
            )
        given = {name: value for name in SAMPLER if (value := getattr(self, name)) is not None}
        if not self.samples:
            if unused := [*given, *["init_from_prior"] * self.init_from_prior]:
                warnings.warn(f"{checks.listed(unused)}: no effect unless `optimizer_class` is LKTD.", stacklevel=2)
            return dict(nested)
        if "loss_scale" in nested:
            checks.refuse("loss_scale", nested["loss_scale"], "left out, because the algorithm hands LKTD errors and no loss")
        others = {name: value for name, value in nested.items() if name not in SAMPLER}
        return others | DEFAULTS | {name: value for name, value in given.items() if value != "replay"}
