"""At the default temperature one forecast stands for several steps. With any other, each step has its own."""

import copy

import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN
from torch import nn

from sb3_coherent_lktd import LKTD
from sb3_coherent_lktd.core import langevin
from tests.helpers import saved
from tests.lktd import oracle
from tests.lktd.helpers import make

LR, SIGMA, PRIOR_STD, TEMPERATURE = 0.01, 0.6, 5.0, 1e-4


def regression(rows=7, dtype=th.float64, **settings):
    network, x, y = nn.Linear(4, 1).to(dtype), th.randn(rows, 4, dtype=dtype), th.randn(rows, dtype=dtype)
    optimizer = LKTD(network.parameters(), **{"lr": LR, "td_error_std": SIGMA} | settings)
    return network, x, y, optimizer, lambda: optimizer.step(residuals=lambda: y - network(x).flatten())


@pytest.fixture
def forecasts(monkeypatch):
    """For each step, how many its forecast stands for."""
    seen, draw = [], LKTD._draw_forecasts
    monkeypatch.setattr(LKTD, "_draw_forecasts", lambda self: seen.append(draw(self)) or seen[-1])
    return seen


@pytest.mark.parametrize("in_place", [True, False])
def test_the_steps_are_algorithm_1_with_the_forecasts_put_together(draws, forecasts, monkeypatch, in_place):
    if not in_place:
        monkeypatch.setattr(langevin, "analyse_in_place", lambda *_: False)
    network, x, y, _, step = regression()
    theta, phi = oracle.flat(network.parameters()), np.c_[x.numpy(), np.ones(len(x))]
    for _ in range(100):
        step()
        count, given = forecasts[-1], draws.take()
        w = np.sqrt(count * LR * TEMPERATURE) * given[-len(x) - 5 : -len(x)] if count else 0
        forecast = theta - count * LR / 2 * theta / PRIOR_STD**2 + w
        v = np.sqrt(TEMPERATURE * 2 * SIGMA**2) * given[-len(x) :]
        theta = forecast + oracle.gain(phi, LR, SIGMA) @ (y.numpy() - phi @ forecast - v)
        np.testing.assert_allclose(oracle.flat(network.parameters()), theta, atol=1e-12)
    assert {*forecasts} == {0, 16}


def test_the_weights_that_the_data_leaves_free_keep_the_tempered_priors_variance():
    network, x = nn.Linear(4000, 1, bias=False).double(), th.randn(1, 4000, dtype=th.float64)
    start, variance = nn.init.normal_(network.weight, std=PRIOR_STD * TEMPERATURE**0.5).clone(), PRIOR_STD**2 * TEMPERATURE
    optimizer = LKTD(network.parameters(), lr=0.03)
    for _ in range(800):
        optimizer.step(residuals=lambda: -network(x).flatten())
    assert network.weight.var().item() == pytest.approx(variance, rel=0.08)
    assert (network.weight * start).mean().item() / variance == pytest.approx(np.exp(-800 * 0.03 / 2 / PRIOR_STD**2), abs=0.15)


@pytest.mark.parametrize(("prior_std", "interval"), [(5, 16), (1.3, 3), (0.3, 1)])
def test_each_step_has_one_forecast_in_the_mean_and_a_strong_prior_has_them_more_often(prior_std, interval):
    optimizer = regression(prior_std=prior_std)[3]
    counts = [optimizer._draw_forecasts() for _ in range(10_000)]
    assert max(counts) == interval and np.mean(counts) == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("given", [{}, {"temperature": 1e-3}])
@pytest.mark.parametrize("passage", ["none", "load", "set"])
def test_a_class_keeps_the_algorithm_as_written_for_a_users_temperature(algo, forecasts, given, passage):
    model = make(algo, train_freq=1, **given)
    if passage == "load":
        model = algo.load(saved(model), model.get_env())
    elif passage == "set":
        model.temperature = 0.5
    model.learn(28)
    assert len(forecasts) == 20 and {*forecasts} - {16} == ({1} if given or passage == "set" else {0})


def test_a_temperature_counts_as_given_in_load_and_in_a_new_optimizer(algo):
    model = make(algo)
    loaded = algo.load(saved(model), temperature=1e-3)
    model.policy.optimizer = LKTD(model.q_net.parameters(), temperature=1e-3)
    for each in loaded, model.learn(12), algo.load(saved(model)):
        assert each.policy.optimizer._draw_forecasts() == 1 and each._default_estimator() == "ensemble"


@pytest.mark.filterwarnings("ignore:LKTD needs one backward pass")
def test_a_weight_that_is_a_layers_input_takes_the_same_step_in_place(monkeypatch):
    class Token(nn.Module):
        def __init__(self):
            super().__init__()
            self.token, self.layer = nn.Parameter(th.randn(1, 4)), nn.Linear(4, 4)

        def forward(self, x):
            return (self.layer(self.token.expand(len(x), -1)) * x).sum(1)

    def stepped(network):
        LKTD(network.parameters(), lr=0.05, temperature=0).step(residuals=lambda: 1 - network(x))
        return oracle.flat(network.parameters())

    network, x = Token(), th.randn(7, 4)
    monkeypatch.setattr(LKTD, "_draw_forecasts", lambda _: 0)
    in_place = stepped(copy.deepcopy(network))
    monkeypatch.setattr(langevin, "analyse_in_place", lambda *_: False)
    np.testing.assert_allclose(in_place, stepped(network), atol=1e-5)


@pytest.mark.parametrize("given", [{}, {"temperature": TEMPERATURE}])
def test_so_do_the_swap_and_its_copy(forecasts, given):
    model = make(DQN, train_freq=1, policy_kwargs={"optimizer_class": LKTD, "optimizer_kwargs": given}).learn(28)
    assert {*forecasts} - {16} == ({1} if given else {0})
    assert copy.deepcopy(model.policy.optimizer).has_default_temperature == (not given)


@pytest.mark.parametrize("spoiled", ["input", "target"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 3e38])
def test_a_step_between_forecasts_that_fails_leaves_the_weights(spoiled, value):
    network, x, y, _, step = regression(dtype=th.float32)
    step()
    before = oracle.flat(network.parameters())
    (x if spoiled == "input" else y)[0] = value
    with pytest.raises(ValueError, match="Non-finite"):
        step()
    np.testing.assert_array_equal(oracle.flat(network.parameters()), before)
