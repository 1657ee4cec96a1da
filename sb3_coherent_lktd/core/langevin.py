"""The steps of *A Sampling Framework for Value-Based Reinforcement Learning*, as functions that hold no state.

Conventions, for all of LKTD:

- There are n observations h(θ) with targets r, and their errors are e = r - h. J is the Jacobian of h.
- The chain samples exp(-(|e|² / 2σ² + |θ|² / 2σθ²) / T), where T is the temperature. T multiplies the variance of every random
  draw, and does not change the Kalman gain.
- The shapes given are for one chain. With several chains, every tensor has an extra leading axis, and they do not interact.
- A weight that h does not depend on gets no increment. Call the steps with gradients turned off.
"""

import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import torch as th
from torch import Tensor

from sb3_coherent_lktd.core.jacobian import ByWeight, Jacobian, Linearization

#: The relative error of the analysis is about trace(εJJᵀ) / R times the machine epsilon. When that ratio exceeds this value,
#: float32 would be off by more than 1%, so float64 is used.
FLOAT32_CONDITIONING = 1e5
#: The maximum number of rows that are analysed together, since the cost is cubic in that number
MAX_ROWS = 256
#: A layer's trace is clamped to at least this fraction of the largest. The trace of weights that precede a normalization falls
#: as they grow, so a step size inversely proportional to it would let noise grow them without bound.
MIN_TRACE = 1e-6


class StepSettings(NamedTuple):
    #: ε and σθ, for each weight
    step_sizes: Sequence[float]
    prior_stds: Sequence[float]
    temperature: float
    #: σ², as one number or as (chains, 1)
    variance: float | Tensor
    #: The number of steps that this step's forecast covers. It multiplies the forecast's weight decay and variance, so 0 means
    #: no forecast.
    forecasts: int = 1


class Noise(NamedTuple):
    """Standard normal draws: in the shape of each weight, (n,) for the observations, and (n,) for Algorithm 2's state."""

    weights: Sequence[Tensor]
    observations: Tensor
    auxiliary: Tensor | None = None


def draw_noise(weights: Sequence[Tensor], errors: Tensor, auxiliary: bool = False) -> Noise:
    """Draw one step's noise from torch's generator, with one call for all of the weights."""
    sizes = [weight.numel() for weight in weights]
    parts = th.randn_like(weights[0].new_empty(sum(sizes))).split_with_sizes(sizes)
    for_state = th.randn_like(errors) if auxiliary else None
    return Noise([part.view_as(weight) for part, weight in zip(parts, weights, strict=True)], th.randn_like(errors), for_state)


def kalman_step(weights: Sequence[Tensor], linearization: Linearization, settings: StepSettings, noise: Noise) -> ByWeight:
    """Return Algorithm 1's increment (eq. 13-14): δ + εJᵀ(εJJᵀ + R)⁻¹(e - Jδ - v), with δ the forecast and R = 2σ²."""
    (errors, jacobian), damping = linearization, 2 * settings.variance
    forecast, step_sizes = _forecast(weights, settings, noise, jacobian.terms)
    observed = errors - noise.observations * (damping * settings.temperature) ** 0.5
    return _analysis(forecast, jacobian, observed, step_sizes, damping) if forecast else {}


def analyse_in_place(weights: Sequence[Tensor], linearization: Linearization, settings: StepSettings, noise: Tensor) -> bool:
    """Apply :func:`kalman_step` with no forecast to one chain's weights in place, and return whether that was done.

    An in-place update cannot be undone. So the weights are left unchanged, and the result is ``False``, unless the step is
    certain to be finite, float32 is accurate enough, and the batch does not need to be split.

    :param noise: (n,), standard normal draws for the observations.
    """
    (errors, jacobian), damping = linearization, 2 * float(settings.variance)
    step_sizes = {weight: size for weight, size in zip(weights, settings.step_sizes, strict=True) if weight in jacobian.terms}
    if len(errors) > MAX_ROWS or not step_sizes:
        return False
    with th.inference_mode():
        gram = jacobian.gram(step_sizes)
        diagonal = gram.diagonal().add_(damping)
        observed = errors.sub(noise, alpha=math.sqrt(damping * settings.temperature))
        factors = th.cholesky_solve(observed.unsqueeze(1), th.linalg.cholesky_ex(gram).L).squeeze(1)
        trace, squares, loss = th.stack([diagonal.sum(), factors.dot(factors), errors.dot(errors)]).tolist()
        most_squared_length = max(step_sizes.values()) * trace * squares
        if not (trace <= FLOAT32_CONDITIONING * damping and most_squared_length + loss < th.finfo(errors.dtype).max):
            return False
        # A matrix's input may be a view of another weight, so the matrices move first.
        ordered = sorted(step_sizes, key=lambda weight: jacobian.terms[weight][0].right is None)
        jacobian.add_transposed_times({weight: weight for weight in ordered}, factors, step_sizes)
    return True


def augmented_step(
    weights: Sequence[Tensor],
    linearization: Linearization,
    settings: StepSettings,
    noise: Noise,
    offsets: Tensor,
    alpha: float,
) -> tuple[ByWeight, Tensor]:
    """Return the increment of one inner step of Algorithm 2 (eq. 19-21), and the offsets after it.

    :param offsets: (n,), the auxiliary state minus the targets, ξ - r. They are 0 at the start of a stage.
    """
    assert noise.auxiliary is not None
    pull = (offsets + linearization.errors) / (2 * alpha * settings.variance)
    gradients = linearization.jacobian.transposed_times(pull)
    increments, step_sizes = _forecast(weights, settings, noise, gradients)
    for weight, increment in increments.items():
        increment.add_(gradients[weight], alpha=step_sizes[weight])
    step_size, observation_variance = max(settings.step_sizes), 2 * (1 - alpha) * settings.variance
    offsets = offsets - step_size * pull + noise.auxiliary * math.sqrt(step_size * settings.temperature)
    # Only ξ is observed, so the Kalman gain is a scalar and the analysis does not change θ.
    gain = step_size / (step_size + observation_variance)
    return increments, offsets - gain * (offsets + noise.observations * (observation_variance * settings.temperature) ** 0.5)


