"""A faster forward pass for SB3's default networks, which calls torch's functions directly and bypasses the modules.

For a small batch, most of the time of a forward pass is the overhead of calling modules. The results are the same.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor
from torch import Tensor, nn
from torch.nn.functional import linear

_ACTIVATIONS: dict[type, Callable[[Tensor], Tensor]] = {nn.Tanh: th.tanh_, nn.ReLU: th.relu_}
_KNOWN = {FlattenExtractor, nn.Flatten, MlpExtractor, nn.Sequential, nn.Linear, *_ACTIVATIONS}
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
_SKIPPED_METHODS = {
    *("forward", "forward_actor", "forward_critic"),
    *("extract_features", "get_distribution", "_get_action_dist_from_latent"),
}


class _Network(NamedTuple):
    #: Each hidden layer's parameters, by name, and its activation
    hidden: list[tuple[dict[str, Any], Callable[[Tensor], Tensor]]]
    head: dict[str, Any]

    @classmethod
    def of(cls, hidden: Any, head: Any) -> "_Network | None":
        """Build the network from its modules, or return ``None`` unless linear layers and known activations alternate."""
        if type(hidden) is not nn.Sequential or len(hidden) % 2:
            return None
        linears, activations = [*hidden][::2], [*map(type, hidden)][1::2]
        is_linear = all(type(part) is nn.Linear and part._parameters.keys() == {"weight", "bias"} for part in (*linears, head))
        if not (is_linear and {*activations} <= _ACTIVATIONS.keys()):
            return None
        pairs = zip(linears, activations, strict=True)
        return cls([(part._parameters, _ACTIVATIONS[kind]) for part, kind in pairs], head._parameters)

    def __call__(self, observations: Any) -> tuple[Tensor, Tensor]:
        """Return the last layer's input and output."""
        values = observations.float()
        for parameters, activation in self.hidden:
            values = activation(linear(values, parameters["weight"], parameters["bias"]))
        return values, linear(values, self.head["weight"], self.head["bias"])


class Shortcut:
    """Stands in for a policy's modules. It is valid only while none of them has been replaced or has a hook."""

    def __init__(self, policy: nn.Module, actor: _Network, critic: _Network) -> None:
        self.actor, self.critic = actor, critic
        self._states = [vars(module) for module in policy.modules()]
        self._hooks = [state[name] for state in self._states[1:] for name in _HOOKS]
        self._hooks += [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
        self._children = [state["_modules"] for state in self._states]
        self._known_children = [*map(dict, self._children)]

    @classmethod
    def of(cls, policy: Any) -> "Shortcut | None":
        """Build a policy's shortcut, or return ``None`` unless it takes flat vectors and has only SB3's default modules."""
        space, (_, *modules) = policy.observation_space, policy.modules()
        if not ({*map(type, modules)} <= _KNOWN and isinstance(space, spaces.Box) and len(space.shape) == 1):
            return None
        actor = _Network.of(policy.mlp_extractor.policy_net, policy.action_net)
        critic = _Network.of(policy.mlp_extractor.value_net, policy.value_net)
        return cls(policy, actor, critic) if actor and critic else None

    @property
    def is_patched(self) -> bool:
        """Whether the policy or one of its modules has been given its own version of a method that the shortcut skips."""
        return not all(map(_SKIPPED_METHODS.isdisjoint, self._states))

    @property
    def holds(self) -> bool:
        """Whether the policy still has the same modules, with no hooks. A callback can change that at any step."""
        return not any(self._hooks) and self._children == self._known_children

    def parameters(self) -> Iterator[nn.Parameter]:
        found = {id(each): each for state in self._states for each in state["_parameters"].values() if each is not None}
        return iter(found.values())

    def set_training_mode(self, mode: bool) -> None:
        for state in self._states:
            state["training"] = mode
