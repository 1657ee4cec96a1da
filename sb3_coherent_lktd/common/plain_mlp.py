"""The values and the Jacobian of SB3's usual networks, without the cost of module calls, hooks and autograd."""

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


def _through_relu(gradient: Tensor, output: Tensor) -> Tensor:
    return th.ops.aten.threshold_backward.default(gradient, output, 0)


def _through_tanh(gradient: Tensor, output: Tensor) -> Tensor:
    return th.ops.aten.tanh_backward.default(gradient, output)


_ACTIVATIONS: dict[type, _Activation] = {
    nn.ReLU: _Activation(th.relu_, _through_relu),
    nn.Tanh: _Activation(th.tanh_, _through_tanh),
}
#: The methods that are skipped, in case an instance has its own.
_METHODS = frozenset(["forward", "forward_actor", "forward_critic", "extract_features"])


class PlainMLP(NamedTuple):
    """A view of a network that flattens a Box of floats and applies linear layers."""

    layers: list[tuple[Tensor, Tensor]]
    activations: list[_Activation]

    @classmethod
    def of(cls, network: Any) -> "PlainMLP | None":
        """View DQN's ``QNetwork``, or return ``None``."""
        if type(network) is not QNetwork or type(network.q_net) is not nn.Sequential:
            return None
        return cls.of_modules(
            network.observation_space, network.features_extractor, [*network.q_net], [network, network.q_net]
        )

    @classmethod
    def of_modules(
        cls, space: spaces.Space, extractor: nn.Module, modules: list[Any], owners: list[nn.Module]
    ) -> "PlainMLP | None":
        """Return ``None`` for any other kind of network, and for one with a frozen weight or with a hook of the user's.

        :param owners: The modules that would call these, and whose own hooks would be skipped.
        """
        if not (type(extractor) is FlattenExtractor and isinstance(space, spaces.Box) and space.dtype.kind == "f"):
            return None
        if any(type(layer) is not nn.Linear for layer in modules[::2]) or _hooked(
            [extractor, extractor.flatten, *owners, *modules]
        ):
            return None
        layers = [(layer._parameters.get("weight"), layer._parameters.get("bias")) for layer in modules[::2]]
        activations = [_ACTIVATIONS[type(module)] for module in modules[1::2] if type(module) in _ACTIVATIONS]
        trained = {id(parameter) for layer in layers for parameter in layer if _is_plain(parameter)}
        return cls(layers, activations) if len(trained) == len(modules) + 1 == 2 * len(activations) + 2 else None

    def is_within(self, parameters: list[Tensor]) -> bool:
        return {id(parameter) for layer in self.layers for parameter in layer} <= {*map(id, parameters)}

    def trace(self, observations: Tensor) -> list[Tensor]:
        """Return each layer's input, and last the output."""
        values = [
            observations if observations.dim() == 2 and observations.dtype is th.float32 else observations.flatten(1).float()
        ]
        for (weight, bias), activation in zip(self.layers, self.activations, strict=False):
            values.append(activation.apply(nn.functional.linear(values[-1], weight, bias)))
        return [*values, nn.functional.linear(values[-1], *self.layers[-1])]

    def inputs_behind(self, output: Tensor) -> list[Tensor] | None:
        """Return each layer's input from the graph of an ordinary call on a batch, or ``None`` if the graph is another."""
        inputs: list[Tensor] = []
        node: Any = output.grad_fn
        for index in range(len(self.layers)):
            if index:
                node = node.next_functions[1][0].next_functions[0][0]  # from a layer, through the activation before it
            if not hasattr(type(node), "_saved_mat1"):
                return None
            inputs.append(node._saved_mat1)
        return inputs[::-1]

    def jacobian(self, inputs: list[Tensor], direction: Tensor) -> Jacobian:
        """Return the Jacobian of the n values ``(direction * output)[i].sum()``, from a trace. Use no gradients."""
        terms, sensitivities = {}, direction
        for index, (weight, bias) in reversed([*enumerate(self.layers)]):
            terms[weight], terms[bias] = [Term(sensitivities, inputs[index])], [Term(sensitivities)]
            if index:
                sensitivities = self.activations[index - 1].pull_back(sensitivities @ weight, inputs[index])
        return Jacobian(terms)


def set_mode(module: nn.Module, training: bool) -> None:
    """Do what ``module.train(training)`` does, without its slow ``__setattr__``. SB3 switches twice for every update."""
    if type(module).train is not nn.Module.train or "training" not in vars(module):
        module.train(training)
        return
    vars(module)["training"] = training
    for child in module._modules.values():
        if child is not None:
            set_mode(child, training)


def _is_plain(parameter: Any) -> bool:
    return type(parameter) is nn.Parameter and parameter.requires_grad and not parameter._backward_hooks


def _hooked(modules: list[nn.Module]) -> bool:
    every = nn.modules.module
    hooks = [*every._global_forward_hooks.values(), *every._global_forward_pre_hooks.values()]
    for module in modules:
        if (
            module._backward_hooks
            or module._backward_pre_hooks
            or module._compiled_call_impl
            or not vars(module).keys().isdisjoint(_METHODS)
        ):
            return True
        if module._forward_hooks or module._forward_pre_hooks:
            hooks += [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    foreign = any(not getattr(hook, "is_lktd_hook", False) for hook in hooks)
    return foreign or bool(every._global_backward_hooks or every._global_backward_pre_hooks)
