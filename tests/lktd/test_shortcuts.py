"""What saves time changes no result."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import DQN
from torch import nn

from sb3_coherent_lktd import LKTD, LKTDDQN, LKTDSARSA
from sb3_coherent_lktd.common.plain_mlp import PlainMLP
from sb3_coherent_lktd.lktd import dqn
from tests.helpers import Call, Extractor, weights
from tests.lktd import oracle
from tests.lktd.helpers import discrete_env, make

NETWORKS = [{"net_arch": []}, {"net_arch": [6, 5]}, {"net_arch": [6, 5], "activation_fn": nn.Tanh}]


def assert_paths_agree(build):
    def run(hooked):
        model, calls = build(), []
        if hooked:
            model.q_net.q_net[0].register_forward_hook(lambda *_: calls.append(th.is_grad_enabled()))
        assert (PlainMLP.of(model.q_net) is None) == hooked
        model.learn(24)
        assert {*calls} == ({True, False} if hooked else set())
        return weights(model)

    th.testing.assert_close(run(hooked=False), run(hooked=True))


@pytest.mark.parametrize("semi_gradient", [True, False])
@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("method", [{}, {"method": "augmented", "inner_steps": 3}, {"optimizer_class": "SGD"}])
def test_the_path_for_plain_networks_equals_the_general_one(algo, semi_gradient, network, method):
    assert_paths_agree(lambda: make(algo, semi_gradient=semi_gradient, policy_kwargs=network, **method))


@pytest.mark.parametrize("network", NETWORKS)
def test_it_does_in_stock_dqn_too(network):
    def build():
        return make(DQN, discrete_env(observation_space=spaces.Box(-1, 1, (2, 2), np.float64)), policy_kwargs=settings)

    settings = network | {"optimizer_class": LKTD}
    assert_paths_agree(build)


@pytest.mark.parametrize(
    "build",
    [
        lambda: make(DQN, policy_kwargs={"activation_fn": nn.ELU}).q_net,
        lambda: make(DQN, policy_kwargs={"features_extractor_class": Extractor}).q_net,
        lambda: make(DQN, discrete_env(observation_space=spaces.Discrete(4))).q_net,
        lambda: make(DQN, discrete_env(observation_space=spaces.Box(0, 255, (1, 4, 4), np.uint8))).q_net,
        lambda: make(DQN).q_net.requires_grad_(False),
    ],
)
def test_other_networks_are_not_taken_for_plain(build):
    assert PlainMLP.of(build()) is None


def test_only_dqns_own_backward_pass_goes_without_gradients():
    model = make(DQN, policy_kwargs={"optimizer_class": LKTD}).learn(20)
    optimizer, bias = model.policy.optimizer, model.q_net.q_net[-1].bias
    assert bias.grad is None
    for _ in range(2):
        optimizer.zero_grad()
        model.q_net(th.ones(2, 3))[:, 0].sum().backward()
        assert bias.grad.tolist() == [2, 0, 0]
    values = model.q_net(inputs := th.ones(2, 3, requires_grad=True))
    optimizer.zero_grad()
    values[:, 0].sum().backward()
    assert inputs.grad.any()


def test_a_penalty_on_a_plain_network_is_refused_at_once():
    model = make(DQN, policy_kwargs={"optimizer_class": LKTD}).learn(20)
    loss = model.q_net(th.ones(2, 3))[:, 0].square().mean() + model.q_net.q_net[0].weight.square().sum()
    model.policy.optimizer.zero_grad()
    loss.backward()
    with pytest.raises(ValueError, match="penalties"):
        model.policy.optimizer.step()


def test_a_replaced_layer_reaches_the_target():
    model = make(LKTDDQN, target_update_interval=1)
    for network in (model.q_net, model.q_net_target):
        network.q_net[-1] = nn.Linear(5, 3)
    assert model.learn(4).q_net_target.q_net[-1].weight.equal(model.q_net.q_net[-1].weight)


def test_predict_takes_a_reversed_view():
    model, observations = make(LKTDDQN), np.random.randn(9, 3)
    expected = model.predict(observations, deterministic=True)[0]
    assert model.predict(observations[::-1], deterministic=True)[0].tolist() == expected[::-1].tolist()


@pytest.mark.parametrize("n_steps", [1, 3])
def test_sampling_several_batches_at_once_equals_one_at_a_time(algo, n_steps, monkeypatch):
    def run(rows):
        monkeypatch.setattr(dqn, "SAMPLE_ROWS", rows)
        model = make(algo, gradient_steps=5, n_steps=n_steps).learn(24)
        assert model._n_updates == 20
        return weights(model)

    th.testing.assert_close(run(rows=24), run(rows=1))


@pytest.mark.parametrize(("interval", "tau"), [(1, 1), (3, 1), (1, 0.5)])
def test_the_target_is_what_sb3s_updates_make_it(interval, tau, monkeypatch):
    def targets():
        seen = []
        record = Call(step=lambda callback: seen.append(oracle.flat(callback.model.q_net_target.parameters())))
        make(LKTDSARSA, target_update_interval=interval, tau=tau).learn(30, record)
        return np.array(seen)

    ours = targets()
    monkeypatch.delattr(LKTDDQN, "_on_step")
    np.testing.assert_array_equal(ours, targets())


def test_a_hook_on_the_optimizer_sees_every_step():
    model, steps = make(LKTDDQN), []
    model.policy.optimizer.register_step_post_hook(lambda *_: steps.append(1))
    assert weights(model.learn(20)).equal(weights(make(LKTDDQN).learn(20))) and len(steps) == 3
