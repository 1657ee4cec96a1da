"""A parameter group's change as one vector, which is drawn, scaled and checked in one operation each."""

from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from sb3_coherent_lktd.common import checks
from sb3_coherent_lktd.core import langevin
from sb3_coherent_lktd.core.noise import NoisePool


class Change(NamedTuple):
    """A number for each weight, and views of those in the shape of each parameter."""

    flat: Tensor
    parts: dict[Tensor, Tensor]


class FlatGroup:
    """Those parameters of an optimizer's group that a step moves."""

    def __init__(self, group: dict[str, Any], parameters: list[Tensor]) -> None:
        self.parameters, self.sizes = parameters, [parameter.numel() for parameter in parameters]
        self.lr, self.prior_std, self.temperature = group["lr"], group["prior_std"], group["temperature"]

    def zeros(self) -> Tensor:
        return self.parameters[0].new_zeros(sum(self.sizes))

    def noise(self, pool: NoisePool) -> Tensor:
        return pool.draw(sum(self.sizes), self.parameters[0])

    def forecast(self, step_size: float, temperature: float, noise: Tensor) -> Change:
        """Turn a draw of :meth:`noise` into the forecast, in place."""
        pairs = zip(self.parameters, noise.split_with_sizes(self.sizes), strict=True)
        parts = {parameter: part if parameter.dim() == 1 else part.view_as(parameter) for parameter, part in pairs}
        langevin.forecast(noise, parts, step_size, self.prior_std, temperature)
        return Change(noise, parts)


def flat_groups(groups: list[dict[str, Any]], wanted: Container[Tensor]) -> list[FlatGroup]:
    return [FlatGroup(group, found) for group in groups if (found := [item for item in group["params"] if item in wanted])]


def by_parameter(changes: Iterable[Change]) -> dict[Tensor, Tensor]:
    parts: dict[Tensor, Tensor] = {}
    for change in changes:
        parts |= change.parts
    return parts


def apply(changes: list[Change]) -> None:
    """Add the changes to their parameters, or none of them. One whose square is finite cannot make a weight overflow."""
    square = sum(change.flat.dot(change.flat).item() for change in changes)
    checks.check_finite("weights after an LKTD step (lower the learning rate, or raise `td_error_std`)", square)
    for change in changes:
        for parameter, part in change.parts.items():
            parameter.add_(part)
