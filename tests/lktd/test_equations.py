"""The optimizer's steps against the literal equations, on the same random draws."""

import contextlib

import numpy as np
import pytest
import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_coherent_lktd import LKTD
from tests.lktd import networks, oracle

SETTINGS = {"lr": 0.02, "temperature": 0.3, "prior_std": 0.7, "td_error_std": 0.6}
N = 7


class Problem:
    """A batch of transitions, one of them terminal, and eq. 6 or 23 for it."""

    def __init__(self, network, semi_gradient=True):
        self.network, self.semi_gradient = network.double(), semi_gradient
        self.parameters = list(network.parameters())
        self.states, self.next_states = th.randn(2, N, 6, dtype=th.float64)
        self.actions, self.r = th.randint(3, (N,)), th.randn(N, dtype=th.float64)
        self.discounts = 0.9 * (th.arange(N) != 2).double()

    def h(self):
        values = self.network(self.states)[range(N), self.actions]
        return values if self.semi_gradient else values - self.discounts * self.network(self.next_states).max(1).values

    def h_and_jacobian(self, theta):
        oracle.assign(self.parameters, theta)
        return oracle.linearize(self.h, self.parameters)

    def closure(self):
        loss = F.mse_loss(self.h(), self.r) / 2
        loss.backward()
        return loss

    def step(self, optimizer, way):
        if way == "backward":
            optimizer.zero_grad()
            self.closure()
        optimizer.step(
            **{"closure": {"closure": self.closure}, "residuals": {"residuals": lambda: self.r - self.h()}}.get(way, {})
        )
        return oracle.flat(self.parameters)

    def algorithm_1(self, theta, draws, lr, temperature, prior_std, td_error_std):
        h, phi = self.h_and_jacobian(theta)
        return oracle.algorithm_1(
            theta, phi, self.r.numpy() - h + phi @ theta, lr, td_error_std, prior_std, temperature, draws
        )


@pytest.mark.parametrize("way", ["backward", "closure", "residuals"])
@pytest.mark.parametrize("semi_gradient", [True, False])
@pytest.mark.parametrize("network", networks.FAST + networks.SLOW)
@pytest.mark.filterwarnings("error")
def test_a_kalman_step_is_eq_13_and_14(network, semi_gradient, way, draws):
    problem = Problem(network(), semi_gradient)
    optimizer = LKTD(problem.parameters, **SETTINGS)
    with pytest.warns(match="exact but slow") if network in networks.SLOW else contextlib.nullcontext():
        for _ in range(6):  # The sixth step makes no checks.
            before = oracle.flat(problem.parameters)
            after = problem.step(optimizer, way)
            np.testing.assert_allclose(after, problem.algorithm_1(before, draws.take(), **SETTINGS), atol=1e-10)


@pytest.mark.parametrize(("way", "steps"), [("backward", 1), ("closure", 3), ("residuals", 3)])
@pytest.mark.parametrize("semi_gradient", [True, False])
@pytest.mark.parametrize("network", [networks.mlp, networks.convolutional])
@pytest.mark.parametrize("population", [None, 3 * N])
def test_an_augmented_stage_is_eq_19_to_21(network, semi_gradient, way, steps, population, draws):
    problem = Problem(network(), semi_gradient)
    arguments = {"method": "augmented", "alpha": 0.8, "inner_steps": steps, "inner_decay": 0.6, "population": population}
    optimizer = LKTD(problem.parameters, **SETTINGS, **arguments)
    epsilons, sigma = [0.02 / k**0.6 for k in range(1, steps + 1)], 0.6 / np.sqrt(3 if population else 1)
    for _ in range(2):
        before = oracle.flat(problem.parameters)
        after = problem.step(optimizer, way)
        expected = oracle.algorithm_2(
            before, problem.h_and_jacobian, problem.r.numpy(), epsilons, sigma, 0.7, 0.3, 0.8, draws.take()
        )
        np.testing.assert_allclose(after, expected, atol=1e-10)


