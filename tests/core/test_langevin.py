"""The pure steps against the literal equations, chain by chain."""

import numpy as np
import pytest
import torch as th
from torch.utils.flop_counter import FlopCounterMode

from sb3_coherent_lktd.core import langevin
from sb3_coherent_lktd.core.jacobian import Jacobian, Linearization, Term, perceptron_jacobian
from tests.lktd import oracle

CHAINS, N = 3, 7
SIGMAS = np.array([0.6, 1.0, 0.1])


class Chains:
    """Networks with one hidden layer, each with its own batch, σ and noise."""

    def __init__(self, dtype=th.float64, scale=1.0):
        self.weights = [th.randn(CHAINS, *shape, dtype=dtype) for shape in [(5, 4), (5,), (2, 5), (2,)]]
        self.inputs, self.errors = scale * th.randn(CHAINS, N, 4, dtype=dtype), th.randn(CHAINS, N, dtype=dtype)
        self.directions = th.eye(2, dtype=dtype)[th.randint(2, (CHAINS, N))]
        hidden = (self.inputs @ self.weights[0].mT + self.weights[1][:, None]).relu()
        layers = [self.weights[:2], self.weights[2:]]
        jacobian = perceptron_jacobian(layers, [self.inputs, hidden], [hidden.sign()], self.directions)
        self.noise = langevin.draw_noise(self.weights, self.errors, auxiliary=True)
        settings = langevin.StepSettings([0.02] * 4, [0.7] * 4, 0.3, th.tensor(SIGMAS**2, dtype=dtype)[:, None])
        self.arguments = self.weights, Linearization(self.errors, jacobian), settings, self.noise

    def literal(self, chain):
        """Return one chain's weights, and autograd's values and Jacobian, in float64."""
        first, bias, last, last_bias = own = [weight[chain].double().requires_grad_() for weight in self.weights]

        def h():
            return (((self.inputs[chain].double() @ first.T + bias).relu() @ last.T + last_bias) * self.directions[chain]).sum(
                1
            )

        return oracle.flat(own), *oracle.linearize(h, own)


def of_chain(tensors, chain):
    return oracle.flat(tensor[chain] for tensor in tensors)


@pytest.mark.parametrize(
    ("dtype", "scale", "tolerance"), [(th.float64, 1, 1e-10), (th.float32, 1, 1e-4), (th.float32, 1e3, 1e-4)]
)
def test_each_chain_takes_its_own_kalman_step(dtype, scale, tolerance):
    chains = Chains(dtype, scale)
    increments = langevin.kalman_step(*chains.arguments)
    for chain, sigma in enumerate(SIGMAS):
        theta, _, phi = chains.literal(chain)
        draws = of_chain([*chains.noise.weights, chains.noise.observations], chain)
        expected = oracle.algorithm_1(theta, phi, chains.errors[chain].numpy() + phi @ theta, 0.02, sigma, 0.7, 0.3, draws)
        np.testing.assert_allclose(theta + of_chain(increments.values(), chain), expected, atol=tolerance)


def test_each_chain_takes_its_own_augmented_step():
    chains = Chains()
    increments, _ = langevin.augmented_step(*chains.arguments, th.zeros_like(chains.errors), 0.8)
    for chain, sigma in enumerate(SIGMAS):
        theta, h, phi = chains.literal(chain)
        draws = of_chain([*chains.noise.weights, chains.noise.auxiliary, chains.noise.observations], chain)
        targets = h + chains.errors[chain].numpy()
        expected = oracle.algorithm_2(theta, lambda _, found=(h, phi): found, targets, [0.02], sigma, 0.7, 0.3, 0.8, draws)
        np.testing.assert_allclose(theta + of_chain(increments.values(), chain), expected, atol=1e-10)


def test_a_step_changes_none_of_its_arguments():
    chains = Chains()
    given = [*chains.weights, chains.errors, chains.inputs, chains.directions, *chains.noise.weights, *chains.noise[1:]]
    before, first = oracle.flat(given), oracle.flat(langevin.kalman_step(*chains.arguments).values())
    langevin.augmented_step(*chains.arguments, th.zeros_like(chains.errors), 0.8)
    assert (oracle.flat(given) == before).all()
    assert (oracle.flat(langevin.kalman_step(*chains.arguments).values()) == first).all()


def linear_step(rows, errors):
    weight = th.zeros(rows.shape[1], dtype=th.float64)
    linearization = Linearization(errors, Jacobian({weight: [Term(rows)]}))
    settings = langevin.StepSettings([0.02], [0.7], 0, 0.36)
    return langevin.kalman_step([weight], linearization, settings, langevin.draw_noise([weight], errors))[weight].numpy()


def test_a_large_batch_is_the_mean_of_analyses_in_which_one_part_stands_for_all():
    rows, errors = th.randn(600, 5, dtype=th.float64), th.randn(600, dtype=th.float64)
    parts = zip(rows.view(3, 200, 5).numpy(), errors.view(3, 200).numpy(), strict=True)
    expected = np.mean([oracle.gain(phi, 0.02, 0.6 / np.sqrt(3)) @ part for phi, part in parts], axis=0)
    np.testing.assert_allclose(linear_step(rows, errors), expected, atol=1e-10)


def test_it_is_close_to_the_analysis_of_the_whole():
    rows = th.randn(1001, 5, dtype=th.float64)
    errors = rows.sum(1) + th.randn(1001)
    np.testing.assert_allclose(linear_step(rows, errors), oracle.gain(rows.numpy(), 0.02, 0.6) @ errors.numpy(), atol=0.03)


def test_the_work_grows_in_proportion_to_a_large_batch():
    def operations(n):
        with FlopCounterMode(display=False) as counter:
            linear_step(th.randn(n, 5, dtype=th.float64), th.randn(n, dtype=th.float64))
        return counter.get_total_flops()

    assert operations(4096) == 16 * operations(256) > 0
