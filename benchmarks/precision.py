"""Measure the float32 filter's error against its conditioning, which is how FLOAT32_CONDITIONING is chosen."""

import itertools
import math
from collections import defaultdict
from unittest import mock

import torch as th

from sb3_coherent_lktd.core import chain
from sb3_coherent_lktd.core import filter as marginal_filter
from studies.measuring import print_table

STEPS, BLOCK, ACTIONS = 1024, 32, 2
BOUNDS = [10, 60, 300, 1000, 10_000, math.inf]


def log_probs(
    features: th.Tensor, residuals: th.Tensor, weight_std: th.Tensor, action_std: th.Tensor, beta: float
) -> th.Tensor:
    """Filter one long episode block by block, in the dtype of the inputs whatever their conditioning."""
    parts, message, restarts = [], None, th.zeros(1, BLOCK, dtype=th.bool)
    with mock.patch.object(marginal_filter, "FLOAT32_CONDITIONING", math.inf):
        for x, residual in zip(features.split(BLOCK), residuals.split(BLOCK), strict=True):
            marginal, message = marginal_filter.filter_sequences(
                x[None], residual[None], restarts, weight_std, action_std, beta, message
            )
            parts.append(marginal.log_prob())
    return th.cat(parts)


def measure(width: int, beta: float, noise_ratio: float) -> tuple[float, float]:
    """Return the conditioning and the largest error. The features move slowly and in few directions: the hard case."""
    features = th.tanh(0.1 * th.randn(STEPS, 4).cumsum(0) @ th.randn(4, width))
    weight_std, action_std = th.full((ACTIONS, width + 1), width**-0.5), th.full((ACTIONS,), 1 / noise_ratio)
    noise, residuals = th.randn(1, ACTIONS, width + 1), []
    for x in features:
        noise = chain.advance(noise, beta, th.tensor([False]))
        residuals.append(chain.action_noise(x[None], noise, weight_std, action_std))
    inputs = features, th.cat(residuals), weight_std, action_std
    try:
        error = (log_probs(*inputs, beta) - log_probs(*(x.double() for x in inputs), beta)).abs().max().item()
    except ValueError:
        error = math.inf
    return marginal_filter.conditioning(features, weight_std, action_std, beta), error


def main() -> None:
    th.set_num_threads(1)
    th.manual_seed(0)
    errors = defaultdict(list)
    for settings in itertools.product([4, 64, 256], [0, 1e-4, 1e-3, 0.01, 0.1], [1, 2.5, 5, 9, 16, 30, 90, 1000]):
        conditioning, error = measure(*settings)
        errors[next(bound for bound in BOUNDS if conditioning <= bound)].append(error)
    rows = [[bound, len(errors[bound]), f"{max(errors[bound]):.0e}"] for bound in sorted(errors)]
    print_table(["Conditioning up to", "Cases", "Largest error in a log-probability"], rows)


if __name__ == "__main__":
    main()
