"""How the LKTD algorithms read their arguments, and hand them on to the policy."""

import inspect
import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch as th

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.lktd.optimizer import LKTD, SETTINGS
from sb3_coherent_lktd.posterior import ensemble


def _population(name: str, value: Any) -> int | str | None:
    if isinstance(value, str) and value.strip().lower() == "replay":
        return "replay"
    try:
        return SETTINGS[name](name, value)
    except ValueError:
        checks.refuse(name, value, "a whole number, 1 or more, 'replay' or None")


def _optimizer(name: str, value: Any) -> Any:
    if isinstance(value, str):
        known = {key.lower(): item for key, item in vars(th.optim).items() if isinstance(item, type)} | {"lktd": LKTD}
        value = known.get(value.rpartition(".")[2].strip().lower(), value)
    if not callable(value):
        checks.refuse(name, value, "an optimizer class, 'LKTD' or a name in torch.optim such as 'Adam'")
    return value


def _max_norm(name: str, value: Any) -> float:
    unlimited = str(value).strip().lower() in ("inf", ".inf")
    return math.inf if unlimited else checks.optional(checks.positive)(name, value) or math.inf


#: The arguments that go to the optimizer.
SAMPLER = {name: read for name, read in SETTINGS.items() if name not in ("lr", "loss_scale")} | {"population": _population}
#: The new arguments that the algorithm keeps to itself.
ALGORITHM: dict[str, checks.Reader[Any]] = {
    "semi_gradient": checks.flag,
    "action_inverse_temperature": checks.optional(checks.non_negative),
    "init_from_prior": checks.flag,
    **ensemble.ARGUMENTS,
}
#: Where the algorithms' defaults are not the optimizer's, which are for errors that a Huber loss has clipped.
DEFAULTS = {"temperature": 1e-3, "td_error_std": 0.5}


def is_lktd(optimizer_class: Any) -> bool:
    return isinstance(optimizer_class, type) and issubclass(optimizer_class, LKTD)


def merged(given: Mapping[str, Any], policy_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a constructor's arguments for the optimizer, each from the top level or from ``policy_kwargs``."""
    name = "optimizer_class"
    values = {name: checks.given_once(name, given[name], policy_kwargs, "policy_kwargs", _optimizer) or LKTD}
    if is_lktd(values[name]):  # RMSprop has an `alpha` of its own.
        nested = policy_kwargs.get("optimizer_kwargs") or {}
        values |= {
            name: checks.given_once(name, given[name], nested, "optimizer_kwargs", read) for name, read in SAMPLER.items()
        }
    return values


def cleaned(given: Mapping[str, Any], policy_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a model's arguments as plain values, and refuse or warn of those that would have no effect."""
    readers = {name: checks.optional(read) for name, read in SAMPLER.items()} | ALGORITHM
    values = {name: read(name, given[name]) for name, read in readers.items()}
    nested = policy_kwargs.get("optimizer_kwargs") or {}
    for name in readers:
        if name in policy_kwargs or (name in ALGORITHM and name in nested):
            raise ValueError(f"`{name}` is an argument of the algorithm. Move it out of `policy_kwargs`.")
    optimizer_class = _optimizer("optimizer_class", given["optimizer_class"])
    taken = inspect.signature(optimizer_class).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()) and (foreign := nested.keys() - taken):
        raise ValueError(
            f"`optimizer_kwargs` has {checks.listed(sorted(foreign))}, which `optimizer_class`={optimizer_class!r} does not "
            "take. To change a saved model's, pass `custom_objects=dict(policy_kwargs=...)` to `load`."
        )
    if not is_lktd(optimizer_class):
        unused = [name for name in (*SAMPLER, "init_from_prior") if values[name] is not None and values[name] is not False]
        if unused:
            warnings.warn(f"{checks.listed(unused)}: no effect unless `optimizer_class` is LKTD.", stacklevel=2)
    elif "loss_scale" in nested:
        checks.refuse("loss_scale", nested["loss_scale"], "left out, because the algorithm hands LKTD its errors and no loss")
    if not callable(given["learning_rate"]):
        values["learning_rate"] = checks.non_negative("learning_rate", given["learning_rate"])
    return values | {"optimizer_class": optimizer_class, "max_grad_norm": _max_norm("max_grad_norm", given["max_grad_norm"])}


def policy_kwargs(values: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the user's ``policy_kwargs`` with the model's optimizer and its settings."""
    nested = dict(given.get("optimizer_kwargs") or {})
    if is_lktd(values["optimizer_class"]):
        nested = {name: value for name, value in nested.items() if name not in SAMPLER}
        nested |= DEFAULTS | {name: values[name] for name in SAMPLER if values[name] not in (None, "replay")}
    return {**given, "optimizer_class": values["optimizer_class"], "optimizer_kwargs": nested}
