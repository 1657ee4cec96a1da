"""Several MLPs, evaluated together with one batched matrix product for each layer."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch as th
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.core.jacobian import Jacobian, Term

Layer = tuple[Tensor, Tensor]
_EPSILON = 1e-5


class Trace(NamedTuple):
    """A recorded forward pass. Its backward pass is explicit, as autograd's overhead would cost more than the arithmetic."""

    layers: list[Layer]
    #: Each layer's input, (members, n, inputs)
    inputs: list[Tensor]
    #: For each hidden layer, the function that backpropagates a gradient through its activation and its layer normalization
    pullbacks: list[Callable[[Tensor], Tensor]]
    outputs: Tensor

    def sensitivities(self, directions: Tensor) -> list[Tensor]:
        """Return the gradient of each row's ``(directions * outputs).sum(-1)`` at each layer's output."""
        found = [directions]
        for (weight, _), pullback in zip(self.layers[:0:-1], reversed(self.pullbacks), strict=True):
            found.append(pullback(found[-1] * weight if weight.shape[1] == 1 else th.bmm(found[-1], weight)))
        return found[::-1]

    def jacobian(self, directions: Tensor, gap_factor: float = 1.0) -> Jacobian:
        """Return the factored Jacobian of each row's ``(directions * outputs).sum(-1)`` with respect to the weights.

        :param gap_factor: The differences between the outputs are multiplied by this for the hidden layers, and divided by it
            for the last layer.
        """
        *hidden, _ = self.sensitivities(scale_gaps(directions, gap_factor))
        terms, gradients = {}, [*hidden, scale_gaps(directions, 1 / gap_factor)]
        for (weight, bias), inputs, gradient in zip(self.layers, self.inputs, gradients, strict=True):
            terms[weight], terms[bias] = [Term(gradient, inputs)], [Term(gradient)]
        return Jacobian(terms)


class Perceptrons(nn.Module):
    """One MLP for each member, with each hidden layer normalized before its activation.

    :param output_size: The scale of the last layer's initial weights, relative to that of a hidden layer.
    """

    def __init__(
        self, members: int, sizes: Sequence[int], activation_fn: Callable[[], nn.Module], output_size: float = 0.3
    ) -> None:
        super().__init__()
        self.activation_fn, self.activation, self.depth = activation_fn, activation_fn(), len(sizes) - 1
        #: The number of inputs that the networks read. Any further columns are ignored.
        self.width = sizes[0]
        if self.activation.state_dict():
            checks.refuse("activation_fn", activation_fn, "without weights of its own")
        for index, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
            weight_std, bias_std = (math.sqrt(2 / inputs), 0.1) if index else (1.0, 0.5)  # The inputs' norm is near 1.
            if index == self.depth - 1:
                weight_std, bias_std = output_size * weight_std, 0.0
            self.register_parameter(f"weight{index}", nn.Parameter(weight_std * th.randn(members, outputs, inputs)))
            self.register_parameter(f"bias{index}", nn.Parameter(bias_std * th.randn(members, outputs)))

    def weights(self) -> list[Any]:
        return [*self._parameters.values()]

    def layers(self) -> list[Layer]:
        flat = self.weights()
        return [*zip(flat[::2], flat[1::2], strict=True)]

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (members, n, inputs), or (n, inputs) that all members share, to (members, n, outputs)."""
        return self.last_layer(inputs)[1]

    def last_layer(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the last layer's input and output."""
        outputs = inputs = inputs[..., : self.width]
        for index, (weight, bias) in enumerate(self.layers()):
            inputs = (
                self.activation(layer_norm(outputs, weight.shape[2:])) if index else inputs.expand(weight.shape[0], -1, -1)
            )
            outputs = th.baddbmm(bias.unsqueeze(1), inputs, weight.transpose(1, 2))  # ONNX lacks `mT`.
        return inputs, outputs

    @th.no_grad()
    def trace(self, inputs: Tensor) -> Trace:
        """Evaluate as ``forward`` does, and keep what the derivatives need."""
        layers, pullbacks = self.layers(), []
        every = [inputs.detach()[..., : self.width].expand(len(layers[0][0]), -1, -1)]
        for weight, bias in layers[:-1]:
            activations, pullback = self._activate(th.baddbmm(bias.unsqueeze(1), every[-1], weight.mT))
            every.append(activations)
            pullbacks.append(pullback)
        weight, bias = layers[-1]
        return Trace(layers, every, pullbacks, th.baddbmm(bias.unsqueeze(1), every[-1], weight.mT))

    def _activate(self, sums: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        shape = sums.shape[-1:]
        normalized, mean, inverse_std = th.native_layer_norm(sums, shape, None, None, _EPSILON)
        if type(self.activation) is nn.ReLU:
            activations = normalized.relu_()
            through: Any = functools.partial(_through_relu, activations)
        else:
            activations, through = _differentiated(self.activation, normalized)

        def pullback(gradient: Tensor) -> Tensor:
            backward = th.ops.aten.native_layer_norm_backward.default
            return backward(through(gradient), sums, shape, mean, inverse_std, None, None, (True, False, False))[0]

        return activations, pullback

    def plain_activation(self, members: int = 1) -> Callable[[], nn.Module]:
        """Return the ``activation_fn`` of a stock MLP whose layers hold ``members`` networks side by side.

        It refers only to torch's classes, so that the stock model loads without this package.
        """
        return functools.partial(nn.Sequential, nn.GroupNorm(members, members, affine=False), self.activation_fn())


def scale_gaps(outputs: Tensor, factor: float) -> Tensor:
    """Scale the deviations of (..., outputs) from their mean by ``factor``, and keep the mean."""
    return outputs if factor == 1 else outputs.mean(-1, keepdim=True).lerp(outputs, factor)


def _through_relu(activations: Tensor, gradient: Tensor) -> Tensor:
    return th.ops.aten.threshold_backward.default(gradient, activations, 0)


def _differentiated(activation: nn.Module, inputs: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Return an arbitrary activation's outputs, and a function that backpropagates a gradient through it."""
    with th.inference_mode(False), th.enable_grad():
        leaf = inputs.clone().requires_grad_()
        outputs = activation(leaf.clone())  # The activation may work in place.
    return outputs.detach(), lambda gradient: th.autograd.grad(outputs, leaf, gradient)[0]


def load_plain(mlp: nn.Module, layers: Sequence[Layer]) -> None:
    """Set the linear layers of a stock MLP."""
    linears = [module for module in mlp.children() if isinstance(module, nn.Linear)]
    for linear, (weight, bias) in zip(linears, layers, strict=True):
        linear.load_state_dict({"weight": weight, "bias": bias})
