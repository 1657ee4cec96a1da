"""How the coherent classes get along with users' subclasses, and with algorithms that are not theirs."""

import copy
import functools
import traceback
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import numpy as np
import torch as th
from gymnasium.vector.utils import concatenate, create_empty_array
from sb3_contrib import TQC
from stable_baselines3 import A2C, PPO, SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.common.calls import keeping_rng

_LIBRARIES = ("sb3_coherent_lktd.", "stable_baselines3.", "sb3_contrib.", "torch.")
#: An error that mentions one of these comes from a part that differs from the stock class's.
_OUR_PARTS = ("'Parameter' object", "CoherentNormal", "ArgmaxNormal", "SignNormal")


def is_stock(definition: Any) -> bool:
    """Say whether a class or a method is SB3's or ours, and not a user's."""
    return definition.__module__.startswith(_LIBRARIES)


def overridden(instance: object, names: Iterable[str]) -> list[str]:
    """Return those of an object's methods that a user's class defines."""
    users = [cls for cls in type(instance).__mro__ if not is_stock(cls)]
    return [name for name in names if any(name in vars(cls) for cls in users)]


def enclose(instance: object, name: str, around: Callable[..., Any]) -> None:
    """Let ``around(method, *args, **kwargs)`` answer the calls of a method, if a user's class defines it.

    Such a method need not call ``super()``, so an override of ours would not be enough.
    """
    if overridden(instance, [name]) and name not in vars(instance):
        setattr(instance, name, functools.partial(around, getattr(instance, name)))


def check_builder(policy: object, works: str) -> BaseAlgorithm | None:
    """Return the algorithm that is building a policy, if one is, and refuse those that cannot use it.

    SB3 tells a policy nothing of its algorithm, and the wrong one fails much later, or not at all.

    :param works: The classes to point to.
    """
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "_setup_model")
    builder = next((caller for caller in callers if isinstance(caller, BaseAlgorithm)), None)
    if builder is None or isinstance(builder, PPO | A2C | SAC | TQC | TD3) or hasattr(builder, "plain_class"):
        return builder
    raise ValueError(
        f"{type(builder).__name__} cannot explore coherently, so it cannot take a {type(policy).__name__}. "
        f"That policy works with {works}."
    )


def refuse_overrides(policy: Any, fault: str) -> NoReturn:
    """Raise, and name the parts of a user's policy that can be the cause."""
    parts = {policy: policy.acting_methods, policy.layer: policy.layer.acting_methods}
    if distribution := getattr(policy.layer, "action_dist", None):
        parts[distribution] = ("proba_distribution", "sample", "get_actions", "log_prob", "actions_from_params")
    names = [f"{type(part).__name__}.{name}" for part, methods in parts.items() for name in overridden(part, methods)]
    raise ValueError(
        f"Coherent exploration cannot honour {checks.listed(names) or type(policy).__name__}: {fault}. {policy.layer.remedy}"
    )


def try_out(policy: Any, n_envs: int, trial: Callable[[Any], str | None]) -> None:
    """Run a user's policy once, with no trace, and refuse it if ``trial(observations)`` finds a fault."""
    space, modes = copy.deepcopy(policy.observation_space), {module: module.training for module in policy.modules()}
    space.seed(0)
    batch: Any = create_empty_array(space, n_envs)
    observations = concatenate(space, [space.sample() for _ in range(n_envs)], batch)
    numpy_state, fault = np.random.get_state(), None
    policy.set_training_mode(False)
    try:
        with keeping_rng(policy.device), th.no_grad():
            fault = trial(observations)
    except Exception as error:
        # Most errors say only that the policy is not ready, such as for a mask that is set later. Training will tell.
        if any(mark in str(error) for mark in _OUR_PARTS):
            fault = f"it raised {error!r}"
    for module, mode in modes.items():
        module.training = mode
    np.random.set_state(numpy_state)
    if fault:
        refuse_overrides(policy, fault)
