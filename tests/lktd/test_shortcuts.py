"""What saves time changes no result."""

import itertools

import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.dqn.policies import DQNPolicy
from torch import nn

from sb3_coherent_lktd import LKTD, LKTDDQN, LKTDSARSA
from sb3_coherent_lktd.lktd import sampler
from tests.helpers import Call, Extractor, weights
from tests.lktd import oracle
from tests.lktd.helpers import make

NETWORKS = [{"net_arch": []}, {"net_arch": [6, 5]}, {"net_arch": [6, 5], "activation_fn": nn.Tanh}]


@pytest.mark.parametrize("semi_gradient", [True, False])
@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("method", [{}, {"method": "augmented", "inner_steps": 3}])
def test_the_closed_form_equals_the_general_path(algo, semi_gradient, network, method):
    def run(policy):
        model = make(algo, policy=policy, semi_gradient=semi_gradient, policy_kwargs=network, **method).learn(24)
        assert model._sampler.linearizer._trusted == (policy == "MlpPolicy")
        return weights(model)

    th.testing.assert_close(run("MlpPolicy"), run(DQNPolicy))


@pytest.mark.parametrize("network", [{"activation_fn": nn.ELU}, {"features_extractor_class": Extractor}])
def test_other_networks_have_no_closed_form(network):
    assert make(LKTDDQN, policy_kwargs=network).q_net.linearize(th.ones(2, 3)) is None


def test_the_swap_leaves_the_gradients_to_the_user():
    model, seen = make(DQN, policy_kwargs={"optimizer_class": LKTD}), []
    bias = model.q_net.q_net[-1].bias
    bias.register_hook(seen.append)
    model.learn(24)
    assert bias.grad.any() and bias.grad.equal(seen[-1])


def test_a_penalty_that_joins_later_is_refused_at_the_next_check():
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
        monkeypatch.setattr(sampler, "SAMPLE_ROWS", rows)
        model = make(algo, gradient_steps=5, n_steps=n_steps).learn(24)
        assert model._n_updates == 20
        return weights(model)

    th.testing.assert_close(run(rows=24), run(rows=1))


@pytest.mark.parametrize(("interval", "tau"), [(1, 1), (3, 1), (1, 0.5)])
def test_the_target_is_what_sb3s_updates_make_it(interval, tau):
    def record(callback):
        networks = callback.model.q_net, callback.model.q_net_target
        seen.append([oracle.flat(network.parameters()) for network in networks])

    seen = []
    make(LKTDSARSA, target_update_interval=interval, tau=tau).learn(30, Call(step=record))
    for step, ((source, target), (_, following)) in enumerate(itertools.pairwise(seen), start=1):
        np.testing.assert_allclose(following, target + tau * (source - target) * (step % interval == 0), atol=1e-7)


def test_a_hook_on_the_optimizer_sees_every_step():
    model, steps = make(LKTDDQN), []
    model.policy.optimizer.register_step_post_hook(lambda *_: steps.append(1))
    assert weights(model.learn(20)).equal(weights(make(LKTDDQN).learn(20))) and len(steps) == 3
