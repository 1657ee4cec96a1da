"""The rule of ``adaptive_noise``, and the likelihood of the episodes that it makes bold."""

import itertools

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import stats
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

from sb3_coherent_lktd import CoherentA2C, CoherentPPO
from sb3_coherent_lktd.common import boldness
from tests import oracle
from tests.helpers import Call, Rollouts, ToyEnv, make, saved


def silent_envs(*lengths, **kwargs):
    """Each step costs 1, whatever is done."""
    silent = lambda length: gym.wrappers.TransformReward(ToyEnv(length=length, **kwargs), lambda _: -1.0)  # noqa: E731
    return DummyVecEnv([lambda length=length: silent(length) for length in lengths])


def run(model, steps):
    """Return the record, and which steps were bold."""
    record, bold = Rollouts(), []

    def end(_):
        scale = model.rollout_buffer.scale
        bold.append(th.zeros(model.n_steps, model.n_envs, dtype=th.bool) if scale is None else scale > 1)

    model.learn(steps * model.n_envs, [record, Call(end=end)], log_interval=None)
    return record, th.cat(bold)


@pytest.mark.parametrize("wrap", [lambda env: env, VecNormalize])
def test_seven_episodes_of_eight_are_bold_while_there_is_no_signal(algo, wrap):
    record, bold = run(make(algo, wrap(silent_envs(12, 20, 5))), 112)
    steps = th.arange(112)
    assert bold.T.tolist() == [(steps // 12 % 8 > 0).tolist(), (steps // 20 % 8 > 0).tolist(), [False] * 112]
    assert record.logs[-1]["rollout/bold_share"] == pytest.approx(bold.float().mean())


@pytest.mark.parametrize(("shift", "noise"), [(0, 0), (-1e-6, 0), (3, 0.01)])
def test_bold_episodes_follow_one_another_until_a_first_reward(algo, shift, noise):
    steps, rng = itertools.count(), np.random.default_rng(0)
    env = gym.wrappers.TransformReward(ToyEnv(length=10), lambda _: (next(steps) == 105) + rng.normal(shift, noise))
    assert run(make(algo, env), 128)[1][::10, 0].tolist() == [False, *[True] * 7, False, True, True, False, True]


def test_an_endless_episode_is_judged_in_stretches(algo, monkeypatch):
    monkeypatch.setattr(boldness, "LONGEST", 20)
    record, bold = run(make(algo, silent_envs(1000)), 64)
    assert bold[:, 0].tolist() == [step >= 20 for step in range(64)]
    assert record["restarts"][:, 0].nonzero().ravel().tolist() == [0, 20]


@pytest.mark.parametrize(
    ("settings", "adaptive", "beta"),
    [
        ({}, True, 0.7),
        ({"action_std_init": 0.3}, True, 0.7),
        ({"beta": 0.2}, False, 0.2),
        ({"weight_std_init": 0.2}, False, 0.01),
        ({"policy_kwargs": {"beta": 0.2}}, False, 0.2),
        ({"adaptive_noise": False}, False, 0.01),
        ({"adaptive_noise": True, "beta": 0.2}, True, 0.2),
    ],
)
def test_setting_the_chain_turns_the_rule_off(algo, settings, adaptive, beta):
    model = algo.load(saved(make(algo, **settings)), silent_envs(12))
    assert (model.adaptive_noise, model.beta, bool(run(model, 32)[1].any())) == (adaptive, beta, adaptive)


def test_a_signal_keeps_every_episode_calm(algo):
    assert not run(make(algo, ToyEnv(length=12)), 64)[1].any()


def literal(function, policy, record, bold, env):
    """Apply one of the oracle's functions to each episode, with its own beta and weight noise."""
    weights = th.cat([policy.action_net.weight, policy.action_net.bias[:, None]], dim=1)
    features, actions = policy.mlp_extractor.policy_net(record["observations"][:, env]), record["gaussian_actions"][:, env]
    for episode in th.arange(len(bold)).tensor_split(record["restarts"][1:, env].nonzero().ravel() + 1):
        scale, beta = (2.5, 0.02) if bold[episode[0], env] else (1, 0.7)
        stds = scale * policy.weight_log_std.exp(), policy.log_std.exp()
        yield episode, function(features[episode], actions[episode], episode == episode[0], weights, *stds, beta)


@pytest.mark.parametrize(("n_steps", "sequence_length", "width"), [(16, 6, 5), (16, 32, 30), (80, None, 5)])
def test_the_likelihood_of_calm_and_bold_episodes_is_the_papers(n_steps, sequence_length, width):
    settings = {"n_steps": n_steps, "sequence_length": sequence_length, "policy_kwargs": {"net_arch": [width]}}
    model = make(CoherentPPO, silent_envs(21, 37), **settings, learning_rate=0.0)
    record, bold = run(model, 80)
    for env in range(2):
        expected = th.cat([part for _, part in literal(oracle.log_probs, model.policy, record, bold, env)])
        th.testing.assert_close(record["log_probs"][:, env].double(), expected, atol=1e-4, rtol=0)
    for batch in model.rollout_buffer.get(16):
        log_prob = model.policy.evaluate_actions(batch.observations, batch.actions)[1]
        th.testing.assert_close(log_prob, batch.old_log_prob, atol=1e-4, rtol=0)


@pytest.mark.parametrize("n_steps", [40, 70])
def test_so_is_its_gradient(n_steps):
    settings = {"n_steps": n_steps, "sequence_length": None, "learn_noise_features": True}
    model = make(CoherentA2C, silent_envs(15), **settings, learning_rate=0.0)
    (record, bold), policy = run(model, n_steps), model.policy
    (batch,), advantages = model.rollout_buffer.get(None), th.randn(n_steps)
    ours = policy.evaluate_actions(batch.observations, batch.actions)[1]
    theirs = th.cat([part for _, part in literal(oracle.log_probs, policy, record, bold, 0)])
    inputs = [policy.log_std, policy.weight_log_std, policy.action_net.weight, policy.mlp_extractor.policy_net[0].weight]
    th.testing.assert_close(*(th.autograd.grad((advantages * x).sum(), inputs) for x in (ours, theirs)), atol=1e-3, rtol=0)


def test_bold_actions_have_the_distribution_that_the_filter_claims():
    model = make(CoherentA2C, silent_envs(*range(12, 28), action_space=spaces.Box(-1, 1, (2,))), learning_rate=0.0)
    record, bold = run(model, 96)
    innovations = th.zeros(96, 16, 2, dtype=th.float64)
    with th.no_grad():
        for env in range(16):
            for episode, marginals in literal(oracle.marginals, model.policy, record, bold, env):
                for step, marginal in zip(episode, marginals, strict=True):
                    innovations[step, env] = (record["gaussian_actions"][step, env] - marginal.mean) / marginal.stddev
    for part in (bold, ~bold):
        assert stats.kstest(innovations[part].ravel(), "norm").pvalue > 0.005
        assert innovations[part].var() == pytest.approx(1, abs=0.12)
        assert (innovations[1:] * innovations[:-1])[part[1:]].mean() == pytest.approx(0, abs=0.08)
