"""Record the calls of a network's layers, and find what each adds to the Jacobian."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch as th
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn.grad import conv2d_input, conv2d_weight

from sb3_coherent_lktd.common.calls import Substituting, hooked
from sb3_coherent_lktd.core.jacobian import ByWeight, Term


class Use(NamedTuple):
    """One call of a layer. ``output`` is a graph edge, which stays valid even if an in-place activation follows."""

    layer: Any
    input: Tensor
    output: GradientEdge
    #: A convolution's per-sample gradients from the latest backward pass, keyed by the gradient at its output
    filter_gradients: ByWeight


def layers_of(network: nn.Module) -> list[nn.Module]:
    """Return the leaf layers that have parameters. Those with buffers are left out, as another call could change them."""
    return [layer for layer in network.modules() if [*layer.parameters()] and not [*layer.children(), *layer.buffers()]]


@contextlib.contextmanager
def recording(layers: Sequence[nn.Module], for_backward: bool = False) -> Iterator[list[Use]]:
    """Record the calls of these layers that map one tensor to one tensor that requires a gradient.

    :param for_backward: Whether a backward pass to the weights will follow, so that the Jacobian can reuse its work.
    """
    uses: list[Use] = []

    def record(layer: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        if len(inputs) == 1 and isinstance(inputs[0], Tensor) and isinstance(output, Tensor) and output.requires_grad:
            kept: ByWeight = {}
            if for_backward and _is_plain_convolution(layer, inputs[0]) and output.dtype == layer.weight.dtype:
                output = _Convolved.apply(output.detach(), layer, kept, inputs[0], layer.weight, layer.bias)
            uses.append(Use(layer, inputs[0].detach(), get_gradient_edge(output), kept))
        return output

    with hooked(layers, record, prepend=True):
        yield uses


def scale_rows(tensor: Tensor, factors: Tensor) -> Tensor:
    """Multiply row i of an (n, ...) tensor by ``factors[i]``."""
    return tensor * factors.view(-1, *[1] * (tensor.dim() - 1))


def layer_terms(
    uses: Sequence[Use], gradients: Sequence[Tensor | None], wanted: set[Tensor], factors: Tensor
) -> dict[Tensor, list[Term]]:
    """Return what each call of a layer adds to the Jacobian.

    :param gradients: The gradient at each call's output. Row i of it, times ``factors[i]``, is that row's sensitivities.
    """
    terms = defaultdict(list)
    for (layer, inputs, _, kept), gradient in zip(uses, gradients, strict=True):
        if gradient is None:
            continue
        outputs = scale_rows(gradient, factors)
        if type(layer) is nn.Linear and inputs.dim() == 2:
            found: dict[Any, Term] = {layer.weight: Term(outputs, inputs), layer.bias: Term(outputs)}
        elif not (parameters := [parameter for parameter in layer.parameters() if parameter in wanted]):
            continue
        elif _is_plain_convolution(layer, inputs):
            filters = (
                kept.pop(gradient).mul_(factors[:, None]) if gradient in kept else _filter_gradients(layer, inputs, outputs)
            )
            found = {layer.weight: Term(filters), layer.bias: Term(outputs.sum((2, 3)))}
        else:
            found = _per_sample_terms(layer, parameters, inputs, outputs)
        for parameter, term in found.items():
            if parameter in wanted:
                terms[parameter].append(term)
    return dict(terms)


def _is_plain_convolution(layer: nn.Module, inputs: Tensor) -> bool:
    return type(layer) is nn.Conv2d and inputs.dim() == 4 and layer.padding_mode == "zeros" and type(layer.padding) is tuple


def _filter_gradients(layer: nn.Conv2d, inputs: Tensor, sensitivities: Tensor) -> Tensor:
    """Return the per-sample gradients, (n, size of the weight), from one convolution that treats each sample as a group."""
    n, (filters, *shape) = len(inputs), layer.weight.shape
    inputs, sensitivities = inputs.flatten(0, 1)[None], sensitivities.flatten(0, 1)[None]
    geometry = layer.stride, layer.padding, layer.dilation, n * layer.groups
    return conv2d_weight(inputs, (n * filters, *shape), sensitivities, *geometry).reshape(n, -1)


class _Convolved(th.autograd.Function):
    """Replaces a convolution in the graph, to keep its per-sample gradients. Their sum is the weight's usual gradient."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, layer: nn.Conv2d, kept: ByWeight, inputs: Tensor, weight: Tensor, _: Any) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.layer, ctx.kept = layer, kept
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), layer, (*_, for_inputs, for_weight, for_bias) = ctx.saved_tensors, ctx.layer, ctx.needs_input_grad
        geometry = layer.stride, layer.padding, layer.dilation, layer.groups
        ctx.kept.clear()
        if for_weight:
            ctx.kept[gradient] = _filter_gradients(layer, inputs, gradient)
        of_inputs = conv2d_input(inputs.shape, weight, gradient, *geometry) if for_inputs else None
        of_weight = ctx.kept[gradient].sum(0).view(weight.shape) if for_weight else None
        return None, None, None, of_inputs, of_weight, gradient.sum((0, 2, 3)) if for_bias else None


def _per_sample_terms(layer: nn.Module, parameters: Sequence[Tensor], inputs: Tensor, outputs: Tensor) -> dict[Tensor, Term]:
    """Return any layer's per-sample gradients. If ``vmap`` fails, return none, so that row-by-row passes are used."""

    def projection(values: list[Tensor], sample: Tensor, sensitivity: Tensor) -> Tensor:
        with Substituting(parameters, values):  # Skip the layer's hooks, since the sensitivities were recorded before them.
            return (layer.forward(sample[None]) * sensitivity).sum()

    try:
        rows = th.func.vmap(th.func.grad(projection), (None, 0, 0))([item.detach() for item in parameters], inputs, outputs)
    except (RuntimeError, ValueError):
        return {}
    return {parameter: Term(row.reshape(len(row), -1)) for parameter, row in zip(parameters, rows, strict=True)}
