"""Samples on linear regression against the posterior in closed form."""

import numpy as np
import pytest
import torch as th
from torch import nn

from sb3_coherent_lktd import LKTD
from tests.lktd import oracle

SIGMA, PRIOR_STD = 0.8, 0.5


def regression(n):
    x = th.randn(n, 2, dtype=th.float64) @ th.tensor([[1.0, 0.5], [0.0, 0.8]], dtype=th.float64)
    return x, x @ th.tensor([1.0, -2.0], dtype=th.float64) + SIGMA * th.randn(n, dtype=th.float64)


def sample(x, y, steps, burn_in, chains=1, batch_size=None, **settings):
    """Run independent chains side by side, as one linear model with a block-diagonal design. Returns (samples, 2)."""
    model = nn.Linear(2 * chains, 1, bias=False).double()
    optimizer = LKTD(model.parameters(), td_error_std=SIGMA, prior_std=PRIOR_STD, **settings)
    samples = []
    for step in range(burn_in + steps):
        if step == 0 or batch_size:
            rows = th.randint(len(x), (chains, batch_size)) if batch_size else th.arange(len(x)).expand(chains, -1)
            inputs, targets = th.block_diag(*x[rows]), y[rows].flatten()
        optimizer.step(residuals=lambda inputs=inputs, targets=targets: targets - model(inputs)[:, 0])
        samples.append(model.weight.detach().view(chains, 2).clone())
    return th.cat(samples[burn_in:]).numpy()


def assert_follows(samples, mean, covariance, tolerance):
    """Compare in coordinates where the expected distribution is standard normal."""
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (samples - mean).T)
    np.testing.assert_allclose(whitened.mean(axis=1), 0, atol=tolerance)
    np.testing.assert_allclose(np.cov(whitened), np.eye(2), atol=tolerance)


@pytest.mark.parametrize("temperature", [1.0, 0.1])
def test_kalman_with_full_batches(temperature):
    x, y = regression(8)
    mean, covariance = oracle.posterior(x.numpy(), y.numpy(), SIGMA, PRIOR_STD)
    samples = sample(x, y, 2000, 200, chains=20, lr=0.008, temperature=temperature)
    assert_follows(samples, mean, temperature * covariance, 0.12)


@pytest.mark.parametrize("temperature", [1.0, 4.0])
def test_kalman_with_minibatches_and_population(temperature):
    x, y = regression(24)
    mean, covariance = oracle.posterior(x.numpy(), y.numpy(), SIGMA, PRIOR_STD)
    samples = sample(x, y, 2500, 300, chains=16, batch_size=8, population=24 * 16, lr=0.002, temperature=temperature)
    assert_follows(samples, mean, temperature * covariance, 0.25)


def test_no_temperature_gives_ridge_regression():
    x, y = regression(8)
    samples = sample(x, y, 1, 150, lr=0.1, temperature=0)
    np.testing.assert_allclose(samples[0], oracle.posterior(x.numpy(), y.numpy(), SIGMA, PRIOR_STD)[0], atol=1e-8)


@pytest.mark.parametrize("temperature", [1.0, 0.1])
def test_short_augmented_stages_sample_with_variance_alpha_sigma_squared(temperature):
    """Kε ≪ σ². Where the data outweigh the prior, that is α times the posterior's covariance."""
    x, y = regression(8)
    mean, covariance = oracle.posterior(x.numpy(), y.numpy(), np.sqrt(0.5) * SIGMA, PRIOR_STD)
    samples = sample(
        x, y, 800, 300, chains=100, method="augmented", alpha=0.5, inner_steps=2, lr=0.002, temperature=temperature
    )
    assert_follows(samples, mean, temperature * covariance, 0.12)


@pytest.mark.parametrize("temperature", [1.0, 0.1])
def test_long_augmented_stages_sample_the_posterior(temperature):
    """Kε ≫ σ²."""
    x, y = regression(8)
    mean, covariance = oracle.posterior(x.numpy(), y.numpy(), SIGMA, PRIOR_STD)
    samples = sample(x, y, 6, 0, chains=200, method="augmented", alpha=0.5, inner_steps=500, lr=0.008, temperature=temperature)
    assert_follows(samples, mean, temperature * covariance, 0.15)
