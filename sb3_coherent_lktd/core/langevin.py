"""The steps of *A Sampling Framework for Value-Based Reinforcement Learning*.

Conventions, for all of LKTD:

- There are n observations h(θ) with targets r, and their errors are e = r - h. J is the Jacobian of h.
- The chain samples exp(-(|e|² / 2σ² + |θ|² / 2σθ²) / T), with T the temperature. It multiplies the variance of every
  random draw, and leaves the gain as it is.
- ``noise`` is always standard normal, and ``variance`` is σ².
"""

import math

import torch as th
from torch import Tensor

from sb3_coherent_lktd.core.jacobian import Jacobian

#: The analysis loses about trace(εJJᵀ) / R roundings, so above this ratio float32 would be off by more than 1%.
FLOAT32_CONDITIONING = 1e5


def forecast(noise: Tensor, views: dict[Tensor, Tensor], step_size: float, prior_std: float, temperature: float) -> None:
    """Turn the noise, in place, into the change δ = w - εθ / 2σθ² of one Langevin step under the prior (eq. 13).

    :param views: Each parameter's part of ``noise``.
    """
    noise.mul_(math.sqrt(step_size * temperature))
    for weights, change in views.items():
        change.add_(weights, alpha=-step_size / (2 * prior_std**2))


def analysis(
    changes: dict[Tensor, Tensor],
    jacobian: Jacobian,
    errors: Tensor,
    step_sizes: dict[Tensor, float],
    variance: float,
    temperature: float,
    noise: Tensor,
) -> None:
    """Correct a forecast in place with the Kalman gain (eq. 14), to δ + εJᵀ(εJJᵀ + R)⁻¹(e - Jδ - v), with R = 2σ².

    :param changes: The forecast δ of each parameter.
    :param errors: (n,), at the weights before the forecast.
    :param noise: (n,)
    """
    covariance, steps = jacobian.gram(step_sizes), changes
    if covariance.dtype != th.float64 and not covariance.trace().item() <= FLOAT32_CONDITIONING * 2 * variance:
        jacobian, errors, noise = jacobian.double(), errors.double(), noise.double()
        covariance, steps = jacobian.gram(step_sizes), {parameter: change.double() for parameter, change in changes.items()}
    covariance.diagonal().add_(2 * variance)
    innovation = (errors - jacobian.times(steps)).sub_(noise, alpha=math.sqrt(2 * variance * temperature))
    factor, failed = th.linalg.cholesky_ex(covariance)
    weights = th.full_like(errors, math.nan) if failed else th.cholesky_solve(innovation.unsqueeze(1), factor).squeeze(1)
    jacobian.add_transposed_times(steps, weights, step_sizes)
    if steps is not changes:
        for parameter, step in steps.items():
            changes[parameter].copy_(step)


def auxiliary_pull(offsets: Tensor, errors: Tensor, alpha: float, variance: float) -> Tensor:
    """Return half of (ξ - h) / ασ², (n,). In eq. 19-20, θ moves by εJᵀ times this, and ξ by -ε times this.

    :param offsets: ξ - r, which is 0 at the start of a stage.
    """
    return (offsets + errors) / (2 * alpha * variance)


def auxiliary_forecast(offsets: Tensor, pull: Tensor, step_size: float, temperature: float, noise: Tensor) -> Tensor:
    """Return ξ - r after its part of eq. 19."""
    return offsets - step_size * pull + noise * math.sqrt(step_size * temperature)


def auxiliary_analysis(
    offsets: Tensor, step_size: float, alpha: float, variance: float, temperature: float, noise: Tensor
) -> Tensor:
    """Return ξ - r after eq. 21. Only ξ is observed, so the gain is a number and leaves θ alone."""
    observation_variance = 2 * (1 - alpha) * variance
    gain = step_size / (step_size + observation_variance)
    return offsets - gain * (offsets + noise * math.sqrt(observation_variance * temperature))
