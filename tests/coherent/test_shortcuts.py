"""What saves time changes no result."""

import pickle

import pytest
import torch as th

from sb3_coherent_lktd.coherent import buffers
from sb3_coherent_lktd.coherent.shortcuts import PlainNetworks
from sb3_coherent_lktd.common.plain_mlp import set_mode
from tests.helpers import Call, make, toy_envs, weights


@pytest.mark.parametrize(
    "network", [{}, {"net_arch": []}, {"net_arch": {"pi": [6, 4], "vf": [3]}, "activation_fn": th.nn.ReLU}]
)
def test_the_path_for_plain_networks_equals_the_general_one(algo, network):
    def run(hooked):
        model, calls = make(algo, toy_envs(5, 9), policy_kwargs=network), []
        if hooked:
            model.policy.value_net.register_forward_hook(lambda *_: calls.append(th.is_grad_enabled()))
        assert (PlainNetworks.of(model.policy) is None) == hooked
        model.learn(64)
        assert {*calls} == ({True, False} if hooked else set())
        return weights(model)

    th.testing.assert_close(run(hooked=False), run(hooked=True))


@pytest.mark.parametrize("settings", [{"sequence_length": 4}, {"beta": 0, "action_std_init": 0.01, "weight_std_init": 1}])
def test_referring_to_large_messages_equals_copying_them(algo, settings, monkeypatch):
    copied = weights(make(algo, toy_envs(5, 40), **settings).learn(64))
    monkeypatch.setattr(buffers, "LARGE_MESSAGE", 0)
    th.testing.assert_close(weights(make(algo, toy_envs(5, 40), **settings).learn(64)), copied)


def test_a_copy_from_the_middle_of_a_rollout_stands_alone(algo):
    copies = []
    make(algo).learn(16, Call(start=lambda call: copies.append(pickle.loads(pickle.dumps(call.model.policy)))))
    copies[0].value_net.bias.data += 100
    assert copies[0].predict_values(th.zeros(1, 3)) > 90 and copies[0](th.zeros(1, 3))[2].isfinite()


def test_set_mode_is_train_and_respects_an_override():
    class AlwaysFrozen(th.nn.BatchNorm1d):
        def train(self, mode=True):
            return super().train(False)

    network = th.nn.Sequential(th.nn.Sequential(th.nn.Dropout()), AlwaysFrozen(1))
    for mode in (False, True):
        set_mode(network, mode)
        assert [module.training for module in network.modules()] == [mode, mode, mode, False]


@pytest.mark.parametrize(
    "register",
    [
        lambda policy, hook: policy.features_extractor.flatten.register_forward_hook(hook),
        lambda policy, hook: policy.action_net.register_forward_pre_hook(hook),
        lambda policy, hook: th.nn.modules.module.register_module_forward_hook(
            lambda module, *_: (module is policy.action_net and hook()) or None
        ),
    ],
)
def test_a_hook_for_one_rollout_is_called_at_every_step(algo, register):
    calls, handles = [], []
    start = lambda call: handles.append(register(call.model.policy, lambda *_: calls.append(1)))  # noqa: E731
    make(algo).learn(16, Call(start=start, end=lambda call: handles[0].remove()))
    assert len(calls) >= 16
