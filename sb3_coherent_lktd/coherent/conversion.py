"""Convert models between their stock and coherent forms."""

import copy
import inspect
import itertools
import tempfile
import warnings
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv
from stable_baselines3.common.utils import check_for_correct_spaces

from sb3_coherent_lktd.coherent import policies, sac_policies
from sb3_coherent_lktd.coherent.actions import first_choices
from sb3_coherent_lktd.coherent.buffers import CoherentRolloutBuffer
from sb3_coherent_lktd.coherent.settings import POLICY_ARGUMENTS
from sb3_coherent_lktd.common.calls import keeping_rng

Model = TypeVar("Model", bound=BaseAlgorithm)

_NOISE = {"log_std", "weight_log_std"}
_BUFFER_ARGUMENTS = {"buffer_size", "replay_buffer_class", "replay_buffer_kwargs", "optimize_memory_usage", "n_steps"}
_SDE_OFF = {"use_sde": False, "sde_sample_freq": -1, "use_sde_at_warmup": False}
_PROGRESS = ("num_timesteps", "_n_updates", "_current_progress_remaining")


def from_plain(cls: Any, plain: Any, env: GymEnv | str | None, changes: dict[str, Any]) -> Any:
    if not isinstance(plain, cls.plain_class) or isinstance(plain, cls):
        raise ValueError(f"`model` must be a stock {cls.plain_class.__name__}, but got a {type(plain).__name__}.")
    sde_off = {name: off for name, off in _SDE_OFF.items() if name in inspect.signature(cls.plain_class).parameters}
    changes = {"env": plain.env if env is None else env} | sde_off | changes
    model = (_from_off_policy if isinstance(plain, OffPolicyAlgorithm) else _from_on_policy)(cls, plain, changes)
    if getattr(plain.get_vec_normalize_env(), "norm_obs", False) and model.get_vec_normalize_env() is None:
        warnings.warn("`model` was trained on observations from VecNormalize, but `env` has no such wrapper.", stacklevel=3)
    model.set_random_seed(model.seed)
    return model


def to_plain(model: Any, changes: dict[str, Any]) -> BaseAlgorithm:
    # Exporting from a callback must not change the course of the run.
    with keeping_rng(model.device), th.no_grad():
        return (_to_off_policy if isinstance(model, OffPolicyAlgorithm) else _to_on_policy)(model, changes)


def _from_on_policy(cls: Any, plain: Any, changes: dict[str, Any]) -> Any:
    # gSDE's `log_std` belongs to its weights, not to the actions.
    keep_noise = not plain.use_sde and not _sets_action_noise(changes)
    model = _convert(cls, plain, [*policies.SDE_DEFAULTS, "squash_output", *([] if keep_noise else ["log_std_init"])], changes)
    if keep_noise and hasattr(plain.policy, "log_std"):
        with th.no_grad():
            model.policy.log_std.copy_(plain.policy.log_std)
            model.policy.weight_log_std.copy_(model.policy.initial_weight_log_std())
    return model


def _to_on_policy(model: Any, changes: dict[str, Any]) -> BaseAlgorithm:
    plain = _convert(model.plain_class, model, [*POLICY_ARGUMENTS], changes)
    if hasattr(plain.policy, "log_std") and not plain.use_sde and not _sets_action_noise(changes):
        plain.policy.log_std.copy_(model.policy.log_std)
    return plain


def _from_off_policy(cls: Any, plain: Any, changes: dict[str, Any]) -> Any:
    if plain.use_sde:  # A stock actor clips its mean only with gSDE.
        changes["policy_kwargs"] = {"clip_mean": plain.actor.clip_mean} | (changes.get("policy_kwargs") or {})
    model = _convert(cls, plain, [*sac_policies.SDE_DEFAULTS, "clip_mean"], changes)
    if plain.replay_buffer.size() and not changes.keys() & _BUFFER_ARGUMENTS:
        with tempfile.TemporaryDirectory() as folder:  # Loading handles HER and a different number of environments.
            plain.save_replay_buffer(path := Path(folder, "buffer.pkl"))
            try:
                model.load_replay_buffer(path)
            except ValueError as error:
                warnings.warn(f"The replay buffer starts empty. {error}", stacklevel=4)
    return model


