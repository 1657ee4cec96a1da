"""Several MLPs, in one batched product for each layer."""

import itertools
import math
from collections.abc import Callable, Sequence

import torch as th
from torch import Tensor, nn
from torch.nn.functional import layer_norm

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.core.jacobian import Jacobian, Linearized, Term


class Perceptrons(nn.Module):
    """One MLP for each chain, with each hidden layer normalized before its activation."""

    def __init__(self, chains: int, sizes: Sequence[int], activation_fn: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.activation, self.depth = activation_fn(), len(sizes) - 1
        if self.activation.state_dict():
            checks.refuse("activation_fn", activation_fn, "without weights of its own")
        for index, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
            weight_std, bias_std = (math.sqrt(2 / inputs), 0.1) if index else (1.0, 0.5)  # The inputs have length 1.
            if index == self.depth - 1:
                weight_std, bias_std = 0.3 * weight_std, 0.0
            self.register_parameter(f"weight{index}", nn.Parameter(weight_std * th.randn(chains, outputs, inputs)))
            self.register_parameter(f"bias{index}", nn.Parameter(bias_std * th.randn(chains, outputs)))

    def layers(self) -> list[tuple[Tensor, Tensor]]:
        return [(getattr(self, f"weight{index}"), getattr(self, f"bias{index}")) for index in range(self.depth)]

    def forward(self, inputs: Tensor, calls: list[tuple[Tensor, Tensor]] | None = None) -> Tensor:
        """From (chains, n, inputs), or (n, inputs) for all, to (chains, n, actions).

        :param calls: It receives each layer's input and output.
        """
        outputs = inputs
        for index, (weight, bias) in enumerate(self.layers()):
            inputs = self.activation(layer_norm(outputs, outputs.shape[-1:])) if index else inputs.expand(len(weight), -1, -1)
            outputs = th.baddbmm(bias[:, None], inputs, weight.mT)
            if calls is not None:
                calls.append((inputs.detach(), outputs))
        return outputs

    def linearize(self, inputs: Tensor) -> Linearized:
        calls: list[tuple[Tensor, Tensor]] = []
        with th.enable_grad():
            values = self(inputs.detach(), calls)

        def jacobian(directions: Tensor) -> Jacobian:
            terms, gradients = {}, th.autograd.grad(values, [outputs for _, outputs in calls], directions)
            for (weight, bias), (inputs, _), sensitivities in zip(self.layers(), calls, gradients, strict=True):
                terms[weight], terms[bias] = [Term(sensitivities, inputs)], [Term(sensitivities)]
            return Jacobian(terms)

        return values.detach(), jacobian
