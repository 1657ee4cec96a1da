"""The likelihood that the algorithms train on, against the paper's equations."""

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from scipy import stats
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import FlattenExtractor

from sb3_coherent_lktd import CoherentA2C, CoherentPPO
from tests import oracle
from tests.helpers import Call, Rollouts, ToyEnv, make, toy_envs

NOISE = {"beta": 0.05, "weight_std_init": 0.4, "action_std_init": 0.3}
PAPER = {"sequence_length": None, "restart_on_update": True, "learn_noise_features": True}


def oracle_arguments(policy, observations, actions, starts):
    features = policy.mlp_extractor.policy_net(observations.to(policy.log_std.dtype))
    weights = th.cat([policy.action_net.weight, policy.action_net.bias[:, None]], dim=1)
    return features, actions, starts, weights, policy.weight_log_std.exp(), policy.log_std.exp(), policy.beta


def by_env(function, policy, record, starts):
    """Apply one of the oracle's functions to each environment's trajectory: (steps, envs)."""
    columns = zip(*(x.unbind(1) for x in (record["observations"], record["gaussian_actions"], starts)), strict=True)
    return th.stack([function(*oracle_arguments(policy, *column)) for column in columns], dim=1)


def collect(model, rollouts):
    record = Rollouts()
    model.learn(rollouts * model.n_steps * model.n_envs, callback=record)
    return record


@pytest.mark.parametrize("restart_on_update", [False, True])
@pytest.mark.parametrize("sequence_length", [1, 6, None])
@pytest.mark.parametrize("action_space", [spaces.Box(np.float32([0, -3]), np.float32([1, 10])), spaces.Discrete(3)], ids=str)
def test_stored_log_probs_across_episodes_blocks_and_rollouts(algo, action_space, sequence_length, restart_on_update):
    settings = {"sequence_length": sequence_length, "restart_on_update": restart_on_update, "learning_rate": 0.0}
    model = make(algo, toy_envs(7, 16, 100, action_space=action_space), **NOISE, **settings)
    record = collect(model, 3)
    starts = record["episode_starts"] > 0
    starts[::16] |= restart_on_update
    expected = by_env(oracle.log_probs, model.policy, record, starts)
    th.testing.assert_close(record["log_probs"].double(), expected, atol=1e-4, rtol=0)


