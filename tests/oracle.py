"""Eq. 2-19 of the coherent paper, transcribed literally in float64. It shares no code with the package."""

import torch as th
from torch.distributions import MultivariateNormal
from torch.linalg import inv


def stack(x, p):
    """Eq. 3."""
    return th.cat([th.block_diag(*[x[None]] * p), th.eye(p, dtype=x.dtype)], dim=1)


def flatten(matrix):
    """Eq. 2, from (actions, features + 1) with the bias last."""
    return th.cat([matrix[:, :-1].flatten(), matrix[:, -1]])


def marginals(features, actions, starts, weights, weight_std, action_std, beta):
    """Return eq. 19 at each step of one environment's trajectory, whose first step starts an episode."""
    features, actions, weights, weight_std, action_std = (
        x.double() for x in (features, actions, weights, weight_std, action_std)
    )
    mu = flatten(weights)
    Lambda = th.diag(flatten(weight_std) ** -2)
    Lambda_a = th.diag(action_std**-2)
    result = []
    for x, a, start in zip(features, actions, starts, strict=True):
        if start:
            v, L_inv = mu, inv(Lambda)  # eq. 5
        X = stack(x, len(a))
        covariance = inv(Lambda_a) + X @ L_inv @ X.T
        result.append(MultivariateNormal(X @ v, covariance, validate_args=False))  # eq. 8 and 19
        L = inv(L_inv)
        Sigma = inv(L + X.T @ Lambda_a @ X)  # eq. 13
        u = Sigma @ (X.T @ Lambda_a @ a + L @ v)  # eq. 12
        v = (1 - beta) * u + beta * mu  # eq. 16
        L_inv = (2 * beta - beta**2) * inv(Lambda) + (1 - beta) ** 2 * Sigma  # eq. 17
    return result


def log_probs(features, actions, *rest):
    steps = marginals(features, actions, *rest)
    return th.stack([step.log_prob(action.double()) for step, action in zip(steps, actions, strict=True)])


def entropies(*arguments):
    return th.stack([step.entropy() for step in marginals(*arguments)])
