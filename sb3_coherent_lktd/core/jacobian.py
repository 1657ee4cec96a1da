"""The Jacobian J of n scalar outputs with respect to a network's parameters, in a form that is never multiplied out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch as th
from torch import Tensor


class Term(NamedTuple):
    """What one use of a parameter adds to J. Row i is the outer product of ``left[i]`` and ``right[i]``.

    For the weight of a linear layer these are the sensitivity to its output, (n, outputs), and its input, (n, inputs).
    With no ``right``, ``left`` holds the rows themselves, (n, *shape of the parameter).
    """

    left: Tensor
    right: Tensor | None = None

    def rows(self) -> Tensor:
        """Multiply out, to (n, size of the parameter)."""
        rows = self.left if self.right is None else self.left[:, :, None] * self.right[:, None, :]
        return rows if rows.dim() == 2 else rows.reshape(len(rows), -1)

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Return the sum of the rows with n weights, in the shape of the parameter."""
        if self.right is not None:
            return (self.left.T * weights) @ self.right
        return weights @ self.left if self.left.dim() == 2 else th.tensordot(weights, self.left, 1)

    def scaled(self, factors: Tensor) -> "Term":
        return Term(scale_rows(self.left, factors), self.right)


def scale_rows(tensor: Tensor, factors: Tensor) -> Tensor:
    """Multiply each row of (n, ...) by its own of n factors."""
    return tensor * factors.view(-1, *[1] * (tensor.dim() - 1))


@dataclass
class Jacobian:
    """For each parameter that the outputs depend on, the terms whose sum is its block of J."""

    terms: dict[Tensor, list[Term]]

    def times(self, steps: dict[Tensor, Tensor]) -> Tensor:
        """Return J times a step in every parameter, (n,)."""
        parts = [
            term.rows() @ steps[parameter].flatten()
            if term.right is None
            else th.linalg.vecdot(term.right @ steps[parameter].T, term.left)
            for parameter, terms in self.terms.items()
            for term in terms
        ]
        return th.stack(parts).sum(0)

    def transposed_times(self, weights: Tensor) -> dict[Tensor, Tensor]:
        """Return the sum of the rows with n weights, in the shape of each parameter."""
        sums = {}
        for parameter, terms in self.terms.items():
            first, *others = (term.weighted_sum(weights) for term in terms)
            sums[parameter] = sum(others, first)
        return sums

    def gram(self, scales: dict[Tensor, float]) -> Tensor:
        """Return J diag(scales) Jᵀ, (n, n), with one scale for each parameter."""
        products: dict[tuple[Tensor, Tensor], Tensor] = {}  # A weight and its bias have the same sensitivities.

        def product(first: Tensor, second: Tensor) -> Tensor:
            if (pair := (first, second)) not in products:
                products[pair] = first @ second.T
            return products[pair]

        def block(first: Term, second: Term) -> Tensor:
            if first.right is None or second.right is None:
                return product(first.rows(), second.rows())
            return product(first.left, second.left) * product(first.right, second.right)

        some = next(iter(self.terms.values()))[0].left
        gram = some.new_zeros(len(some), len(some))
        for parameter, terms in self.terms.items():
            for index, term in enumerate(terms):
                gram.add_(block(term, term), alpha=scales[parameter])
                for earlier in terms[:index]:
                    cross = block(term, earlier)
                    gram.add_(cross + cross.T, alpha=scales[parameter])
        return gram

    def double(self) -> "Jacobian":
        return Jacobian(
            {
                parameter: [Term(left.double(), None if right is None else right.double()) for left, right in terms]
                for parameter, terms in self.terms.items()
            }
        )

    def plus(self, other: "Jacobian", factors: Tensor) -> "Jacobian":
        """Return this Jacobian plus another one whose rows are multiplied by n factors."""
        terms = dict(self.terms)
        for parameter, added in other.terms.items():
            terms[parameter] = [*terms.get(parameter, ()), *(term.scaled(factors) for term in added)]
        return Jacobian(terms)


def norm(tensors: Sequence[Tensor]) -> float:
    """Return the Euclidean length of several tensors taken as one vector."""
    return th.nn.utils.get_total_norm(tensors).item()