def relative_step(
    linearization: Linearization,
    layers: Sequence[tuple[Tensor, Tensor]],
    first_share: float,
    damping: float,
    gain: float,
    min_trace: float = MIN_TRACE,
) -> None:
    """Update linear layers in place by ``gain`` times Algorithm 1's analysis, with no forecast and no noise.

    ε and R are computed from the batch, which makes the step scale-free. Each layer gets the ε that gives it its share of the
    trace of εJJᵀ, and R is ``damping`` times the mean diagonal. A large batch is split as in :func:`_analysis`.

    :param layers: Each weight matrix, (chains, outputs, inputs), and its bias. The network must use each layer only once.
    :param first_share: The first layer's share of the trace. Every other layer has a share of 1.
    :param min_trace: A layer's trace is clamped to at least this fraction of the largest, which bounds its ε.
    """
    errors, jacobian = linearization
    shares, spans = [first_share] + [1.0] * (len(layers) - 1), _spans(errors.shape[-1])
    for span in spans:
        part, observed = (jacobian, errors) if len(spans) == 1 else (jacobian.rows(span), errors[:, span])
        terms: list[Any] = [part.terms[matrix][0] for matrix, _ in layers]
        grams = errors.new_empty(len(layers), *observed.shape, observed.shape[1])
        for gram, (left, right) in zip(grams, terms, strict=True):
            th.bmm(right, right.mT, out=gram).add_(1).mul_(th.bmm(left, left.mT))
        traces = grams.diagonal(0, 2, 3).mean(2)
        traces = traces.maximum(min_trace * traces.amax(0))
        step_sizes = (traces.new_tensor(shares).unsqueeze(1) / traces).nan_to_num_(posinf=0.0)[..., None, None]
        gram = grams.mul_(step_sizes).sum(0)
        gram.diagonal(0, 1, 2).add_(damping * sum(shares))
        factors = step_sizes * th.cholesky_solve(observed.unsqueeze(2), th.linalg.cholesky_ex(gram).L).mul_(gain / len(spans))
        for (matrix, bias), (left, right), factor in zip(layers, terms, factors, strict=True):
            weighted = left * factor
            matrix.baddbmm_(weighted.mT, right)
            bias.add_(weighted.sum(1))


def _spans(n: int) -> list[slice]:
    count = math.ceil(n / MAX_ROWS)
    return [slice(index * n // count, (index + 1) * n // count) for index in range(count)]


def _forecast(
    weights: Sequence[Tensor], settings: StepSettings, noise: Noise, used: Container[Tensor]
) -> tuple[ByWeight, dict[Tensor, float]]:
    """Return the forecast δ = w - εθ / 2σθ², a Langevin step under the prior, and ε, for each weight in ``used``."""
    forecast, step_sizes = {}, {}
    for weight, draw, size, prior_std in zip(weights, noise.weights, settings.step_sizes, settings.prior_stds, strict=True):
        if weight in used:
            time = size * settings.forecasts
            forecast[weight] = (draw * math.sqrt(time * settings.temperature)).add_(weight, alpha=-time / (2 * prior_std**2))
            step_sizes[weight] = size
    return forecast, step_sizes


def _analysis(
    forecast: ByWeight, jacobian: Jacobian, observed: Tensor, step_sizes: dict[Tensor, float], damping: float | Tensor
) -> ByWeight:
    """Add the Kalman correction to a forecast and return the result. This is done in place unless it needs float64.

    A large batch is split into m parts, and JJᵀ is replaced by m times its diagonal blocks. That equals the mean of m
    analyses, each of which treats one part as the whole batch. It is exact if the parts have equal JᵀJ, and otherwise the step
    is never longer than the exact one.
    """
    count = len(spans := _spans(observed.shape[-1]))
    parts = [jacobian] if count == 1 else [jacobian.rows(span) for span in spans]
    grams = [part.gram({weight: size * count for weight, size in step_sizes.items()}) for part in parts]
    diagonals = [gram.diagonal(0, -2, -1).add_(damping) for gram in grams]
    conditioning = max((diagonal.sum(-1, keepdim=True) / damping).max().item() for diagonal in diagonals)
    if conditioning > FLOAT32_CONDITIONING and observed.dtype != th.float64:
        precise = {weight: _double(step) for weight, step in forecast.items()}
        precise = _analysis(precise, jacobian.map(_double), _double(observed), step_sizes, _double(damping))
        return {weight: step.to(observed.dtype).to(observed.device) for weight, step in precise.items()}
    innovations = observed - jacobian.times(forecast)
    for part, gram, span in zip(parts, grams, spans, strict=True):
        part.add_transposed_times(forecast, th.linalg.solve_ex(gram, innovations[..., span]).result, step_sizes)
    return forecast


def _double(value: Tensor | float) -> Tensor:
    """Convert to float64. Apple's MPS has no float64, so its tensors move to the CPU."""
    return th.as_tensor(value.cpu() if isinstance(value, Tensor) and value.is_mps else value, dtype=th.float64)
