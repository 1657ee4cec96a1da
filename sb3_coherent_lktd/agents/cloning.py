"""Fit an MLP to actions by supervised learning: to a dataset's own actions, or to better ones that the critic has found."""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch as th
from torch import Tensor

from sb3_coherent_lktd.agents.config import CloningConfig
from sb3_coherent_lktd.agents.perceptrons import Perceptrons

#: Maps (n, outputs) and the targets of those rows to the mean loss.
Loss = Callable[[Tensor, Tensor], Tensor]

#: One row in ``HELD_OUT`` is kept for validation, and the validation loss is computed every ``_CHECK_INTERVAL`` steps.
HELD_OUT, _CHECK_INTERVAL = 8, 25
#: Whitening adds this share of the mean variance to that of each direction, so that it magnifies none more than tenfold.
_VARIANCE_FLOOR = 0.01
#: More inputs than this are not whitened, because the cost is cubic in their number.
_MAX_WHITENED = 512


@contextlib.contextmanager
def _whitened(network: Perceptrons, inputs: Tensor) -> Iterator[Tensor]:
    """Yield decorrelated inputs, and meanwhile change the first layer so that the network computes the same function of them.

    A controller often reacts to a small difference between correlated features, such as a measurement and its set-point. Adam
    learns such a direction very slowly unless the inputs are whitened.
    """
    if network.width > _MAX_WHITENED:
        yield inputs
        return
    inputs, weight = inputs[:, : network.width], network.layers()[0][0].data
    variances, axes = th.linalg.eigh(inputs.T @ inputs / len(inputs))
    factors = (variances / variances.mean().clamp(min=1e-30) + _VARIANCE_FLOOR).rsqrt()
    whitening, inverse = (axes * each @ axes.T for each in (factors, 1 / factors))
    weight.copy_(weight @ inverse)
    try:
        yield inputs @ whitening
    finally:
        weight.copy_(weight @ whitening)


@th.inference_mode(False)
@th.enable_grad()
def fit(
    network: Perceptrons,
    inputs: Tensor,
    targets: Tensor,
    loss: Loss,
    steps: int,
    config: CloningConfig,
    is_noisy: bool = False,
) -> None:
    """Train the network with Adam from its current weights, with a learning rate that falls linearly to 0.

    :param is_noisy: Whether to keep the weights with the lowest validation loss. Otherwise the network would memorize the
        randomness in a dataset's actions.
    """
    weights, rows = network.weights(), th.arange(len(inputs), device=inputs.device)
    is_noisy = is_noisy and len(rows) >= 4 * HELD_OUT
    rows = rows[rows % HELD_OUT > 0] if is_noisy else rows
    optimizer, best, kept = th.optim.Adam(weights, fused=True), math.inf, weights
    with _whitened(network, inputs) as whitened:
        for step in range(steps + 1):
            if is_noisy and (step % _CHECK_INTERVAL == 0 or step == steps):
                with th.no_grad():
                    if (misfit := loss(network(whitened[::HELD_OUT])[0], targets[::HELD_OUT]).item()) < best:
                        best, kept = misfit, [weight.clone() for weight in weights]
            batch = rows[th.randint(len(rows), (config.cloning_batch_size,))]
            loss(network(whitened[batch])[0], targets[batch]).backward()
            optimizer.param_groups[0]["lr"] = config.cloning_step_size * (1 - step / steps)
            optimizer.step()
            optimizer.zero_grad()
        with th.no_grad():
            th._foreach_copy_(weights, kept)
