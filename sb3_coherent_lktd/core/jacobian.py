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

    def add_weighted_sum(self, total: Tensor, weights: Tensor, scale: float) -> None:
        """Add a multiple of the sum of the rows with n weights to a contiguous tensor in the shape of the parameter."""
        if self.right is not None:
            total.addmm_(self.left.t() * weights, self.right, alpha=scale)
        else:
            (total if total.dim() == 1 else total.view(-1)).addmv_(self.rows().t(), weights, alpha=scale)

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
        some = next(iter(self.terms.values()))[0].left
        total = some.new_zeros(some.shape[0])
        for parameter, terms in self.terms.items():
            step = steps[parameter]
            for term in terms:
                if term.right is None:
                    total.addmv_(term.rows(), step if step.dim() == 1 else step.flatten())
                else:
                    total.add_(th.linalg.vecdot(th.nn.functional.linear(term.right, step), term.left))
        return total

    def add_transposed_times(self, totals: dict[Tensor, Tensor], weights: Tensor, scales: dict[Tensor, float]) -> None:
        """Add a multiple of :meth:`transposed_times` to each parameter's total, in place."""
        for parameter, terms in self.terms.items():
            for term in terms:
                term.add_weighted_sum(totals[parameter], weights, scales[parameter])

    def transposed_times(self, weights: Tensor) -> dict[Tensor, Tensor]:
        """Return the sum of the rows with n weights, in the shape of each parameter."""
        totals = {parameter: weights.new_zeros(parameter.shape) for parameter in self.terms}
        self.add_transposed_times(totals, weights, dict.fromkeys(totals, 1.0))
        return totals

    def gram(self, scales: dict[Tensor, float]) -> Tensor:
        """Return J diag(scales) Jᵀ, (n, n), with one scale for each parameter."""
        some = next(iter(self.terms.values()))[0].left
        gram = some.new_zeros(some.shape[0], some.shape[0])
        products: dict[tuple[Tensor, Tensor], Tensor] = {}  # A weight and its bias have the same sensitivities.

        def product(first: Tensor, second: Tensor) -> Tensor:
            if (found := products.get((first, second))) is None:
                found = products[first, second] = th.nn.functional.linear(first, second)
            return found

        def add_block(total: Tensor, first: Term, second: Term, scale: float) -> Tensor:
            if first.right is None or second.right is None:
                return total.add_(product(first.rows(), second.rows()), alpha=scale)
            return total.addcmul_(product(first.left, second.left), product(first.right, second.right), value=scale)

        for parameter, terms in self.terms.items():
            for index, term in enumerate(terms):
                add_block(gram, term, term, scales[parameter])
                for earlier in terms[:index]:
                    cross = add_block(th.zeros_like(gram), term, earlier, scales[parameter])
                    gram.add_(cross + cross.T)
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
