"""Compute the Jacobian of any torch network through public hooks, with a single backward pass where possible."""

import contextvars
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch as th
from torch import Tensor, nn

from sb3_coherent_lktd.core.jacobian import ByWeight, Jacobian, Linearizable, Linearized, Term, norm
from sb3_coherent_lktd.lktd.layers import Use, layer_terms, layers_of, recording, scale_rows

#: The relative error above which a Jacobian counts as wrong. Smaller errors are put down to rounding.
TOLERANCE = 1e-2
#: Whether LKTD itself is calling the network in this thread, in which case the call is not part of a user's loss
is_own_call = contextvars.ContextVar("is_own_call", default=False)


def own_call(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function with gradients enabled, and without any LKTD optimizer tracing the call."""
    context = contextvars.copy_context()
    context.run(is_own_call.set, True)
    with th.enable_grad():
        return context.run(function, *args)


def trained(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter for parameter in parameters if parameter.requires_grad]


def pull_back(output: Tensor, directions: Tensor, parameters: Sequence[Tensor]) -> ByWeight:
    """Return autograd's gradient of ``sum(directions * output)`` for those parameters that it depends on."""
    gradients = th.autograd.grad(output, parameters, directions, retain_graph=True, allow_unused=True)
    return {key: gradient.to_dense() for key, gradient in zip(parameters, gradients, strict=True) if gradient is not None}


def rounding(jacobian: Jacobian, factors: Tensor) -> float:
    """Return the scale of the rounding error in Jᵀ times ``factors``. Rows can cancel, so it sums their magnitudes."""
    return 1e-3 * (jacobian.squared_lengths().sqrt() @ factors.abs()).item()


def mistaken(jacobian: Jacobian, output: Tensor, directions: Tensor, parameters: Sequence[Tensor]) -> list[Tensor]:
    """Return the parameters whose block of the Jacobian is missing or disagrees with autograd."""
    # The rows get arbitrary but deterministic weights, so that the check does not advance the random generators.
    factors = th.cos(2.4 * th.arange(len(output))).to(output)

    def holds(parameter: Tensor, exact: Tensor) -> bool:
        block = Jacobian({parameter: jacobian.terms[parameter]})
        error = norm([block.transposed_times(factors)[parameter] - exact])
        return not error > TOLERANCE * (norm([exact]) + rounding(block, factors))

    gradients = pull_back(output, scale_rows(directions, factors), parameters) if parameters else {}
    return [key for key, exact in gradients.items() if not (key in jacobian.terms and holds(key, exact))]


class Differentiator:
    """Computes the gradient of each row of an output, given the layer calls that produced it.

    If no layer mixes the rows of a batch, one backward pass gives every row's sensitivities to every layer's output.
    This assumption is checked against autograd. A parameter that fails the check, such as one before a batch normalization or
    one that is used outside its layer, gets one backward pass for each row from then on.
    """

    def __init__(self) -> None:
        self.row_by_row: set[Tensor] = set()
        self.steps, self.next_check = 0, 0
        self._modes: list[bool] = []

    def check_is_due(self, networks: Iterable[nn.Module]) -> bool:
        """Return whether to check this step against autograd.

        Checks are at steps 0 to 4, 8, 16 ... 256, at every 256th step after that, and when a network's training mode changes.
        """
        if (modes := [network.training for network in networks]) != self._modes:
            self._modes, self.next_check = modes, self.steps
        return self.next_check <= self.steps

    def finish_step(self) -> None:
        if self.next_check <= self.steps:
            self.next_check = self.steps + (1 if self.steps < 4 else min(self.steps, 256))
        self.steps += 1

    def jacobian(self, output: Tensor, uses: list[Use], parameters: list[Tensor], check: bool, directions: Tensor) -> Jacobian:
        """Return the Jacobian of the n values ``(directions * output)[i].sum()``. It is lazy, so the graph must stay alive.

        :param check: Whether to spend another backward pass on checking the layers' terms.
        """
        return _OnGraph(
            functools.partial(self._terms, output, uses, parameters, check, directions),
            lambda factors: pull_back(output, scale_rows(directions, factors), parameters),
        )

    def _terms(
        self, output: Tensor, uses: list[Use], parameters: list[Tensor], check: bool, directions: Tensor
    ) -> dict[Tensor, list[Term]]:
        uses = [use for use in uses if use.input.shape[:1] == output.shape[:1]]
        edges = [use.output for use in uses]
        sensitivities = th.autograd.grad(output, edges, directions, retain_graph=True, allow_unused=True) if uses else ()
        terms = layer_terms(uses, sensitivities, {*parameters} - self.row_by_row, output.new_ones(len(output)))
        doubtful = [key for key in parameters if key not in self.row_by_row and (check or key not in terms)]
        if doubtful and (wrong := mistaken(Jacobian(terms), output, directions, doubtful)):
            self.row_by_row.update(wrong)
            warnings.warn(
                f"LKTD needs one backward pass for each row of the batch to follow the parameters of shapes "
                f"{[tuple(parameter.shape) for parameter in wrong]}. That is exact but slow. The usual cause is batch "
                "normalization, and LayerNorm or GroupNorm in its place is fast.",
                stacklevel=2,
            )
        if slow := [parameter for parameter in parameters if parameter in self.row_by_row]:
            units = th.eye(len(output), dtype=output.dtype, device=output.device)
            rows = [pull_back(output, scale_rows(directions, unit), slow) for unit in units]
            terms |= {parameter: [Term(th.stack([row[parameter].flatten() for row in rows]))] for parameter in rows[0]}
        return terms


class _OnGraph(Jacobian):
    """A Jacobian that computes its terms lazily.

    Algorithm 2 needs only products with Jᵀ, which autograd gives for any network in one pass.
    """

    def __init__(self, find_terms: Callable[[], dict[Tensor, list[Term]]], pull: Callable[[Tensor], ByWeight]) -> None:
        self._find_terms, self._pull = find_terms, pull

    @functools.cached_property
    def terms(self) -> dict[Tensor, list[Term]]:  # type: ignore[override]
        return self._find_terms()

    def transposed_times(self, factors: Tensor) -> ByWeight:
        return self._pull(factors)


class Linearizer:
    """Implements the ``linearize`` protocol for any network.

    A network's own ``linearize`` is used as long as it agrees with autograd. A user's hook or override can make them differ.
    """

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        self.differentiator, self._trusted = Differentiator(), False

    def follow(self, network: nn.Module) -> None:
        """Switch to a network that may have changed, and check it against autograd at the next step."""
        self.network, self.differentiator.next_check = network, 0

    def linearize(self, inputs: Any) -> Linearized:
        network: Any = self.network
        if check := self.differentiator.check_is_due([network]):
            self._layers = layers_of(network)
            self._trusted = isinstance(network, Linearizable) and self._agrees(network.linearize(inputs), inputs)
        self.differentiator.finish_step()
        if self._trusted and (linearized := network.linearize(inputs)):
            return linearized
        with recording(self._layers) as uses:
            output = own_call(network, inputs)
        parameters = trained(network.parameters())
        return output.detach(), functools.partial(self.differentiator.jacobian, output, uses, parameters, check)

    def _agrees(self, linearized: Linearized | None, inputs: Any) -> bool:
        if linearized is None:
            return False
        output = own_call(self.network, inputs)
        directions = th.cos(1.3 * th.arange(output.numel())).view(output.shape).to(output)
        return not mistaken(linearized[1](directions), output, directions, trained(self.network.parameters()))
