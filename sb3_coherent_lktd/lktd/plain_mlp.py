"""The values and the Jacobian of DQN's usual network, without the cost of module calls, hooks and autograd."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.dqn.policies import QNetwork
from torch import Tensor, nn

from sb3_coherent_lktd.core.jacobian import Jacobian, Term


class _Activation(NamedTuple):
    apply: Callable[[Tensor], Tensor]
    #: Takes the gradient at the output, and the output.
    pull_back: Callable[[Tensor, Tensor], Tensor]


_ACTIVATIONS: dict[type, _Activation] = {
    nn.ReLU: _Activation(th.relu_, lambda gradient, output: gradient.mul_(output.sign())),
    nn.Tanh: _Activation(th.tanh_, lambda gradient, output: gradient.mul_(1 - output.square())),
}


class PlainMLP(NamedTuple):
    """A view of a ``QNetwork`` that flattens a Box of floats and applies linear layers. Use it without gradients."""

    layers: list[tuple[Tensor, Tensor]]
    activations: list[_Activation]

    @classmethod
    def of(cls, network: Any) -> "PlainMLP | None":
        """Return ``None`` for any other network, and for one with a frozen weight or with a hook of the user's."""
        if type(network) is not QNetwork or type(network.features_extractor) is not FlattenExtractor:
            return None
        space, stack = network.observation_space, network.q_net
        if not (isinstance(space, spaces.Box) and space.dtype.kind == "f" and type(stack) is nn.Sequential and len(stack) % 2):
            return None
        modules: list[Any] = list(stack)
        if any(type(layer) is not nn.Linear for layer in modules[::2]) or _hooked([network, stack, *modules]):
            return None
        layers = [(layer.weight, layer.bias) for layer in modules[::2]]
        activations = [_ACTIVATIONS[type(module)] for module in modules[1::2] if type(module) in _ACTIVATIONS]
        trained = {id(parameter) for layer in layers for parameter in layer if _is_plain(parameter)}
        return cls(layers, activations) if len(trained) == 2 * len(layers) == 2 * len(activations) + 2 else None

    def is_within(self, parameters: list[Tensor]) -> bool:
        return {id(parameter) for layer in self.layers for parameter in layer} <= {*map(id, parameters)}

    def trace(self, observations: Tensor) -> list[Tensor]:
        """Return each layer's input, and last the Q-values."""
        values = [observations.flatten(1).float()]
        for (weight, bias), activation in zip(self.layers, self.activations, strict=False):
            values.append(activation.apply(nn.functional.linear(values[-1], weight, bias)))
        return [*values, nn.functional.linear(values[-1], *self.layers[-1])]

    def jacobian(self, inputs: list[Tensor], direction: Tensor) -> Jacobian:
        """Return the Jacobian of the n values ``(direction * Q)[i].sum()``, given each layer's input."""
        terms, sensitivities = {}, direction
        for index, (weight, bias) in reversed([*enumerate(self.layers)]):
            terms[weight], terms[bias] = [Term(sensitivities, inputs[index])], [Term(sensitivities)]
            if index:
                sensitivities = self.activations[index - 1].pull_back(sensitivities @ weight, inputs[index])
        return Jacobian(terms)


def _is_plain(parameter: Any) -> bool:
    return type(parameter) is nn.Parameter and parameter.requires_grad and not parameter._backward_hooks


def _hooked(modules: list[nn.Module]) -> bool:
    return any(
        not getattr(hook, "is_lktd_hook", False)
        for module in modules
        for hooks in (module._forward_hooks, module._forward_pre_hooks, module._backward_hooks)
        for hook in hooks.values()
    )
