"""The Jacobian J of n values with respect to a network's weights, kept in factored form and never built as a full matrix.

The shapes given are for one chain. With several chains, every tensor and every weight has an extra leading axis.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import torch as th
from torch import Tensor

#: A tensor for each weight, in the shape of that weight
ByWeight = dict[Tensor, Tensor]


class Term(NamedTuple):
    """What one use of a weight adds to J. Row i is the outer product of ``left[i]`` and ``right[i]``.

    For the weight matrix of a linear layer, ``left`` is the sensitivity to the layer's output, (n, outputs), and ``right`` is
    its input, (n, inputs). If ``right`` is ``None``, ``left`` holds the rows themselves, (n, size of the weight).
    """

    left: Tensor
    right: Tensor | None = None

    def rows(self) -> Tensor:
        return self.left if self.right is None else (self.left[..., None] * self.right[..., None, :]).flatten(-2)


class Jacobian:
    """For each weight that the values depend on, the terms whose sum is its block of J."""

    def __init__(self, terms: dict[Tensor, list[Term]]) -> None:
        self.terms = terms

    def times(self, steps: ByWeight) -> Tensor:
        """Return J times a step in some of the weights, (n,)."""
        parts = [
            left @ step.view(*left.shape[:-2], -1, 1) if right is None else (right @ step.mT).mul_(left).sum(-1, keepdim=True)
            for weight, step in steps.items()
            for left, right in self.terms[weight]
        ]
        return th.cat(parts, dim=-1).sum(-1)

    def add_transposed_times(self, totals: ByWeight, factors: Tensor, scales: dict[Tensor, float]) -> None:
        """For each weight in ``totals``, add its scale times its part of :meth:`transposed_times`, in place."""
        row, add_product = factors.unsqueeze(-2), Tensor.addmm_ if factors.dim() == 1 else Tensor.baddbmm_
        for weight, total in totals.items():
            for left, right in self.terms[weight]:
                if right is None and total.dim() == 1:
                    total.addmv_(left.mT, factors, alpha=scales[weight])
                elif right is None:
                    total.add_((row @ left).view(total.shape), alpha=scales[weight])
                else:
                    add_product(total, left.mT * row, right, alpha=scales[weight])

    def transposed_times(self, factors: Tensor) -> ByWeight:
        """Return Jᵀ times a vector of n factors, by weight."""
        totals = {weight: factors.new_zeros(weight.shape) for weight in self.terms}
        self.add_transposed_times(totals, factors, dict.fromkeys(totals, 1.0))
        return totals

    def gram(self, scales: dict[Tensor, float]) -> Tensor:
        """Return J diag(scales) Jᵀ, (n, n). Only the weights that are keys of ``scales`` contribute."""
        some = self.terms[next(iter(scales))][0].left
        gram = some.new_zeros(*some.shape[:-1], some.shape[-2])
        products: dict[tuple[Tensor, Tensor], Tensor] = {}  # A matrix and its bias have the same sensitivities.

        def product(first: Tensor, second: Tensor) -> Tensor:
            if (found := products.get((first, second))) is None:
                found = products[first, second] = first @ second.mT
            return found

        for weight, scale in scales.items():
            for first in self.terms[weight]:
                for second in self.terms[weight]:
                    if first.right is None or second.right is None:
                        gram.add_(product(first.rows(), second.rows()), alpha=scale)
                    else:
                        gram.addcmul_(product(first.left, second.left), product(first.right, second.right), value=scale)
        return gram

    def squared_lengths(self) -> Tensor:
        """Return the rows' squared lengths, summed over the terms, (n,). With one term a weight, that is JJᵀ's diagonal."""
        terms = [term for terms in self.terms.values() for term in terms]
        return th.stack([a.square().sum(-1) * (1 if b is None else b.square().sum(-1)) for a, b in terms]).sum(0)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Jacobian":
        """Apply a function to every term's ``left`` and ``right``. Terms that share a tensor also share the result."""
        once: Callable[..., Any] = functools.cache(lambda factor: None if factor is None else function(factor))
        return Jacobian({weight: [Term(*map(once, term)) for term in terms] for weight, terms in self.terms.items()})

    def rows(self, span: slice) -> "Jacobian":
        return self.map(lambda factor: factor[..., span, :])

    def plus(self, other: "Jacobian", factors: Tensor) -> "Jacobian":
        """Return this Jacobian plus another one whose rows are multiplied by n factors."""
        terms = dict(self.terms)
        for weight, added in other.terms.items():
            terms[weight] = [*terms.get(weight, ()), *(Term(left * factors[..., None], right) for left, right in added)]
        return Jacobian(terms)


class Linearization(NamedTuple):
    """A batch linearized at the current weights: its n errors r - h, and the Jacobian of h."""

    errors: Tensor
    jacobian: Jacobian


#: A network's outputs, (n, k), and a function from directions, (n, k), to the Jacobian of ``(directions * outputs).sum(-1)``
Linearized = tuple[Tensor, Callable[[Tensor], Jacobian]]


@runtime_checkable
class Linearizable(Protocol):
    def linearize(self, inputs: Any) -> Linearized | None:
        """Return a batch's outputs and their Jacobian function, or ``None`` if this object cannot in its current form."""


def perceptron_jacobian(
    layers: Sequence[tuple[Tensor, Tensor | None]], inputs: Sequence[Tensor], slopes: Sequence[Tensor], directions: Tensor
) -> Jacobian:
    """Return the Jacobian of an MLP in closed form. The MLP is linear layers with an activation between each pair.

    :param layers: Each matrix, (outputs, inputs), and its bias.
    :param inputs: Each layer's input, (n, inputs).
    :param slopes: Each activation's derivative, (n, outputs of the layer before it).
    """
    terms, sensitivities = {}, directions
    for index, (matrix, bias) in reversed([*enumerate(layers)]):
        terms[matrix] = [Term(sensitivities, inputs[index])]
        if bias is not None:
            terms[bias] = [Term(sensitivities)]
        if index:
            sensitivities = (sensitivities @ matrix.detach()).mul_(slopes[index - 1])
    return Jacobian(terms)


def norm(tensors: Sequence[Tensor]) -> float:
    """Return the Euclidean length of several tensors taken as one vector."""
    return th.linalg.vector_norm(th.stack(th._foreach_norm(list(tensors)))).item() if tensors else 0.0
