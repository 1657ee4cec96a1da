"""The forward pass of SB3's default networks, as plain calls of the same functions.

For one observation, a pass through the modules spends most of its time on their dispatch. The results are the same.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor, MlpExtractor
from torch import Tensor, nn

_ACTIVATIONS: dict[type, Callable[[Tensor], Tensor]] = {nn.Tanh: th.tanh, nn.ReLU: th.relu}
_KNOWN = {FlattenExtractor, nn.Flatten, MlpExtractor, nn.Sequential, nn.Linear, *_ACTIVATIONS}


class Shortcut:
    """It stands for a policy's modules for as long as none of them is replaced, and has no hook."""

    def __init__(self, policy: Any, modules: list[nn.Module]) -> None:
        extractor = policy.mlp_extractor
        self._actor, self._head = _functions(*extractor.policy_net), _functions(policy.action_net)
        self._critic = _functions(*extractor.value_net, policy.value_net)
        self._hooks = [table for module in modules for table in (module._forward_hooks, module._forward_pre_hooks)]

    @classmethod
    def of(cls, policy: Any) -> "Shortcut | None":
        """Return ``None`` unless the policy takes vectors, and all of its parts are those that SB3 builds by default."""
        space, (_, *modules) = policy.observation_space, policy.modules()
        is_plain = all(type(module) in _KNOWN and "forward" not in vars(module) for module in modules)
        if not (is_plain and isinstance(space, spaces.Box) and len(space.shape) == 1):
            return None
        layers = *policy.mlp_extractor.policy_net, *policy.mlp_extractor.value_net, policy.action_net, policy.value_net
        return cls(policy, modules) if {*map(type, layers)} <= {nn.Linear, *_ACTIVATIONS} else None

    @property
    def holds(self) -> bool:
        return not any(self._hooks)

    def __call__(self, observations: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the actor's features, the last layer's outputs, and the values."""
        inputs = observations.float()
        features = _applied(self._actor, inputs)
        return features, _applied(self._head, features), _applied(self._critic, inputs)


def _functions(*layers: Any) -> list[Callable[[Tensor], Tensor]]:
    linear = nn.functional.linear
    return [_ACTIVATIONS.get(type(item)) or functools.partial(linear, weight=item.weight, bias=item.bias) for item in layers]


def _applied(functions: list[Callable[[Tensor], Tensor]], values: Tensor) -> Tensor:
    for function in functions:
        values = function(values)
    return values