def test_the_mean_and_covariance_of_a_step_are_those_of_theorem_3_1(draws):
    problem = Problem(nn.Linear(6, 3), semi_gradient=False)
    optimizer, theta = LKTD(problem.parameters, **SETTINGS), oracle.flat(problem.parameters)

    def step(noise):
        oracle.assign(problem.parameters, theta)
        draws.scripted = noise
        return problem.step(optimizer, "backward")

    # A step is affine in its draws, so unit draws give its moments exactly.
    mean = step(np.zeros(len(theta) + N))
    root = np.stack([step(unit) - mean for unit in np.eye(len(theta) + N)], axis=1)
    phi = problem.h_and_jacobian(theta)[1]
    preconditioner = np.eye(len(theta)) - oracle.gain(phi, 0.02, 0.6) @ phi
    gradient = phi.T @ (problem.r.numpy() - phi @ theta) / 0.6**2 - theta / 0.7**2
    np.testing.assert_allclose(mean, theta + 0.02 / 2 * preconditioner @ gradient, atol=1e-12)
    np.testing.assert_allclose(root @ root.T, 0.3 * 0.02 * preconditioner, atol=1e-12)


def test_groups_have_their_own_step_size_prior_and_temperature(draws):
    problem = Problem(networks.mlp())
    first = {"params": problem.parameters[:2], "lr": 0.1, "prior_std": 2, "temperature": 0}
    optimizer, before = LKTD([first, {"params": problem.parameters[2:]}], **SETTINGS), oracle.flat(problem.parameters)
    after, noise, in_first = problem.step(optimizer, "backward"), draws.take(), np.arange(len(before)) < 35
    cold, warm = (
        problem.algorithm_1(before, noise, np.where(in_first, 0.1, 0.02), temperature, np.where(in_first, 2, 0.7), 0.6)
        for temperature in (0, 0.3)
    )
    np.testing.assert_allclose(after, np.where(in_first, cold, warm), atol=1e-10)


@pytest.mark.parametrize(("loss", "scale", "limit"), [(F.mse_loss, 2, np.inf), (F.smooth_l1_loss, 1, 1)])
def test_the_errors_are_read_off_the_loss_whatever_clipping_does(loss, scale, limit, draws):
    problem = Problem(networks.mlp())
    problem.r *= 3
    optimizer, before = LKTD(problem.parameters, **SETTINGS, loss_scale=scale), oracle.flat(problem.parameters)
    value = loss(problem.h(), problem.r)
    optimizer.zero_grad()  # after the forward pass, as in SB3
    value.backward()
    nn.utils.clip_grad_norm_(problem.parameters, 0.01)
    optimizer.step()
    after = oracle.flat(problem.parameters)
    h = th.tensor(problem.h_and_jacobian(before)[0])
    problem.r = h + (problem.r - h).clamp(-limit, limit)
    np.testing.assert_allclose(after, problem.algorithm_1(before, draws.take(), **SETTINGS), atol=1e-10)


def test_a_row_whose_error_is_exactly_zero_drops_out(draws):
    problem = Problem(networks.mlp())
    optimizer, theta = LKTD(problem.parameters, **SETTINGS), oracle.flat(problem.parameters)
    problem.r[3] = problem.h()[3].item()
    after = problem.step(optimizer, "backward")
    h, phi = problem.h_and_jacobian(theta)
    phi[3] = 0
    expected = oracle.algorithm_1(theta, phi, problem.r.numpy() - h + phi @ theta, 0.02, 0.6, 0.7, 0.3, draws.take())
    np.testing.assert_allclose(after, expected, atol=1e-10)


def test_float32_stays_accurate_on_huge_inputs(draws):
    x, y = 1e4 * th.randn(32, 3), th.randn(32)
    model = nn.Linear(3, 1, bias=False)
    nn.init.zeros_(model.weight)
    LKTD(model.parameters(), **SETTINGS).step(residuals=lambda: y - model(x)[:, 0])
    expected = oracle.algorithm_1(np.zeros(3), x.double().numpy(), y.numpy(), 0.02, 0.6, 0.7, 0.3, draws.take())
    np.testing.assert_allclose(x.numpy() @ oracle.flat([model.weight]), x.numpy() @ expected, atol=2e-3)


@pytest.mark.parametrize("method", ["kalman", "augmented"])
def test_drift_and_noise_are_measured_in_the_outputs(method, draws):
    problem = Problem(nn.Linear(6, 3))
    theta, start = oracle.flat(problem.parameters), problem.h().detach()
    problem.step(LKTD(problem.parameters, **SETTINGS | {"temperature": 0}, method=method), "residuals")
    cold = problem.h().detach()
    oracle.assign(problem.parameters, theta)
    problem.step(optimizer := LKTD(problem.parameters, **SETTINGS, method=method), "residuals")
    means = optimizer.measurements.means
    assert means["squared_drift"] == pytest.approx((cold - start).square().mean().item())
    assert means["squared_noise"] == pytest.approx((problem.h() - cold).square().mean().item())