def test_messages_are_stored_in_float64_when_the_action_noise_is_tiny(algo):
    model = make(algo, toy_envs(100), beta=0, weight_std_init=1, action_std_init=0.001, sequence_length=4, learning_rate=0.0)
    record = collect(model, 2)
    assert model.rollout_buffer.messages.excess.dtype == th.float64
    expected = by_env(oracle.log_probs, model.policy, record, record["episode_starts"])
    th.testing.assert_close(record["log_probs"].double(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("stop_at", [1, 5, 16])
def test_learning_goes_on_exactly_after_a_rollout_was_cut_short(algo, stop_at):
    model = make(algo, toy_envs(100), **NOISE, learning_rate=0.0)
    model.learn(100, callback=Call(step=lambda callback: callback.n_calls < 16 + stop_at))
    record = Rollouts()
    model.learn(32, callback=record, reset_num_timesteps=False)
    expected = by_env(oracle.log_probs, model.policy, record, th.arange(32)[:, None] == 0)
    th.testing.assert_close(record["log_probs"].double(), expected, atol=1e-4, rtol=0)


class DoubleExtractor(FlattenExtractor):
    def forward(self, observations):
        return super().forward(observations).double()


@pytest.mark.parametrize(("dtype", "tolerance"), [(th.float64, 1e-8), (th.float32, 1e-3)])
def test_with_the_papers_settings_the_gradient_is_the_papers(algo, dtype, tolerance):
    extractor = DoubleExtractor if dtype == th.float64 else FlattenExtractor
    env = toy_envs(30, 100, action_space=spaces.Box(-1, 1, (2,), np.float64))
    model = make(algo, env, n_steps=70, **NOISE, **PAPER, policy_kwargs={"features_extractor_class": extractor})
    policy = model.policy.to(dtype)
    model.train = lambda: None
    record = collect(model, 2).rollouts[-1]
    # Away from the parameters that acted, where a stale message would show.
    with th.no_grad():
        for parameter in policy.parameters():
            parameter += 0.1 * th.randn_like(parameter)
    advantages = th.randn(70, 2)
    model.rollout_buffer.advantages[:] = advantages.numpy()

    (batch,) = model.rollout_buffer.get(None)
    _, log_prob, entropy = policy.evaluate_actions(batch.observations, batch.actions)
    ours = (batch.advantages * log_prob + 0.3 * entropy).sum()
    starts = record["episode_starts"] > 0
    starts[0] = True
    theirs = (advantages * by_env(oracle.log_probs, policy, record, starts)).sum()
    theirs = theirs + 0.3 * by_env(oracle.entropies, policy, record, starts).sum()

    assert ours.item() == pytest.approx(theirs.item(), abs=tolerance)
    actor = [*policy.mlp_extractor.policy_net.parameters(), *policy.action_net.parameters(), policy.log_std]
    actor.append(policy.weight_log_std)
    expected = th.autograd.grad(theirs, actor)
    assert all(gradient.abs().max() > 0.01 for gradient in expected)
    th.testing.assert_close(th.autograd.grad(ours, actor), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("learn_noise_features", [False, True])
def test_learn_noise_features_decides_whether_the_covariance_trains_the_features(algo, learn_noise_features):
    model = make(algo, **NOISE, learn_noise_features=learn_noise_features).learn(16)
    (batch,) = model.rollout_buffer.get(None)
    entropy = model.policy.evaluate_actions(batch.observations, batch.actions)[2]
    inputs = [model.policy.mlp_extractor.policy_net[0].weight, model.policy.weight_log_std]
    to_features, to_noise = th.autograd.grad(entropy.sum(), inputs, materialize_grads=True)
    assert to_noise.abs().min() > 0
    assert bool(to_features.any()) == learn_noise_features


def test_vanishing_weight_noise_gives_stock_ppos_likelihood():
    model = make(CoherentPPO, weight_std_init=1e-8).learn(32)
    (batch,) = model.rollout_buffer.get(None)
    plain = make(PPO)
    plain.policy.load_state_dict(model.policy.state_dict(), strict=False)
    th.testing.assert_close(
        model.policy.evaluate_actions(batch.observations, batch.actions),
        plain.policy.evaluate_actions(batch.observations, batch.actions),
    )


@pytest.mark.parametrize("restart_on_update", [False, True])
def test_sampled_actions_have_the_distribution_that_the_filter_claims(restart_on_update):
    """Then the actions, standardised by eq. 19, are independent standard normals."""
    settings = {"n_steps": 5, "learning_rate": 0.0, "restart_on_update": restart_on_update}
    model = make(CoherentA2C, toy_envs(*range(10, 34)), **NOISE, **settings)
    record = collect(model, 20)
    starts = record["episode_starts"] > 0
    starts[::5] |= restart_on_update

    def standardised(features, actions, *rest):
        steps = oracle.marginals(features, actions, *rest)
        return th.stack([(action - step.mean) / step.stddev for step, action in zip(steps, actions, strict=True)])

    with th.no_grad():
        innovations = by_env(standardised, model.policy, record, starts).numpy()
    assert stats.kstest(innovations.ravel(), "norm").pvalue > 0.01
    assert innovations.var() == pytest.approx(1, abs=0.06)
    assert np.mean(innovations[1:] * innovations[:-1]) == pytest.approx(0, abs=0.045)
    assert np.mean(innovations[:, 1:] * innovations[:, :-1]) == pytest.approx(0, abs=0.045)


def test_the_chain_is_carried_through_updates_and_restarts_with_its_own_episode(algo):
    env = toy_envs(6, 100, observation_space=spaces.Discrete(1))
    model = make(algo, env, n_steps=4, beta=0, weight_std_init=1, action_std_init=1e-4, learning_rate=0.0)
    changed = collect(model, 4)["gaussian_actions"].diff(dim=0).abs().amax(-1) > 0.005
    assert changed.nonzero().tolist() == [[5, 0], [11, 0]]


def test_a_fast_chain_stores_a_few_vectors_and_stays_exact(algo):
    """The form of the messages changes with ``beta``, between rollouts."""
    model = make(algo, toy_envs(21, 100), weight_std_init=0.4, beta=0.5, learning_rate=0.0, policy_kwargs={"net_arch": [30]})
    record, rows, betas = Rollouts(), [], [0.5, 0.5, 0.05, 0.5, 0.5]
    start = lambda call: setattr(model, "beta", betas[len(rows)])  # noqa: E731
    model.learn(160, [Call(start, end=lambda call: rows.append(model.rollout_buffer.messages.excess.shape[2])), record])
    assert rows == [12, 12, 31, 31, 12]
    model.beta = 0.5
    expected = by_env(oracle.log_probs, model.policy, record, record["episode_starts"])
    th.testing.assert_close(record["log_probs"][:32].double(), expected[:32], atol=1e-4, rtol=0)
    # The chain has forgotten the slow rollout by the last one.
    th.testing.assert_close(record["log_probs"][64:].double(), expected[64:], atol=1e-3, rtol=0)
    (batch,) = model.rollout_buffer.get(None)
    th.testing.assert_close(model.policy.evaluate_actions(batch.observations, batch.actions)[1], batch.old_log_prob)


def test_target_kl_stops_on_the_marginal_likelihood():
    """Only the weight noise moves, which a likelihood given the weights would not see."""

    def updates(target_kl):
        settings = {"n_epochs": 20, "learning_rate": 1e-9, "noise_lr_scale": 1e8, "learn_action_std": False}
        return make(CoherentPPO, ToyEnv(), **NOISE, **settings, target_kl=target_kl).learn(16)._n_updates

    assert updates(1e-4) == 2
    assert updates(None) == 20
