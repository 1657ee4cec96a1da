"""The linear algebra of the solve.

With features φ, the policy's next features φ′, discounts d and the prior precision K:

    A = Σ φ (φ − d φ′)ᵀ        W = (Σ φφᵀ + λK)⁻¹        P = (AᵀWA + λK)⁻¹AᵀW        w = P Σ φ r

As λ falls, P becomes LSTD's A⁻¹. Unlike (A + λK)⁻¹ it stays bounded where the policy leaves the data, since w is the
posterior mean given that the TD errors are uncorrelated with the features.
"""

import torch as th
from torch import Tensor
from torch.nn.functional import pad

from sb3_coherent_lktd.posterior.lstd.basis import Basis
from sb3_coherent_lktd.posterior.lstd.steps import CHUNK, Steps

#: The ridges λ that the evidence is computed for. A smaller one would be lost in rounding.
RIDGES = th.logspace(-6, 7, 79, dtype=th.float64)


class Regression:
    """The sums over the rows, and the ridge regression of any targets on the features."""

    def __init__(self, basis: Basis, steps: Steps) -> None:
        self.basis, self.steps, self.counts, size = basis, steps, steps.counts(), len(basis)
        rewards, total = steps.total(steps.rewards), size + 1
        self.gram, self.cross, self.moments = (th.zeros(total, *shape, dtype=th.float64) for shape in ((total,), (total,), ()))
        #: Each step's φ, and the state's part of its next kernels
        self.features, self.next_states = (th.empty(len(steps), width, dtype=th.float64) for width in (total, size))
        for span in steps.spans():
            self.features[span] = features = basis.features(steps.here(span))
            self.next_states[span] = basis.state_kernels(steps.states[steps.successors[span]])
            following = pad(basis.action_kernels(steps.next_actions[span]).mul_(self.next_states[span]), (0, 1), value=1)
            weighted = (features * self.counts[span, None]).T
            self.gram.addmm_(weighted, features)
            self.cross.addmm_(weighted, following.mul_(steps.discounts[span, None]))
            self.moments.addmv_(features.T, rewards[span])
        # The constant has a flat prior. In the new coordinates the kernels' prior is standard
        # normal, and Σ φφᵀ is diagonal, so that no later product loses precision.
        self.size, flat = size, self.gram[size:, size:]
        flat = _whitening(flat + (1e-9 * flat.diagonal() + 1e-30).diag())
        overlap, whitening = self.gram[:size, size:] @ flat.T, _whitening(basis.precision())
        eigenvalues, vectors = th.linalg.eigh(whitening @ (self.gram[:size, :size] - overlap @ overlap.T) @ whitening.T)
        self.eigenvalues, rotation = eigenvalues - 2 * eigenvalues[0].clamp(max=0), vectors.T @ whitening
        self.transform = th.block_diag(rotation, flat)
        self.transform[:size, size:] = -rotation @ overlap @ flat

    def _diagonals(self, ridge: float) -> tuple[Tensor, Tensor]:
        """Return those of Σ φφᵀ and of λK, in the new coordinates."""
        flat = 0, len(self.transform) - self.size
        return pad(self.eigenvalues, flat, value=1), pad(th.full_like(self.eigenvalues, ridge), flat, value=1e-12)

    def fit(self, moments: Tensor, ridge: float) -> Tensor:
        """Return W Σ φy, factor by factor. The rounding of W itself, times the sums of a large log, would drown the values."""
        return self.transform.T @ (self.transform @ moments / th.add(*self._diagonals(ridge)))

    def solve(self, ridge: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return w, P, W and (AᵀWA + λK)⁻¹. The first is found factor by factor, as in :meth:`fit`."""
        transform, (gram, prior) = self.transform, self._diagonals(ridge)
        system = gram.diag() - transform @ self.cross @ transform.T
        weighted = system.T / (gram + prior)
        left = th.linalg.solve((weighted @ system).add_(prior.diag()), transform).T
        weights = left @ (weighted @ (transform @ self.moments))
        return weights, left @ weighted @ transform, (transform.T / (gram + prior)) @ transform, left @ transform

    def follow(self, steps: Steps) -> None:
        """Take the same steps with other next actions, and correct the sum of d φφ′ᵀ for those that have changed."""
        basis, old, self.steps = self.basis, self.steps, steps
        for index in (old.next_actions != steps.next_actions).flatten(1).any(1).nonzero()[:, 0].split(CHUNK):
            moves = (steps.next_actions[index] - old.next_actions[index]) * (self.counts * old.discounts)[index, None, None]
            change = basis.action_kernels(moves).mul_(self.next_states[index])  # It is linear in a Discrete's chances.
            self.cross[:, :-1] += self.features[index].T @ change

    def draws(self, ridge: float, count: int) -> Tensor:
        """Return (features, count) draws with the covariance W, less that of the constant."""
        normal = th.randn(self.size, count, generator=th.Generator().manual_seed(0)).double()
        return self.transform[: self.size].T @ (normal / (self.eigenvalues + ridge).sqrt()[:, None])

    def variances(self, moments: Tensor, targets: Tensor) -> tuple[float, float]:
        """Return the posterior means of the noise's variance and the prior's, given Σ φy and each row's target y.

        The prior's standard deviation has a flat hyperprior, so the data has to show that it is small.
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
        # The hyperprior's tail is cut as a half-Cauchy's is, since the data may say nothing of it.
        chances = (evidence + prior.log() / 2 - (prior / (free / count).clamp(min=1e-200)).log1p()).softmax(0)
        return (chances @ noise).item(), (chances @ prior.sqrt()).item() ** 2


def _whitening(matrix: Tensor) -> Tensor:
    return th.linalg.solve_triangular(th.linalg.cholesky(matrix), th.eye(len(matrix), dtype=matrix.dtype), upper=False)
