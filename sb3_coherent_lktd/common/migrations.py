"""From each released format to today's. Nothing else knows of an old format."""

import pkgutil
import sys
from types import ModuleType
from typing import Any

import torch as th

_PACKAGE = "sb3_coherent_lktd"

#: Pickles name a class by its module. For each module that is gone, today's place of each such class.
_MOVED = {
    "chains.policies": {
        name: f"agents.dqn_policies:{name}"
        for name in ("CoherentDQNPolicy", "CoherentDQNCnnPolicy", "CoherentDQNMultiInputPolicy")
    },
    "chains.settings": {"ChainSettings": "critic.settings:MemberSettings"},
    "chains.learner": {"Learner": "critic.learner:Learner"},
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


def update_dqn_policy_state(policy: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Change, in place, the state that a policy of ``CoherentDQN`` is about to load. It has no version, so its keys tell."""
    if f"{prefix}q_net.habits.logits.weight0" in state:
        progress, rewards = state[f"{prefix}learner._extra_state"].tensor_split([3])
        state[f"{prefix}learner._extra_state"] = progress
        for network in "q_net", "q_net_target", "learner.moving":
            state[f"{prefix}{network}.units._extra_state"] = th.cat([progress[:1], rewards])


def update_q_network_state(network: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """The same for its network, whose state may have been saved alone."""
    for key in (old := [key for key in state if key.startswith(f"{prefix}habits.")]):
        state[key.replace("habits.", "behaviour.")] = state.pop(key)
    if network.frozen and f"{prefix}prior.weights" in state and f"{prefix}frozen.units.shift" not in state:
        network.frozen = None  # Its priors were conditioned on the learned features, and keep them.
        for name, buffer in network.prior.named_buffers():
            buffer.resize_as_(state[f"{prefix}prior.{name}"])
    if old:
        state.setdefault(f"{prefix}units._extra_state", network.units.get_extra_state())
        for key, value in network.behaviour.state_dict().items():  # It goes on acting greedily, and not by the advice.
            state.setdefault(f"{prefix}behaviour.{key}", 0 * value if key == "_extra_state" else value)


def update_dqn_optimizer_state(optimizer: th.optim.Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    """Format 2 lacks the last parameters, those of the safe policy. The optimizer never steps them."""
    groups = state["param_groups"]
    if len(groups) == 1 and len(groups[0]["params"]) < (count := len(optimizer.param_groups[0]["params"])):
        return state | {"param_groups": [groups[0] | {"params": [*range(count)]}]}
    return state
