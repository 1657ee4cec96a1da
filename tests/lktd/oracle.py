"""The LKTD paper's equations with dense matrices, in float64 NumPy. Nothing here comes from the package.

The temperature multiplies the variance of each draw. ``draws`` are standard normal.
"""

import numpy as np
import torch as th


def flat(tensors):
    return np.concatenate([tensor.detach().numpy().ravel() for tensor in tensors])


def assign(parameters, theta):
    th.nn.utils.vector_to_parameters(th.tensor(theta), parameters)


def linearize(h, parameters):
    """Return h() and its Jacobian, one row at a time."""
    values = h()
    rows = [th.autograd.grad(value, parameters, retain_graph=True, materialize_grads=True) for value in values]
    return values.detach().numpy(), np.stack([flat(row) for row in rows])


def gain(phi, epsilon, sigma):
    omega = np.diag(np.broadcast_to(epsilon, phi.shape[1]))
    return omega @ phi.T @ np.linalg.inv(phi @ omega @ phi.T + 2 * sigma**2 * np.eye(len(phi)))


def algorithm_1(theta, phi, r, epsilon, sigma, prior_std, temperature, draws):
    w = np.sqrt(temperature * epsilon) * draws[: len(theta)]
    v = np.sqrt(temperature * 2 * sigma**2) * draws[len(theta) :]
    forecast = theta + epsilon / 2 * (-theta / prior_std**2) + w  # eq. 13
    return forecast + gain(phi, epsilon, sigma) @ (r - phi @ forecast - v)  # eq. 14


def algorithm_2(theta, h_and_jacobian, r, epsilons, sigma, prior_std, temperature, alpha, draws):
    p, n = len(theta), len(r)
    observe = np.hstack([np.zeros((n, p)), np.eye(n)])
    state = np.concatenate([theta, r])
    for epsilon, draw in zip(epsilons, draws.reshape(len(epsilons), p + 2 * n), strict=True):
        big_q, big_r = epsilon * np.eye(p + n), 2 * (1 - alpha) * sigma**2 * np.eye(n)
        kalman_gain = big_q @ observe.T @ np.linalg.inv(observe @ big_q @ observe.T + big_r)
        theta, xi = state[:p], state[p:]
        h, jacobian = h_and_jacobian(theta)
        gradient = np.concatenate(  # eq. 20
            [-theta / prior_std**2 + jacobian.T @ (xi - h) / (alpha * sigma**2), -(xi - h) / (alpha * sigma**2)]
        )
        forecast = state + epsilon / 2 * gradient + np.sqrt(temperature * big_q) @ draw[: p + n]  # eq. 19
        v = np.sqrt(temperature * big_r) @ draw[p + n :]
        state = forecast + kalman_gain @ (r - observe @ forecast - v)  # eq. 21
    return state[:p]


def posterior(x, y, sigma, prior_std):
    """Return the mean and the covariance of Bayesian linear regression."""
    covariance = np.linalg.inv(x.T @ x / sigma**2 + np.eye(x.shape[1]) / prior_std**2)
    return covariance @ x.T @ y / sigma**2, covariance