def _to_off_policy(model: Any, changes: dict[str, Any]) -> BaseAlgorithm:
    actor = model.actor
    if hasattr(model, "action_noise_std"):  # TD3 explores with independent noise of the same size.
        zeros = np.zeros(model.action_space.shape)
        if not model.adds_action_noise:
            changes = {"action_noise": NormalActionNoise(zeros, zeros + model.action_noise_std)} | changes
        return _convert(model.plain_class, model, [*POLICY_ARGUMENTS], changes)
    changes = {"use_sde": actor.clip_mean > 0} | changes
    if changes["use_sde"]:
        changes["policy_kwargs"] = {"clip_mean": actor.clip_mean} | (changes.get("policy_kwargs") or {})
    plain = _convert(model.plain_class, model, [*POLICY_ARGUMENTS], changes)
    if not plain.use_sde:  # Initialise its noise to the state-independent part of the coherent noise.
        plain.actor.log_std.weight.zero_()
        plain.actor.log_std.bias.copy_(th.logaddexp(2 * actor.log_std, 2 * actor.weight_log_std[:, -1]) / 2)
    return plain


def _sets_action_noise(changes: dict[str, Any]) -> bool:
    given = changes | (changes.get("policy_kwargs") or {})
    return any(given.get(name) is not None for name in ("action_std_init", "log_std_init"))


def _arguments(cls: type[Model], source: Any, dropped: list[str], changes: dict[str, Any]) -> dict[str, Any]:
    """Return the constructor arguments of a ``cls`` with the settings of ``source``.

    :param dropped: The keys of the source's ``policy_kwargs`` to leave out.
    :param changes: Arguments that override the source's. Their ``policy_kwargs`` are merged with the source's.
    """
    arguments = {name: getattr(source, name) for name in inspect.signature(cls).parameters if hasattr(source, name)}
    arguments["stats_window_size"] = source._stats_window_size
    arguments["policy"] = next((name for name, policy in source.policy_aliases.items() if policy is source.policy_class), None)
    if isinstance(source, OffPolicyAlgorithm):
        arguments |= _off_policy_arguments(source)
    elif isinstance(source.rollout_buffer, CoherentRolloutBuffer):
        arguments["rollout_buffer_class"] = arguments["rollout_buffer_kwargs"] = None
    if changes.keys() & {"use_rms_prop", "rms_prop_eps"}:  # A2C keeps these only as their effect on `policy_kwargs`.
        dropped = [*dropped, "optimizer_class", "optimizer_kwargs"]
    policy_kwargs = {"optimizer_class": source.policy.optimizer_class} | source.policy_kwargs
    policy_kwargs = copy.deepcopy({name: value for name, value in policy_kwargs.items() if name not in dropped})
    arguments |= changes | {"policy_kwargs": policy_kwargs | (changes.get("policy_kwargs") or {})}
    if arguments["policy"] is None:
        raise ValueError(f"{source.policy_class.__name__} is a custom policy. Pass its form for {cls.__name__} as `policy`.")
    return arguments


def _off_policy_arguments(source: OffPolicyAlgorithm) -> dict[str, Any]:
    """Recover the buffer and noise arguments as the user gave them, as copies that share nothing with the source."""
    buffer_class, buffer_kwargs = source.replay_buffer_class, dict(source.replay_buffer_kwargs)
    if buffer_class in (ReplayBuffer, DictReplayBuffer) or (buffer_class is NStepReplayBuffer and source.n_steps > 1):
        buffer_class = None
        buffer_kwargs = {name: value for name, value in buffer_kwargs.items() if name not in ("n_steps", "gamma")}
    action_noise = copy.deepcopy(getattr(source.action_noise, "base_noise", source.action_noise))
    return {"replay_buffer_class": buffer_class, "replay_buffer_kwargs": buffer_kwargs, "action_noise": action_noise}


def _convert(cls: type[Model], source: Any, dropped: list[str], changes: dict[str, Any]) -> Model:
    """Build a ``cls`` with the settings of ``source``, and all of its weights except the noise's. It seeds no generator."""
    if source.policy.squash_output and not isinstance(source, OffPolicyAlgorithm):
        raise ValueError("A model with `squash_output=True` cannot be converted: SB3 has that with gSDE only.")
    if any(first_choices(source.action_space)):
        raise ValueError(f"Stock policies ignore the `start` of {source.action_space}, so the actions would change.")
    arguments = _arguments(cls, source, dropped, changes)
    seed = arguments.pop("seed")
    arguments["_init_setup_model"] = False
    model = cls(**arguments)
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

    weights = {name: value for name, value in source.get_parameters()["policy"].items() if not _NOISE & {*name.split(".")}}
    own_noise = {name: value for name, value in model.policy.state_dict().items() if _NOISE & {*name.split(".")}}
    for one, other in itertools.permutations(["actor.mu.", "actor.mu.0."]):  # `clip_mean` puts the layer in a Sequential.
        if f"{one}bias" in weights and f"{other}bias" in model.policy.state_dict():
            weights |= {other + name: weights.pop(one + name) for name in ("weight", "bias")}
    model.policy.load_state_dict(weights | own_noise)
    old, new = (getattr(each, "log_ent_coef", None) for each in (source, model))
    if old is not None and new is not None and "ent_coef" not in changes:
        new.data.copy_(old)
    return model
