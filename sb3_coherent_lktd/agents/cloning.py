"""Fit an MLP to actions by supervised learning: to a dataset's own actions, or to better ones that the critic has found."""

import math
from collections.abc import Callable

import torch as th
from torch import Tensor

from sb3_coherent_lktd.agents.config import CloningConfig
from sb3_coherent_lktd.agents.perceptrons import Perceptrons

#: Maps (n, outputs) and the targets of those rows to the mean loss.
Loss = Callable[[Tensor, Tensor], Tensor]

#: One row in ``HELD_OUT`` is kept for validation, and the validation loss is computed every ``_CHECK_INTERVAL`` steps.
HELD_OUT, _CHECK_INTERVAL = 8, 25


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
    for step in range(steps + 1):
        if is_noisy and (step % _CHECK_INTERVAL == 0 or step == steps):
            with th.no_grad():
                if (misfit := loss(network(inputs[::HELD_OUT])[0], targets[::HELD_OUT]).item()) < best:
                    best, kept = misfit, [weight.clone() for weight in weights]
        batch = rows[th.randint(len(rows), (config.cloning_batch_size,))]
        loss(network(inputs[batch])[0], targets[batch]).backward()
        optimizer.param_groups[0]["lr"] = config.cloning_step_size * (1 - step / steps)
        optimizer.step()
        optimizer.zero_grad()
    with th.no_grad():
        th._foreach_copy_(weights, kept)
