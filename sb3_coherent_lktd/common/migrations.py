"""Convert files of each released format to the current one. No other module has to handle an old format."""

import dataclasses
import math
import pkgutil
import sys
from types import ModuleType
from typing import Any

import torch as th

from sb3_coherent_lktd.common.returns import Moments, horizon

_PACKAGE = "sb3_coherent_lktd"

#: Pickles refer to a class by its module. For each module that no longer exists, this gives its classes' current locations.
_MOVED = {
    "chains.policies": {
        name: f"agents.dqn_policies:{name}"
        for name in ("CoherentDQNPolicy", "CoherentDQNCnnPolicy", "CoherentDQNMultiInputPolicy")
    },
    "chains.settings": {"ChainSettings": "agents.settings:MemberSettings"},
    "chains.learner": {"Learner": "agents.learner:Learner"},
    "critic.settings": {"MemberSettings": "agents.settings:MemberSettings"},
    "critic.learner": {"Learner": "agents.learner:Learner"},
    # A network that was saved alone holds the whole learner, through a hook on its extractor. Only the hook is ever used.
    "critic.actions": {name: f"agents.actions:{name}" for name in ("OneOutput", "OutputPerDimension", "AsInput")},
    "critic.behaviour": {"BehaviourModel": "agents.behaviour:BehaviourModel"},
    "critic.config": {"CriticConfig": "agents.config:DQNConfig", "ActorCriticConfig": "agents.config:DDPGConfig"},
    "critic.frozen": {"FrozenFeatures": "agents.frozen:FrozenFeatures"},
    "critic.perceptrons": {"Perceptrons": "agents.perceptrons:Perceptrons"},
    "critic.prior": {"Prior": "agents.prior:Prior"},
    "critic.units": {"Units": "common.normalization:Normalizer", "RewardMoments": "common.returns:Moments"},
    "chains.network": {"ChainNetwork": "agents.q_network:EnsembleQNetwork"},
    "lktd.follower": {"_Hook": "common.calls:WeakCall"},
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if place := _MOVED[self.__name__.removeprefix(f"{_PACKAGE}.")].get(name):
            return pkgutil.resolve_name(f"{_PACKAGE}.{place}")
        raise AttributeError(name)


sys.modules.update({f"{_PACKAGE}.{module}": _MovedModule(f"{_PACKAGE}.{module}") for module in _MOVED})


def update_attributes(attributes: dict[str, Any], version: int | None) -> None:
    """Change, in place, the attributes that a model was loaded with."""
    if version == 2 and "_mixes_steps" in attributes:  # A CoherentDQN
        attributes["_members"] = attributes.pop("_chains", None)
        attributes["_chooses_steps"] = attributes.pop("_mixes_steps") and attributes["_chooses_steps"]
    if version == 3 and "_boldness" in attributes:  # A CoherentDDPG, whose weights expect features of norm 1.
        attributes["_saved_header"] = attributes["_saved_header"] | {"config": {"state_scale": 1.0}}
        attributes["_noise"] = None
        attributes.pop("_coverage", None)


def update_dqn_policy_state(policy: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Migrate, in place, the state dict that a ``CoherentDQN`` policy is about to load. Its keys reveal its format."""
    if f"{prefix}q_net.habits.logits.weight0" in state:
        progress, rewards = state[f"{prefix}learner._extra_state"].tensor_split([3])
        state[f"{prefix}learner._extra_state"] = progress
        for network in "q_net", "q_net_target", "learner.moving":
            state[f"{prefix}{network}.units._extra_state"] = th.cat([progress[:1], rewards])
    for key in [
        key for key in state if key.startswith((f"{prefix}learner.moving.habits.", f"{prefix}learner.moving.behaviour."))
    ]:
        del state[key]  # These networks were never trained or used.


def _rename(state: dict[str, Any], old: str, new: str) -> None:
    for key in [key for key in state if key.startswith(old)]:
        state[new + key.removeprefix(old)] = state.pop(key)


def _rename_units(state: dict[str, Any], prefix: str) -> tuple[Any, list[Any]]:
    """Rename the keys of ``units``, the module that scaled both the features and the returns before format 4.

    :return: The size of the returns and their moments, as that module stored them.
    """
    size, moments = (state.pop(f"{prefix}units.{name}", None) for name in ("return_size", "_extra_state"))
    if f"{prefix}units.factor" in state:
        state[f"{prefix}units.length"] = th.ones(())
    _rename(state, f"{prefix}units.", f"{prefix}normalizer.")
    return size, [] if moments is None else moments.tolist()


def update_actor_state(actor: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    _rename_units(state, prefix)
    _rename(state, f"{prefix}mu.", f"{prefix}network.")


def update_members_state(network: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Migrate the state dict of an ensemble.

    Before format 4 an output of 0 stood for a value of 0, and not for the mean return. The mean is subtracted from the last
    layer's bias, so that the Q-values stay the same.
    """
    _rename_units(state, f"{prefix}frozen.")
    size, old = _rename_units(state, prefix)
    if size is None:
        return
    (batches, reward), (discount, end, *extremes) = old[:2] or (0.0, 0.0), old[3:] or (0.0, 0.0)
    steps, low, high = horizon(discount), -math.inf, math.inf
    if extremes and (gamma := discount / max(1 - extremes[2], 1e-9)) < 1:  # Format 2 did not keep the extreme rewards.
        low, high = (extreme / (1 - gamma) for extreme in extremes[:2])
    moments = Moments(batches, reward, discount, end, size.item() ** 2 / steps, low, high, reward * steps, size.item())
    state[f"{prefix}returns._extra_state"] = th.tensor(dataclasses.astuple(moments), dtype=th.float32)
    bias = f"{prefix}q_net.bias{network.q_net.depth - 1}"
    state[bias] = state[bias] - moments.mean / (moments.size * network.config.output_scale)


def update_q_network_state(network: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Migrate the parts of a state dict that only ``CoherentDQN``'s network has. The network may have been saved alone."""
    if f"{prefix}habits.logits.weight0" in state:
        _rename(state, f"{prefix}habits.", f"{prefix}behaviour.")
        for key, value in network.ensure_behaviour().state_dict().items():  # The model stays greedy, with no safe policy.
            state.setdefault(f"{prefix}behaviour.{key}", 0 * value if key == "_extra_state" else value)
    if network.frozen and f"{prefix}prior.weights" in state and f"{prefix}frozen.normalizer.shift" not in state:
        network.frozen = None  # Its prior functions were conditioned on the learned features, so they keep reading those.
        for name, buffer in network.prior.named_buffers():
            buffer.resize_as_(state[f"{prefix}prior.{name}"])


def update_optimizer_state(optimizer: th.optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """Drop the behaviour model's parameters, which a ``CoherentDQN``'s optimizer listed last, unused, before format 4."""
    groups = state["param_groups"]
    if len(groups) == 1 and len(groups[0]["params"]) > (count := len(optimizer.param_groups[0]["params"])):
        return state | {"param_groups": [groups[0] | {"params": [*range(count)]}]}
    return state
