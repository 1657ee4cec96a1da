"""Ensembles of networks that learn a task's dynamics, or the behaviour policy, from a dataset."""

import itertools
import math
from typing import NamedTuple

import torch as th
from torch import Tensor, nn
from torch.nn import functional

#: The number of members, each of which holds out a different fold of the rows, and the sizes of their hidden layers
MEMBERS, HIDDEN = 5, (96, 96)
#: Adam's maximum number of steps, the batch size per member, the initial step size, and the steps between two validations
STEPS, BATCH, STEP_SIZE, CHECK_INTERVAL = 3000, 128, 6e-3, 100
#: The maximum number of passes over the rows
PASSES = 40
#: The number of held-out rows that each member is validated on
_CHECKED = 1000
#: The least noise standard deviation of a continuous target, as a share of the linear model's root mean square residual
_LEAST_STD = 1e-2


class Prediction(NamedTuple):
    """The means and standard deviations of the continuous targets, and the discrete ones' logits, each (members, n, ...)."""

    means: Tensor
    stds: Tensor
    logits: Tensor


class Regressor(nn.Module):
    """An ensemble that predicts continuous targets with Gaussian noise, and discrete targets with a softmax.

    A continuous target is a linear function of the inputs, plus a network's estimate of the residual. Physical dynamics are
    largely linear, and a network alone would be too imprecise to detect the effect of a controller's small action noise.

    :param inputs: (n, inputs), normalized.
    :param numbers: (n, numbers), the continuous targets.
    :param choices: (n, choices), the discrete targets.
    :param sizes: The number of options of each discrete target.
    :param folds: (n,), the member that holds out each row.
    """

    def __init__(self, inputs: Tensor, numbers: Tensor, choices: Tensor, sizes: list[int], folds: Tensor) -> None:
        super().__init__()
        self.generator, self.count, self.sizes = th.Generator().manual_seed(0), numbers.shape[1], sizes
        self.rows = [(folds != member).nonzero()[:, 0] for member in range(MEMBERS)]
        self.linear = th.stack([_least_squares(inputs[rows], numbers[rows]) for rows in self.rows])
        self.scales = (numbers - _with_constant(inputs) @ self.linear.mean(0)).square().mean(0).sqrt() + 1e-9
        widths = [inputs.shape[1], *HIDDEN, 2 * self.count + sum(sizes)]
        self.weights = nn.ParameterList(
            th.randn(MEMBERS, size, following, generator=self.generator) / math.sqrt(size)
            for size, following in itertools.pairwise(widths)
        )
        self.biases = nn.ParameterList(th.zeros(MEMBERS, 1, size) for size in widths[1:])
        self.weights[-1].data.zero_()
        counts = [th.bincount(column, minlength=size) + 1e-3 for column, size in zip(choices.T, sizes, strict=True)]
        self.biases[-1].data += th.cat([th.ones(2 * self.count), *counts]).log()
        held_out = [(folds == member).nonzero()[:, 0] for member in range(MEMBERS)]
        self._fit(inputs, numbers, choices, self._draw(held_out, _CHECKED))

    def forward(self, inputs: Tensor) -> Prediction:
        """Return each member's prediction for (members, n, inputs) inputs."""
        outputs = inputs
        for index, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            outputs = th.baddbmm(bias, functional.silu(outputs) if index else outputs, weight)
        offsets, spreads, logits = outputs.tensor_split([self.count, 2 * self.count], -1)
        means = th.baddbmm(offsets * self.scales, _with_constant(inputs), self.linear)
        return Prediction(means, (functional.softplus(spreads + 0.5) + _LEAST_STD) * self.scales, logits)

    def _draw(self, rows: list[Tensor], size: int) -> Tensor:
        return th.stack([part[th.randint(len(part), (size,), generator=self.generator)] for part in rows])

    def _losses(self, inputs: Tensor, numbers: Tensor, choices: Tensor, is_weighted: bool) -> Tensor:
        """Return each member's negative log-likelihood.

        :param is_weighted: Whether to weight each continuous target's loss by its predicted standard deviation. Otherwise the
            network would explain hard targets as noise, and never learn them (*On the Pitfalls of Heteroscedastic Uncertainty
            Estimation*).
        """
        means, stds, logits = self(inputs)
        terms = ((numbers - means) / stds).square() / 2 + (stds / self.scales).log()
        terms = terms * (stds.detach() / self.scales) if is_weighted else terms.clamp(max=20)
        losses = terms.sum(2)
        for index, part in enumerate(logits.split(self.sizes, 2)):
            losses = losses - part.log_softmax(2).gather(2, choices[..., index, None])[..., 0]
        return losses.mean(1)

    @th.enable_grad()
    def _fit(self, inputs: Tensor, numbers: Tensor, choices: Tensor, held_out: Tensor) -> None:
        """Train the members, and leave each with the weights that did best on its held-out rows."""
        weights: list[Tensor] = [*self.parameters()]
        optimizer, best = th.optim.Adam(weights, betas=(0.9, 0.99), fused=True), th.full((MEMBERS,), th.inf)
        kept, steps = [weight.detach().clone() for weight in weights], min(STEPS, PASSES * len(inputs) // BATCH)
        for step in range(steps + 1):
            if step % CHECK_INTERVAL == 0 or step == steps:
                with th.no_grad():
                    losses = self._losses(inputs[held_out], numbers[held_out], choices[held_out], False)
                    for old, new in zip(kept, weights, strict=True):
                        old[losses < best] = new[losses < best]
                    best = best.minimum(losses)
            rows = self._draw(self.rows, BATCH)
            self._losses(inputs[rows], numbers[rows], choices[rows], True).sum().backward()
            optimizer.param_groups[0]["lr"] = STEP_SIZE * (1 - step / steps)
            optimizer.step()
            optimizer.zero_grad()
        with th.no_grad():
            th._foreach_copy_(weights, kept)


def _with_constant(inputs: Tensor) -> Tensor:
    return functional.pad(inputs, (0, 1), value=1)


def _least_squares(inputs: Tensor, numbers: Tensor) -> Tensor:
    features = _with_constant(inputs).double()
    gram = features.T @ features
    gram.diagonal().add_(1e-3 + 1e-6 * len(inputs))
    return th.linalg.solve(gram, features.T @ numbers.double()).float()
