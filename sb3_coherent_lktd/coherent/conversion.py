"""Convert on-policy models between their stock and coherent forms."""

import copy
import inspect
from typing import TYPE_CHECKING, Any, TypeVar

import torch as th
from stable_baselines3.common.buffers import DictRolloutBuffer, RolloutBuffer
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces

from sb3_coherent_lktd.coherent.actions import first_choices
from sb3_coherent_lktd.coherent.buffers import CoherentDictRolloutBuffer, CoherentRolloutBuffer
from sb3_coherent_lktd.coherent.policies import POLICY_ARGUMENTS, SDE_DEFAULTS

if TYPE_CHECKING:
    from sb3_coherent_lktd.coherent.on_policy import CoherentOnPolicyAlgorithm

Model = TypeVar("Model", bound=OnPolicyAlgorithm)
Coherent = TypeVar("Coherent", bound="CoherentOnPolicyAlgorithm")

_NOISE = ("log_std", "weight_log_std")
_PROGRESS = ("num_timesteps", "_n_updates", "_current_progress_remaining")
_DEFAULT_BUFFERS = (RolloutBuffer, DictRolloutBuffer, CoherentRolloutBuffer, CoherentDictRolloutBuffer)


def from_plain(cls: type[Coherent], plain: OnPolicyAlgorithm, env: GymEnv | str | None, changes: dict[str, Any]) -> Coherent:
    if not isinstance(plain, cls.plain_class) or isinstance(plain, cls):
        raise ValueError(f"`model` must be a stock {cls.plain_class.__name__}, but got a {type(plain).__name__}.")
    if plain.policy.squash_output:
        raise ValueError("A model with `squash_output=True` cannot be converted: coherent policies clip their actions.")
    # gSDE's `log_std` belongs to its weights, not to the actions.
    keep_noise = not plain.use_sde and changes.get("action_std_init") is None
    dropped = [*SDE_DEFAULTS] if keep_noise else [*SDE_DEFAULTS, "log_std_init"]
    model = _convert(cls, plain, env, dropped, {"use_sde": False, "sde_sample_freq": -1} | changes)
    if keep_noise and hasattr(plain.policy, "log_std"):
        with th.no_grad():
            model.policy.log_std.copy_(plain.policy.log_std)
            model.policy.weight_log_std.copy_(model.policy.initial_weight_log_std())
    model.set_random_seed(model.seed)
    return model


def to_plain(model: "CoherentOnPolicyAlgorithm", changes: dict[str, Any]) -> OnPolicyAlgorithm:
    # Exporting from a callback must not change the course of the run.
    with th.random.fork_rng(devices=[]):
        plain = _convert(model.plain_class, model, None, list(POLICY_ARGUMENTS), changes)
    if hasattr(plain.policy, "log_std") and not plain.use_sde:
        with th.no_grad():
            plain.policy.log_std.copy_(model.policy.log_std)
    return plain


def _convert(
    cls: type[Model], source: OnPolicyAlgorithm, env: GymEnv | str | None, dropped: list[str], changes: dict[str, Any]
) -> Model:
    """Build a ``cls`` with the settings of ``source``, and all of its weights but the noise. Nothing is seeded.

    :param dropped: The keys of ``policy_kwargs`` to leave behind.
    :param changes: Constructor arguments that take the place of the source's.
    """
    if any(first_choices(source.action_space)):
        raise ValueError(f"Stock policies ignore the `start` of {source.action_space}, so the actions would change.")
    arguments = {name: getattr(source, name) for name in inspect.signature(cls).parameters if hasattr(source, name)}
    arguments["policy_kwargs"] = copy.deepcopy({k: v for k, v in source.policy_kwargs.items() if k not in dropped})
    arguments["policy_kwargs"].setdefault("optimizer_class", source.policy.optimizer_class)
    arguments["policy"] = next((name for name, policy in source.policy_aliases.items() if policy is source.policy_class), None)
    if source.rollout_buffer_class in _DEFAULT_BUFFERS:
        arguments["rollout_buffer_class"] = None
    if env is not None:
        arguments["env"] = env
    arguments |= changes
    if arguments["policy"] is None:
        raise ValueError(f"{source.policy_class.__name__} is a custom policy. Pass its form for {cls.__name__} as `policy`.")

    seed = arguments.pop("seed")
    model = cls(**arguments, _init_setup_model=False)
    if model.env is None:
        model.observation_space, model.action_space, model.n_envs = (
            source.observation_space,
            source.action_space,
            source.n_envs,
        )
    else:
        check_for_correct_spaces(model.env, source.observation_space, source.action_space)
    model._setup_model()
    model.seed = seed
    for name in _PROGRESS:
        setattr(model, name, getattr(source, name))

    weights = {name: value for name, value in source.policy.state_dict().items() if name not in _NOISE}
    own_noise = {name: value for name, value in model.policy.state_dict().items() if name in _NOISE}
    model.policy.load_state_dict(weights | own_noise)
    return model
