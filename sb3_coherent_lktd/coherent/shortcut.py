"""The forward pass of SB3's default networks, as plain calls of the same functions.

For a small batch, a pass through the modules spends most of its time on their dispatch. The results are the same.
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


class _Network(NamedTuple):
    #: Each hidden layer's parameters, by name, and its activation
    hidden: list[tuple[dict[str, Any], Callable[[Tensor], Tensor]]]
    head: dict[str, Any]

    @classmethod
    def of(cls, hidden: Any, head: Any) -> "_Network | None":
        """Return ``None`` unless linear layers and activations alternate."""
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
    """It stands for a policy's modules for as long as none of them is replaced, and has no hook."""

    def __init__(self, policy: nn.Module, actor: _Network, critic: _Network) -> None:
        self.actor, self.critic = actor, critic
        self._states = [vars(module) for module in policy.modules()]
        self._hooks = [state[name] for state in self._states[1:] for name in _HOOKS]
        self._children = [state["_modules"] for state in self._states]
        self._known_children = [*map(dict, self._children)]

    @classmethod
    def of(cls, policy: Any) -> "Shortcut | None":
        """Return ``None`` unless the policy takes vectors, and all of its parts are those that SB3 builds by default."""
        space, (_, *modules) = policy.observation_space, policy.modules()
        if not ({*map(type, modules)} <= _KNOWN and isinstance(space, spaces.Box) and len(space.shape) == 1):
            return None
        actor = _Network.of(policy.mlp_extractor.policy_net, policy.action_net)
        critic = _Network.of(policy.mlp_extractor.value_net, policy.value_net)
        return cls(policy, actor, critic) if actor and critic else None

    @property
    def is_current(self) -> bool:
        """Whether the policy still has the modules that it had, each with its class's ``forward``."""
        return self._children == self._known_children and not any("forward" in state for state in self._states)

    @property
    def has_hooks(self) -> bool:
        return any(self._hooks)

    def parameters(self) -> Iterator[nn.Parameter]:
        found = {id(each): each for state in self._states for each in state["_parameters"].values() if each is not None}
        return iter(found.values())

    def set_training_mode(self, mode: bool) -> None:
        for state in self._states:
            state["training"] = mode
