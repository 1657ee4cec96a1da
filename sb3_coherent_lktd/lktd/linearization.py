"""Get the Jacobian of any torch network, from a single backward pass wherever that is possible."""

import contextlib
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch as th
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from sb3_coherent_lktd.core.jacobian import Jacobian, Term, norm, scale_rows

#: Relative error above which a layer's own terms are taken to be wrong, and not just rounded.
TOLERANCE = 1e-2


class Use(NamedTuple):
    """One call of a layer. The edge still leads to its output if an in-place activation follows."""

    layer: nn.Module
    input: Tensor
    output: GradientEdge


@contextlib.contextmanager
def recording(layers: list[nn.Module]) -> Iterator[list[Use]]:
    """Collect the calls of some layers that map one tensor to one tensor, with a gradient."""
    uses: list[Use] = []

    def record(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if len(inputs) == 1 and isinstance(inputs[0], Tensor) and isinstance(output, Tensor) and output.requires_grad:
            uses.append(Use(layer, inputs[0].detach(), get_gradient_edge(output)))

    handles = [layer.register_forward_hook(record, prepend=True) for layer in layers]
    try:
        yield uses
    finally:
        for handle in handles:
            handle.remove()


def layers_of(network: nn.Module) -> list[nn.Module]:
    """Return the layers that can be followed. One with buffers is left out, since calling it again could change them."""
    return [
        layer
        for layer in network.modules()
        if list(layer.parameters()) and not list(layer.children()) and not list(layer.buffers())
    ]


def pull_back(output: Tensor, direction: Tensor, parameters: list[Tensor]) -> dict[Tensor, Tensor]:
    """Return autograd's gradient of ``sum(direction * output)`` for those parameters that it depends on."""
    gradients = th.autograd.grad(output, parameters, direction, retain_graph=True, allow_unused=True)
    return {
        parameter: gradient.to_dense()
        for parameter, gradient in zip(parameters, gradients, strict=True)
        if gradient is not None
    }


class Linearizer:
    """Differentiates each row of a network's output.

    If no layer mixes the rows of a batch, one backward pass gives every row's sensitivities to every layer's output.
    Whether that holds is checked against autograd. A parameter that fails, such as one before a batch normalization
    or one that is used outside its layer, gets one backward pass for each row from then on.
    """

    def __init__(self) -> None:
        self._row_by_row: set[Tensor] = set()

    def jacobian(self, output: Tensor, direction: Tensor, uses: list[Use], parameters: list[Tensor], check: bool) -> Jacobian:
        """Return the Jacobian of the n values ``(direction * output)[i].sum()``.

        :param uses: The layer calls that led to ``output``.
        :param check: Whether to spend another backward pass on checking the layers' terms.
        """
        terms = self._layer_terms(output, direction, uses, {*parameters} - self._row_by_row)
        doubtful = [
            parameter for parameter in parameters if parameter not in self._row_by_row and (check or parameter not in terms)
        ]
        if doubtful:
            self._check(Jacobian(terms), output, direction, doubtful)
        if slow := [parameter for parameter in parameters if parameter in self._row_by_row]:
            units = th.eye(len(output), dtype=output.dtype, device=output.device)
            rows = [pull_back(output, scale_rows(direction, unit), slow) for unit in units]
            terms |= {parameter: [Term(th.stack([row[parameter] for row in rows]))] for parameter in rows[0]}
        return Jacobian({parameter: terms[parameter] for parameter in parameters if parameter in terms})

    @staticmethod
    def _layer_terms(output: Tensor, direction: Tensor, uses: list[Use], wanted: set[Tensor]) -> dict[Tensor, list[Term]]:
        uses = [use for use in uses if use.input.dim() > 0 and len(use.input) == len(output)]
        if not uses:
            return {}
        gradients = th.autograd.grad(output, [use.output for use in uses], direction, retain_graph=True, allow_unused=True)
        terms = defaultdict(list)
        for (layer, inputs, _), sensitivities in zip(uses, gradients, strict=True):
            if sensitivities is None:
                continue
            if type(layer) is nn.Linear and inputs.dim() == 2:
                found = {layer.weight: Term(sensitivities, inputs), layer.bias: Term(sensitivities)}
            else:
                found = _per_sample_terms(layer, inputs, sensitivities, wanted)
            for parameter in found.keys() & wanted:
                terms[parameter].append(found[parameter])
        return dict(terms)

    def _check(self, jacobian: Jacobian, output: Tensor, direction: Tensor, parameters: list[Tensor]) -> None:
        weights = th.cos(2.4 * th.arange(len(output))).to(output)  # irregular, and drawn from no random stream
        exact = pull_back(output, scale_rows(direction, weights), parameters)
        ours = jacobian.transposed_times(weights) if exact else {}
        # The weighted rows can cancel, so the scale of a rounding error is that of the unsigned sum.
        unsigned = Jacobian(
            {p: [Term(left.abs(), r if r is None else r.abs()) for left, r in ts] for p, ts in jacobian.terms.items()}
        )
        scales = unsigned.transposed_times(weights.abs()) if exact else {}
        wrong = [
            parameter
            for parameter, gradient in exact.items()
            if parameter not in ours
            or norm([ours[parameter] - gradient]) > TOLERANCE * (norm([gradient]) + 1e-3 * norm([scales[parameter]]))
        ]
        if wrong:
            self._row_by_row.update(wrong)
            warnings.warn(
                f"LKTD needs one backward pass for each row of the batch to follow the parameters of shapes "
                f"{[tuple(parameter.shape) for parameter in wrong]}. That is exact but slow. The usual cause is batch "
                "normalization, and LayerNorm or GroupNorm in its place is fast.",
                stacklevel=2,
            )


def _per_sample_terms(layer: nn.Module, inputs: Tensor, sensitivities: Tensor, wanted: set[Tensor]) -> dict[Tensor, Term]:
    """Differentiate any layer one sample at a time. One that cannot be is left to the row-by-row passes."""
    parameters = {name: parameter for name, parameter in layer.named_parameters() if parameter in wanted}

    def projection(values: dict[str, Tensor], sample: Tensor, sensitivity: Tensor) -> Tensor:
        return (th.func.functional_call(layer, values, sample[None]) * sensitivity).sum()

    if not parameters:
        return {}
    values = {name: parameter.detach() for name, parameter in parameters.items()}
    try:
        rows = th.func.vmap(th.func.grad(projection), in_dims=(None, 0, 0))(values, inputs, sensitivities)
    except (RuntimeError, ValueError):
        return {}
    return {parameter: Term(rows[name]) for name, parameter in parameters.items()}
