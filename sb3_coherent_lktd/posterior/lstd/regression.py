"""The linear algebra of the LSTD estimate.

With features φ, the policy's next features φ′, discounts d and the prior precision K:

    A = Σ φ (φ − d φ′)ᵀ        W = (Σ φφᵀ + λK)⁻¹        P = (AᵀWA + λK)⁻¹AᵀW        w = P Σ φ r

As λ tends to 0, P tends to plain LSTD's A⁻¹. Unlike (A + λK)⁻¹, it stays bounded where the policy is out of distribution,
because w is the posterior mean given that the TD errors are uncorrelated with the features.
"""

import torch as th
from torch import Tensor
from torch.nn.functional import pad

from sb3_coherent_lktd.posterior.lstd.basis import Basis
from sb3_coherent_lktd.posterior.lstd.steps import CHUNK, Steps

#: The grid of ridges λ on which the marginal likelihood is computed. A smaller ridge would be lost in rounding error.
RIDGES = th.logspace(-6, 7, 79, dtype=th.float64)


class Regression:
    """Holds the sums Σ φφᵀ, Σ d φφ′ᵀ and Σ φr over the rows, and computes ridge regressions on the features from them."""

    def __init__(self, basis: Basis, steps: Steps) -> None:
        self.basis, self.steps, self.counts, size = basis, steps, steps.counts(), len(basis)
        rewards, total = steps.total(steps.rewards), size + 1
        self.gram, self.cross, self.moments = (th.zeros(total, *shape, dtype=th.float64) for shape in ((total,), (total,), ()))
        #: Each step's φ, and the state factor of the kernels at its next state
        self.features, self.next_states = (th.empty(len(steps), width, dtype=th.float64) for width in (total, size))
        for span in steps.spans():
            self.features[span] = features = basis.features(steps.here(span))
            self.next_states[span] = basis.state_kernels(steps.states[steps.successors[span]])
            following = pad(basis.action_kernels(steps.next_actions[span]).mul_(self.next_states[span]), (0, 1), value=1)
            weighted = (features * self.counts[span, None]).T
            self.gram.addmm_(weighted, features)
            self.cross.addmm_(weighted, following.mul_(steps.discounts[span, None]))
            self.moments.addmv_(features.T, rewards[span])
        # The constant has a flat prior. Change to coordinates in which the prior of the kernels' weights is standard normal
        # and Σ φφᵀ is diagonal, so that no later product loses precision.
        self.size, flat = size, self.gram[size:, size:]
        flat = _whitening(flat + (1e-9 * flat.diagonal() + 1e-30).diag())
        overlap, whitening = self.gram[:size, size:] @ flat.T, _whitening(basis.precision())
        eigenvalues, vectors = th.linalg.eigh(whitening @ (self.gram[:size, :size] - overlap @ overlap.T) @ whitening.T)
        self.eigenvalues, rotation = eigenvalues - 2 * eigenvalues[0].clamp(max=0), vectors.T @ whitening
        self.transform = th.block_diag(rotation, flat)
        self.transform[:size, size:] = -rotation @ overlap @ flat

    def _diagonals(self, ridge: float) -> tuple[Tensor, Tensor]:
        """Return the diagonals of Σ φφᵀ and of λK, in the transformed coordinates."""
        flat = 0, len(self.transform) - self.size
        return pad(self.eigenvalues, flat, value=1), pad(th.full_like(self.eigenvalues, ridge), flat, value=1e-12)

    def fit(self, moments: Tensor, ridge: float) -> Tensor:
        """Return the ridge regression weights W Σ φy, given the moments Σ φy.

        W is applied one factor at a time. If it were formed, its rounding error times the sums of a large dataset would swamp
        the values.
        """
        return self.transform.T @ (self.transform @ moments / th.add(*self._diagonals(ridge)))

    def solve(self, ridge: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return w, P, W and (AᵀWA + λK)⁻¹. For precision, w is computed one factor at a time, as in :meth:`fit`."""
        transform, (gram, prior) = self.transform, self._diagonals(ridge)
        system = gram.diag() - transform @ self.cross @ transform.T
        weighted = system.T / (gram + prior)
        left = th.linalg.solve((weighted @ system).add_(prior.diag()), transform).T
        weights = left @ (weighted @ (transform @ self.moments))
        return weights, left @ weighted @ transform, (transform.T / (gram + prior)) @ transform, left @ transform

    def follow(self, steps: Steps) -> None:
        """Switch to the same steps with new next actions, and update Σ d φφ′ᵀ for the steps whose next action has changed."""
        basis, old, self.steps = self.basis, self.steps, steps
        for index in (old.next_actions != steps.next_actions).flatten(1).any(1).nonzero()[:, 0].split(CHUNK):
            moves = (steps.next_actions[index] - old.next_actions[index]) * (self.counts * old.discounts)[index, None, None]
            # For Discrete actions the kernels are linear in the probabilities, so they can be applied to the difference.
            change = basis.action_kernels(moves).mul_(self.next_states[index])
            self.cross[:, :-1] += self.features[index].T @ change

    def draws(self, ridge: float, count: int) -> Tensor:
        """Return (features, count) draws of the weights with covariance W, leaving out the constant's own variance."""
        normal = th.randn(self.size, count, generator=th.Generator().manual_seed(0)).double()
        return self.transform[: self.size].T @ (normal / (self.eigenvalues + ridge).sqrt()[:, None])

    def variances(self, moments: Tensor, targets: Tensor) -> tuple[float, float]:
        """Return the posterior estimates of the noise variance and of the prior variance, given Σ φy and each row's target y.

        They are the posterior mean of the first, and the squared posterior mean of the prior's standard deviation. That has a
        flat hyperprior, so it comes out small only if the data shows that it is.
        """
        count, (rotated, flat) = len(targets), (self.transform @ moments).tensor_split([self.size])
        squares = (self.steps.weights * targets.square()).sum()
        free = squares - flat @ flat
        residual = (free - (rotated.square() / (self.eigenvalues + RIDGES[:, None])).sum(1)).clamp(
            min=1e-13 * squares + 1e-200
        )
        noise = residual / max(count - 3, 1)
        prior = noise / RIDGES
        evidence = -(max(count - 2, 1) * residual.log() + (self.eigenvalues / RIDGES[:, None]).log1p().sum(1)) / 2
        # The hyperprior gets the tail of a half-Cauchy distribution, because the data may not bound the prior variance from
        # above.
        chances = (evidence + prior.log() / 2 - (prior / (free / count).clamp(min=1e-200)).log1p()).softmax(0)
        return (chances @ noise).item(), (chances @ prior.sqrt()).item() ** 2


def _whitening(matrix: Tensor) -> Tensor:
    return th.linalg.solve_triangular(th.linalg.cholesky(matrix), th.eye(len(matrix), dtype=matrix.dtype), upper=False)
