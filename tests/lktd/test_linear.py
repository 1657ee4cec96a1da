import itertools

import numpy as np
import pytest
import torch as th
from gymnasium import spaces

from sb3_coherent_lktd import GaussianKernelExtractor, PolynomialExtractor, convergent_step_size
from tests.helpers import saved, weights
from tests.lktd import oracle
from tests.lktd.helpers import make

SPACE = spaces.Box(np.float32([0, -3]), np.float32([1, 5]))
POINT = th.tensor([[0.9, -1.0]])  # 0.9 and 0.25 of the way through the bounds


def test_polynomial_features():
    x, y = 0.8, -0.5
    expected = [x**i * y**j for i, j in itertools.product(range(4), repeat=2) if 1 <= i + j <= 3]
    extractor = PolynomialExtractor(SPACE, degree=3)
    assert sorted(extractor(POINT)[0].tolist()) == pytest.approx(sorted(expected)) and extractor.features_dim == 9


def test_gaussian_kernel_features():
    centres = np.array(list(itertools.product([1 / 6, 3 / 6, 5 / 6], repeat=2)))
    expected = np.exp(-np.square(centres - [0.9, 0.25]).sum(1) / (2 * (0.6 / 3) ** 2))
    np.testing.assert_allclose(GaussianKernelExtractor(SPACE, grid_size=3, width=0.6)(POINT)[0], expected, atol=1e-6)


@pytest.mark.parametrize("extractor", [PolynomialExtractor, GaussianKernelExtractor])
def test_an_unbounded_space_needs_bounds(extractor):
    unbounded = spaces.Box(-np.inf, np.inf, (2,))
    with pytest.raises(ValueError, match="`low` and `high` must be finite"):
        extractor(unbounded)
    assert extractor(unbounded, low=[0, -3], high=[1, 5])(POINT).equal(extractor(SPACE)(POINT))
    with pytest.raises(ValueError, match="more than 1,000,000 features"):
        extractor(spaces.Box(0, 1, (5000,)))
    with pytest.raises(ValueError, match="must be a Box"):
        extractor(spaces.Discrete(3))


@pytest.mark.parametrize("extractor", [PolynomialExtractor, GaussianKernelExtractor])
def test_a_linear_model_starts_from_the_prior_learns_and_loads(algo, extractor):
    linear = {"features_extractor_class": extractor, "net_arch": []}
    model = make(
        algo, policy_kwargs=linear, init_from_prior=True, prior_std=2, gamma=0, learning_rate=0.1, exploration_final_eps=1
    )
    start = oracle.flat(model.q_net.parameters())
    assert len(start) == 3 * (model.q_net.features_dim + 1) and start.std() == pytest.approx(2, rel=0.3)
    assert (oracle.flat(model.q_net_target.parameters()) == start).all()
    model.learn(600)
    assert model.q_net(th.rand(200, 3) * 2 - 1).mean(0).tolist() == pytest.approx([0, 1, 2], abs=0.3)
    assert weights(algo.load(saved(model))).equal(weights(model))


def test_the_step_size_of_remark_1():
    assert convergent_step_size(10**10, scale=3) == pytest.approx(3e-9)
    with pytest.raises(ValueError, match=r"`exponent` must be .* between 0\.8 and 1"):
        convergent_step_size(100, exponent=0.5)
