"""Detect, wrap and validate the methods that users override in their subclasses."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np
import torch as th
from gymnasium.vector.utils import concatenate, create_empty_array

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.calls import keeping_rng

_LIBRARIES = ("sb3_coherent_lktd.", "stable_baselines3.", "sb3_contrib.", "torch.")


class UnsupportedOverrideError(ValueError):
    """Raised when user code relies on a behaviour of the stock class that the coherent class does not have."""


def is_stock(definition: Any) -> bool:
    """Return whether a class or a method is defined by SB3, sb3-contrib, torch or this package, and not by a user."""
    return definition.__module__.startswith(_LIBRARIES)


def overridden(instance: object, names: Iterable[str]) -> list[str]:
    """Return those of an object's methods that a user's class defines."""
    users = [cls for cls in type(instance).__mro__ if not is_stock(cls)]
    return [name for name in names if any(name in vars(cls) for cls in users)]


def enclose(instance: object, name: str, around: Callable[..., Any]) -> None:
    """If a user's class overrides a method, route its calls through ``around(method, *args, **kwargs)``.

    The user's method might not call ``super()``, so overriding it in our own class would not be enough.
    """
    if overridden(instance, [name]) and name not in vars(instance):
        setattr(instance, name, functools.partial(around, getattr(instance, name)))


def refuse_overrides(policy: Any, fault: str) -> NoReturn:
    """Raise an error that names the overrides in a user's policy that may have caused the fault."""
    parts = {policy: policy.acting_methods, policy.layer: policy.layer.acting_methods}
    if distribution := getattr(policy.layer, "action_dist", None):
        parts[distribution] = ("proba_distribution", "sample", "get_actions", "log_prob", "actions_from_params")
    names = [f"{type(part).__name__}.{name}" for part, methods in parts.items() for name in overridden(part, methods)]
    raise ValueError(
        f"Coherent exploration cannot honour {checks.listed(names) or type(policy).__name__}: {fault}. {policy.layer.remedy}"
    )


def try_out(policy: Any, n_envs: int, trial: Callable[[Any], str | None]) -> None:
    """Run a user's policy once without side effects, and raise if ``trial(observations)`` reports a fault."""
    space, modes = copy.deepcopy(policy.observation_space), {module: module.training for module in policy.modules()}
    space.seed(0)
    batch: Any = create_empty_array(space, n_envs)
    observations = concatenate(space, [space.sample() for _ in range(n_envs)], batch)
    numpy_state, fault = np.random.get_state(), None
    policy.set_training_mode(False)
    try:
        with keeping_rng(policy.device), th.no_grad():
            fault = trial(observations)
    except UnsupportedOverrideError as error:
        fault = str(error)
    except AttributeError as error:
        fault = f"it raised {error!r}" if isinstance(error.obj, th.distributions.Distribution | th.nn.Parameter) else None
    except Exception:
        pass  # The policy may not be ready yet, as with a mask that is set later. The first rollout checks again.
    for module, mode in modes.items():
        module.training = mode
    np.random.set_state(numpy_state)
    if fault:
        refuse_overrides(policy, fault)
