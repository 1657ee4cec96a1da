"""A peer that is wired wrongly would flatter us."""

import copy

import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO, SAC

from sb3_coherent_lktd import CoherentDQN
from sb3_coherent_lktd.core.jacobian import Linearization
from studies.adam_chains import AdamChainsPolicy

OBSERVATIONS = th.zeros(50, 3)


@pytest.fixture
def coloured():
    return pytest.importorskip("studies.coloured_noise", exc_type=ModuleNotFoundError)


def lag_one_and_std(noise):
    return (noise[1:] * noise[:-1]).mean() / np.square(noise).mean(), np.sqrt(np.square(noise).mean())


@th.no_grad()
def test_coloured_ppo_has_correlated_noise_of_the_stock_size_and_the_stock_likelihood(coloured):
    policy = PPO(coloured.ColouredPolicy, "Pendulum-v1", seed=0).policy
    steps = [policy(OBSERVATIONS) for _ in range(300)]
    correlation, std = lag_one_and_std(np.array([actions.numpy() for actions, *_ in steps]))
    assert 0.25 < correlation < 0.45 and std == pytest.approx(1, abs=0.05)
    th.testing.assert_close(policy.evaluate_actions(OBSERVATIONS, steps[0][0])[1], steps[0][2])


@th.no_grad()
def test_pink_sac_has_correlated_noise_of_the_stock_size(coloured):
    policy = SAC(coloured.PinkPolicy, "Pendulum-v1", buffer_size=1, seed=0, policy_kwargs={"net_arch": [8]}).policy
    mean, log_std, _ = policy.actor.get_action_dist_params(OBSERVATIONS)
    noise = [((policy._predict(OBSERVATIONS).atanh() - mean) / log_std.exp()).numpy() for _ in range(300)]
    correlation, std = lag_one_and_std(np.array(noise))
    assert 0.65 < correlation < 0.9 and std == pytest.approx(1, abs=0.15)


def test_the_adam_ensemble_takes_adams_steps():
    learner = CoherentDQN(AdamChainsPolicy, "CartPole-v1", n_chains=3, seed=0).policy.learner
    ours, twin = learner.moving.q_net, copy.deepcopy(learner.moving.q_net)
    adam, inputs, targets = th.optim.Adam(twin.parameters(), 1e-3), th.randn(3, 8, 4), th.randn(3, 8)
    for _ in range(3):
        trace = ours.trace(inputs)
        learner.step(Linearization(targets - trace.outputs[..., 0], trace.jacobian(th.eye(2)[0].expand(3, 8, 2))))
        adam.zero_grad()
        ((targets - twin(inputs)[..., 0]).square().mean(1).sum() / 2).backward()
        adam.step()
    th.testing.assert_close(ours.state_dict(), twin.state_dict(), atol=1e-4, rtol=0)
