"""Observations, rewards and buffers that spoil naive units or targets."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.envs import BitFlippingEnv
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecNormalize

from sb3_coherent_lktd import CoherentDQN
from sb3_coherent_lktd.common.normalization import Normalizer
from tests.agents.helpers import make, make_ddpg
from tests.helpers import ToyEnv

STATES = np.random.default_rng(0).uniform(-1, 1, (2000, 2)).astype(np.float32)


def bandit(observations):
    """Action 1 is the better one where the first of `STATES` is above 0."""
    actions = np.random.randint(2, size=len(STATES))
    log = {"observations": observations, "next_observations": observations, "actions": actions}
    log |= {"rewards": (2 * actions - 1) * STATES[:, 0], "terminations": np.ones(len(STATES))}
    return CoherentDQN.from_transitions(log, n_chains=4, seed=0).learn_offline(250)


@pytest.mark.parametrize("seconds", [0, 1000])
def test_a_timestamp_does_not_spoil_the_plain_model(seconds):
    observations = np.c_[STATES, 1.7e9 + np.linspace(0, seconds, len(STATES))].astype(np.float32)
    model = bandit(observations)
    for actor in model, model.to_plain():
        assert (actor.predict(observations, deterministic=True)[0] == (STATES[:, 0] > 0)).mean() > 0.97


def test_a_timestamp_does_not_spoil_the_plain_actor():
    space = spaces.Box(-np.inf, np.inf, (4,))
    model = make_ddpg(gym.wrappers.TransformObservation(ToyEnv(), lambda item: np.float32([*item, 1.7e9]), space)).learn(60)
    observations = model.replay_buffer.observations[:50, 0]
    np.testing.assert_allclose(model.to_plain().predict(observations)[0], model.predict(observations)[0], atol=1e-3)


def test_a_code_for_no_reading_does_not_spoil_the_other_rows():
    observations = STATES.copy()
    observations[::100, 0] = 9999
    model = bandit(observations)
    assert (model.predict(STATES, deterministic=True)[0] == (STATES[:, 0] > 0)).mean() > 0.95
    q = model.predict_q(STATES)
    assert ((q.lower[:, 1] < STATES[:, 0]) & (STATES[:, 0] < q.upper[:, 1])).mean() > 0.85


def test_rare_real_movements_keep_a_moderate_size():
    units, features = Normalizer(2), th.randn(1000, 2)
    features[50:, 1] *= 1e-8
    units.follow(features, 1.0, pooled=False)
    assert units(features).abs().max() < 20


def test_her_reaches_its_goals_with_values_that_the_rewards_allow():
    env = Monitor(BitFlippingEnv(5, max_steps=5))
    model = CoherentDQN("MultiInputPolicy", env, replay_buffer_class=HerReplayBuffer, buffer_size=2000, seed=0).learn(1200)
    returns, _ = evaluate_policy(model, env, 40, return_episode_rewards=True)
    assert np.mean(np.greater(returns, -5)) > 0.9
    observations = model._sample_batch(50).observations
    assert model.predict_q(observations).mean.max(1).mean() < 0 and model.q_net(observations).amax(1).mean() < 0


def test_a_transition_keeps_its_members_while_vec_normalize_drifts():
    env = VecNormalize(make_vec_env(lambda: BitFlippingEnv(4, max_steps=4)), norm_obs=False)
    model, batches = make(env, "MultiInputPolicy", replay_buffer_class=HerReplayBuffer).learn(40), []
    for variance in 1.0, 4.0:
        env.ret_rms.var = variance
        np.random.seed(0)
        batches.append(model._sample_batch(30))
    np.testing.assert_array_equal(batches[0].identities, batches[1].identities)
    assert [batch.outcomes[0].rewards.min() for batch in batches] == pytest.approx([-1, -0.5])
